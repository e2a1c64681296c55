"""The runs of one fit on one set of rows: entered, taken forward and ranked."""

import jax
import numpy as np

from jaxem.core.chunks import n_rows
from jaxem.core.model import Params
from jaxem.core.numerics import tree_take
from jaxem.engine.loop import Status
from jaxem.engine.ranking import SAME_SCORE, alike, nat_at, rank
from jaxem.engine.runner import Report, Runner, not_started


class Field:
    """Runs, which are only ever added to, so that a run's number stays the same."""

    def __init__(
        self, runner: Runner, tol: float, max_iter: int, report: Report, finish: bool = True
    ) -> None:
        self.runner, self.tol, self.max_iter = runner, tol, max_iter
        self.report, self.finish = report, finish
        """Without `finish`, as on a sample, a run may end in float32."""
        self.outcomes = not_started(jax.tree.map(lambda a: a[None][:0], runner.model.blank()))
        self.scores, self.causes = np.empty(0), np.empty((0, runner.model.k), object)
        self.names = np.empty(0, object)
        """How each run started."""
        self.roots: list[frozenset[int]] = []
        """The independent starts that led to each run."""

    def __len__(self) -> int:
        return len(self.scores)

    def enter(
        self, params: Params, names: np.ndarray, roots: list[frozenset[int]] | None = None
    ) -> np.ndarray:
        """Add runs that start from `params`, and return their numbers."""
        count = n_rows(params)
        numbers = len(self) + np.arange(count)
        causes = np.full((count, self.causes.shape[1]), "", object)
        self.outcomes, self.scores, self.causes, self.names = jax.tree.map(
            lambda old, new: np.concatenate([old, new]),
            (self.outcomes, self.scores, self.causes, self.names),
            (not_started(params), np.full(count, -np.inf), causes, names),
        )
        self.roots += roots or [frozenset([number]) for number in numbers.tolist()]
        return numbers

    def run(self, queue: np.ndarray, steps: int | None = None) -> None:
        """Take runs to their end, or until they have had `steps` in all, and score them."""
        limit = self.max_iter if steps is None else min(steps, self.max_iter)
        self.runner.run(self.outcomes, queue, self.tol, limit, self.report, self.finish)
        self.scores[queue], self.causes[queue] = rank(self.runner, tree_take(self.outcomes, queue))
        paused = (self.outcomes.status[queue] == Status.MAX_ITER.code) & (limit < self.max_iter)
        self.outcomes.status[queue[paused]] = Status.DROPPED.code

    def having(self, status: Status) -> np.ndarray:
        """The numbers of the runs that stopped for this reason."""
        return np.flatnonzero(self.outcomes.status == status.code)

    @property
    def nat(self) -> float:
        """How much of a score is one nat."""
        data = self.runner.data
        return nat_at(self.runner.model, self.scores.max(), data.total_weight, data.row_weight)

    @property
    def same(self) -> float:
        """The difference of scores within which two runs have reached the same value."""
        return SAME_SCORE * self.nat

    def leaders(self, among: np.ndarray, count: int, apart: float = 0.0) -> np.ndarray:
        """The best `count` of some runs, best first, with different scores at least `apart`."""
        order = among[np.argsort(-self.scores[among], stable=True)]
        order = order[np.isfinite(self.scores[order])]
        chosen, apart = order[:1].tolist(), max(apart, self.same)
        while 0 < len(chosen) < count:
            order = order[self.scores[order] < self.scores[chosen[-1]] - apart]
            if len(order) == 0:
                break
            chosen.append(order[0])
        return np.array(chosen, int)

    def support(self, run: int) -> frozenset[int]:
        """The independent starts that led to the value of one run."""
        others = np.flatnonzero(alike(self.scores, self.scores[run], self.nat))
        return self.roots[run].union(*(self.roots[i] for i in others))
