"""`optima`: every distinct point that a fit's restarts lead to, and how often."""

import dataclasses
import textwrap
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import betaincinv

from jaxem.algorithms import plain_algorithm
from jaxem.core import text
from jaxem.core.numerics import double_precision
from jaxem.engine import loop
from jaxem.engine.monitor import Traces
from jaxem.engine.results import Fit, Restarts
from jaxem.engine.runner import Runner
from jaxem.study.diagnosis import Diagnosis, Kind
from jaxem.study.grouping import group
from jaxem.study.setting import POLISH, Setting

CONFIDENCE = 0.95
TABLE_ROWS = 20
# By default polishing may take about this much work, within these limits on a restart's steps.
POLISH_SECONDS, POLISH_STEPS = 60.0, (500, 10 * loop.DEFAULT_MAX_ITER)


def share_interval(hits: int, trials: int) -> tuple[float, float]:
    """Clopper and Pearson's interval, which holds its level however rare the hits."""
    tail = (1 - CONFIDENCE) / 2
    low = betaincinv(hits, trials - hits + 1, tail) if hits else 0.0
    return float(low), float(betaincinv(hits + 1, trials - hits, 1 - tail) if hits < trials else 1)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Optimum:
    """One point that restarts lead to."""

    report: Diagnosis
    restarts: np.ndarray
    """The numbers of the restarts that lead here."""
    hits_by_start: dict[str, int]
    share: float | None
    """The share of restarts that lead here, which estimates its basin's; None after a search."""
    interval: tuple[float, float] | None
    """A 95% interval for the basin's share."""

    fit = property(lambda self: self.report.fit, doc="The best of those restarts, polished.")
    kind = property(lambda self: self.report.kind)
    log_likelihood = property(lambda self: self.fit.log_likelihood)
    objective = property(lambda self: self.fit.objective)
    hits = property(lambda self: len(self.restarts))

    def __repr__(self) -> str:
        share = "" if self.share is None else f" ({self.share:.1%})"
        hits = text.counted(self.hits, "hit")
        return f"Optimum({self.kind}, log-likelihood {self.log_likelihood:.3f}, {hits}{share})"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Census(Sequence[Optimum]):
    """The optima, best first by `fit.score`, so that none leads by what it gains from collapse."""

    optima: tuple[Optimum, ...]
    restarts: Restarts
    """Every restart, polished."""

    def __len__(self) -> int:
        return len(self.optima)

    def __getitem__(self, index: Any) -> Any:
        return self.optima[index]

    @property
    def chance_of_new(self) -> float | None:
        """The chance that another restart finds another optimum; None after a search.

        It is Good and Turing's estimate: the share of restarts that are alone in theirs.
        """
        alone = sum(one.hits == 1 for one in self)
        return None if self.restarts.searched else alone / len(self.restarts)

    @property
    def notes(self) -> list[str]:
        """What the table does not say, and what could not be judged."""
        count, kinds = len(self.restarts), Counter(one.kind for one in self)
        if (chance := self.chance_of_new) is None:
            found = [
                "These are the runs of a search, which favours its leaders, so hits do not measure "
                "basins. For shares, fit with a number of restarts, such as restarts=1000."
            ]
        else:
            most = share_interval(round(chance * count), count)[1]
            found = [
                f"Another restart would find something new with a chance of about {chance:.1%} "
                f"(up to {most:.1%})."
            ]
        if why := self.restarts.bound_model.no_curvature:
            found.append(f"EM stops at each, but a maximum cannot be told from a saddle. {why}")
        if kinds[Kind.COLLAPSED]:
            found.append("A collapsed optimum is ranked without what it gains by collapsing.")
        if failed := count - sum(one.hits for one in self):
            found.append(f"Not listed: {text.counted(failed, 'restart')} with no finite objective.")
        if moving := int((~self.restarts.converged & np.isfinite(self.restarts.score)).sum()):
            found.append(
                f"{text.counted(moving, 'restart')} did not settle, so one optimum may be listed "
                "more than once; raise max_iter."
            )
        return found

    def records(self) -> list[dict[str, Any]]:
        """The table, as a dict for each optimum."""
        starts = list(dict.fromkeys(self.restarts.start))

        def record(one: Optimum) -> dict[str, Any]:
            names = "log_likelihood", "objective", "kind", "hits"
            row = {name: getattr(one, name) for name in names} | {"kind": str(one.kind)}
            if one.interval is not None:
                row |= {"share": one.share, "low": one.interval[0], "high": one.interval[1]}
            by_start = {f"hits_{name}": one.hits_by_start.get(name, 0) for name in starts}
            return row | {"rate": one.report.rate} | by_start

        return list(map(record, self))

    def to_frame(self) -> Any:
        """The table, as a pandas data frame."""
        import pandas as pd

        return pd.DataFrame(self.records())

    def __repr__(self) -> str:
        restarts, starts = self.restarts, list(dict.fromkeys(self.restarts.start))
        plain = all(one.objective == one.log_likelihood for one in self)
        plain &= not restarts.bound_model.headline(restarts.best)

        def cells(number: int, one: Optimum) -> dict[str, Any]:
            row = {"": number, "log-likelihood" if plain else "objective": f"{one.objective:.8g}"}
            row |= {"kind": one.kind, "hits": one.hits}
            if one.interval is not None:
                low, high = one.interval
                row |= {"share": f"{one.share:.1%}", "95% interval": f"{low:.1%} - {high:.1%}"}
            return row | {name: one.hits_by_start.get(name, 0) for name in starts if starts[1:]}

        rows = [cells(*pair) for pair in enumerate(self)]
        kinds = ", ".join(f"{n:,} {kind}" for kind, n in Counter(one.kind for one in self).items())
        runs = text.counted(len(restarts), "run" if restarts.searched else "restart")
        found = text.counted(len(self), "optimum", "optima")
        lines = [
            f"{restarts.model.name}: {found} ({kinds or 'none'}) from {runs}",
            text.table(list(rows[0]), (list(row.values()) for row in rows), TABLE_ROWS)
            if rows
            else "",
            *(textwrap.fill(note, text.WIDTH) for note in self.notes),
        ]
        return "\n".join(filter(None, lines))


