"""The numbers to fit, with an account of which of a file's columns and rows they are."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxem.cli import columns, guards
from jaxem.cli.cells import Cells, Dialect, list_rows
from jaxem.cli.options import ReadOptions
from jaxem.core import text

NAMES_SHOWN = 30
RUNS_SHOWN = 10


@dataclasses.dataclass(frozen=True)
class Table:
    """`x` has a row for each of `rows`, which are the file's own row numbers."""

    x: Any
    columns: Sequence[str]
    rows: pd.Index
    weights: np.ndarray | None = None
    weights_column: str | None = None
    columns_left_out: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The reason for each."""
    rows_left_out: Mapping[str, list[int]] = dataclasses.field(default_factory=dict)
    """The row numbers for each reason."""
    missing_cells: int = 0
    read_as: Sequence[str] = ()
    warnings: Sequence[str] = ()
    own: Callable[[slice], pd.DataFrame] | None = None
    """With `every_row`: all of the file's columns, for a slice of the rows."""
    dialect: Dialect = dataclasses.field(default_factory=Dialect)

    def describe(self) -> list[str]:
        """Lines that say what is fitted and what is not."""
        lines = [f"Columns: {text.listing(self.columns, NAMES_SHOWN)}"]
        lines += [f"Weights: {self.weights_column}"] * (self.weights is not None)
        if left_out := [f"{name} ({why})" for name, why in self.columns_left_out.items()]:
            lines.append(f"Left out: {text.listing(left_out, NAMES_SHOWN)}")
        total = len(self.rows) + sum(map(len, self.rows_left_out.values()))
        rows = [f"{len(self.rows):,} of {total:,}"] + [
            f"{len(some):,} {why} (row{'s' * (len(some) > 1)} {list_rows(some, RUNS_SHOWN)})"
            for why, some in self.rows_left_out.items()
        ]
        lines.append(f"Rows: {'; '.join(rows)}")
        if self.missing_cells:
            lines.append(f"Missing: {text.counted(self.missing_cells, 'cell')} in those rows")
        lines += [f"Read as: {'; '.join(self.read_as)}"] * bool(self.read_as)
        return lines + [f"Warning: {warning}" for warning in self.warnings]

    def record(self) -> dict[str, Any]:
        """The same for JSON."""
        return {
            "columns": list(self.columns),
            "weights": self.weights_column,
            "columns_left_out": self.columns_left_out,
            "rows": len(self.rows),
            "rows_left_out": self.rows_left_out,
            "missing_cells": self.missing_cells,
            "read_as": list(self.read_as),
            "warnings": list(self.warnings),
        }


def from_cells(cells: Cells, options: ReadOptions, missing: frozenset[str]) -> Table:
    """Choose, convert and check the columns, and leave out the rows that say nothing."""
    frame = cells.frame
    chosen, weights_name, left_out = columns.select(list(frame.columns), options)
    parsed = {name: columns.parse(frame[name], cells.decimal, options, missing) for name in chosen}
    for name in () if options.columns or options.fitted else chosen:
        if why := columns.why_not_data(name, parsed[name], cells):
            del parsed[name]
            if not (why == "empty" and name in cells.unnamed):
                left_out[name] = why
    if not parsed:
        found = text.listing([f"{name!r} ({why})" for name, why in left_out.items()], 4)
        raise ValueError(
            f"no column holds numbers to fit{': ' * bool(found)}{found}. "
            "If the layout was misjudged, say --sep or --header."
        )
    x = np.stack([column.values for column in parsed.values()], axis=1)
    # New rows may all lack a column that a fit has.
    checked = {
        n: c for n, c in parsed.items() if c.n_numbers or c.bad.any() or not options.every_row
    }
    checked = checked or dict(parsed)
    if weights_name is not None:
        checked[weights_name] = columns.parse(frame[weights_name], cells.decimal, options, missing)
    guards.refuse_totals(cells, x, options)
    guards.refuse_bad_cells(cells, checked)
    guards.refuse_infinities(frame.index, checked)
    if options.every_row:
        own = functools.cache(cells.verbatim or (lambda: frame))
        return Table(
            x, list(parsed), frame.index, own=lambda rows: own().iloc[rows], dialect=cells.dialect
        )

    used = ~np.isnan(x).all(axis=1)
    rows_left_out = {"with no values": frame.index[~used].tolist()}
    weights = None
    if weights_name is not None:
        weights = checked[weights_name].values
        guards.refuse_weights(frame.index[used], weights[used], weights_name)
        rows_left_out["of weight zero"] = frame.index[used & (weights == 0)].tolist()
        used &= weights > 0
        if not used.any():
            raise ValueError(f"every weight in {weights_name!r} is zero.")
        weights = weights[used]
    x = x if used.all() else x[used]
    grouped = [f"{c.thousands!r} marks thousands in {n}" for n, c in checked.items() if c.thousands]
    return Table(
        x,
        list(parsed),
        frame.index[used],
        weights,
        weights_name,
        {name: left_out[name] for name in frame.columns if name in left_out},
        {why: numbers for why, numbers in rows_left_out.items() if numbers},
        int(np.isnan(x).sum()),
        [*cells.notes, *grouped],
        [] if options.columns else guards.doubts(parsed),
    )
