"""The Dirichlet distribution, by its concentrations along one axis."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxem.core import constraints
from jaxem.models.topics.special import digamma, gammaln

NEWTON_STEPS = 8
# No concentration changes by more than this factor in one Newton step.
NEWTON_REACH = 2.0


class Concentrations(constraints.Positive):
    """Dirichlet parameters along the last axis."""

    def violation(self, value: np.ndarray) -> str | None:
        # The best value for one entry depends on the others, which the closed form cannot follow.
        free = np.isnan(value)
        if (free.any(axis=-1) != free.all(axis=-1)).any():
            return "be whole rows, each either given or all NaN"
        return "be positive Dirichlet parameters" if (value <= 0).any() else None


def expected_log(q: Array, axis: int = -1) -> Array:
    """E[log p]."""
    return digamma(q) - digamma(q.sum(axis, keepdims=True))


def divergence(q: Array, prior: Array, axis: int = -1) -> Array:
    """KL(q || prior). The prior is one number, or has one for each entry of the last axis."""
    size = q.shape[axis]
    repeats = size / prior.size
    # Each call of gammaln is several kernels to compile, so the short arrays share one.
    totals = q.sum(axis)
    short = gammaln(jnp.concatenate([totals, repeats * prior.sum()[None], prior.ravel()]))
    n = len(totals)
    terms = (q - prior) * expected_log(q, axis) - gammaln(q)
    sums = jnp.tensordot(terms, jnp.ones(size, q.dtype), (axis, 0))
    return sums + short[:n] + repeats * short[n + 1 :].sum() - short[n]


def improve(alpha: Float[Array, " k"], mean_log: Float[Array, " k"]) -> Float[Array, " k"]:
    """Concentrations that are at least as likely as `alpha`, for draws with this mean log.

    Newton's method takes linear time, as the Hessian is diagonal plus a constant (Minka 2000).
    """

    def likelihood(a: Array) -> Array:
        return gammaln(a.sum()) - gammaln(a).sum() + a @ mean_log

    def step(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        a, size = state
        both = jnp.append(a, a.sum())
        psi, slope = jax.jvp(digamma, (both,), (jnp.ones_like(both),))
        gradient, spread = psi[-1] - psi[:-1] + mean_log, 1 / slope[:-1]
        move = spread * (gradient + gradient @ spread / (1 / slope[-1] - spread.sum()))
        moved = a * jnp.exp(size * jnp.clip(move / a, -np.log(NEWTON_REACH), np.log(NEWTON_REACH)))
        better = likelihood(moved) > likelihood(a)
        return jnp.where(better, moved, a), jnp.where(better, 1, size / 4)

    return jax.lax.fori_loop(0, NEWTON_STEPS, step, (alpha, jnp.ones_like(alpha[0])))[0]
