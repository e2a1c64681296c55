"""The search for the best optimum: race varied starts, then refine the leaders by moves.

Work is counted in passes and priced from shapes, never by a clock, so a search is repeatable.
Its "seconds" are those of one worker in the plan.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import ClassVar

import numpy as np

from jaxem.core import checks
from jaxem.core.chunks import n_rows, round_up
from jaxem.core.data import Dataset
from jaxem.core.model import Model
from jaxem.core.numerics import tree_take
from jaxem.core.samples import Sample
from jaxem.engine import hosts, rounds
from jaxem.engine.field import Field
from jaxem.engine.loop import Status
from jaxem.engine.plan import Machine
from jaxem.engine.starts import Starts
from jaxem.engine.summary import Searched
from jaxem.engine.workload import Workload

# The runs in a round. Fewer, where it would take longer than both this time and this many passes
# over all rows.
MAX_ROUND, MIN_ROUND, ROUND_SECONDS, ROUND_PASSES = 64, 4, 0.25, 48
# The runs of a round that are taken to their end, and the optima that moves start from.
WINNERS, LEADERS = 2, 16
# This many rounds without a better optimum end a search. A long one counts once for each time.
PATIENCE, PATIENCE_SECONDS = 3, 0.08
# One is enough where this share of the starts led to the best value; these, where only one did.
EASY, LONE_PATIENCE = 3 / 4, 16
# An optimum counts as better when it gains this many nats a row.
WORTHWHILE = 1e-4
# Making a start or a move costs about this many passes.
START_PASSES = 16
# A search that keeps gaining ends after this much work, or this many times its first round's.
MAX_SECONDS, MAX_ROUNDS_OF_WORK = 4.0, 4
# A sample has this many rows, or more for many components or parameters, up to a limit for each.
SAMPLE_ROWS, SAMPLE_ROWS_PER_COMPONENT, SAMPLE_ROWS_PER_PARAMETER = 8192, (256, 1024), 2
# A sample earns its compile when the data are this many times as large.
MIN_REDUCTION = 4
# The most leaders that go on from a sample to all rows, and the steps after which they are judged.
FINALISTS, FINAL_STEPS = 4, 8

OpenField = Callable[[Dataset, int], Field]
"""A field on the data or a sample of them, planned for so many runs at a time."""


def _worthwhile(field: Field) -> float:
    """The least gain in score that is worth another round, or another finalist."""
    data = field.runner.data
    return max(field.same, WORTHWHILE * field.nat * data.total_weight / data.row_weight)


@dataclasses.dataclass(frozen=True)
class Search:
    """Reach the best optimum soonest: the default for `restarts`.

    Varied starts race on shared passes, on a sample if the data are large. The leaders are then
    refined by moves, until several rounds have found nothing better.

    Args:
        effort: scales the number of starts, the patience and the limit on work.
    """

    effort: float = 1.0

    most_rounds: ClassVar[float] = math.inf

    def __post_init__(self) -> None:
        checks.real_number("effort", self.effort, above=True)

    def width(self, model: Model, data: Dataset, machine: Machine, share: float = 1.0) -> int:
        """How many starts to try on `data`, which are this `share` of all rows."""
        if (usual := model.default_restarts(data)) is None:
            price = Workload(model, data, machine).step_seconds
            passes = max(ROUND_SECONDS / price, ROUND_PASSES / share)
            affordable = passes / (START_PASSES + rounds.FIRST_STEPS)
            usual = round_up(np.clip(affordable, MIN_ROUND, MAX_ROUND) + 1) // 2
        return math.ceil(usual * self.effort)

    def run(
        self, open_field: OpenField, starts: Starts, data: Dataset, machine: Machine, shared: bool
    ) -> tuple[Field, Searched]:
        """The runs on all of `data`, and what was tried. `shared` is for a fit across hosts."""
        rows = self._sample(starts.model, data) or data
        share = rows.total_rows / data.total_rows
        count = max(self.width(starts.model, rows, machine, share), starts.n_given)
        field = open_field(rows, count)
        refines = starts.model.default_restarts(rows) is None
        entrants = rounds.enter_starts(field, starts, count, refines)
        rounds.race(field, entrants, self._scaled(WINNERS))
        if refines:
            self._refine(field, starts, min(count, MAX_ROUND))
        moves = len(field) - count
        if rows is not data:
            entries = self._finalists(field)
            # Hosts whose arithmetic differs must still go on with the same runs.
            params, names, roots = hosts.gather(lambda: entries)[0] if shared else entries
            field = open_field(data, n_rows(params))
            rounds.race(field, field.enter(params, names, roots), 1, FINAL_STEPS)
        hits = len(field.support(int(field.scores.argmax())))
        return field, Searched(count, moves, 0 if rows is data else len(rows), hits)

    def _scaled(self, count: int) -> int:
        return math.ceil(count * self.effort)

    def _sample(self, model: Model, data: Dataset) -> Sample | None:
        """The rows to search on, where that should not be all."""
        size = SAMPLE_ROWS_PER_PARAMETER * model.param_size
        size = np.clip(size, *np.multiply(SAMPLE_ROWS_PER_COMPONENT, model.k))
        size = round_up(max(size, SAMPLE_ROWS) * max(self.effort, 1) ** 0.5)
        rows = model.subsample(data.whole, size) if data.total_rows > MIN_REDUCTION * size else None
        return rows and Sample.of(rows, data)

    def _refine(self, field: Field, starts: Starts, count: int) -> None:
        """Rounds of moves, for as long as they keep finding better optima."""
        price = field.runner.work.step_seconds / self.effort

        def spent() -> float:
            return (field.outcomes.n_passes.sum() + START_PASSES * len(field)) * price

        limit = max(MAX_SECONDS, MAX_ROUNDS_OF_WORK * spent())
        best, done, done_then, work_then = -np.inf, 0, 0, 0.0
        while (work := spent()) < limit and done < self.most_rounds:
            leaders = field.leaders(field.having(Status.CONVERGED), LEADERS)
            if len(leaders) == 0 or field.scores[leaders[0]] < field.scores.max() - field.same:
                return  # The best run has met `max_iter` or failed, which moves would only hide.
            if field.scores[leaders[0]] > best + _worthwhile(field) / self.effort:
                best, done_then, work_then = field.scores[leaders[0]], done, work
            idle, hits = done - done_then, len(field.support(leaders[0]))
            patience = 1 if hits >= EASY * count else PATIENCE if hits > 1 else LONE_PATIENCE
            tired = idle >= self._scaled(patience) or work - work_then > patience * PATIENCE_SECONDS
            # The longer gains took to come, the longer the wait for another.
            if tired and idle > done_then // 2:
                return
            rounds.race(field, rounds.enter_moves(field, starts, leaders, count), WINNERS)
            done += 1

    def _finalists(self, field: Field) -> tuple:
        """The parameters, names and roots of the leaders that sampling error cannot tell apart."""
        leaders = field.leaders(np.arange(len(field)), self._scaled(FINALISTS), _worthwhile(field))
        error = field.nat * math.sqrt(len(field.runner.data))
        leaders = leaders[field.scores[leaders] >= field.scores.max() - error]
        leaders = leaders if len(leaders) else np.zeros(1, int)
        params = tree_take(field.outcomes.params, leaders)
        return params, field.names[leaders], [field.support(run) for run in leaders]
