"""Restarts taken to their end on one data set, each in the fastest precision that is safe."""

import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxem.algorithms import Algorithm
from jaxem.core.chunks import n_rows, round_up
from jaxem.core.data import Dataset
from jaxem.core.model import Model, Params
from jaxem.core.numerics import Precision
from jaxem.engine import plan
from jaxem.engine.checkpoint import Checkpoint
from jaxem.engine.devices import Device, in_parallel, local, span_hosts
from jaxem.engine.feed import Feed
from jaxem.engine.loop import Limits, Outcome, Status
from jaxem.engine.pool import Pool, Steps, assign
from jaxem.engine.stepper import Stepper
from jaxem.engine.workload import Workload

# A batch may be this much work without a second thought, to spare a compile for a smaller one.
FREE_BATCH_SECONDS = 1e-3
# A step's many small operations cost little more for this many restarts than for one.
TINY_LANES = 8
# A race thins out from many runs to a few. If a batch of this many is so short, it serves for all.
RACING_LANES, RACING_SECONDS = 4, 1e-2

Report = Callable[[Steps, Outcome], None]
"""Told after each segment what steps were taken, and where all restarts have got to."""


def not_started(params: Params) -> Outcome:
    """The outcomes of restarts that are about to start from `params`."""
    count = n_rows(params)
    return Outcome(
        jax.tree.map(lambda leaf: np.array(leaf, np.float64), params),
        *np.full((2, count), np.nan),
        *np.zeros((3, count), np.int32),
    )


def silent(*_: Any) -> None:
    """A `Report` that nobody hears."""


