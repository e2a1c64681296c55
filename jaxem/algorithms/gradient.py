"""Gradient EM: the M step by autodiff of the bound."""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxem.algorithms.em import Ascent
from jaxem.core import checks, newton
from jaxem.core.bound import Bound, widest
from jaxem.core.model import Model, Params
from jaxem.core.numerics import tree_dot, tree_where

# An M step ends when the next move promises under this share of what the step has gained.
INNER_TOLERANCE = 1e-7
SHRINK, GROW = 0.25, 2.0


@functools.cache
def _default_optimizer() -> Any:
    """Built once, as equal optax optimisers do not share compiled programs."""
    import optax  # Slow to import, and closed-form fits never need it.

    return optax.lbfgs(linesearch=None)


class _Search(NamedTuple):
    point: PyTree
    loss: Array
    direction: PyTree
    slope: Array
    scale: Array
    optimizer: Any
    tries: Array


class GradientEM(Ascent):
    """Generalised EM, which ascends the ELBO through the model's constraints.

    A move that does not raise the bound is shortened until it does, so the objective never falls,
    whatever the optimiser and its learning rate. The inner steps do not touch the data. For a
    `LogJoint` they ascend a quadratic model of the bound, by default in one Newton step.

    Args:
        optimizer: any optax optimiser, restarted at each M step. The default is L-BFGS.
        steps: the most evaluations of the bound in one M step.
    """

    optimizer: Any = eqx.field(static=True, default=None)
    steps: int = eqx.field(static=True, default=100)

    def __check_init__(self) -> None:
        checks.whole_number("steps", self.steps)
        if self.optimizer is not None and not hasattr(self.optimizer, "update"):
            raise ValueError(f"optimizer must be such as optax.adam(0.1), not {self.optimizer!r}.")

    def prepare(self, model: Model) -> Model:
        return model.for_gradient_steps()

    def maximize(self, bound: Bound) -> Params:
        model, params = bound.model, bound.params
        if bound.blocks is not None:
            return newton.climb(model, params, bound.blocks, widest().eps)
        local = None if model.linear else newton.quadratic(bound)
        if local is not None and self.optimizer is None:
            return local.params_at(local.step)

        import optax

        optimizer = optax.with_extra_args_support(self.optimizer or _default_optimizer())
        still, params_at = newton.chart_at(model, params)

        def loss(move: PyTree) -> Array:
            gain = bound.gain(params_at(move)) if local is None else local.gain(move)
            return -gain / bound.weight

        def attempt(last: _Search) -> _Search:
            point = jax.tree.map(lambda p, d: p + last.scale * d, last.point, last.direction)
            value, grad = jax.value_and_grad(loss)(point)
            direction, state = optimizer.update(
                grad, last.optimizer, point, value=value, grad=grad, value_fn=loss
            )
            slope = tree_dot(grad, direction)
            # Momentum or a poor curvature estimate can point uphill.
            direction = tree_where(slope < 0, direction, jax.tree.map(jnp.negative, grad))
            slope = jnp.where(slope < 0, slope, -tree_dot(grad, grad))
            scale = jnp.minimum(1, GROW * last.scale)
            moved = _Search(point, value, direction, slope, scale, state, last.tries)
            shortened = last._replace(scale=SHRINK * last.scale)
            better = (value < last.loss) & jnp.isfinite(slope)
            return tree_where(better, moved, shortened)._replace(tries=last.tries + 1)

        def promising(search: _Search) -> Array:
            least = INNER_TOLERANCE * jnp.abs(search.loss) + jnp.finfo(search.loss.dtype).eps / 16
            worthwhile = (search.tries == 0) | (-search.slope * search.scale > least)
            return worthwhile & (search.tries <= self.steps)

        zero = jnp.zeros(())
        first = _Search(still, zero + jnp.inf, still, zero, zero + 1, optimizer.init(still), 0)  # type: ignore[arg-type]
        last = jax.lax.while_loop(promising, attempt, first)
        # A bound that is NaN from the start must show as such, not as a step of zero.
        stay = jax.tree.map(lambda leaf: leaf + 0 * last.loss, params)
        return tree_where(last.loss < 0, params_at(last.point), stay)
