"""Tables whose cells may be text, and the numbers that stand for such cells."""

import dataclasses
import numbers
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxem.core import tables, text
from jaxem.core.data import Dataset

Levels = tuple[Any, ...]
"""The labels that one column can have."""

# A column with more levels than this, most of them seen once, is an identifier or a measurement.
MANY_LEVELS = 50


def _as_objects(x: Any) -> Dataset | None:
    if hasattr(x, "columns") or hasattr(x, "to_frame"):
        import narwhals as nw  # Only data frames pay for this import.

        frame = nw.from_native(x, eager_only=True, allow_series=True)
        flat = isinstance(frame, nw.Series)
        frame = frame.to_frame() if flat else frame
        cells = np.empty(frame.shape, object, order="F")
        for j, column in enumerate(frame.iter_columns()):
            cells[:, j] = np.fromiter(column.to_list(), object)
            cells[column.is_null().to_numpy(), j] = None
        named = any(isinstance(name, str) and name for name in frame.columns)
        return Dataset(cells, tuple(map(str, frame.columns)) if named else None, flat=flat)
    if not isinstance(x, np.ndarray | list | tuple) and not hasattr(x, "__array__"):
        return None
    cells = np.array(x.tolist() if isinstance(x, np.ma.MaskedArray) else x, object)
    if cells.ndim not in (1, 2) or not cells.size or np.ndim(cells.flat[0]):
        return None
    return Dataset(cells.reshape(len(cells), -1), flat=cells.ndim == 1)


def has_text(data: Dataset) -> bool:
    """Whether the cells are still Python objects."""
    return getattr(data.x, "dtype", None) == np.dtype(object)


def read_cells(x: Any, expect_text: bool = False) -> Dataset:
    """A table of numbers if all cells are numbers and no text is expected, else of objects."""
    if isinstance(x, Dataset):
        return x
    try:
        data = tables.read_table(x)
    except ValueError:
        cells = _as_objects(x)
        if cells is None or not cells.x.size:
            raise
        return cells
    # Among text, a number is a label like any other, and not the position of one.
    convert = expect_text and isinstance(data.x, np.ndarray)
    return dataclasses.replace(data, x=data.x.astype(object)) if convert else data


def plain(label: Any) -> Any:
    """A label as a Python value, and as an int if it is whole."""
    label = label.item() if isinstance(label, np.generic) else label
    return int(label) if isinstance(label, float) and label.is_integer() else label


def is_numeric(levels: Iterable[Any]) -> bool:
    """Whether these labels can stand for themselves."""
    return all(isinstance(label, numbers.Real) for label in levels)


def values(levels: Levels) -> np.ndarray:
    """The number for each level: itself, or its position if the column has any text."""
    return np.array(levels if is_numeric(levels) else range(len(levels)), np.float64)


def _factorize(data: Dataset, j: int) -> tuple[np.ndarray, list[Any]]:
    """For the rows in use: each cell's place among the distinct labels, or -1; and those labels."""
    import pandas as pd  # Slow to import, and tables of numbers never need it.

    try:
        codes, found = pd.factorize(data.x[slice(None) if data.kept is None else data.kept, j])
    except TypeError as error:
        place = data.column_name(j)
        raise ValueError(f"x has a cell in {place} that cannot be a label: {error}.") from None
    return codes, [plain(label) for label in found]


def find_levels(data: Dataset) -> tuple[Levels, ...]:
    """The labels in each column: numbers in order, then text in order."""
    d = data.x.shape[1]
    found: list[Any] = [[] for _ in range(d)]

    def check(j: int) -> None:
        if len(found[j]) > max(MANY_LEVELS, data.total_weight / data.row_weight / 2):
            raise ValueError(
                f"x has over {len(found[j]) - 1:,} different values in {data.column_name(j)}, "
                "which looks like an identifier or a measurement; drop it, give it another family "
                "in a Product, or list its `levels`."
            )

    if has_text(data):
        for j in range(d):
            found[j] = _factorize(data, j)[1]
            check(j)
    else:
        for _, rows in data.scan():
            for j, cells in enumerate(np.ascontiguousarray(rows.x.T)):
                found[j] = np.union1d(found[j], np.unique(cells[np.isfinite(cells)]))
                check(j)

    def order(label: Any) -> tuple[bool, Any]:
        return (False, label) if is_numeric([label]) else (True, str(label))

    return tuple(tuple(sorted(map(plain, labels), key=order)) for labels in found)


def refuse_label(data: Dataset, position: int, j: int, label: Any, levels: Levels) -> None:
    """Raise for a cell that is not among its column's levels."""
    raise ValueError(
        f"x has {label!r} at row {data.row_number(position)}, {data.column_name(j)}, whose levels "
        f"are {text.listing([repr(level) for level in levels])}; make that cell missing, or fit "
        "with Categorical(levels=...)."
    )


def to_numbers(data: Dataset, levels: Sequence[Levels]) -> Dataset:
    """A table of objects as the `values` of its levels, with NaN for missing cells."""
    table = np.full(data.x.shape, np.nan, order="F")
    for j, known in enumerate(levels):
        codes, found = _factorize(data, j)
        number = dict(zip(known, values(known), strict=True))
        for code, label in enumerate(found):
            if label not in number:
                refuse_label(data, int((codes == code).argmax()), j, label, known)
        cells = np.array([*(number[label] for label in found), np.nan])[codes]
        table[slice(None) if data.kept is None else data.kept, j] = cells
    return dataclasses.replace(data, x=table)


def to_labels(table: np.ndarray, levels: Sequence[Levels]) -> np.ndarray:
    """The inverse of `to_numbers`, for a table without gaps. Whole numbers come back as ints."""
    if all(map(is_numeric, levels)):
        whole = all(isinstance(label, int) for known in levels for label in known)
        return table.astype(np.int64) if whole else table
    cells = np.empty(table.shape, object)
    for j, known in enumerate(levels):
        order = values(known).argsort()
        places = order[np.searchsorted(values(known)[order], table[:, j])]
        cells[:, j] = np.fromiter(known, object)[places]
    return cells
