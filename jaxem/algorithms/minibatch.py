"""Algorithms that are given the bound of a minibatch, and report an average of their iterates.

Steps stay long, so that they cover ground as EM's do, and the average removes their noise. It runs
over the last two of a series of windows that double, so that a start is wholly forgotten.
"""

import abc
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxem.algorithms.accelerated import plain_algorithm
from jaxem.algorithms.algorithm import Algorithm, Verdict
from jaxem.core.bound import Bound
from jaxem.core.model import Params
from jaxem.core.newton import chart_at
from jaxem.core.numerics import between, in_any_batch, safe_divide, tree_where

# Steps begin to shorten after about this many.
PLATEAU_STEPS = 100
# A step stops this far short of the M step, so that no one batch makes a probability zero.
CAUTION = 0.1
# A drift is taken to go on for this many steps of EM, or as long again as it has, if that is more.
HORIZON = 1000
# However long the windows, this share of the distance between them counts as left to gain.
LEAST_DRIFT = 1 / 8
# The steps between two estimates of what is left, each of which costs about three M steps.
JUDGING_STEPS = 8


class Scales(NamedTuple):
    """What an algorithm is told of the data and the model."""

    row: Any
    """The weight of one row of a batch."""
    total: Any
    """The weight that a batch stands for, against the prior; or 0 for all that has been seen."""
    component_rows: Any
    population: Any
    """How many rows the batches are drawn from."""
    window_rows: Any
    n_params: Any

    @property
    def component(self) -> Array:
        """The weight that a component needs for a rough estimate."""
        return self.component_rows * self.row

    @property
    def window(self) -> Array:
        """The most weight to remember."""
        return self.window_rows * self.row


class Window(NamedTuple):
    """Means over some consecutive steps."""

    params: Params
    value: Array
    """The log-likelihood of each batch before its step, for each unit of weight."""
    distance: Array
    """How many steps of EM had been made up."""
    weight: Array

    def join(self, other: "Window") -> "Window":
        """The means over both."""
        weight = self.weight + other.weight
        share = safe_divide(other.weight, weight)
        joined = jax.tree.map(lambda a, b: a + share * (b - a), self, other)
        return tree_where(self.weight == 0, other, joined._replace(weight=weight))


class MinibatchState(NamedTuple):
    """The iterate, what the method carries from batch to batch, and the averages."""

    proposal: Params
    inner: Any
    steps: Array
    seen: Array
    """The weight of the batches so far."""
    credit: Array
    """The weight of the rows that the start was fitted to, if it is to count."""
    age: Array
    """Like `steps`, but a batch too small for an M step counts as a part of one."""
    distance: Array
    older: Window
    newer: Window
    remaining: Array

    @property
    def average(self) -> Window:
        """The estimate."""
        return self.older.join(self.newer)


class Minibatch(Algorithm):
    """The averages, and the estimate of what is left to gain."""

    scales: Scales
    decay: Any
    anchored: bool = eqx.field(static=True)
    shapes: PyTree = eqx.field(static=True)
    """The `ShapeDtypeStruct`s of what the method keeps, as (leaves, structure)."""

    monotone: ClassVar[bool] = False

    @abc.abstractmethod
    def begin(self, params: Params, zeros: PyTree) -> Any:
        """What the method carries, at the start."""

    @abc.abstractmethod
    def move(
        self, state: MinibatchState, batch: Bound, weight: Array, slowing: Array
    ) -> tuple[Params, Any, Array]:
        """The next iterate, what the method carries, and the step's length against EM's."""

    def init(self, params: Params) -> MinibatchState:
        leaves, structure = self.shapes
        inner = self.begin(params, structure.unflatten([jnp.zeros(a.shape) for a in leaves]))
        zero = jnp.zeros(())
        none, steps = Window(params, zero, zero, zero), jnp.zeros((), jnp.int32)
        return MinibatchState(
            params, inner, steps, zero, zero, zero, zero, none, none, zero + jnp.inf
        )

    def step(self, state: MinibatchState, bound: Bound) -> tuple[MinibatchState, Verdict]:
        scales, weight = self.scales, bound.weight
        before = state.credit + state.seen
        total = jnp.where(scales.total > 0, scales.total, before + weight)
        batch = _scaled(bound, jax.tree.map(lambda s: s / weight, bound.stats), total)
        slowing = (1 + state.age / PLATEAU_STEPS) ** self.decay
        proposal, inner, length = self.move(state, batch, weight, slowing)

        distance = state.distance + length
        latest = Window(proposal, bound.value / weight, distance, weight)
        full = 2 * state.newer.weight >= jnp.minimum(before, scales.window) * (1 - 1e-9)
        state = state._replace(
            proposal=proposal,
            inner=inner,
            steps=state.steps + 1,
            seen=state.seen + weight,
            age=state.age + weight / (weight + bound.model.k * scales.component),
            distance=distance,
            older=tree_where(full, state.newer, state.older),
            newer=tree_where(full, latest, state.newer.join(latest)),
        )
        due = state.steps % JUDGING_STEPS == 0
        remaining = jax.lax.cond(
            in_any_batch(due), lambda: self._remaining(state, batch), lambda: state.remaining
        )
        remaining = jnp.where(due, remaining, state.remaining)
        return state._replace(remaining=remaining), Verdict(jnp.array(True), remaining)

    def _remaining(self, state: MinibatchState, batch: Bound) -> Array:
        """What sampling costs the average, plus what its drift between the windows leaves."""
        scales, older, newer = self.scales, state.older, state.newer
        unseen = jnp.maximum(scales.row / (older.weight + newer.weight) - 1 / scales.population, 0)
        nat = batch.model.nat(batch.value, batch.weight)
        noise = nat * batch.weight * scales.n_params * unseen / 2

        # A second difference of the bound, in which the batch's own pull cancels.
        points = jax.tree.map(
            lambda a, b: jnp.stack([a, b, (a + b) / 2]), older.params, newer.params
        )
        apart = 2 * abs(jax.vmap(batch.gain)(points) @ jnp.array([1.0, 1.0, -2.0]))
        lag, horizon = newer.distance - older.distance, jnp.maximum(state.distance, HORIZON)
        drift = apart * jnp.maximum(2 * horizon / lag**2, LEAST_DRIFT)
        return jnp.where(2 * newer.weight >= older.weight, noise + drift, jnp.inf)


