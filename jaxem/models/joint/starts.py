"""Starts for a density of which nothing is known: an M step for a random partition of the rows.

Distances are taken between standardised rows and the M step is Newton's, so no scale enters.
"""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from jaxem.core import constraints, newton
from jaxem.core.bound import expect, widest
from jaxem.core.chunks import Block, Rows
from jaxem.core.model import Params
from jaxem.core.numerics import safe_divide, tree_where
from jaxem.core.tilts import allowed
from jaxem.models import seeding

if TYPE_CHECKING:
    from jaxem.models.joint.model import LogJoint

# The spreads of the coordinates to try, widest first. A wide one may overflow on large data.
JITTERS = (0.3, 1e-2, 1e-4, 1e-7, 1e-10, 0.0)
# Each class also takes a share of all rows that is between these, so that none starts collapsed.
LEAST_BLEND, MOST_BLEND = 1e-4, 0.1
# The nats a row to within which the M step is taken.
TOLERANCE = 1e-3
# Repeats of a closed-form M step, which may need good parameters to begin from.
REPEATS = 8
# EM steps by which the other parameters come to suit those that are given.
SETTLING_STEPS = 4


def zero_coordinates(sets: PyTree, blank: Params) -> PyTree:
    """The coordinates of the middle of every set: zeros, ones, even shares and unit matrices."""
    shapes = jax.eval_shape(constraints.unconstrain, sets, blank)
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape), shapes)


def _origin(model: "LogJoint", key: PRNGKeyArray, rows: Rows) -> tuple[Params, Array]:
    """Parameters near the middle that break its symmetries, and which rows each class can have."""
    zero, unravel = ravel_pytree(zero_coordinates(model.sets, model.blank()))
    noise = jax.random.uniform(key, zero.shape, minval=-1)

    def candidate(jitter: Array) -> tuple[Params, Array, Array]:
        params = model.hold(constraints.constrain(model.sets, unravel(jitter * noise)))
        table = allowed(model.density.replace(gaps=False).table(params, rows.x), rows)
        best = table.max(axis=0) @ rows.weights
        return params, table != -jnp.inf, jnp.where(jnp.isfinite(best), -best, jnp.inf)

    params, possible, costs = jax.lax.map(candidate, jnp.array(JITTERS))
    limit = costs[-1] + abs(costs[-1]) + rows.weights.sum()
    chosen = (jnp.isfinite(costs) & (costs <= limit)).argmax()
    return jax.tree.map(lambda leaf: leaf[chosen], (params, possible))


def _points(rows: Rows) -> Float[Array, "d n"]:
    n, share = len(rows.weights), rows.weights / rows.weights.sum()
    x = jnp.concatenate([leaf.reshape(-1, n).astype(float) for leaf in jax.tree.leaves(rows.x)])
    seen = jnp.isfinite(x)
    mean = safe_divide(jnp.where(seen, x, 0) @ share, seen @ share)
    centred = jnp.where(seen, x - mean[:, None], 0)
    return safe_divide(centred, jnp.sqrt(centred**2 @ share)[:, None])


def _m_step(model: "LogJoint", params: Params, rows: Rows) -> Params:
    blocks = [Block(jax.tree.map(lambda leaf: leaf[None], rows))]
    if not model.closed_form:
        return newton.climb(model, params, blocks, TOLERANCE)

    def repeat(_: Any, params: Params) -> Params:
        new = expect(model, params, blocks, widest(), keep_rows=False).maximize()
        return tree_where(jnp.isfinite(ravel_pytree(new)[0]).all(), new, params)

    return jax.lax.fori_loop(0, REPEATS, repeat, params)


def from_partition(model: "LogJoint", key: PRNGKeyArray, rows: Rows, strategy: Array) -> Params:
    """A start, for a model whose `fixed` holds every value that is given."""
    keys = jax.random.split(key, 3)
    params, possible = _origin(model, keys[0], rows)
    active = possible.any(axis=1)
    shares = seeding.partition(
        keys[1], _points(rows), rows.weights, strategy, active, labels=rows.labels
    )
    blend = LEAST_BLEND * (MOST_BLEND / LEAST_BLEND) ** jax.random.uniform(keys[2])
    shares += blend * rows.weights / model.k
    q = possible * (shares + (rows.weights == 0))
    first = rows._replace(weights=shares.sum(axis=0), responsibilities=q / q.sum(axis=0))
    if model.fixed is None:
        return _m_step(model, params, first)

    def settle(_: Any, carry: tuple[Params, Rows]) -> tuple[Params, Rows]:
        params = _m_step(model, *carry)
        return params, rows._replace(responsibilities=model.posterior(model.natural(params), rows))

    return jax.lax.fori_loop(0, SETTLING_STEPS, settle, (params, first))[0]
