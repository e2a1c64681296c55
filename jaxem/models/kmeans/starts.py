"""Greedy k-means++, on a sample that misses no group worth a centre."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxem.core.chunks import Rows
from jaxem.core.numerics import safe_divide
from jaxem.families.gaussian.gaps import zero_filled
from jaxem.models import seeding

STRATEGIES = ("kmeans++", "rows")


def draw_centers(
    key: PRNGKeyArray, rows: Rows, strategy: Array, given: Float[Array, "k d"]
) -> Float[Array, "k d"]:
    """Centres for the rows of `given` that have a NaN. A labelled class starts at its mean."""
    k, points = len(given), rows.x.astype(float)
    if rows.labels is not None:
        shares = (rows.labels == jnp.arange(k)[:, None]) * rows.weights
        means = safe_divide(shares @ zero_filled(points).T, shares @ ~jnp.isnan(points).T)
        given = jnp.where(jnp.isnan(given) & shares.any(axis=1, keepdims=True), means, given)
    uniform = jax.random.uniform(key, (k, seeding.n_trials(k)), points.dtype)
    return seeding.plus_plus(uniform, zero_filled(points), rows.weights, given, strategy == 0)
