"""Read a file of any format as a table."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxem.cli import columns, delimited, files, spelling, table
from jaxem.cli.cells import Cells, among, check_spans, distinct_names
from jaxem.cli.options import ReadOptions
from jaxem.cli.table import Table

# Formats go by the name. These beginnings only keep one from being taken for text.
SIGNATURES = {b"%%MatrixMarket": ".mtx", b"PAR1\x15": ".parquet", b"\x93NUMPY": ".npy"}
COLUMN_OPTIONS = ("columns", "exclude", "weights")
ROW_OPTIONS = ("skip_rows", "keep_rows", "na")


def _read_text(name: str, options: ReadOptions, missing: frozenset[str]) -> Cells:
    content = files.read_bytes(name)
    for signature, ending in SIGNATURES.items():
        if content.startswith(signature):
            raise ValueError(f"this format is read only from a file whose name ends in {ending}.")
    return delimited.read_cells(content, options, missing)


def _from_frame(frame: pd.DataFrame, options: ReadOptions) -> Cells:
    """The cells of a format that has typed columns. Its first row of data is row 1."""
    check_spans(options.skip_rows, len(frame))
    levels = 0 if isinstance(frame.index, pd.RangeIndex) else frame.index.nlevels
    frame = frame.reset_index(drop=not levels, allow_duplicates=True)
    names = distinct_names(frame.columns)
    frame = frame.set_axis(names, axis=1).set_axis(range(1, len(frame) + 1))
    frame = frame[~among(frame.index, options.skip_rows)]
    if frame.empty:
        raise ValueError("there are no rows of data.")
    return Cells(frame, row_labels=names[:levels])


def _read_parquet(name: str) -> pd.DataFrame:
    Path(name).stat()
    pyarrow = files.parquet()
    try:
        return pyarrow.parquet.read_table(Path(name)).to_pandas()
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"not a Parquet file that can be read: {error}") from None


def _map_array(name: str) -> np.ndarray:
    try:
        array = np.lib.format.open_memmap(name, mode="r")
    except (ValueError, EOFError) as error:
        raise ValueError(f"not a whole .npy file of numbers ({error}).") from None
    if array.dtype.names and array.ndim == 1:
        return array
    if array.ndim not in (1, 2) or not array.size or array.dtype.kind not in "biuf":
        raise ValueError(
            f"the array has shape {array.shape} and type {array.dtype}; "
            "expected rows by columns of real numbers."
        )
    return array.reshape(len(array), -1)


class _SomeColumns:
    """Columns of an array on disk, read only as their rows are asked for."""

    def __init__(self, array: np.ndarray, positions: list[int]) -> None:
        self.array, self.positions = array, positions
        self.shape, self.dtype = (len(array), len(positions)), array.dtype

    def __getitem__(self, rows: Any) -> np.ndarray:
        return np.asarray(self.array[rows][:, self.positions])


def _from_array(array: np.ndarray, options: ReadOptions) -> Table:
    """An array, which stays on disk. The library checks its cells as it reads them."""
    options.refuse_all_but(COLUMN_OPTIONS, "a .npy array")
    names = distinct_names([""] * array.shape[1])
    chosen, weights, left_out = columns.select(names, options)
    return Table(
        array if chosen == names else _SomeColumns(array, [names.index(name) for name in chosen]),
        chosen,
        pd.RangeIndex(len(array)),
        None if weights is None else np.array(array[:, names.index(weights)], np.float64),
        weights,
        left_out,
        own=lambda rows: pd.DataFrame(
            array[rows].astype(array.dtype.newbyteorder("=")), columns=names
        ),
    )


def read_table(name: str, options: ReadOptions) -> Table:
    """The numbers in a file of any format, or an error that names the file and the place."""
    ending = files.format_of(name)
    missing = spelling.MISSING | {spelling.tidy(cell).lower() for cell in options.na}
    with files.naming(name):
        if ending in files.NOT_READ:
            raise ValueError(f"a {ending} file is {files.NOT_READ[ending]}.")
        if ending not in (".npy", *files.PARQUET):
            return table.from_cells(_read_text(name, options, missing), options, missing)
        content = _map_array(name) if ending == ".npy" else _read_parquet(name)
        if isinstance(content, np.ndarray) and not content.dtype.names:
            return _from_array(content, options)
        options.refuse_all_but(COLUMN_OPTIONS + ROW_OPTIONS, f"a {ending} file")
        return table.from_cells(_from_frame(pd.DataFrame(content), options), options, missing)
