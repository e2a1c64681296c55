"""Newton's step on the bound, for a model that has no sufficient statistics.

Maximising such a bound would take many passes. One pass gives its slope and curvature instead, and
one Newton step converges at EM's own rate near a maximum (Lange's EM gradient algorithm, 1995).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PyTree

from jaxem.core import constraints, linalg
from jaxem.core.bound import Bound, expect, widest
from jaxem.core.chunks import Block
from jaxem.core.model import Model, Params
from jaxem.core.numerics import safe_divide, tree_where

Vector = Float[Array, " p"]

# About the longest step in a coordinate that is a logarithm.
LOG_STEP = 3.0
# A probability stops falling at this many roundoffs, where there is nothing left to gain.
RIDGE = 64
# Vectors of random signs, from which a diagonal is estimated.
PROBES = 8
# A sound fit does not feel a change in its parameters of this share, or of this much at zero.
NUDGE, LEAST_NUDGE = 1e-12, 1e-60
MAX_DAMPINGS, MAX_STEPS, MAX_TRIES = 16, 200, 40


class Expansion(NamedTuple):
    """As eta: the parameters, and zeros. As statistics: the bound's derivatives by them."""

    params: Params
    curvature: Float[Array, "p p"] | None = None
    """The Hessian, if there are few enough parameters."""
    squares: Vector | None = None
    """The sums of squared scores, which stand in for curvature where it is absent or no use."""
    totals: PyTree = None
    """What a closed-form M step needs."""

    def bend(self, change: Params) -> Array | float:
        """The second-order term of the bound."""
        move = ravel_pytree(change)[0]
        return 0.0 if self.curvature is None else move @ self.curvature @ move / 2


def chart_at(model: Model, params: Params) -> tuple[PyTree, Callable[[PyTree], Params]]:
    """A move of zero in the free coordinates, and the parameters that any move leads to."""
    chart = model.constraints(params)
    origin = constraints.unconstrain(chart, params)

    def params_at(move: PyTree) -> Params:
        return model.hold(constraints.constrain(chart, jax.tree.map(jnp.add, origin, move)))

    return jax.tree.map(jnp.zeros_like, origin), params_at


class Quadratic(NamedTuple):
    """A concave model of the bound's gain, by moves in the free coordinates."""

    slope: Vector
    curvature: Array
    """A positive matrix, or its diagonal."""
    step: Vector
    """The best move."""
    params_at: Callable[[Vector], Params]

    def gain(self, move: PyTree) -> Array:
        """What a move should gain."""
        flat = ravel_pytree(move)[0]
        bent = self.curvature @ flat if self.curvature.ndim == 2 else self.curvature * flat
        return (self.slope - bent / 2) @ flat


def _solve(curvature: Array, slope: Vector) -> tuple[Array, Vector]:
    """Raise the diagonal by a share of itself until the matrix is safely positive, and solve."""
    diagonal, eye = linalg.diagonal(curvature), jnp.eye(len(slope))
    scale = safe_divide(jnp.ones(()), jnp.sqrt(diagonal))
    unit = jnp.where(eye > 0, 1, curvature * scale * scale[:, None])

    def attempt(carry: tuple) -> tuple:
        damping, _, count = carry
        least = RIDGE * jnp.finfo(slope.dtype).eps
        damping = jnp.maximum(jnp.maximum(jnp.sqrt(damping), 4 * damping), least)
        both = unit + jnp.array([0.5, 1])[:, None, None] * damping * eye
        return damping, linalg.cholesky(both)[1], count + 1

    first = jnp.zeros(()), jnp.full((2, *unit.shape), jnp.nan, unit.dtype), 0
    damping, (_, inverse), _ = jax.lax.while_loop(
        lambda c: ~jnp.isfinite(c[1]).all() & (c[2] < MAX_DAMPINGS), attempt, first
    )
    return curvature + damping * eye * diagonal, scale * (inverse @ (scale * slope) @ inverse)


