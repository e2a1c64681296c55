"""One start taken to its end on many versions of the data, which share a batch."""

import functools
import threading
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxem.algorithms import Algorithm
from jaxem.core import checks
from jaxem.core.chunks import Block, Rows, chunk, n_rows
from jaxem.core.compiling import program
from jaxem.core.data import Dataset
from jaxem.core.model import Model, Params
from jaxem.core.numerics import Precision, tree_take
from jaxem.engine import plan
from jaxem.engine.devices import in_parallel
from jaxem.engine.loop import Limits, Outcome, State, Status
from jaxem.engine.monitor import Monitor
from jaxem.engine.pool import Pool, Steps, assign
from jaxem.engine.programs import MAX_SEGMENT, admit, count_running, step
from jaxem.engine.runner import Runner, not_started
from jaxem.engine.workload import groups

# The most bytes of the replicates' own rows or weights in a batch, and the work in a segment.
MAX_OWN_BYTES, SEGMENT_SECONDS = 128e6, 0.3
DATA_COPIES = 3

Draw = Callable[[int], np.ndarray | Dataset]
"""From a replicate's number to its weight for each row, or to data of its own."""


@program(static_argnames="precision")
def _segment(
    model: Model,
    algorithm: Algorithm,
    state: State,
    shared: list[Block],
    own: list[Rows],
    limits: Limits,
    steps: Array,
    keep: Array,
    precision: Precision,
) -> State:
    def one(state: State, own: list[Rows]) -> State:
        blocks = [
            block._replace(
                rows=Rows(*(b if a is None else a for a, b in zip(rows, block.rows, strict=True)))
            )
            for rows, block in zip(own, shared, strict=True)
        ]
        return step(model, algorithm, state, blocks, limits, precision)

    def busy(carry: tuple[State, Array]) -> Array:
        return (carry[1] < steps) & (count_running(carry[0].outcome.status) > keep)

    state = jax.vmap(functools.partial(admit, algorithm))(state)
    first = state, jnp.zeros_like(steps)
    return jax.lax.while_loop(busy, lambda c: (jax.vmap(one)(c[0], own), c[1] + 1), first)[0]


def _blocks(runner: Runner, whole: Rows) -> list[Block]:
    model, machine, feed = runner.model, runner.machine, runner.feed
    # A card must have memory for these chunks in every precision that a replicate may move to.
    anchored = feed.anchored or not machine.is_host
    blocks = [
        chunk(
            rows,
            *machine.layout(
                model.cost(rows.x, anchored), feed.lanes, n_rows(rows), 4 if machine.is_host else 8
            ),
        )
        for _, rows in groups(model, whole)
    ]
    return blocks if machine.is_host else [block._replace(used=None) for block in blocks]


class Replicator:
    """A runner's rows in blocks that replicates share. `draw(0)` shows what is their own."""

    def __init__(self, runner: Runner, draw: Draw, monitor: Monitor) -> None:
        self.runner, self.monitor, data = runner, monitor, runner.data
        checks.require_memory(
            DATA_COPIES * 8.0 * len(data) * data.width, "A bootstrap", "use diagnose, or fewer rows"
        )
        # With each row's number for its weight, a replicate's weights are one look-up.
        blocks = _blocks(runner, data.take(slice(None))._replace(weights=np.arange(len(data)) + 1))
        self._numbers = [block.rows.weights for block in blocks]
        self._shared = jax.device_put(
            [b._replace(rows=b.rows._replace(weights=None)) for b in blocks]
        )
        self.parametric = isinstance(draw(0), Dataset)
        self._sample = self._rows_of(draw, 0)
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(self._sample))
        self._lanes = int(np.clip(MAX_OWN_BYTES / size, 1, runner.feed.lanes))

    def _rows_of(self, draw: Draw, replicate: int) -> list[Rows]:
        drawn = draw(replicate)
        if isinstance(drawn, Dataset):
            return [block.rows for block in _blocks(self.runner, drawn.take(slice(None)))]
        weights = np.append(0.0, drawn)
        return [Rows(None, weights[numbers]) for numbers in self._numbers]

    def _run_rung(
        self, rung: plan.Rung, outcomes: Outcome, queue: np.ndarray, draw: Draw, limits: Limits
    ) -> None:
        runner, lanes, interrupted = self.runner, self._lanes, threading.Event()
        steps = np.clip(
            SEGMENT_SECONDS / runner.work.seconds(rung.precision, lanes), 1, MAX_SEGMENT
        )
        queues = np.array_split(queue, min(runner.machine.workers, -(-len(queue) // lanes)))

        def work(worker: int) -> None:
            waiting = queues[worker].tolist()
            _, _, occupant, state, *_ = Pool.of(runner.algorithm, outcomes, queues[worker], lanes)
            own = jax.tree.map(lambda a: np.repeat(a[None], lanes, axis=0), self._sample)
            while (waiting or (occupant >= 0).any()) and not interrupted.is_set():
                for lane in np.flatnonzero(occupant < 0)[: len(waiting)]:
                    occupant[lane] = i = waiting.pop()
                    assign(state.outcome, lane, tree_take(outcomes, i))
                    assign(own, lane, self._rows_of(draw, i))
                    state.outcome.status[lane], state.fresh[lane] = Status.RUNNING.code, True
                keep = np.int32(lanes // 2 if waiting else 0)
                arguments = state, self._shared, own, limits, np.int32(steps), keep, rung.precision
                moved = _segment(
                    runner.model, runner.algorithm, *arguments, quick=runner.data.small
                )
                state, live = jax.tree.map(np.array, moved), occupant >= 0
                assign(outcomes, occupant[live], tree_take(state.outcome, live))
                occupant[state.outcome.status != Status.RUNNING.code] = -1
                self.monitor(Steps.join([]), outcomes)

        try:
            in_parallel(work, len(queues))
        finally:
            interrupted.set()

    def run(self, params: Params, draw: Draw, tol: float, max_iter: int) -> Outcome:
        """Each of a batch of starts on its own draw, in the first precision that is safe."""
        outcomes, queue = not_started(params), np.arange(n_rows(params))
        for rung in self.runner.ladder:
            if len(queue):
                limits = Limits(float(tol), max_iter, rung.precision.eps, rung.max_error)
                self._run_rung(rung, outcomes, queue, draw, Limits(*map(np.asarray, limits)))
            queue = queue[outcomes.status[queue] == Status.IMPRECISE.code]
        return outcomes

    @property
    def rough(self) -> bool:
        """Whether runs may end in float32."""
        return self.runner.ladder[0].precision.dtype != "float64"

    def run_on_original(self, params: Params, tol: float, max_iter: int) -> Outcome:
        """Each of a batch of starts on the data as they are, by the replicates' own program."""
        data = self.runner.data
        weights = np.ones(len(data)) if data.weights is None else data.weights
        return self.run(params, lambda _: data if self.parametric else weights, tol, max_iter)

    def evaluate(self, params: Params) -> np.ndarray:
        """The objective of the data as they are, in float64, at each of a batch of parameters."""
        outcomes = (
            self.runner.evaluate(params) if self.rough else self.run_on_original(params, 0, 0)
        )
        return outcomes.objective
