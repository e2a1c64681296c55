"""Split-and-merge moves: one component gives up its rows, and starts again among other rows.

EM cannot carry a component across a region of low likelihood, and a fresh start has to get every
component right at once. A move keeps all but one.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxem.core.chunks import Rows
from jaxem.core.compiling import program
from jaxem.core.data import Dataset
from jaxem.core.model import Params
from jaxem.core.numerics import tree_take
from jaxem.families import Family
from jaxem.models import seeding

# The moves in one call, so that any number of them shares a compiled program.
BATCH = 16
# Each leader is this much less likely to be a parent than the one above it.
PARENT_ODDS = 0.6
# What the rows of the new component still give to the others, so that none is left with nothing.
RESIDUE = 1e-3
# Halvings of the range of log-distances, in the search for the radius that holds enough rows.
BISECTIONS, LOG_RANGE = 12, 24.0


def rough_density(family: Family, eta: Float[Array, "k f"], x: Any) -> Float[Array, "k n"]:
    """`log_density` of rows that have not been split. A gap it cannot take is put at the centre."""
    exact, filled = family.log_density(eta, x), jax.tree.map(jnp.nan_to_num, x)
    return jnp.where(jnp.isnan(exact), family.log_density(eta, filled), exact)


def _ball(distances: Float[Array, " n"], mass: Float[Array, " n"], wanted: Array) -> Array:
    """The nearest rows that have the `wanted` mass. A sort would take longer on a CPU."""

    def halve(turn: Array, radius: Array) -> Array:
        smaller = radius * jnp.exp(-LOG_RANGE / 2.0 ** (turn + 1))
        return jnp.where(mass @ (distances <= smaller) >= wanted, smaller, radius)

    farthest = jnp.where(mass > 0, distances, 0).max()
    return distances <= jax.lax.fori_loop(0, BISECTIONS, halve, farthest)


def relocate(
    key: PRNGKeyArray,
    points: seeding.Points,
    rows: Rows,
    logits: Float[Array, "k n"],
    active: Bool[Array, " k"],
) -> Float[Array, "k n"]:
    """The weight that each row gives to each component, after a random one has moved.

    The mover takes the rows around a random row: a small knot, or up to half of a component.
    """
    u = jax.random.uniform(key, (7,), logits.dtype)
    weights, classes = rows.weights, jnp.arange(len(logits))[:, None]
    logits = jnp.where(active[:, None], logits, -jnp.inf)
    free = weights if rows.labels is None else weights * (rows.labels < 0)
    # Half of the time, the mover is drawn by how little it would be missed.
    posterior = jax.nn.softmax(logits, axis=0)
    loss = -jnp.log1p(-jnp.minimum(posterior, 1 - 1e-6)) @ weights
    mover = seeding.draw(active * jnp.where(u[0] < 0.5, 1, 1 / (1 + loss) ** 2), u[1])
    stays = (classes != mover) | (free == 0) | (active.sum() == 1)
    logits = jnp.where(stays, logits, -jnp.inf)
    posterior = jax.nn.softmax(logits, axis=0)

    # Half of the time, the row is drawn by how badly the other components fit it.
    fit = logits.max(axis=0)
    misfit = jnp.where(free > 0, jnp.where(free > 0, fit, -jnp.inf).max() - fit, 0)
    row = seeding.draw(free * jnp.where(u[2] < 0.5, 1, jnp.minimum(misfit, 1e3) ** 2 + 1e-9), u[3])
    host = posterior[posterior[:, row].argmax()] * free
    mean = points @ host / jnp.maximum(host.sum(), 1e-30)
    # Either a ball about the row, or the host's side that faces it.
    along = (points[:, row] - mean) @ (points - mean[:, None])
    ball = ((points - points[:, row, None]) ** 2).sum(axis=0)
    distances = jnp.where(u[4] < 0.5, ball, jnp.where(host > 0, along, -jnp.inf).max() - along)
    most = host.sum() * 0.6
    wanted = most * jnp.minimum(1, (len(points) + 2) / most) ** (u[5] * (u[6] < 0.6))
    taken = _ball(distances, host, wanted) * host / jnp.maximum(weights, 1e-30) * (1 - RESIDUE)
    return weights * (posterior * (1 - taken) + (classes == mover) * taken)


@program()
def _move(model: Any, rows: Rows, words: Array, parents: Params) -> Params:
    rows = rows._replace(x=model.encode(rows.x))
    keys = jax.random.wrap_key_data(words, impl="threefry2x32")
    return jax.vmap(lambda key, parent: model.hold(model.move(key, rows, parent)))(keys, parents)


def split_and_merge(
    model: Any, rng: np.random.Generator, data: Dataset, leaders: Params, count: int
) -> tuple[Params, np.ndarray]:
    """`Model.moves` for a model with a method `move(key, rows, parent)`."""
    odds = PARENT_ODDS ** np.arange(len(jax.tree.leaves(leaders)[0]))
    parents = rng.choice(len(odds), (-(-count // BATCH), BATCH), p=odds / odds.sum())
    words = rng.integers(1 << 32, size=(*parents.shape, 2), dtype=np.uint32)
    rows = jax.device_put(model.seed_rows(data))
    batches = [
        _move(model, rows, some, tree_take(leaders, which), quick=True)
        for some, which in zip(words, parents, strict=True)
    ]
    moved = jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *batches)
    return moved, parents.ravel()[:count]
