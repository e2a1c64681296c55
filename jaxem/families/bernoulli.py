"""Independent bits."""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxem.core import constraints
from jaxem.core.priors import Beta
from jaxem.families import discrete
from jaxem.families.discrete import Discrete, log, observed


class BernoulliParams(NamedTuple):
    """The probability of a 1 in each column."""

    probs: Float[Array, "k d"]


class Bernoulli(Discrete):
    """log p(x) = sum over columns of x log p + (1 - x) log(1 - p). NaN is a missing cell.

    Args:
        prior: a `Beta` on the probabilities, for MAP estimates.
    """

    conjugate: ClassVar[type] = Beta
    rule: ClassVar[str] = "Bernoulli() takes 0, 1 and NaN, and Categorical() any other codes"

    def features(self, x: Float[Array, "d n"]) -> Float[Array, "1+2*d n"]:
        # Counting zeros too, in place of using logits, keeps probabilities of 1 exact.
        # One comparison makes both: XLA would fuse two into a loop that branches at every cell.
        both = x.astype("float32") == np.array([1, 0], "float32")[:, None, None]
        return discrete.stack(both.astype(float).reshape(2 * len(x), -1))

    def natural(self, params: BernoulliParams) -> Float[Array, "k 1+2*d"]:
        p = params.probs
        return jnp.hstack([jnp.zeros_like(p[:, :1]), log(p), log(1 - p)])

    def m_step(self, stats: Float[Array, "k 1+2*d"]) -> BernoulliParams:
        ones, zeros = jnp.hsplit(stats[:, 1:], 2)
        if self.prior is not None:
            ones, zeros = ones + (self.prior.a - 1), zeros + (self.prior.b - 1)
        return BernoulliParams(discrete.ratio(ones, ones + zeros))

    def constraints(self, params: BernoulliParams) -> Any:
        return BernoulliParams(constraints.UnitInterval(params.probs.shape))  # type: ignore[arg-type]

    def blank(self, k: int) -> BernoulliParams:
        return BernoulliParams(self._unknown(k))

    def allows(self, x: np.ndarray) -> np.ndarray:
        return (x == 0) | (x == 1)

    def embed(self, x: Array) -> Array:
        return 2 * discrete.mean_filled(*observed(x))

    def locate(self, params: BernoulliParams) -> Array:
        return 2 * params.probs

    def impute(self, eta: Array, x: Array, shares: Array, key: PRNGKeyArray | None) -> Array:
        probs = jnp.exp(eta[:, 1 : 1 + len(x)]).T @ shares
        return probs if key is None else jax.random.bernoulli(key, probs).astype(probs.dtype)

    def sample(
        self, rng: np.random.Generator, params: BernoulliParams, z: np.ndarray
    ) -> np.ndarray:
        return rng.binomial(1, params.probs[z])
