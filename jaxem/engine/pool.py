"""Many restarts through a batch of fixed size: as one finishes, the next takes its lane."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxem.algorithms import Algorithm
from jaxem.core.chunks import round_up
from jaxem.core.numerics import tree_take
from jaxem.engine.loop import Outcome, State, Status, begin
from jaxem.engine.stepper import Log, Stepper

# A smaller batch costs a compile, so it is only taken once idle lanes have wasted this much.
SHRINK_SECONDS = 0.3

Report = Callable[[np.ndarray, Log, Outcome], None]
"""Told after each segment which restarts ran, their log, and where they have got to."""


def assign(tree: Any, index: Any, values: Any) -> None:
    """Write into the first axis of every leaf."""
    for leaf, value in zip(jax.tree.leaves(tree), jax.tree.leaves(values), strict=True):
        leaf[index] = value


@jax.jit
def _begin_all(algorithm: Algorithm, outcomes: Outcome) -> State:
    return jax.vmap(functools.partial(begin, algorithm))(outcomes)


def _idle_batch(algorithm: Algorithm, outcomes: Outcome) -> State:
    """Lanes that are not running, but hold valid parameters so that they compute no NaN."""
    shapes = _begin_all.eval_shape(algorithm, outcomes)
    state = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    assign((state.outcome, state.algorithm.proposal), slice(None), (outcomes, outcomes.params))
    state.outcome.status[:] = Status.MAX_ITER.code
    return state


def run_pool(
    stepper: Stepper,
    outcomes: Outcome,
    queue: np.ndarray,
    lanes: int,
    lane_seconds: float,
    report: Report,
) -> None:
    """Run the restarts numbered in `queue` until each stops, and update `outcomes` in place."""
    state = _idle_batch(stepper.algorithm, tree_take(outcomes, np.resize(queue, lanes)))
    restart = np.full(lanes, -1)
    wasted = 0.0
    while len(queue) or (restart >= 0).any():
        free = np.flatnonzero(restart < 0)[: len(queue)]
        restart[free], queue = queue[: len(free)], queue[len(free) :]
        assign(state.outcome, free, tree_take(outcomes, restart[free]))
        state.outcome.status[free], state.fresh[free] = Status.RUNNING.code, True

        live = restart >= 0
        if wasted > SHRINK_SECONDS and round_up(live.sum()) < len(live):
            order = np.argsort(~live, stable=True)[: round_up(live.sum())]
            state, restart, live, wasted = tree_take(state, order), restart[order], live[order], 0.0

        # Come back when a fair share of the lanes is free, if there is something to put in them.
        keep = len(live) * 3 // 4 if len(queue) else 0
        state, log = stepper.segment(state, lane_seconds * len(live), keep)
        state = jax.tree.map(np.array, state)

        assign(outcomes, restart[live], tree_take(state.outcome, live))
        report(restart[live], jax.tree.map(lambda rows, live=live: rows[:, live], log), outcomes)
        restart[state.outcome.status != Status.RUNNING.code] = -1
        wasted += len(log.n_iter) * (restart < 0).sum() * lane_seconds * (len(queue) == 0)
