"""Rows of counts that share out a total."""

from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxem.core import constraints
from jaxem.core.data import Dataset
from jaxem.core.numerics import safe_divide
from jaxem.core.priors import Dirichlet
from jaxem.core.units import SAMPLE_ROWS
from jaxem.families import discrete
from jaxem.families.discrete import Discrete, log, log_factorial, observed
from jaxem.families.poisson import draw_counts

# How many quantiles of the rows' totals a fit remembers.
QUANTILES = 32


class MultinomialParams(NamedTuple):
    """The probability of each column."""

    probs: Float[Array, "k d"]


class Multinomial(Discrete):
    """log p(x) = log n! + sum over columns of x log p - log x!, given each row's total n.

    A row with NaN cells is multinomial over its other columns, given their total.

    Args:
        prior: a `Dirichlet` on each component's probabilities, for MAP estimates.
    """

    totals: np.ndarray | None = eqx.field(default=None, kw_only=True, repr=False)
    """Quantiles of the training rows' totals, from which new rows take theirs."""

    conjugate: ClassVar[type] = Dirichlet

    def features(self, x: Float[Array, "d n"]) -> Float[Array, "1+d n"]:
        return discrete.stack(observed(x)[0])

    def natural(self, params: MultinomialParams) -> Float[Array, "k 1+d"]:
        return jnp.hstack([jnp.zeros_like(params.probs[:, :1]), log(params.probs)])

    def m_step(self, stats: Float[Array, "k 1+d"]) -> MultinomialParams:
        counts = stats[:, 1:] + (0 if self.prior is None else self.prior.concentration - 1)
        return MultinomialParams(discrete.ratio(counts, counts.sum(axis=1, keepdims=True)))

    def log_base(self, x: Array) -> Array:
        counts = observed(x)[0]
        return log_factorial(counts.sum(axis=0)) - log_factorial(counts).sum(axis=0)

    def _seen_mass(self, eta: Array, x: Array) -> Float[Array, "k n"]:
        """1 - the probability of the missing columns, with that slope, but summed over the rest."""
        probs, seen = jnp.exp(eta[:, 1:]), observed(x)[1].astype(eta.dtype)
        missing = probs @ (1 - seen)
        mass = jax.lax.stop_gradient(probs @ seen) + (jax.lax.stop_gradient(missing) - missing)
        return jnp.maximum(mass, jnp.finfo(eta.dtype).tiny ** 0.5)

    def log_density(self, eta: Array, x: Array) -> Float[Array, "k n"]:
        linear = super().log_density(eta, x)
        if self.complete:
            return linear
        # The sum over every number of draws that may have fallen into the missing columns.
        draws = observed(x)[0].sum(axis=0) * jnp.isnan(x).any(axis=0)
        return linear - draws.astype(eta.dtype) * jnp.log(self._seen_mass(eta, x))

    def shared_features(self, x: Array, dtype: Any) -> Array | None:
        return self.features(x).astype(dtype) if self.complete else None

    def amplification(self, params: MultinomialParams, active: Array) -> Array | float:
        total = 1.0 if self.totals is None else self.totals.mean()
        return 1 + total * np.log(params.probs.shape[1])

    def constraints(self, params: MultinomialParams) -> Any:
        return MultinomialParams(constraints.Simplex(params.probs.shape))  # type: ignore[arg-type]

    def blank(self, k: int) -> MultinomialParams:
        return MultinomialParams(self._unknown(k))

    def bind(self, data: Dataset, k: int) -> tuple[Self, Dataset]:
        if data.x.shape[1] < 2:
            raise ValueError(
                "Multinomial() needs a column of counts for each outcome, and x has one column; "
                "use Categorical() for codes, or Poisson() for counts."
            )
        bound, data = super().bind(data, k)
        sample = data.sample(SAMPLE_ROWS)
        totals, levels = np.nansum(sample.x, axis=1, dtype=float), np.arange(0.5, QUANTILES)
        totals = np.quantile(
            totals, levels / QUANTILES, weights=sample.weights, method="inverted_cdf"
        )
        return bound.replace(totals=totals), data

    def embed(self, x: Array) -> Array:
        counts, seen = observed(x)
        totals = counts.sum(axis=0)
        return discrete.mean_filled(2 * jnp.sqrt(safe_divide(counts, totals)), seen * (totals > 0))

    def locate(self, params: MultinomialParams) -> Array:
        return 2 * jnp.sqrt(params.probs)

    def impute(self, eta: Array, x: Array, shares: Array, key: PRNGKeyArray | None) -> Array:
        draws = observed(x)[0].sum(axis=0)
        rates = jnp.exp(eta[:, 1:]).T @ (shares / self._seen_mass(eta, x))
        if key is None:
            return rates * draws
        # The missing counts are negative multinomial: Poisson, over a time that is gamma.
        time_key, count_key = jax.random.split(key)
        return draw_counts(count_key, rates * jax.random.gamma(time_key, draws))

    def sample(
        self, rng: np.random.Generator, params: MultinomialParams, z: np.ndarray
    ) -> np.ndarray:
        assert self.totals is not None
        probs = params.probs / params.probs.sum(axis=1, keepdims=True)
        return rng.multinomial(rng.choice(self.totals, len(z)).astype(np.int64), probs[z])
