"""Minibatches in place of passes: how they are drawn, and a feed that gives one at each step."""

import copy
import threading
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any, Self

import jax
import numpy as np

from jaxem.algorithms.minibatch import Minibatch, Window
from jaxem.core.chunks import Block, Rows, chunk
from jaxem.core.compiling import program
from jaxem.core.data import Dataset
from jaxem.core.model import Model, Params
from jaxem.core.numerics import Precision, double_precision, tree_take, tree_where
from jaxem.engine import devices as hardware
from jaxem.engine import programs, stepper
from jaxem.engine.feed import Feed
from jaxem.engine.loop import Limits, State, Status
from jaxem.engine.plan import Machine
from jaxem.engine.programs import Log
from jaxem.engine.stepper import Stepper
from jaxem.engine.workload import groups

# Multiples of this number, modulo 1, fill the unit interval as evenly as any.
GOLDEN = (5**0.5 - 1) / 2
# Scattered rows cost a read of the whole file, so this many cells are drawn from it at a time.
LOAD_CELLS = 1 << 24
# The batches in one call of a compiled loop.
RUN = 8
# A step has a fixed cost, which is small against this many rows.
LEAST_ROWS = {"host": 8192, "accelerator": 1 << 17}


def least_rows(machine: Machine) -> int:
    """The fewest rows in a batch, by default."""
    return LEAST_ROWS["host" if machine.is_host else "accelerator"]


def as_data(rows: Rows) -> Dataset:
    """Rows in memory as a data set."""
    return Dataset(rows.x, weights=rows.weights, labels=rows.labels)


def without_rows(online: Model, params: Params, axis: int = 1) -> Params:
    """Parameters as `online` has them: with no entries for rows, along `axis`."""
    return jax.tree.map(
        lambda blank, leaf: leaf if blank.size else leaf.take([], axis), online.blank(), params
    )


@jax.jit
@jax.vmap
def averages(state: State) -> Window:
    """Each restart's estimate. One that has met trouble has its last sound parameters."""
    average, status = state.algorithm.average, state.outcome.status
    trouble = (status == Status.IMPRECISE.code) | (status == Status.NON_FINITE.code)
    return average._replace(params=tree_where(trouble, state.outcome.params, average.params))


