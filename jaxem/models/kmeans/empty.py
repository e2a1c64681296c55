"""New places for centres that have no rows.

The bound does not depend on such a centre, so any place for it is an exact M step.
"""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

# An empty centre lands this far from a cluster's mean, in standard errors of that mean. The
# cluster always has a row further out than that on the same side, however skewed it is.
NUDGE = 0.25


def _directions(k: int, d: int) -> Float[Array, "k d"]:
    """A direction for each centre, along no axis or diagonal. Entries lie between -1 and 1."""
    return jnp.sin(jnp.arange(1.0, k + 1)[:, None] * jnp.sqrt(jnp.arange(d) + jnp.pi) * 100)


def reseed(
    centers: Float[Array, "k d"],
    empty: Bool[Array, " k"],
    means: Float[Array, "k d"],
    sizes: Float[Array, " k"],
    inertias: Float[Array, " k"],
) -> Float[Array, "k d"]:
    """Move the `empty` centres beside the means of the clusters of most inertia, to split them."""
    k, d = centers.shape
    divisible = (inertias > 0).sum()
    donor = jnp.argsort(-inertias)[(jnp.cumsum(empty) - 1) % jnp.maximum(divisible, 1)]
    error = jnp.sqrt(jnp.where(inertias > 0, inertias, 1)) / jnp.maximum(sizes, 1)
    beside = means[donor] + NUDGE / d * error[donor, None] * _directions(k, d)
    return jnp.where((empty & (divisible > 0))[:, None], beside, centers)
