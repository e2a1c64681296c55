"""Independent Poisson counts."""

from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxem.core import constraints
from jaxem.core.chunks import Cost
from jaxem.core.priors import Gamma
from jaxem.families import discrete
from jaxem.families.discrete import Discrete, log, observed

# A start has this much of a row with a count of 1, or a rate that began at zero would stay there.
START_ROWS = 0.1
# JAX's sampler works in float32, so larger rates are drawn as rounded normals.
MAX_EXACT_DRAW = 1e5


class PoissonParams(NamedTuple):
    """The mean count in each column."""

    rates: Float[Array, "k d"]


class NonNegative(constraints.Positive):
    """Positive entries, or zero if given."""

    def violation(self, value: np.ndarray) -> str | None:
        return "not be negative" if (value < 0).any() else None


def draw_counts(key: PRNGKeyArray, rates: Array) -> Array:
    """Poisson draws, as floats."""
    exact = jax.random.poisson(key, jnp.minimum(rates, MAX_EXACT_DRAW))
    normal = jnp.round(rates + jnp.sqrt(rates) * jax.random.normal(key, rates.shape))
    return jnp.where(rates < MAX_EXACT_DRAW, exact, normal)


class Poisson(Discrete):
    """log p(x) = sum over columns of x log(rate) - rate - log x!. NaN is a missing cell.

    Those terms cancel for large counts. With an `anchor`, the density is the one at the anchor,
    computed without that loss, times a ratio that is linear in the same features.

    Args:
        prior: a `Gamma` on the rates, for MAP estimates.
    """

    anchor: Float[Array, "k d"] | None = eqx.field(default=None, kw_only=True, repr=False)

    conjugate: ClassVar[type] = Gamma

    def features(self, x: Float[Array, "d n"]) -> Float[Array, "f n"]:
        counts, seen = observed(x)
        return discrete.stack(counts) if self.complete else discrete.stack(counts, seen)

    def natural(self, params: PoissonParams) -> Float[Array, "k f"]:
        slopes, rates = log(params.rates), params.rates
        if self.anchor is not None:
            slopes, rates = slopes - log(self.anchor), rates - self.anchor
        if self.complete:
            return jnp.hstack([-rates.sum(axis=1, keepdims=True), slopes])
        return jnp.hstack([jnp.zeros_like(rates[:, :1]), slopes, -rates])

    def _sums(self, stats: Array) -> tuple[Array, Array]:
        """Each column's total, and the number of rows that it is over."""
        sums, rows = (stats[:, 1:], stats[:, :1]) if self.complete else jnp.hsplit(stats[:, 1:], 2)
        return sums, rows

    def m_step(self, stats: Float[Array, "k f"]) -> PoissonParams:
        sums, rows = self._sums(stats)
        if self.prior is not None:
            sums, rows = sums + self.prior.shape - 1, rows + self.prior.rate
        return PoissonParams(discrete.ratio(sums, rows))

    def log_base(self, x: Array) -> Array:
        part = discrete.log_factorial if self.anchor is None else discrete.stirling_error
        return -part(observed(x)[0]).sum(axis=0)

    def log_density(self, eta: Array, x: Array) -> Float[Array, "k n"]:
        linear = super().log_density(eta, x)
        if self.anchor is None:
            return linear
        (counts, seen), rates = observed(x), self.anchor[..., None]
        excess, divisor = rates - counts, jnp.maximum(counts, 1)
        near = jnp.abs(excess) < counts / 2
        log_ratio = jnp.where(near, jnp.log1p(excess / divisor), log(rates) - jnp.log(divisor))
        return linear + (seen * (counts * log_ratio - excess)).sum(axis=1).astype(eta.dtype)

    def shared_features(self, x: Array, dtype: Any) -> Array | None:
        return self.features(x).astype(dtype) if self.anchor is None else None

    def around(self, params: PoissonParams, dtype: str) -> Self:
        return self.replace(anchor=jax.lax.stop_gradient(params.rates))

    def amplification(self, params: PoissonParams, active: Array) -> Array:
        rates = params.rates
        terms = rates * (1 + jnp.abs(log(rates))) if self.anchor is None else jnp.sqrt(rates)
        return jnp.where(active, 1 + terms.sum(axis=1), 1).max()

    def cost(self, x: Array, k: int, anchored: bool) -> Cost:
        cost = super().cost(x, k, anchored)
        return cost._replace(own=cost.own + 4 * k * x.shape[1] * anchored)

    def constraints(self, params: PoissonParams) -> Any:
        return PoissonParams(NonNegative(params.rates.shape))  # type: ignore[arg-type]

    def blank(self, k: int) -> PoissonParams:
        return PoissonParams(self._unknown(k))

    def embed(self, x: Array) -> Array:
        # Twice the root of a count has a variance of about 1, whatever the rate.
        counts, seen = observed(x)
        return discrete.mean_filled(2 * jnp.sqrt(counts), seen)

    def locate(self, params: PoissonParams) -> Array:
        return 2 * jnp.sqrt(params.rates)

    def start(self, x: Array, shares: Float[Array, "k n"]) -> PoissonParams:
        sums, rows = self._sums(shares @ self.features(x).T)
        return PoissonParams((sums + START_ROWS) / (rows + START_ROWS))

    def impute(self, eta: Array, x: Array, shares: Array, key: PRNGKeyArray | None) -> Array:
        rates = jnp.exp(eta[:, 1 : 1 + len(x)] + (0 if self.anchor is None else log(self.anchor)))
        means = rates.T @ shares
        return means if key is None else draw_counts(key, means)

    def sample(self, rng: np.random.Generator, params: PoissonParams, z: np.ndarray) -> np.ndarray:
        return rng.poisson(params.rates[z])
