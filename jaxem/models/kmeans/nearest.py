"""Each row's nearest centre, and sums over the rows of each centre. Rows are on the last axis."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxem.families.gaussian.gaps import zero_filled


def first_max(scores: Float[Array, "k n"]) -> tuple[Float[Array, " n"], Int[Array, " n"]]:
    """The highest score of each row, and the first index that has it.

    XLA vectorises these two reductions on a CPU, but not `argmax`.
    """
    k = len(scores)
    best = scores.max(axis=0)
    index = jnp.arange(k, dtype=scores.dtype)[:, None]
    return best, jnp.where(scores == best, index, k - 1).min(axis=0).astype(jnp.int32)


def squared_distances(
    centers: Float[Array, "k d"], x: Float[Array, "d n"], gaps: bool
) -> Float[Array, "k n"]:
    """By direct differences, which never cancel. With `gaps`, NaN cells add nothing."""
    differences = x - centers[..., None]
    return ((zero_filled(differences) if gaps else differences) ** 2).sum(axis=1)


def nearest(centers: Float[Array, "k d"], x: Float[Array, "d n"], gaps: bool) -> Int[Array, " n"]:
    """The nearest centre, as direct differences find it. A tie goes to the lowest index."""
    return first_max(-squared_distances(*jax.lax.stop_gradient((centers, x)), gaps))[1]
