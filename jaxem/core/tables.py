"""Numeric tables: arrays, lists and data frames in, errors that name the cell out."""

import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any

import jax
import numpy as np

from jaxem.core.data import Dataset
from jaxem.core.sources import Batches, Sliced


def _to_floats(values: np.ndarray, name_column: Callable[[int], str]) -> np.ndarray:
    """Convert a table of Python objects, where None is a missing cell."""
    for (row, j), cell in np.ndenumerate(values):
        if isinstance(cell, complex) or not isinstance(cell, numbers.Number | np.bool_ | None):
            shown = cell.item() if isinstance(cell, np.str_) else cell
            raise ValueError(
                f"x has {shown!r} at row {row}, {name_column(j)}, which is not a real number; "
                "drop or encode that column, and use NaN for a missing cell."
            )
    return values.astype(np.float64)


def _read_frame(native: Any) -> Dataset:
    import narwhals as nw  # Only data frames pay for this import.

    frame = nw.from_native(native, eager_only=True, allow_series=True)
    flat = isinstance(frame, nw.Series)
    frame = frame.to_frame() if flat else frame
    names = tuple(str(name) for name in frame.columns)
    values = np.empty(frame.shape, order="F")
    for j, column in enumerate(frame.iter_columns()):
        if column.dtype.is_numeric() or column.dtype == nw.Boolean:
            values[:, j] = column.cast(nw.Float64).to_numpy()
        else:
            cells = np.fromiter(column.to_list(), object)
            cells[column.is_null().to_numpy()] = None
            name = f"column {names[j]!r}"
            values[:, j] = _to_floats(cells[:, None], lambda _, name=name: name)[:, 0]  # type: ignore[misc]
    named = any(isinstance(name, str) and name for name in frame.columns)
    return Dataset(values, names if named else None, flat=flat)


def _read_batches(source: Any) -> Dataset:
    names: list[tuple[str, ...] | None] = []

    def read(batch: Any) -> np.ndarray:
        data = read_table(batch)
        names[:] = names or [data.columns]
        check_names(data, names[0])
        return np.asarray(data.x[:])

    return Dataset(Batches(source, read), names[0] if names else None)


def _is_batches(x: Any) -> bool:
    if isinstance(x, list | tuple):
        return bool(x) and len(getattr(x[0], "shape", ())) == 2
    plain = hasattr(x, "shape") or isinstance(x, Mapping | Set | Sequence)
    return isinstance(x, Iterable) and not plain


def _read_array(x: Any) -> Dataset:
    if hasattr(x, "toarray"):
        raise ValueError("x is a sparse matrix, but this model needs a dense table: x.toarray().")
    if isinstance(x, np.ma.MaskedArray):
        x = np.where(x.mask, np.nan, x.data)
    in_memory = isinstance(x, np.ndarray | np.generic | jax.Array)
    on_disk = hasattr(x, "shape") and hasattr(x, "__getitem__") and not in_memory
    if not on_disk:
        try:
            array = np.asarray(x)
        except ValueError:
            raise ValueError(
                "x has rows of different lengths; use NaN for missing cells."
            ) from None
        # Among text, NumPy turns numbers into text too, which would hide the place.
        x = np.asarray(x, object) if array.dtype.kind == "U" else array
    if len(x.shape) not in (1, 2):
        raise ValueError(f"x has shape {x.shape}; expected (rows, columns), or (rows,) for one.")
    flat = len(x.shape) == 1
    x = Sliced(x) if on_disk else x[:, None] if flat else x
    dtype = x[:1].dtype
    if not (dtype.kind in "biu" or jax.dtypes.issubdtype(dtype, np.floating)):
        x = _to_floats(x[:], lambda j: f"column {j}")
    return Dataset(x, flat=flat)


