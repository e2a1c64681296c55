"""What `select` returns."""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np

from jaxem.core import markup, text
from jaxem.engine.results import Fit

CRITERIA = {"bic": "BIC", "icl": "ICL", "aic": "AIC", "held_out": "held-out log-likelihood"}
# Criteria this close are tied, as one model under two names is, and the first listed wins.
TIE = 1e-3
# A lead of less than this, in units of BIC, is called weak.
WEAK = 2.0


class Row(NamedTuple):
    """One model's results. The fields are the columns of `Selection.table`."""

    model: str
    k: int
    log_likelihood: float
    n_params: int
    bic: float
    icl: float
    aic: float
    held_out: float
    collapse_gain: float
    hits: int
    replicated: bool
    collapsed: bool
    converged: bool


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Selection:
    """Models compared on one data set. Everything is in the order in which they were given."""

    fits: tuple[Fit, ...]
    rows: tuple[Row, ...]
    criterion: str
    ranked: np.ndarray
    """Each model's criterion without what it gained by collapsing; NaN if its fit failed."""

    @property
    def delta(self) -> np.ndarray:
        """How far each model is behind the best, in the criterion's units."""
        loss = np.nan_to_num(
            self.ranked * (-1 if self.criterion == "held_out" else 1), nan=np.inf, posinf=np.inf
        )
        return loss - loss.min()

    @property
    def index(self) -> int:
        """The position of the best model."""
        return int((self.delta <= TIE).argmax())

    @property
    def best(self) -> Fit:
        """The fit of the best model."""
        return self.fits[self.index]

    @functools.cached_property
    def table(self) -> Any:
        """A pandas data frame, with a row for each model."""
        import pandas as pd  # Slow to import.

        return pd.DataFrame(self.rows).dropna(axis=1, how="all").assign(delta=self.delta)

    @property
    def notes(self) -> list[str]:
        """Whatever a user should know before relying on the choice."""
        best, found = self.rows[self.index], []
        ks = [row.k for row in self.rows]
        if best.k == max(ks) > min(ks):
            found.append(f"The best k, {best.k}, is the largest tried; a larger one may be better.")
        weak = WEAK / 2 if self.criterion == "held_out" else WEAK
        close = [r.model for r, d in zip(self.rows, self.delta, strict=True) if TIE < d < weak]
        if close:
            found.append(f"The evidence against {text.listing(close)} is weak.")
        if not best.replicated and len(self.best.restarts) > 1:
            found.append("The best model's optimum was found only once, so a better one may exist.")
        return found + self.best.notes

    def _cells(self) -> tuple[list[str], list[list[object]]]:
        shown = {
            "log_likelihood": "log-likelihood",
            "n_params": "params",
            "bic": "BIC",
            "icl": "ICL",
        }
        shown |= {"aic": "AIC"} if self.criterion == "aic" else {"held_out": "held out"}
        columns = {
            heading: [f"{value:.2f}" if isinstance(value, float) else value for value in values]
            for name, heading in shown.items()
            if not np.isnan(values := [getattr(row, name) for row in self.rows]).all()
        }
        remarks = [
            ", ".join(
                ["best"] * (i == self.index)
                + ["collapsed"] * row.collapsed
                + [str(fit.status)] * (not row.converged)
            )
            for i, (row, fit) in enumerate(zip(self.rows, self.fits, strict=True))
        ]
        columns = {"model": [row.model for row in self.rows]} | columns
        columns |= {"behind": [f"{d:.2f}" for d in self.delta], "hits": [r.hits for r in self.rows]}
        return [*columns, ""], list(map(list, zip(*columns.values(), remarks, strict=True)))

    @property
    def _title(self) -> str:
        count = text.counted(len(self.rows), "model")
        return f"Best of {count} by {CRITERIA[self.criterion]}: {self.best.model.name}"

    def __repr__(self) -> str:
        notes = map(text.note, self.notes)
        return "\n".join([self._title, text.table(*self._cells(), most=len(self.rows)), *notes])

    def _repr_html_(self) -> str:
        table = markup.table(*self._cells(), bold=self.index)
        return f"<div>{markup.tag('strong', self._title)}{table}{markup.notes(self.notes)}</div>"

    def plot(self, ax: Any = None) -> Any:
        """`jaxem.plot.selection(self, ax=ax)`."""
        from jaxem.plot.choices import selection  # Only a plot needs matplotlib.

        return selection(self, ax=ax)