def _scaled(bound: Bound, means: PyTree, total: Array) -> Bound:
    """The bound of rows of weight `total`, whose statistics have these means."""
    stats = jax.tree.map(lambda mean: mean * total, means)
    value = bound.value * (total / bound.weight)
    return Bound(bound.model, bound.params, bound.eta, stats, value, total)


class Running(NamedTuple):
    """Statistics for each unit of weight, and the parameters that they were taken at."""

    means: PyTree
    at: Params
    counted: Array
    """The weight of the rows that each component has had."""


class Stepwise(Minibatch):
    """Stepwise EM (Cappe and Moulines 2009): the M step on a running mean of the statistics.

    Each component has a step size of its own, so that a rare one remembers as many of its rows as
    a common one does. It keeps part of its start until it has had that many, or it would collapse.
    """

    k: int = eqx.field(static=True)

    def begin(self, params: Params, zeros: PyTree) -> Running:
        return Running(zeros, params, jnp.zeros(self.k))

    def move(
        self, state: MinibatchState, batch: Bound, weight: Array, slowing: Array
    ) -> tuple[Params, Running, Array]:
        model, scales, (means, at, counted) = batch.model, self.scales, state.inner
        if self.anchored:
            means = model.recentre(means, model.around(at, "float64"))
        latest = jax.tree.map(lambda stats: stats / batch.weight, batch.stats)
        least = 2 * weight / (jnp.minimum(state.seen, scales.window) + 2 * weight)

        def rows(means: PyTree) -> Array:
            shares = model.sizes(means)
            return weight * (1 / self.k if shares is None else shares)

        def rate(rows: Array) -> Array:
            return jnp.maximum(rows / (rows + scales.component * slowing), least)

        # By the rows that a component usually has, as the luck of this batch would bias it.
        rates = rate(rows(means))
        means = jax.tree.map(lambda old, new: between(old, new, rates), means, latest)
        best = plain_algorithm(model).maximize(_scaled(batch, means, batch.weight))
        lacking = jnp.maximum(scales.component - counted, 0)
        trust = jnp.minimum(safe_divide(rows(latest), lacking, 1.0), 1 - CAUTION)
        proposal = model.toward(batch.params, best, trust, least / 2)
        length = 1 / (1 / rate(weight / self.k) + 1 / trust.max() - 1)
        return proposal, Running(means, batch.params, counted + rows(latest)), length


class Descent(Minibatch):
    """One step of an optax optimiser on each batch's bound, through the model's constraints."""

    optimizer: Any = eqx.field(static=True)

    def begin(self, params: Params, zeros: PyTree) -> Any:
        return self.optimizer.init(zeros)

    def move(
        self, state: MinibatchState, batch: Bound, weight: Array, slowing: Array
    ) -> tuple[Params, Any, Array]:
        still, params_at = chart_at(batch.model, batch.params)
        grad = jax.grad(lambda move: -batch.gain(params_at(move)) / batch.weight)(still)
        move, inner = self.optimizer.update(grad, state.inner, still)
        return params_at(jax.tree.map(lambda d: d / slowing, move)), inner, 1 / slowing