class Draws:
    """Batch t has one row from each of `size` stretches of equal weight, and the weight of all.

    So every batch stands for the whole, however the rows are sorted, and within a stretch hardly a
    row comes twice before all have come once. Batch t depends on the seed and on t alone.
    """

    def __init__(self, data: Dataset, size: int, words: np.ndarray) -> None:
        self.data, self.size = data, size
        self._phases = np.random.default_rng(words).random(size)
        self._ends = None if data.weights is None else data.weights.cumsum()[:-1]
        self._per_load = max(1, LOAD_CELLS // (size * data.width)) if data.on_disk else 1
        self._load: Any = None, None, None
        self._lock = threading.Lock()

    def _positions(self, t: int) -> np.ndarray:
        points = self._phases + t * GOLDEN % 1
        points += np.arange(self.size) - (points >= 1)
        points *= self.data.total_weight / self.size
        if self._ends is None:
            return np.minimum(points.astype(np.intp), len(self.data) - 1)
        return np.searchsorted(self._ends, points, side="right")

    def _rows(self, t: int) -> Rows:
        if self._per_load == 1:
            return self.data.take(self._positions(t))
        first = t - t % self._per_load
        with self._lock:
            if self._load[0] != first:
                wanted = np.stack([self._positions(first + i) for i in range(self._per_load)], 1)
                # Stretches are in order already, so only the rows within each need sorting.
                order = wanted.argsort(axis=1)
                rows = self.data.take(np.take_along_axis(wanted, order, 1).ravel())
                self._load = first, rows, order.argsort(axis=1).T
            _, rows, ranks = self._load
        return tree_take(rows, np.arange(self.size) * self._per_load + ranks[t - first])

    def __getitem__(self, t: int) -> Dataset:
        weights = np.full(self.size, self.data.total_weight / self.size)
        return as_data(self._rows(t)._replace(weights=weights))


class BatchFeed(Feed):
    """A feed whose pass is one minibatch: `data`, or after `at` each of `draws` in turn."""

    in_step, keeps = True, False
    draws: Draws
    _next: int
    _ahead: Future | None = None

    def at(self, t: int) -> Self:
        """A feed that begins with batch t. Each is drawn while the one before is in use."""
        feed = copy.copy(self)
        feed._draw(t)
        return feed

    def _draw(self, t: int) -> None:
        self._next, self._ahead = t, hardware.threads().submit(self.draws.__getitem__, t)

    def rounds(self) -> Iterable[list[Iterable[Block]]]:
        if self._ahead is not None:
            self.data = self._ahead.result()
            self._draw(self._next + 1)
        return self._stream()

    def run(self, first: int) -> Block | None:
        """`RUN` batches on a new first axis, if each is one block of one shape on one worker."""
        if len(self.homes) > 1 or self.slice_rows < len(self.data):
            return None
        blocks = []
        for t in range(first, first + RUN):
            index, rows = next(groups(self.model, self.draws[t].take(slice(None))))
            if not isinstance(index, slice):
                return None
            blocks.append(chunk(rows, self._layout(rows.x, len(self.data))[0]))
        with double_precision():
            return jax.device_put(jax.tree.map(lambda *a: np.stack(a), *blocks), self.homes[0])


@program(static_argnames="precision")
def _take_run(
    model: Model, steps: Minibatch, state: State, run: Block, limits: Limits, precision: Precision
) -> tuple[State, Log]:
    def one(state: State, block: Block) -> State:
        moved = programs.step(model, steps, state, [block], limits, precision)
        return tree_where(state.outcome.status == Status.RUNNING.code, moved, state)

    def body(state: State, block: Block) -> tuple[State, Log]:
        state = jax.vmap(one, (0, None))(state, block)
        return state, Log(state.outcome.n_iter, state.outcome.objective)

    return jax.lax.scan(body, jax.vmap(lambda s: programs.admit(steps, s))(state), run)


class BatchStepper(Stepper):
    """Takes the batches in order, and gives a restart that has stopped its average."""

    def _in_runs(self, state: State, first: int, steps: float) -> tuple[State, Log] | None:
        """Steps in a compiled loop, as far as the batches allow: the host would triple the time."""
        feed, logs = self.feed, []
        assert isinstance(feed, BatchFeed)
        model, algorithm, state, limits = jax.device_put(
            (self.model, self.algorithm, state, self.limits), feed.homes[0]
        )
        run, end = feed.run(first), first + steps
        while run is not None:
            first += RUN
            ahead = hardware.threads().submit(feed.run, first) if first < end else None
            state, log = _take_run(model, algorithm, state, run, limits, self.precision)
            logs.append(log)
            going = (np.asarray(state.outcome.status) == Status.RUNNING.code).any()
            run = ahead.result() if ahead and going else None
        if not logs:
            return None
        state, logs = self._fetch(state, *logs)
        return state, Log(*map(np.concatenate, zip(*logs, strict=True)))

    def segment(self, state: State, step_seconds: float, keep: int) -> tuple[State, Log]:
        assert isinstance(self.feed, BatchFeed)
        running = state.outcome.status == Status.RUNNING.code
        first = int(np.asarray(state.algorithm.steps)[running & ~state.fresh].max(initial=0))
        steps = min(stepper.HOST_SECONDS / step_seconds, programs.MAX_SEGMENT)
        if (taken := self._in_runs(state, first, steps)) is None:
            # Come back as soon as one stops, as its average would move on with the others.
            by_host = Stepper(*self._replace(feed=self.feed.at(first)))
            taken = by_host.segment(state, step_seconds, running.sum() - 1)
        state, log = taken
        params = jax.tree.map(np.array, averages(state).params)
        return state._replace(outcome=state.outcome._replace(params=params)), log
