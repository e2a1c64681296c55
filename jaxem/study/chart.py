"""Coordinates around one set of parameters: the constraints' own, less those that are held.

They come as one vector of moves. A simplex takes its log-ratios to its largest free entry, not
its first, so that an entry near zero has an axis to itself.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float
from scipy import linalg

from jaxem.core import constraints
from jaxem.core.compiling import program
from jaxem.core.constraints import Constraint, Positive, PositiveDefinite, Simplex, UnitInterval
from jaxem.core.model import Model, Params

# A value on a boundary is taken to be this far inside, where the objective's slope can be seen.
LEAST_PROBABILITY, LEAST_POSITIVE = 1e-12, 1e-100


def _coordinates(constraint: Constraint, value: Array) -> Array:
    if isinstance(constraint, Simplex):
        return jnp.log(jnp.maximum(value, LEAST_PROBABILITY))
    free = constraint.unconstrain(value)
    if isinstance(constraint, UnitInterval):
        return jnp.clip(free, np.log(LEAST_PROBABILITY), -np.log(LEAST_PROBABILITY))
    return jnp.maximum(free, np.log(LEAST_POSITIVE)) if isinstance(constraint, Positive) else free


def _value(constraint: Constraint, free: Array, held: Array) -> Array:
    # `hold` normalises a simplex, in a way that gives a held entry's coordinate no effect at all.
    value = jnp.exp(free) if isinstance(constraint, Simplex) else constraint.constrain(free)
    return constraint.hold(value, held)


def around(model: Model, params: Params, held: Params) -> Callable[[Array], Params]:
    """The function from a move to the parameters that it reaches."""
    sets = model.constraints(params)
    origin, unravel = ravel_pytree(constraints.each(_coordinates, sets, params))
    return lambda move: constraints.each(_value, sets, unravel(origin + move), held)


def _all_coordinates(model: Model, params: Params, other: Params) -> Any:
    return constraints.each(_coordinates, model.constraints(params), other)


_shapes = jax.jit(_all_coordinates).eval_shape


@program()
def _reach(model: Model, params: Params, held: Params, moves: Array) -> Params:
    return jax.vmap(around(model, params, held))(moves)


@program()
def _as_moves(model: Model, params: Params, held: Params, changes: Array) -> tuple[Array, Array]:
    """The moves that make these changes of value, and each coordinate's product with them."""
    values, unravel = ravel_pytree(params)

    def coordinates(values: Array) -> Array:
        return ravel_pytree(_all_coordinates(model, params, unravel(values)))[0]

    at = around(model, params, held)
    origin, forward = jax.linearize(coordinates, values)
    backward = jax.vjp(lambda move: ravel_pytree(at(move))[0], jnp.zeros_like(origin))[1]
    return jax.vmap(forward)(changes), jax.vmap(backward)(changes)[0]


def _free(constraint: Constraint, value: np.ndarray, held: np.ndarray, shape: tuple) -> np.ndarray:
    free = np.isnan(held)
    if isinstance(constraint, Simplex):
        largest = np.where(free, value, -1).argmax(axis=-1, keepdims=True)
        return free & (np.arange(free.shape[-1]) != largest)
    if isinstance(constraint, PositiveDefinite):
        return free[..., *np.tril_indices(free.shape[-1])]
    return free if free.shape == shape else np.full(shape, free.any())


def flatten(tree: Params, axes: int = 0) -> np.ndarray:
    """The leaves end to end, after some leading axes."""
    leaves = map(np.asarray, jax.tree.leaves(tree))
    return np.concatenate([a.reshape(*a.shape[:axes], -1) for a in leaves], axis=-1)


def unflatten(values: np.ndarray, like: Params) -> Params:
    """The inverse of `flatten`, with any leading axes."""
    leaves, structure = jax.tree.flatten(like)
    parts = np.split(values, np.cumsum([np.size(leaf) for leaf in leaves])[:-1], axis=-1)
    shapes = ((*values.shape[:-1], *np.shape(leaf)) for leaf in leaves)
    return jax.tree.unflatten(structure, map(np.reshape, parts, shapes))


class Chart:
    """What the host knows of the coordinates around `params`."""

    def __init__(self, model: Model, params: Params, not_estimated: Params) -> None:
        self.model, self.params = model, jax.tree.map(np.asarray, params)
        self.held = jax.tree.map(lambda p, n: np.where(np.isnan(n), n, p), params, not_estimated)
        sets, shapes = model.constraints(self.params), _shapes(model, self.params, self.params)

        def per_coordinate(function: Callable) -> np.ndarray:
            return flatten(constraints.each(function, sets, self.params, self.held, shapes))

        self.free = per_coordinate(lambda c, value, held, s: _free(c, value, held, s.shape))
        """Which coordinates may move."""
        places = unflatten(np.arange(flatten(params).size), params)
        logarithms = Simplex | Positive | UnitInterval
        self.entry = flatten(
            constraints.each(
                lambda c, own, s: (
                    own
                    if isinstance(c, logarithms) and own.shape == s.shape
                    else np.full(s.shape, -1)
                ),
                sets,
                places,
                shapes,
            )
        )
        """For a coordinate that meets a boundary at infinity, its place among the values; or -1."""

    @functools.cached_property
    def symmetries(self) -> tuple[Float[np.ndarray, "m p"], Float[np.ndarray, "m p"]]:
        """Moves along which the model says that it is flat, and how far any move goes on each."""
        changes = self.model.flat_directions(self.params)
        if changes is not None and len(jax.tree.leaves(changes)[0]):
            changes = linalg.orth(flatten(changes, 1).T, 1e-10).T
            held = changes[:, ~np.isnan(flatten(self.held))]
            # Only those mixtures of them that leave the held values alone.
            sizes, mixtures = np.linalg.eigh(held @ held.T)
            if len(changes := mixtures.T[sizes < 1e-14] @ changes):
                found = _as_moves(self.model, self.params, self.held, changes, quick=True)
                return np.asarray(found[0]) * self.free, np.asarray(found[1])
        none = np.empty((0, len(self.free)))
        return none, none

    def reach(self, moves: Float[np.ndarray, "m p"]) -> Params:
        """The parameters after each move. A value near a boundary grows as the move's square."""
        moves = np.where(self.entry >= 0, 2 * np.arcsinh(moves / 2), moves)
        return jax.device_get(_reach(self.model, self.params, self.held, moves, quick=True))
