"""Where a hidden Markov model starts: a mixture's partition of the steps, and a random chain."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxem.core.chunks import Rows
from jaxem.core.numerics import safe_divide
from jaxem.families import Family
from jaxem.models import moves, seeding
from jaxem.models.hmm.chain import HMMParams, occupancy

STRATEGIES = (*seeding.STRATEGIES, "segments")
SEGMENTS = STRATEGIES.index("segments")
# The chance of keeping a state, beyond that of drawing it again, is at most this.
MAX_STAY = 0.95
# A move gives this share of each row of the chain to all states evenly, as the mover is new.
LOOSENED = 0.25
# The steps over which a move judges the states' sizes.
HORIZON = 256


class Seeds(NamedTuple):
    """A sample of single steps."""

    cells: Any
    progress: Float[Array, " n"]
    """How far through its sequence each is."""


def _segments(uniform: Array, progress: Array, active: Array) -> Float[Array, "k n"]:
    """Every sequence cut into one stretch for each state, in order, of random lengths."""
    sizes = (0.25 + uniform) * active
    ends = (sizes.cumsum() / sizes.sum())[:, None]
    inside = (progress < ends) & (progress >= ends - (sizes / sizes.sum())[:, None])
    return (inside + seeding.BACKGROUND) * active[:, None]


def start(
    family: Family,
    key: PRNGKeyArray,
    rows: Rows,
    strategy: Array,
    active: Bool[Array, " k"],
    given: HMMParams | None,
) -> HMMParams:
    """Parameters from a chunk of `Seeds`."""
    k, x, progress = len(active), family.encode(rows.x.cells), rows.x.progress
    uniform = jax.random.uniform(jax.random.fold_in(key, 2), (k + 2, k))
    centers = None if given is None else family.locate(given.components)
    how = jnp.where(strategy == SEGMENTS, seeding.KMEANS, strategy)
    shares = seeding.partition(key, family.embed(x), rows.weights, how, active, centers)
    placed = False if centers is None else (~jnp.isnan(centers)).any()
    shares = jnp.where(placed, shares, family.vary(jax.random.fold_in(key, 1), x, shares))
    if given is not None:
        # Forbidden moves give the states an order, which is usually that of their numbers.
        when = safe_divide(shares @ progress, shares.sum(axis=1), 1.0)
        order = jnp.where(active, when, jnp.inf).argsort()[(~active).argsort().argsort()]
        forbids = (given.transitions == 0).any()
        ordered = forbids & ~jnp.asarray(placed) & (strategy < seeding.ROWS)
        shares = jnp.where(ordered, shares[order], shares)
    stretches = rows.weights * _segments(uniform[k], progress, active)
    shares = jnp.where((strategy == SEGMENTS) & ~jnp.asarray(placed), stretches, shares)

    # From independent states, one step of EM counts the partition's own moves. States that differ
    # little in any one step are told apart only by a chain that already keeps them.
    stay = MAX_STAY * jnp.sqrt(uniform[k + 1, 0])
    odds = (0.1 + uniform[:k]) * active
    transitions = stay * jnp.eye(k) + (1 - stay) * odds / odds.sum(axis=1, keepdims=True)
    return HMMParams(active / active.sum(), transitions, family.start(x, shares))


def move(
    family: Family, key: PRNGKeyArray, rows: Rows, active: Bool[Array, " k"], parent: HMMParams
) -> HMMParams:
    """A start like `parent`, but for one state, which is put among other steps."""

    def loosened(p: Array) -> Array:
        allowed = (p > 0).astype(p.dtype)
        return (1 - LOOSENED) * p + LOOSENED * allowed / allowed.sum(axis=-1, keepdims=True)

    x, sizes = family.encode(rows.x.cells), occupancy(parent, HORIZON) + 1 / HORIZON
    logits = moves.rough_density(family, family.natural(parent.components), x)
    shares = moves.relocate(key, family.embed(x), rows, logits + jnp.log(sizes)[:, None], active)
    components = family.start(x, shares)
    return HMMParams(loosened(parent.initial), loosened(parent.transitions), components)
