"""Run the laws on one model, and say which it breaks."""

import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

from jaxem.core import checks
from jaxem.core.model import Model
from jaxem.core.numerics import double_precision
from jaxem.engine.results import FitWarning
from jaxem.testing.laws import LAWS, NotApplicable
from jaxem.testing.trial import Trial


class Report(NamedTuple):
    """The laws by name: those that hold, and why others are broken or were not tried."""

    passed: list[str]
    broken: dict[str, str]
    skipped: dict[str, str]

    def __repr__(self) -> str:
        lines = [f"BROKEN   {name}: {why}" for name, why in self.broken.items()]
        lines += [f"holds    {name}" for name in self.passed]
        return "\n".join(lines + [f"skipped  {name}: {why}" for name, why in self.skipped.items()])


class LawError(AssertionError):
    """A model breaks a law. `report` has them all, and the first is the likeliest cause."""

    report: Report


def check_model(
    model: Model, x: Any, *, weights: Any = None, seed: int = 0, skip: Iterable[str] = ()
) -> Report:
    """Check in float64 that a model obeys the laws of EM on some data, or raise `LawError`.

    Args:
        model: a `LogJoint`, a mixture of a new family, or any other `Model`.
        x: data as for `fit`. A few hundred rows are enough.
        weights: a weight for each row.
        seed: for the starts, and for the parameters that are tried near them.
        skip: the names of laws not to try, from `LAWS`.
    """
    if not isinstance(model, Model):
        raise ValueError(f"The model comes first, as in check_model(model, x); got {type(model)}.")
    skip = [skip] if isinstance(skip, str) else skip
    report = Report([], {}, {checks.one_of("skip", name, LAWS): "as asked" for name in skip})
    with double_precision(), warnings.catch_warnings():
        warnings.simplefilter("ignore", FitWarning)
        trial = Trial(model, x, weights, checks.whole_number("seed", seed, 0))
        for name, law in LAWS.items():
            try:
                if name in report.skipped:
                    continue
                if "start_is_valid" in report.broken:
                    raise NotApplicable("there is no valid start")
                if problem := next(law(trial), None):
                    report.broken[name] = problem
                else:
                    report.passed.append(name)
            except NotApplicable as reason:
                report.skipped[name] = str(reason)
    if report.broken:
        error = LawError(f"{model.name} breaks the law {next(iter(report.broken))}.\n{report}")
        error.report = report
        raise error
    return report
