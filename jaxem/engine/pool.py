"""Many restarts through a batch of fixed size: as one finishes, the next takes its lane."""

import functools
import itertools
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxem.algorithms import Algorithm
from jaxem.core.chunks import round_up
from jaxem.core.numerics import tree_take
from jaxem.engine.loop import Outcome, State, Status, begin
from jaxem.engine.stepper import Stepper

# A smaller batch costs a compile, so it is only taken once idle lanes have wasted this much.
SHRINK_SECONDS = 0.3


class Steps(NamedTuple):
    """Iterates that were reached: whose, which, and with what objective."""

    restart: np.ndarray
    n_iter: np.ndarray
    objective: np.ndarray

    @classmethod
    def join(cls, parts: "list[Steps]") -> Self:
        """All of several, in order."""
        none = np.empty(0, int), np.empty(0, np.int32), np.empty(0)
        return cls(*map(np.concatenate, zip(none, *parts, strict=True)))


def assign(tree: Any, index: Any, values: Any) -> None:
    """Write into the first axis of every leaf."""
    for leaf, value in zip(jax.tree.leaves(tree), jax.tree.leaves(values), strict=True):
        leaf[index] = value


@functools.lru_cache(maxsize=64)
def _state_shapes(structure: Any, *kinds: tuple) -> State:
    """For an algorithm and a batch of outcomes, whose leaves have these shapes and dtypes."""
    arguments = structure.unflatten(itertools.starmap(jax.ShapeDtypeStruct, kinds))
    return jax.eval_shape(jax.vmap(begin, (None, 0)), *arguments)


class Pool(NamedTuple):
    """Some restarts on their way. Nothing else decides where they end."""

    restarts: np.ndarray
    begun: Any
    """How many of them have been given a lane."""
    occupant: np.ndarray
    """The restart in each lane, or -1."""
    state: State
    wasted: Any
    """Seconds spent on idle lanes."""

    @classmethod
    def of(cls, algorithm: Algorithm, outcomes: Outcome, restarts: np.ndarray, lanes: int) -> Self:
        """Lanes that are not running yet, but hold valid parameters so that they compute no NaN."""
        some = tree_take(outcomes, np.resize(restarts, lanes))
        leaves, structure = jax.tree.flatten((algorithm, some))
        shapes = _state_shapes(structure, *((np.shape(a), np.result_type(a)) for a in leaves))
        state = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
        assign((state.outcome, state.algorithm.proposal), slice(None), (some, some.params))
        state.outcome.status[:] = Status.MAX_ITER.code
        return cls(restarts, 0, np.full(lanes, -1), state, 0.0)

    @property
    def finished(self) -> bool:
        """Whether every restart has stopped."""
        return self.begun == len(self.restarts) and not (self.occupant >= 0).any()

    def segment(
        self, stepper: Stepper, outcomes: Outcome, lane_seconds: float
    ) -> tuple["Pool", Steps]:
        """Fill the free lanes and take some steps. This spends the pool and updates `outcomes`."""
        restarts, begun, occupant, state, wasted = self
        held_up = stepper.feed.in_step and (occupant >= 0).any()
        free = np.flatnonzero(occupant < 0)[: 0 if held_up else len(restarts) - begun]
        occupant[free], begun = restarts[begun : begun + len(free)], begun + len(free)
        assign(state.outcome, free, tree_take(outcomes, occupant[free]))
        state.outcome.status[free], state.fresh[free] = Status.RUNNING.code, True
        state.restart[free] = occupant[free]

        live, waiting = occupant >= 0, begun < len(restarts)
        if wasted > SHRINK_SECONDS and round_up(live.sum()) < len(live):
            order = np.argsort(~live, stable=True)[: round_up(live.sum())]
            state, occupant, live = tree_take((jax.device_get(state), occupant, live), order)
            wasted = 0.0

        # Come back when a fair share of the lanes is free, if there is something to put in them.
        keep = len(live) * 3 // 4 if waiting else 0
        state, log = stepper.segment(state, lane_seconds * len(live), keep)
        assign(outcomes, occupant[live], tree_take(state.outcome, live))

        # Of the entries for one iterate, only the last is kept.
        last = np.diff(log.n_iter, axis=0, append=-1) != 0
        steps = Steps(*(a[last & live] for a in np.broadcast_arrays(occupant, *log)))
        occupant[state.outcome.status != Status.RUNNING.code] = -1
        wasted = wasted + len(log.n_iter) * (occupant < 0).sum() * lane_seconds * (not waiting)
        return Pool(restarts, begun, occupant, state, wasted), steps