class Runner:
    """A bound model with its data on the device, planned for about `restarts` restarts.

    `racing` says that ever fewer of them will be taken on, as in a `Search`.
    """

    stepper_type: type[Stepper] = Stepper

    def __init__(
        self,
        model: Model,
        data: Dataset,
        algorithm: Algorithm,
        restarts: int,
        dtype: str | None = None,
        devices: tuple[Device, ...] | None = None,
        checkpoint: Checkpoint | None = None,
        racing: bool = False,
    ) -> None:
        self.model, self.data, self.algorithm = model, data, algorithm
        self.devices, self.checkpoint = devices or (jax.local_devices()[0],), checkpoint
        self.used: set[Device] = set()
        """The devices that have had work."""
        self.machine = plan.machine_for(local(self.devices)[0])
        self.work = Workload(model, data, self.machine)
        dtype = dtype or model.default_dtype
        self.ladder = plan.choose_ladder(
            self.machine, self.work.cost, self.work.rows, restarts, dtype
        )
        first, self._planned = self.ladder[0].precision, restarts
        short = self.work.seconds(first, RACING_LANES) < RACING_SECONDS
        self._steady = racing and short and self.machine.is_host and not span_hosts(self.devices)
        """Whether batches keep one size, and each worker takes its own, so one program serves."""
        lanes = self._lanes(first, restarts)
        # Workers that share out rows wait for each other's M step. Where that is heavy and restarts
        # gain nothing from each other, each worker takes restarts of its own.
        workers = max(self.machine.workers, len(self.devices))
        apart = self._steady or (lanes == 1 and restarts >= workers and not model.light)
        self.feed = Feed(self.work, self.devices, lanes, first.anchored, apart)

    @property
    def seed_data(self) -> Dataset:
        """The rows that starts are drawn from."""
        return self.data.whole

    def method(self, tol: float) -> tuple[str, float]:
        """The name of the algorithm, and the tolerance that it keeps when it is asked for `tol`."""
        return self.algorithm.name, tol

    def _lanes(self, precision: Precision, count: int) -> int:
        def choose(count: int) -> int:
            cost = self.work.cost(precision.anchored)
            return plan.choose_lanes(self.machine, cost, count, 8 * self.model.param_size)

        usual, lane_seconds = choose(self._planned), self.work.seconds(precision, 1)
        if self.machine.is_host and TINY_LANES * lane_seconds < FREE_BATCH_SECONDS:
            usual = max(usual, min(TINY_LANES, self._planned))
        if self.work.seconds(precision, usual) < FREE_BATCH_SECONDS:
            return usual
        if self._steady:
            return min(usual, RACING_LANES)
        return usual if count >= usual else min(usual, choose(round_up(count)))

    def _run_rung(
        self,
        rung: plan.Rung,
        outcomes: Outcome,
        queue: np.ndarray,
        tol: float,
        max_iter: int,
        report: Report,
    ) -> None:
        precision = rung.precision
        limits = Limits(*map(np.asarray, (float(tol), max_iter, precision.eps, rung.max_error)))
        lanes = self._lanes(precision, len(queue))
        self.feed.make_room(lanes, precision)
        teams = [self.feed.homes[0], *self.feed.spare][: -(-len(queue) // lanes)]
        parts = np.array_split(queue, len(teams))
        pools = [Pool.of(self.algorithm, outcomes, part, lanes) for part in parts]
        history: list[list[Steps]] = [[] for _ in pools]
        if self.checkpoint is not None:
            saved = self.checkpoint.next_stage(pools, outcomes)
            pools, history = [one.pool for one in saved], [[one.steps] for one in saved]
            for one in saved:
                assign(outcomes, one.pool.restarts, one.outcomes)
                report(one.steps, outcomes)
        workers = len(self.feed.devices) if len(self.feed.devices) > 1 else len(self.feed.homes)
        seconds = self.work.seconds(precision, lanes) / lanes / workers
        self.used |= {*teams, *self.feed.devices}
        interrupted = threading.Event()

        def work(number: int) -> None:
            feed, pool = self.feed.on(teams[number % len(teams)]), pools[number]
            stepper = self.stepper_type(self.model, self.algorithm, feed, precision, limits)
            while not (pool.finished or interrupted.is_set()):
                pool, steps = pool.segment(stepper, outcomes, seconds)
                report(steps, outcomes)
                if self.checkpoint is not None:
                    history[number].append(steps)
                    self.checkpoint.offer(number, pool, outcomes, history[number])

        try:
            if len(self.feed.devices) > 1:  # One exchange at a time, in the same order everywhere.
                list(map(work, range(len(pools))))
            else:
                in_parallel(work, len(pools))
        finally:
            interrupted.set()

    def warm_up(self) -> None:
        """Compile the first precision's loop, by a pass at parameters that are all NaN."""
        if self.feed.in_one_block and self.checkpoint is None:
            blank = jax.tree.map(lambda leaf: leaf[None], self.model.blank())
            self._run_rung(self.ladder[0], not_started(blank), np.arange(1), 0.0, 0, silent)

    def run(
        self,
        outcomes: Outcome,
        queue: np.ndarray,
        tol: float,
        max_iter: int,
        report: Report = silent,
        finish: bool = True,
    ) -> None:
        """Take the restarts in `queue` on, in place, until they stop or have had `max_iter` steps.

        With `finish`, float32 only brings a restart near its maximum, and every score is float64's.
        """
        coarse = np.zeros(len(outcomes.status), bool)
        for rung, following in zip(self.ladder, [*self.ladder[1:], None], strict=True):
            if len(queue) == 0:
                break
            self._run_rung(rung, outcomes, queue, tol, max_iter, report)
            coarse[queue] = rung.precision.dtype != "float64"
            onward = outcomes.status[queue] == Status.IMPRECISE.code
            if finish and following and following.precision.eps < rung.precision.eps:
                onward |= outcomes.status[queue] == Status.CONVERGED.code
            queue = queue[onward]
        if finish and coarse.any():
            exact = self.evaluate(jax.tree.map(lambda leaf: leaf[coarse], outcomes.params))
            outcomes.objective[coarse] = exact.objective
            outcomes.log_likelihood[coarse] = exact.log_likelihood
            outcomes.n_passes[coarse] += exact.n_passes

    def evaluate(self, params: Params) -> Outcome:
        """The objective at each of a batch of parameters, in float64."""
        outcomes = not_started(params)
        queue = np.arange(n_rows(params))
        for rung in plan.exact_ladder(self.ladder):
            if len(queue):
                self._run_rung(rung, outcomes, queue, 0.0, 0, silent)
            queue = queue[outcomes.status[queue] == Status.IMPRECISE.code]
        return outcomes