def read_table(x: Any) -> Dataset:
    """Rows by columns of numbers. An array of numbers is not copied, and may be traced."""
    if isinstance(x, Dataset):
        return x
    if isinstance(x, jax.Array) and x.ndim in (1, 2) and x.size and x.dtype.kind != "c":
        return Dataset(x.reshape(len(x), -1), flat=x.ndim == 1)
    is_frame = hasattr(x, "columns") or hasattr(x, "to_frame")
    data = (_read_frame if is_frame else _read_batches if _is_batches(x) else _read_array)(x)
    if 0 in data.x.shape:
        raise ValueError(f"x has no {'columns' if len(data) else 'rows'}: shape {data.x.shape}.")
    return data


def refuse_cells(data: Dataset, start: int, x: np.ndarray, bad: np.ndarray, rule: str) -> None:
    """Raise for the first `bad` cell of the slice `x`, which begins at position `start`."""
    if bad.any():
        row, j = np.argwhere(bad)[0]
        value = "an infinite value" if np.isinf(x[row, j]) else f"{x[row, j]:g}"
        place = f"row {data.row_number(start + row)}, {data.column_name(j)}"
        raise ValueError(f"x has {value} at {place}; {rule}.")


def check_finite(data: Dataset, start: int, x: np.ndarray) -> bool:
    """Refuse infinite cells in a slice, and say whether it has missing ones."""
    if np.isfinite(x).all():
        return False
    refuse_cells(data, start, x, np.isinf(x), "use NaN for a missing cell")
    return True


def check_names(data: Dataset, columns: tuple[str, ...] | None) -> None:
    """Refuse a data frame whose columns are not those that the model was fitted to."""
    if columns and data.columns and columns != data.columns:
        raise ValueError(
            f"x has columns {list(data.columns)}, but the model was fitted to {list(columns)}; "
            "pass those columns, in that order."
        )


def check_all_finite(data: Dataset) -> None:
    """Refuse a table with an infinite cell."""
    for start, rows in data.scan():
        check_finite(data, start, rows.x)


def read_columns(x: Any, width: int | None) -> Dataset:
    """`read_table`, which must give `width` columns if that is known."""
    data = read_table(x)
    if width not in (None, data.x.shape[1]):
        raise ValueError(
            f"x has {data.x.shape[1]} columns, but the model has {width}; "
            f"a single row needs the shape (1, {width})."
        )
    return data


def find_empty(data: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Check every cell, and mark the rows and the columns that have a value, or a label."""
    informative = np.ones(len(data), bool)
    seen = np.zeros(data.x.shape[1], bool)
    for start, rows in data.scan():
        if not check_finite(data, start, rows.x):
            seen[:] = True
            continue
        observed = ~np.isnan(rows.x)
        seen |= observed.any(axis=0)
        labelled = False if rows.labels is None else rows.labels >= 0
        informative[start : start + len(observed)] = observed.any(axis=1) | labelled
    return informative, seen


def drop_empty_rows(data: Dataset) -> Dataset:
    """Check every cell, and set aside the unlabelled rows in which all are missing."""
    informative, seen = find_empty(data)
    if not seen.all():
        raise ValueError(
            f"x has no value at all in {data.column_name(int(seen.argmin()))}; drop it."
        )
    return data.keep(informative)


def count_distinct_rows(data: Dataset, k: int) -> int:
    """The number of different rows, or k if there are more."""
    distinct: set[bytes] = set()
    for _, rows in data.scan():
        # Adding zero makes -0 equal to 0. The first few rows nearly always settle it.
        for part in (rows.x[: 4 * k], rows.x[4 * k :]):
            cells = np.ascontiguousarray(np.where(np.isnan(part), np.inf, part + 0.0))
            whole_rows = cells.view(f"V{cells.itemsize * cells.shape[1]}")
            distinct.update(row.tobytes() for row in np.unique(whole_rows)[:k])
            if len(distinct) >= k:
                return k
    return len(distinct)


def require_distinct_rows(data: Dataset, k: int) -> None:
    """Refuse to fit more components than there are different rows."""
    if (count := count_distinct_rows(data, k)) < k:
        raise ValueError(
            f"x has only {count} distinct row{'s' * (count != 1)} for {k} components; "
            f"use k <= {count}."
        )
