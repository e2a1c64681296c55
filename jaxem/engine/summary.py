"""A fit in words."""

from typing import TYPE_CHECKING, NamedTuple, Self

import jax
import numpy as np

from jaxem.core import text
from jaxem.core.data import Dataset
from jaxem.engine import devices
from jaxem.engine.loop import Status
from jaxem.engine.runner import Runner

if TYPE_CHECKING:
    from jaxem.engine.results import Fit, Restarts


class Searched(NamedTuple):
    """What a `Search` tried."""

    starts: int
    moves: int
    rows: int
    """The size of the sample that the starts were raced on, or 0."""
    hits: int
    """How many starts led to the best value."""


class Facts(NamedTuple):
    """What a fit remembers of its data and settings, without the rows."""

    rows: int
    weight: float
    row_weight: float
    extent: str
    width: int
    columns: tuple[str, ...] | None
    data_notes: list[str]
    algorithm: str
    device: str
    tol: float

    @classmethod
    def of(cls, runner: Runner, data: Dataset, tol: float) -> Self:
        """The facts of a run."""
        algorithm, tol = runner.method(tol)
        return cls(
            data.total_rows,
            data.total_weight,
            data.row_weight,
            data.extent,
            data.width,
            data.columns,
            runner.model.data_notes(data.whole),
            algorithm,
            devices.describe(tuple(runner.used)),
            tol,
        )


def of_restarts(restarts: "Restarts") -> str:
    """One line: how many restarts there were, and how they ended."""
    if (search := restarts.search) is not None:
        moves = f" and {text.counted(search.moves, 'move')}" * (search.moves > 0)
        sample = f" on {search.rows:,} of the rows" * (0 < search.rows < restarts.facts.rows)
        found = f"from {search.hits:,} starts" if search.hits > 1 else "only once"
        tried = text.counted(search.starts, "start") + moves + sample
        return f"Search of {tried}; the best value was found {found}"
    if len(restarts) == 1:
        return "1 restart"
    endings = zip(*np.unique(restarts.status, return_counts=True), strict=True)
    ended = ", ".join(f"{count:,} {status}" for status, count in endings)
    return f"{len(restarts):,} restarts ({ended}); {restarts.hits:,} reached the best value"


def notes(fit: "Fit") -> list[str]:
    """Whatever a user should know before relying on a fit."""
    restarts, facts = fit.restarts, fit.restarts.facts
    found = []
    if fit.status == Status.MAX_ITER and facts.tol > 0 and fit.n_iter > 0:
        found.append(f"Not converged after {text.counted(fit.n_iter, 'step')}; raise max_iter.")
    if fit.status == Status.NON_FINITE:
        found.append("The objective became NaN or infinite; these are the last finite parameters.")
    if fallen := int((restarts.status == Status.DECREASED).sum()):
        found.append(
            f"The objective decreased in {text.counted(fallen, 'restart')}, which EM cannot do: "
            "the M step does not maximise the bound."
        )
    if fit.collapsed:
        causes = [f"component {j} ({cause})" for j, cause in fit.collapsed.items()]
        found.append(
            f"Collapsed: {text.listing(causes)}. That inflates the log-likelihood, so restarts "
            "were ranked without the gain. Fewer components or a prior avoid it."
        )
    own = restarts.bound_model.notes(fit.working_params, facts.weight / facts.row_weight)
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(fit.params)):
        own.append("Some parameters overflow float64 in these units; scores and labels do not.")
    return found + own + facts.data_notes


def of_fit(fit: "Fit") -> str:
    """The summary that `print(fit)` shows."""
    restarts, facts = fit.restarts, fit.restarts.facts
    prior = f", objective {fit.objective:.3f}" * (abs(fit.objective - fit.log_likelihood) > 0)
    ending = "converged" if fit.converged else f"stopped ({fit.status})"
    names = text.column_names(facts.columns, facts.width)
    lines = [
        f"{fit.model.name} on {facts.extent} x {text.counted(facts.width, 'column')}",
        restarts.bound_model.headline(fit)
        or f"log-likelihood {fit.log_likelihood:.3f}{prior}, BIC {fit.bic:.2f}, AIC {fit.aic:.2f}, "
        f"{text.counted(fit.n_params, 'parameter')}",
        f"{facts.algorithm} {ending} after {text.counted(fit.n_iter, 'step')} on {facts.device}",
        repr(restarts),
        restarts.bound_model.describe(fit.params, names),
        *map(text.note, fit.notes),
    ]
    return "\n".join(filter(None, lines))