def quadratic(bound: Bound) -> Quadratic:
    """From a bound whose statistics are an `Expansion`. No parameter's unit enters the step."""
    still, of_tree = chart_at(bound.model, bound.params)
    zero, unravel = ravel_pytree(still)

    def params_at(move: Vector) -> Params:
        return of_tree(unravel(move))

    slope, bend = jax.linearize(jax.grad(lambda move: bound.gain(params_at(move))), zero)
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (PROBES, len(bound.stats.squares)))
    _, pull = jax.vjp(lambda move: ravel_pytree(params_at(move))[0], zero)
    squares = (jax.vmap(pull)(signs * jnp.sqrt(bound.stats.squares))[0] ** 2).mean(axis=0)

    def is_log(constraint: constraints.Constraint, move: Array) -> Array:
        return move + (not isinstance(constraint, constraints.Real))

    logs = ravel_pytree(constraints.each(is_log, bound.model.constraints(bound.params), still))[0]
    brake = logs * (abs(slope) / LOG_STEP + RIDGE * jnp.finfo(zero.dtype).eps * bound.weight)
    if bound.stats is None or bound.stats.curvature is None:
        probes = jnp.asarray(signs[:, : len(zero)])
        diagonal = squares + abs((probes * jax.vmap(bend)(probes)).mean(axis=0)) + brake
        return Quadratic(slope, diagonal, safe_divide(slope, diagonal), params_at)
    curvature = -jax.vmap(bend)(jnp.eye(len(zero)))
    diagonal = linalg.diagonal(curvature)
    lift = jnp.where(diagonal > 0, 0, jnp.maximum(-diagonal, squares) - diagonal)
    return Quadratic(slope, *_solve(curvature + jnp.diag(lift + brake), slope), params_at)


def nudges(sets: PyTree, params: Params) -> Params:
    """A change in every parameter that is a little above its rounding."""

    def nudge(constraint: constraints.Constraint, value: Any) -> Any:
        if isinstance(constraint, constraints.Simplex | constraints.UnitInterval):
            return 0 * value
        if isinstance(constraint, constraints.PositiveDefinite):
            return NUDGE * value * np.eye(value.shape[-1])
        # Uneven, as a density may depend only on a difference or a ratio.
        share = NUDGE * np.random.default_rng(0).uniform(0.5, 1, constraint.shape)
        return share * abs(value) + LEAST_NUDGE * isinstance(constraint, constraints.Real)

    return constraints.each(nudge, sets, params)


def has_collapsed(bound: Bound) -> Array | bool:
    """Whether a nudge is worth nats a row. The objective is then rising without limit."""
    if bound.stats is None or bound.stats.curvature is None:
        return False
    nudge = ravel_pytree(nudges(bound.model.constraints(bound.params), bound.params))[0]
    return (abs(linalg.diagonal(bound.stats.curvature)) * nudge**2 > 10 * bound.weight).any()


class _Line(NamedTuple):
    scale: Array
    best_scale: Array
    best: Array
    tries: Any


def _search_line(height: Callable[[Array], Array], least: Array) -> Array:
    """Double a step while that gains, or shorten it until it is above `least`; else zero."""

    def attempt(line: _Line) -> _Line:
        value = height(line.scale)
        better = value > line.best
        done = jnp.where(better, line.scale < 1, line.best_scale > 0)
        tries = jnp.where(done, MAX_TRIES, line.tries + 1)
        longer = _Line(2 * line.scale, line.scale, value, tries)
        return tree_where(better, longer, line._replace(scale=line.scale / 4, tries=tries))

    first = _Line(jnp.ones(()), jnp.zeros(()), least, jnp.int32(0))
    return jax.lax.while_loop(lambda line: line.tries < MAX_TRIES, attempt, first).best_scale


def climb(model: Model, params: Params, blocks: list[Block], tolerance: float) -> Params:
    """The whole M step for rows with responsibilities, to within `tolerance` nats a row."""

    def step(carry: tuple[Params, Array, Any]) -> tuple[Params, Array, Any]:
        params, _, count = carry
        bound = expect(model, params, blocks, widest(), keep_rows=False)
        local = quadratic(bound)

        def height(scale: Array) -> Array:
            moved = local.params_at(scale * local.step)
            return expect(model, moved, blocks, widest(), with_stats=False).objective

        rounding = 2 * widest().eps * (abs(bound.objective) + bound.weight)
        scale = _search_line(height, bound.objective - rounding)
        promising = (scale > 0) & (local.gain(local.step) > tolerance * bound.weight)
        moved = tree_where(scale > 0, local.params_at(scale * local.step), params)
        return moved, promising, count + 1

    first = params, jnp.array(True), 0
    return jax.lax.while_loop(lambda c: c[1] & (c[2] < MAX_STEPS), step, first)[0]
