"""New places for centres that have no rows.

The bound does not depend on such a centre, so any place for it is an exact M step.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxem.core.numerics import in_any_batch

# An empty centre lands this far from a cluster's mean, in standard errors of that mean, at most.
# However skewed a cluster is, it has rows a standard error out on both sides.
NUDGE = 0.25


def _directions(k: int, d: int) -> Float[Array, "k d"]:
    """A direction for each centre, along no axis or diagonal. Entries lie between -1 and 1."""
    return jnp.sin(jnp.arange(1.0, k + 1)[:, None] * jnp.sqrt(jnp.arange(d) + jnp.pi) * 100)


def reseed(
    means: Float[Array, "k d"], sizes: Float[Array, " k"], inertias: Float[Array, " k"]
) -> Float[Array, "k d"]:
    """Move each centre of size zero beside the mean of a cluster of high inertia, to split it."""
    k, d = means.shape
    divisible = (inertias > 0).sum()
    empty = (sizes == 0) & (divisible > 0)

    def moved() -> Array:
        donor = jnp.argsort(-inertias)[(jnp.cumsum(empty) - 1) % jnp.maximum(divisible, 1)]
        error = jnp.sqrt(jnp.where(inertias > 0, inertias, 1)) / jnp.maximum(sizes, 1)
        beside = means[donor] + NUDGE / d * error[donor, None] * _directions(k, d)
        return jnp.where(empty[:, None], beside, means)

    # On a GPU, a branch would wait for the host at every step.
    return jax.lax.platform_dependent(
        cpu=lambda: jax.lax.cond(in_any_batch(empty.any()), moved, lambda: means), default=moved
    )
