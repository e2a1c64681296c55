"""Quasi-Newton acceleration, with EM's own step as the first guess at Newton's.

EM's step is about the gradient times the inverse of the complete-data information. L-BFGS starts
from that matrix, without forming it: its product with a change of gradient is the change of step.
Only gradients times steps are ever added up, so the path does not depend on any parameter's unit.
The idea is that of Jamshidian and Jennrich (1997), here with limited memory and no line search.
"""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from jaxem.algorithms.algorithm import Algorithm, Verdict
from jaxem.algorithms.em import EM, Ascent, remaining_gain
from jaxem.algorithms.gradient import GradientEM
from jaxem.core import constraints
from jaxem.core.bound import Bound
from jaxem.core.model import Model, Params
from jaxem.core.numerics import safe_divide, tree_where

MEMORY = 5
# The first steps are plain. They settle which optimum a start belongs to, and are often all.
PLAIN_STEPS = 3
# What a rejected proposal and an accepted one do to the share of the correction that is trusted.
SHRINK, GROW, LEAST_TRUST = 0.25, 2.0, 0.05
# How many roundoffs an objective may be out by, and how many times that a bound's gain may.
ROUNDING, FEASIBLE = 2, 64

Vector = Float[Array, " p"]


def plain_algorithm(model: Model) -> Ascent:
    """Closed-form EM where the model has it, and else gradient EM."""
    return EM() if model.closed_form else GradientEM()


class _Point(NamedTuple):
    """Parameters, the objective's gradient there, and the plain step or the model's shortcut."""

    position: Vector
    gradient: Vector
    step: Vector


class _Secants(NamedTuple):
    """The last few moves, newest first, and how much the gradient and the step fell in each."""

    change: _Point
    inverse_curvature: Array
    """Zero where there is no move."""
    rate: Array
    """The rate at which plain steps converge along the move."""


class AcceleratedState(NamedTuple):
    """The proposal, and what is known at the last parameters that were accepted."""

    proposal: Params
    leap: Array
    """Whether the proposal is more than a plain step."""
    point: _Point
    plain: Params
    """Where the plain step leads. Position plus step would round a tiny value to zero or below."""
    objective: Array
    gain: Array
    secants: _Secants
    trust: Array
    stride: Array
    """How many plain steps to take at once where the objective is not concave."""
    steps: Array


def _newton_step(point: _Point, secants: _Secants) -> Vector:
    """The two-loop recursion."""

    def strip(rest: _Point, secant: _Secants) -> tuple[_Point, Array]:
        share = secant.inverse_curvature * (secant.change.position * rest.gradient).sum()
        return jax.tree.map(lambda a, b: a - share * b, rest, secant.change), share

    def restore(step: Vector, entry: tuple[_Secants, Array]) -> tuple[Vector, None]:
        secant, share = entry
        share -= secant.inverse_curvature * (secant.change.gradient * step).sum()
        return step + share * secant.change.position, None

    rest, shares = jax.lax.scan(strip, point, secants)
    return jax.lax.scan(restore, rest.step, (secants, shares), reverse=True)[0]


def _remember(secants: _Secants, old: _Point, new: _Point) -> tuple[_Secants, Array]:
    """The secants with one more move, or none if the objective was not concave along it."""
    change = _Point(new.position - old.position, old.gradient - new.gradient, old.step - new.step)
    curvature = (change.position * change.gradient).sum()
    pace = (change.step * change.gradient).sum() / curvature
    concave = (curvature > 0) & (pace > 0) & jnp.isfinite(pace + 1 / curvature)

    def push(first: Array, rest: Array) -> Array:
        return jnp.where(concave, jnp.concatenate([first[None], rest[:-1]]), 0)

    return jax.tree.map(push, _Secants(change, 1 / curvature, 1 - pace), secants), concave


