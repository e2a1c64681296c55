"""`fit` with `OnlineEM`: steps on minibatches, then a pass over all rows that checks the result."""

import copy
import dataclasses
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxem.algorithms import Algorithm, Verdict, plain_algorithm
from jaxem.algorithms.em import AscentState
from jaxem.algorithms.online import OnlineEM
from jaxem.core.bound import Bound
from jaxem.core.data import Dataset
from jaxem.core.model import Model, Params
from jaxem.core.numerics import tree_take
from jaxem.engine import devices as hardware
from jaxem.engine import identity, plan
from jaxem.engine.batches import BatchFeed, BatchStepper, Draws, least_rows, without_rows
from jaxem.engine.loop import DEFAULT_MAX_ITER, Outcome, State, Status
from jaxem.engine.pool import Steps, assign
from jaxem.engine.programs import Log
from jaxem.engine.runner import Report, Runner, not_started, silent
from jaxem.engine.scoring import Scorer
from jaxem.engine.starts import Starts
from jaxem.engine.stepper import Stepper

# The nats to leave for each row, by default. Minibatches alone are never asked for less.
ROW_TOL = 5e-4
# By default, data of fewer batches than this are fitted whole, which is then as fast.
MIN_BATCHES = 8
# Minibatches give way to full passes once they have cost as much as this many, and seen every row.
MAX_PASSES = 24
SEED_ROWS = 4096


class _BatchRunner(Runner):
    """A runner planned for one batch, with the next one at each pass."""

    stepper_type = BatchStepper

    def __init__(self, whole: "OnlineRunner", model: Model, draws: Draws, restarts: int) -> None:
        batch, self.whole, first = draws[0], whole, whole.ladder[0].precision
        super().__init__(model, batch, whole.algorithm, restarts, None, whole.devices)
        self.ladder, self.checkpoint, self.used = whole.ladder, whole.checkpoint, whole.used
        lanes = self._lanes(first, restarts)
        self.feed = BatchFeed(self.work, self.devices, lanes, first.anchored, False)
        self.feed.draws = draws

    def _run_rung(self, rung: plan.Rung, *arguments: Any) -> None:  # type: ignore[override]
        data, size = self.whole.data, len(self.data)
        steps = self.whole.batching.settings.steps(
            self.model, rung.precision.anchored, data.total_weight
        )
        # A row of a batch stands for many, and so do the rows that it is drawn from.
        scales = {"row": np.float64(data.total_weight / size), "population": np.float64(len(data))}
        self.algorithm = steps.replace(scales=steps.scales._replace(**scales))
        super()._run_rung(rung, *arguments)


class _Audit(Algorithm):
    """What one step of full-batch EM would gain."""

    def init(self, params: Params) -> AscentState:
        return AscentState(params, jnp.zeros(()))

    def step(self, state: AscentState, bound: Bound) -> tuple[AscentState, Verdict]:
        gain = bound.gain(plain_algorithm(bound.model).maximize(bound))
        # A component without rows has been waiting for some, and a full step may put it to use.
        sizes = bound.model.sizes(bound.stats)
        idle = False if sizes is None else (sizes == 0).any()
        return state, Verdict(jnp.array(True), jnp.where(idle, jnp.inf, gain))


class _AuditStepper(Stepper):
    """Takes one verdict as enough, as the minibatches have given another."""

    def segment(self, state: State, step_seconds: float, keep: int) -> tuple[State, Log]:
        state, log = super().segment(state, step_seconds, keep)
        passed = (state.outcome.status == Status.MAX_ITER.code) & (state.calm > 0)
        status = np.where(passed, np.int32(Status.CONVERGED.code), state.outcome.status)
        return state._replace(outcome=state.outcome._replace(status=status)), log


class Batching(NamedTuple):
    """The `OnlineEM` of one call of `fit`, checked."""

    settings: OnlineEM
    words: np.ndarray
    machine: plan.Machine
    loose: bool
    """Whether the caller gave no `tol`, so that it is `ROW_TOL` wherever minibatches are used."""

    @classmethod
    def of(cls, settings: OnlineEM, starts: Starts, devices: tuple, loose: bool) -> Self:
        """Refuse what minibatches cannot do."""
        settings.check(starts.model)
        if hardware.span_hosts(devices):
            raise ValueError(
                "OnlineEM runs on one host; leave it out, or pass devices=jax.local_devices()."
            )
        return cls(settings, starts.words, plan.machine_for(devices[0]), loose)

    def digest(self, model: Model, data: Dataset) -> str:
        """For a checkpoint."""
        steps = self.settings.steps(model.online(), True, data.total_weight)
        traced = identity.of_step(model.online(), steps, data)
        return f"{self.settings.batch_size} {self.loose} {traced}"

    def runner(self, model: Model, data: Dataset, *arguments: Any) -> Runner:
        """In place of `Runner`: an `OnlineRunner`, unless the data are too few to cut up."""
        size = self.settings.batch_rows(model.online(), least_rows(self.machine))
        if len(data) <= size * (1 if self.settings.batch_size else MIN_BATCHES):
            return Runner(model, data, *arguments)
        return OnlineRunner(self, Draws(data, size, self.words), model, data, *arguments)


