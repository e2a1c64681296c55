"""Greedy k-means++."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxem.core.chunks import Rows
from jaxem.core.numerics import in_any_batch, safe_divide
from jaxem.families.gaussian.gaps import zero_filled
from jaxem.models import seeding
from jaxem.models.kmeans.kernels import MAX_DIRECT

STRATEGIES = ("kmeans++", "rows")
GREEDY = 0

# This many times the usual number of candidates for each centre.
EXTRA_TRIALS = 3
# Candidates are compared in float32 while its error is under this share of the inertia.
MAX_JUDGING_ERROR = 1e-3


def _judge_by_product(points: seeding.Points, weights: Array) -> Callable[[Array, Array], Array]:
    """The inertia that each candidate would leave: by one float32 product, where that will do."""
    middle = points @ weights
    rough = (points - middle[:, None]).astype(jnp.float32)
    norms = (rough**2).sum(axis=0)
    error = jnp.finfo(jnp.float32).eps * (norms @ weights)

    def judge(candidates: Array, nearest: Array) -> Array:
        def by_product() -> Array:
            shifted = (candidates - middle).astype(jnp.float32)
            distances = (shifted**2).sum(axis=1)[:, None] + norms - 2 * shifted @ rough
            return jnp.minimum(nearest, distances) @ weights

        def by_differences() -> Array:
            def left(candidate: Array) -> Array:
                return jnp.minimum(nearest, seeding.direct_distances(candidate, points)) @ weights

            return jax.lax.map(left, candidates)

        # Missing cells make the error NaN.
        doubtful = ~(error < MAX_JUDGING_ERROR * jnp.where(weights > 0, nearest, 0) @ weights)
        return jax.lax.cond(in_any_batch(doubtful), by_differences, by_product)

    return judge


def _means(shares: Float[Array, "k n"], points: seeding.Points) -> Float[Array, "k d"]:
    """Over the cells that are present; NaN where none is."""
    seen = shares @ (~jnp.isnan(points)).T.astype(shares.dtype)
    return safe_divide(shares @ zero_filled(points).T, seen, jnp.nan)


def draw_centers(
    key: PRNGKeyArray, rows: Rows, k: int, strategy: Array, given: Float[Array, "k d"] | None
) -> Float[Array, "k d"]:
    """Centres that keep the entries of `given` that are not NaN, and suit them."""
    points, weights = rows.x, rows.weights / rows.weights.sum()
    middle = zero_filled(_means(weights[None], points)[0])
    nearest = jnp.full(len(weights), jnp.inf, points.dtype)
    known = jnp.full((k, len(points)), jnp.nan, points.dtype) if given is None else given
    if rows.labels is not None:
        shares = (rows.labels == jnp.arange(k)[:, None]) * weights
        known = jnp.where(jnp.isnan(known), _means(shares, points), known)
        labelled = shares.any(axis=1, keepdims=True)
        known = jnp.where(labelled & jnp.isnan(known), middle, known)
        # A labelled row would never join the centre that it seeded.
        weights *= (rows.labels < 0) | (weights @ (rows.labels < 0) == 0)
    if given is not None or rows.labels is not None:

        def closer(nearest: Array, center: Array) -> tuple[Array, None]:
            near = jnp.minimum(nearest, seeding.direct_distances(center, points))
            return jnp.where(jnp.isnan(center).any(), nearest, near), None

        nearest = jax.lax.scan(closer, nearest, known)[0]
    uniform = jax.random.uniform(key, (k, EXTRA_TRIALS * seeding.n_trials(k)), points.dtype)
    judge = _judge_by_product(points, weights) if len(points) > MAX_DIRECT else None
    greedy = strategy == GREEDY
    return seeding.plus_plus(uniform, points, weights, known, nearest, greedy, judge, middle)