class Accelerated(Algorithm):
    """EM with quasi-Newton leaps, at one pass each.

    A leap that would lower the objective is dropped for the plain step, so the objective never
    falls. It counts as a pass, but not as a step.

    Args:
        inner: `EM()` or `GradientEM(...)`; by default the first, if the model has it.
    """

    inner: Any = eqx.field(default=None)

    def __check_init__(self) -> None:
        if not isinstance(self.inner, Ascent | None):
            raise ValueError(f"Accelerated wraps EM() or GradientEM(), not {self.inner!r}.")

    def check(self, model: Model) -> None:
        if self.inner is not None:
            self.inner.check(model)

    def prepare(self, model: Model) -> Model:
        return model if self.inner is None else self.inner.prepare(model)

    @property
    def name(self) -> str:
        return "Accelerated EM"

    def init(self, params: Params) -> AcceleratedState:
        zero, point = jnp.zeros(()), _Point(*[jnp.zeros_like(ravel_pytree(params)[0])] * 3)
        none = jax.tree.map(lambda a: jnp.zeros((MEMORY, *a.shape)), _Secants(point, zero, zero))
        no = jnp.array(False)
        return AcceleratedState(
            params, no, point, params, zero, zero, none, zero + 1, zero + 1, zero
        )

    def step(self, state: AcceleratedState, bound: Bound) -> tuple[AcceleratedState, Verdict]:
        model = bound.model
        plain = (self.inner or plain_algorithm(model)).maximize(bound)
        position, unravel = ravel_pytree(bound.params)
        approach = functools.partial(constraints.approach, model.constraints(plain))
        # Through `approach`, so that it has no large part across a constraint to drown the rest.
        slopes = jax.grad(lambda params: bound.gain(approach(bound.params, params)))(bound.params)
        gain, gradient = bound.gain(plain), ravel_pytree(slopes)[0]
        safe = ravel_pytree(plain)[0] - position
        bold = model.shortcut(bound.stats, bound.params, plain)
        step = safe if bold is None else ravel_pytree(model.hold(bold))[0] - position
        point = _Point(position, gradient, step)
        rounding = ROUNDING * jnp.finfo(position.dtype).eps * (abs(state.objective) + bound.weight)
        # A bound whose maximum is below the proposal shows that it has broken a constraint.
        sound = (bound.objective >= state.objective - rounding) & (gain >= -FEASIBLE * rounding)
        accepted = ~state.leap | (sound & jnp.isfinite(bound.objective + gain))
        # Near the maximum this is the same gain, but it does not drown in rounding.
        slope = (gradient * point.step).sum()
        gain = jnp.where((abs(gain) < FEASIBLE * rounding) | (bold is not None), slope / 2, gain)

        first = state.steps == 0
        secants, concave = _remember(state.secants, tree_where(first, point, state.point), point)
        stride = jnp.where(concave | first, 1, GROW * state.stride)
        trust = jnp.where(state.leap, jnp.minimum(1, GROW * state.trust), state.trust)
        newton = safe + trust * (_newton_step(point, secants) - safe)
        move = jnp.where(concave, newton, stride * (safe + trust * (step - safe)))
        leap = (state.steps >= PLAIN_STEPS) & ((move * gradient).sum() > 0)
        proposal = tree_where(leap, model.hold(approach(plain, unravel(position + move))), plain)
        onward = AcceleratedState(
            proposal,
            leap,
            point,
            plain,
            bound.objective,
            gain,
            secants,
            trust,
            stride,
            state.steps + 1,
        )
        back = state._replace(
            proposal=state.plain,
            leap=jnp.array(False),
            trust=jnp.maximum(SHRINK * state.trust, LEAST_TRUST),
            stride=jnp.maximum(SHRINK * state.stride, 1),
        )

        # As if all that is left lay in the slowest direction that has been seen.
        rate = jnp.where(concave, secants.rate.max(), safe_divide(gain, state.gain, 1.0))
        return tree_where(accepted, onward, back), Verdict(accepted, remaining_gain(gain, rate))