def _continued(before: Restarts, after: Restarts) -> Restarts:
    """The polished restarts, with the steps that led up to the polishing."""
    parts = [(before.traces.of(i)[:-1], after.traces.of(i)) for i in range(len(after))]
    n_iter, n_passes = before.n_iter + after.n_iter, before.n_passes + after.n_passes
    traces = Traces(np.concatenate(list(map(np.concatenate, parts))), np.cumsum([0, *n_iter + 1]))
    outcomes = after.outcomes._replace(n_iter=n_iter, n_passes=n_passes)
    return dataclasses.replace(after, outcomes=outcomes, traces=traces, search=before.search)


def _at_default_tolerance(setting: Setting, progress: bool | None) -> Restarts:
    """The restarts as the default limits would have left them, where they can be run again.

    Acceleration that is stopped and taken up anew goes another way, and now and then it ends at
    another optimum. Plain EM would be handed over to it at a point that depends on the tolerance.
    """
    restarts, model, data = setting.fit.restarts, setting.model, setting.data
    algorithms = loop.choose_algorithm(model, None, model.blank()), plain_algorithm(model)
    algorithm = {one.name: one for one in algorithms}.get(restarts.facts.algorithm)
    cut = (restarts.status == loop.Status.MAX_ITER) & (restarts.n_iter < loop.DEFAULT_MAX_ITER)
    as_default = restarts.facts.tol == setting.tol and not cut.any()
    if as_default or restarts.searched or restarts.starts is None or algorithm is None:
        return restarts
    data = model.condense(data)
    runner, numbers = Runner(model, data, algorithm, len(restarts)), np.arange(len(restarts))
    first = restarts.starts.draw(data, numbers, runner.machine.workers, runner.feed.homes[0])
    return setting.run(first, restarts.start, setting.tol, progress=progress, runner=runner)


def optima(
    fit: Fit,
    x: Any = None,
    *,
    weights: Any = None,
    labels: Any = None,
    max_iter: int | None = None,
    progress: bool | None = None,
) -> Census:
    """Polish a fit's restarts in float64, group them up to relabelling, and judge each group.

    Args:
        fit: for basin shares, one with a number of restarts, such as `restarts=1000`.
        x, weights, labels: the training data, for a fit that was loaded or unpickled.
        max_iter: the most further steps for a restart. By default, about a minute's work in all.
        progress: whether to show a bar. By default, on long runs in a terminal or notebook.
    """
    max_iter = None if max_iter is None else loop.check_max_iter(max_iter)
    with double_precision():
        setting = Setting(fit, x, weights, labels)
        before = _at_default_tolerance(setting, progress)
        if max_iter is None:
            max_iter = int(np.clip(POLISH_SECONDS / setting.seconds / len(before), *POLISH_STEPS))
        tol = POLISH * setting.tol
        after = setting.run(before.outcomes.params, before.start, tol, max_iter, progress)
        restarts, found = _continued(before, after), []
        for report, members in group(setting, restarts):
            fair, hits = not restarts.searched, len(members)
            share = hits / len(restarts) if fair else None
            interval = share_interval(hits, len(restarts)) if fair else None
            by_start = dict(Counter(restarts.start[members]))
            found.append(Optimum(report, members, by_start, share, interval))
    return Census(tuple(found), restarts)
