"""The caller's `(x, y)` as one table, whose last column is y."""

from typing import Any

import numpy as np

from jaxem.core import tables
from jaxem.core.data import Dataset
from jaxem.core.numerics import namespace
from jaxem.core.sources import Sliced


class _Beside(Sliced):
    """Two tables, either of which may be on disk, side by side."""

    def __init__(self, left: Any, right: Any) -> None:
        self.values, self.shape = (left, right), (left.shape[0], left.shape[1] + right.shape[1])

    def _read(self, start: int, stop: int) -> np.ndarray:
        return np.hstack([part[start:stop] for part in self.values])


def read_pair(pair: Any, response: str | None) -> Dataset:
    """(x, y) as a table with y last, named `response` if that is given. None is y unknown."""
    if not isinstance(pair, tuple) or len(pair) != 2:
        raise ValueError(
            "Regression takes its data as a tuple (x, y), or (x, None) where y is unknown; "
            f"got {type(pair).__name__}."
        )
    x = tables.read_table(pair[0])
    try:
        y = tables.read_table(np.full(len(x), np.nan) if pair[1] is None else pair[1])
    except ValueError as error:
        raise ValueError(str(error).replace("x ", "y ", 1)) from None
    if y.x.shape != (len(x), 1):
        shape = y.x.shape[:1] if y.flat else y.x.shape
        raise ValueError(f"y has shape {shape}, but x has {len(x)} rows; give one number per row.")
    names = x.columns and (*x.columns, response or (y.columns or ("y",))[0])
    table = _Beside(x.x, y.x) if x.on_disk or y.on_disk else namespace(x.x, y.x).hstack([x.x, y.x])
    return Dataset(table, names)


def check_pair(data: Dataset) -> np.ndarray:
    """Refuse gaps in x and infinite cells, and mark the rows that have a y or a label."""
    informative = np.empty(len(data), bool)
    for start, rows in data.scan():
        x, y = rows.x[:, :-1], rows.x[:, -1]
        rule = "a regression has no model of x, so only y may be missing; drop or fill in that row"
        tables.refuse_cells(data, start, x, ~np.isfinite(x), rule)
        if np.isinf(y).any():
            row = data.row_number(start + int(np.isinf(y).argmax()))
            raise ValueError(f"y has an infinite value at row {row}; use NaN if it is missing.")
        labelled = False if rows.labels is None else rows.labels >= 0
        informative[start : start + len(y)] = ~np.isnan(y) | labelled
    return informative
