"""Random partitions of a sample of points, from which models take their starts.

Every strategy is one program with other numbers in it, so restarts of all kinds vmap together.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxem.core import linalg
from jaxem.core.numerics import safe_divide

Points = Float[Array, "d n"]

# k-means starts alone keep reaching the same optimum, which is often not the best.
STRATEGIES = ("kmeans++", "whitened", "rows", "random")
KMEANS, WHITENED, ROWS, RANDOM = range(4)

# Fewer steps are taken, but two at least, where they would go through more distances than this.
LLOYD_STEPS, LLOYD_DISTANCES = 8, 1 << 25
# Whitening more columns than this costs more than the fit gains.
MAX_WHITENED = 256
# What a row outside every random subset still gives to each component, against a row inside.
BACKGROUND = 1e-4


def squared_distances(centers: Float[Array, "k d"], points: Points) -> Float[Array, "k n"]:
    """By one product. Accurate enough for seeding in float64, on standardised points."""
    norms = (centers**2).sum(axis=1)[:, None] + (points**2).sum(axis=0)
    return jnp.maximum(norms - 2 * centers @ points, 0)


def draw(mass: Float[Array, " n"], uniform: Array) -> Array:
    """Indices with probability proportional to `mass`."""
    cumulative = jnp.cumsum(mass)
    return (cumulative[:-1] < (1 - uniform[..., None]) * cumulative[-1]).sum(axis=-1)


def n_trials(k: int) -> int:
    """How many candidates greedy k-means++ tries for each centre."""
    return 2 + int(math.log(k))


def direct_distances(centers: Float[Array, "*k d"], points: Points) -> Float[Array, "*k n"]:
    """By differences, so that groups far from the origin are told apart. NaN cells add nothing."""
    differences = points - centers[..., None]
    return (jnp.where(jnp.isnan(differences), 0, differences) ** 2).sum(axis=-2)


def plus_plus(
    uniform: Float[Array, "k trials"],
    points: Points,
    weights: Float[Array, " n"],
    given: Float[Array, "k d"],
    nearest: Float[Array, " n"],
    greedy: Array | bool = True,
    judge: Callable[[Array, Array], Array] | None = None,
    filler: Float[Array, " d"] | float = 0.0,
) -> Float[Array, "k d"]:
    """Centres for the rows of `given` that have a NaN: greedy k-means++, or else distinct rows.

    `nearest` is each point's squared distance to the centres that are given, or infinity.
    `judge(candidates, nearest)` is a faster way to the inertia that each candidate would leave.
    A centre takes `filler` where its point has a NaN.
    """

    def add(nearest: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        uniform, center = step
        known = ~jnp.isnan(center).any()
        reach = jnp.where(greedy & jnp.isfinite(nearest), nearest, nearest > 0)
        candidates = points[:, draw(weights * reach, uniform)].T
        candidates = jnp.where(jnp.isnan(candidates), filler, candidates)
        if judge is None:
            after = jnp.minimum(nearest, direct_distances(candidates, points))
        inertias = after @ weights if judge is None else judge(candidates, nearest)
        best = jnp.where(greedy & jnp.isfinite(nearest[0]), inertias.argmin(), 0)
        left = after[best] if judge is None else direct_distances(candidates[best], points)
        nearest = jnp.where(known, nearest, jnp.minimum(nearest, left))
        return nearest, jnp.where(known, center, candidates[best])

    return jax.lax.scan(add, nearest, (uniform, given))[1]


def _whitener(points: Points, weights: Array) -> Float[Array, "d d"]:
    share = weights / weights.sum()
    centred = points - (points @ share)[:, None]
    covariance = (centred * share) @ centred.T
    ridge = jnp.sqrt(jnp.finfo(points.dtype).eps) * (1 + linalg.diagonal(covariance))
    return linalg.cholesky(covariance + jnp.diag(ridge))[1]


def partition(
    key: PRNGKeyArray,
    points: Points,
    weights: Float[Array, " n"],
    strategy: Array,
    active: Bool[Array, " k"],
    given: Float[Array, "k d"] | None = None,
    labels: Int[Array, " n"] | None = None,
) -> Float[Array, "k n"]:
    """The weight that each point gives to each active component.

    Given centres (NaN where there is none) stay put, and labelled points keep their class.
    """
    k, (d, n) = len(active), points.shape
    classes = jnp.arange(k)[:, None]
    given = jnp.full((k, d), jnp.nan, points.dtype) if given is None else given
    if d <= MAX_WHITENED:
        metric = jnp.where(strategy == WHITENED, _whitener(points, weights), jnp.eye(d))
        points, given = metric @ points, given @ metric.T
    pinned = ~jnp.isnan(given).any(axis=1, keepdims=True)
    # Random subsets ignore centres, so where some are given the others are random rows.
    strategy = jnp.where((strategy == RANDOM) & pinned.any(), ROWS, strategy)

    def means(member: Array, otherwise: Array) -> Array:
        shares = member * weights
        centers = safe_divide(shares @ points.T, shares.sum(axis=1, keepdims=True), otherwise)
        return jnp.where(pinned, given, centers)

    def labelled(member: Array) -> Array:
        return member if labels is None else jnp.where(labels >= 0, labels == classes, member)

    def lloyd(step: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        centers, _ = carry
        distances = jnp.where(active[:, None], squared_distances(centers, points), jnp.inf)
        member = labelled(distances == distances.min(axis=0))
        return jnp.where(strategy < ROWS, means(member, centers), centers), member

    trials = n_trials(k)
    uniform = jax.random.uniform(key, (k * trials + n + 1,), points.dtype)
    anchors = given if labels is None else means(labels == classes, given)
    picks = uniform[: k * trials].reshape(k, trials)
    known = ~jnp.isnan(anchors).any(axis=1, keepdims=True)
    nearest = jnp.where(known, squared_distances(jnp.nan_to_num(anchors), points), jnp.inf)
    centers = plus_plus(picks, points, weights, anchors, nearest.min(axis=0), strategy < ROWS)
    steps = min(LLOYD_STEPS, max(2, LLOYD_DISTANCES // (k * n)))
    _, member = jax.lax.fori_loop(0, steps, lloyd, (centers, jnp.zeros((k, n), bool)))

    # Responsibilities that are random over all rows average out, and start at a saddle. Random
    # subsets, of any size from barely enough rows to a k-th of them, do not.
    most = (weights > 0).sum() / active.sum()
    size = most * jnp.minimum(1, 2 * (d + 1) / most) ** uniform[-1]
    ticket = uniform[k * trials : -1] * active.sum()
    drawn = (ticket.astype(int) == jnp.cumsum(active)[:, None] - 1) & (ticket % 1 < size / most)
    subsets = labelled(drawn + BACKGROUND * size / most) * active[:, None]
    subsets *= most / size
    return weights * jnp.where(strategy == RANDOM, subsets, member / member.sum(axis=0))