class OnlineRunner(Runner):
    """Goes as far as it can on minibatches, and the rest of the way by `algorithm`."""

    def __init__(self, batching: Batching, draws: Draws, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.batching, self._rough = batching, ROW_TOL * self.data.total_weight
        self._batches = _BatchRunner(self, self.model.online(), draws, self._planned)

    @property
    def seed_data(self) -> Dataset:
        data, stride = self.data, len(self.data) // SEED_ROWS
        if not self.model.row_leaves or stride < 2:
            return data
        # A start that gives each row parameters of its own would go through them all many times.
        some = data.keep(np.random.default_rng(0).random(len(data)) < 1 / stride)
        weights = some.take(slice(None)).weights
        return dataclasses.replace(some, weights=weights * (data.total_weight / weights.sum()))

    def method(self, tol: float) -> tuple[str, float]:
        return self.batching.settings.name, max(tol, self._rough * self.batching.loose)

    def _budget(self, batches: _BatchRunner) -> int:
        first = self.ladder[0].precision
        affordable = MAX_PASSES * self.work.seconds(first, 1) / batches.work.seconds(first, 1)
        return int(min(max(affordable, len(self.data) / len(batches.data)), DEFAULT_MAX_ITER / 2))

    def _on_batches(
        self, outcomes: Outcome, queue: np.ndarray, tol: float, max_iter: int, report: Report
    ) -> None:
        batches, first = self._batches, outcomes.n_iter.copy()
        # Unlike a pass, a batch is not seen again, so its step counts as soon as it is taken.
        params = jax.tree.map(np.copy, without_rows(batches.model, outcomes.params))
        own = jax.tree.map(np.copy, outcomes._replace(params=None))._replace(params=params)
        own.n_iter[queue] += 1
        limit = min(max_iter, first[queue].max() + self._budget(batches)) if tol else max_iter

        def shifted(steps: Steps, now: Outcome) -> None:
            report(steps._replace(n_iter=steps.n_iter - 1), now)

        batches.run(own, queue, tol, limit, shifted, finish=False)
        # One that has failed goes back to its start, which full passes may yet make good.
        for i in queue[own.status[queue] != Status.NON_FINITE.code]:
            params = tree_take(own.params, i)
            if self.model.row_leaves:
                posterior = Scorer(batches.model, params, None)("posterior", self.data)
                params = self.model.with_rows(params, posterior, self.data)
            assign((outcomes.params, outcomes.n_iter), i, (params, own.n_iter[i]))
        rows = (own.n_passes - outcomes.n_passes)[queue].astype(float) * len(batches.data)
        outcomes.n_passes[queue] += np.ceil(rows / len(self.data)).astype(np.int32)
        outcomes.status[queue] = own.status[queue]

    def _audit(self, params: Params, tol: float) -> Outcome:
        """As `evaluate`, with the status CONVERGED where a full step would gain under `tol`."""
        auditor, outcomes = copy.copy(self), not_started(params)
        auditor.ladder = plan.exact_ladder(self.ladder)
        auditor.algorithm, auditor.stepper_type = _Audit(), _AuditStepper
        outcomes.n_iter[:] = 1
        Runner.run(auditor, outcomes, np.arange(len(outcomes.status)), tol, 1)
        return outcomes

    def run(
        self,
        outcomes: Outcome,
        queue: np.ndarray,
        tol: float,
        max_iter: int,
        report: Report = silent,
        finish: bool = True,
    ) -> None:
        tol, rough = self.method(tol)[1], self._rough
        if len(queue) and (outcomes.n_iter[queue] < max_iter).all():
            self._on_batches(outcomes, queue, tol and max(tol, rough) / 2, max_iter, report)
            spent = outcomes.n_iter[queue] >= max_iter
            ready = spent | (outcomes.status[queue] == Status.CONVERGED.code) & (tol >= rough)
            if len(done := queue[ready]):
                params = tree_take(outcomes.params, done)
                exact = self.evaluate(params) if spent.all() else self._audit(params, tol)
                n_iter, n_passes = outcomes.n_iter[done], outcomes.n_passes[done] + exact.n_passes
                settled = outcomes.status[done] == Status.CONVERGED.code
                exact.status[~settled & (exact.status == Status.CONVERGED.code)] = (
                    Status.MAX_ITER.code
                )
                assign(outcomes, done, exact._replace(n_iter=n_iter, n_passes=n_passes))
            queue = queue[~spent & ~(ready & (outcomes.status[queue] == Status.CONVERGED.code))]
        super().run(outcomes, queue, tol, max_iter, report, finish)
