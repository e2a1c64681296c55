"""Open a file by its format, and read it as a table."""

import bz2
import contextlib
import gzip
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd

from jaxem.cli import columns, delimited, spelling, table
from jaxem.cli.cells import Cells, among, check_spans, distinct_names
from jaxem.cli.options import ReadOptions
from jaxem.cli.table import Table

STANDARD_INPUT = "-"
OPENERS: dict[str, Callable[..., IO[bytes] | gzip.GzipFile]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
PARQUET = (".parquet", ".pq")
SPARSE = (".npz", ".mtx", ".mm")
NOT_READ = dict.fromkeys((".xls", ".xlsx", ".ods", ".numbers"), "a spreadsheet; save it as CSV")
NOT_READ |= dict.fromkeys((".json", ".jsonl"), "JSON; save it as CSV")
NOT_READ |= dict.fromkeys(SPARSE, "for word counts, with --model plsa or lda")
NOT_READ[".zip"] = "an archive; unpack it"
# Formats go by the name. These beginnings only keep one from being taken for text.
SIGNATURES = {b"%%MatrixMarket": ".mtx", b"PAR1\x15": ".parquet", b"\x93NUMPY": ".npy"}
COLUMN_OPTIONS = ("columns", "exclude", "weights")
ROW_OPTIONS = ("skip_rows", "keep_rows", "na")


def label(name: str) -> str:
    """A file as messages call it."""
    return "standard input" if name == STANDARD_INPUT else name


def format_of(name: str) -> str:
    """The ending of a file's name, before any for compression."""
    path = Path(name.lower())
    return (path.with_suffix("") if path.suffix in OPENERS else path).suffix


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
    """Put a file's name before any complaint about its content."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{label(name)}: {error}") from None


@contextlib.contextmanager
def naming_data(name: str) -> Iterator[None]:
    """The library calls the data by its argument's name; call them by the file's."""
    try:
        yield
    except ValueError as error:
        raise ValueError(re.sub(r"^(x|counts)(?= )", lambda _: label(name), str(error))) from None


def read_bytes(name: str) -> bytes:
    """A file's content, unpacked if its name says that it is compressed."""
    if name == STANDARD_INPUT:
        return sys.stdin.buffer.read()
    with OPENERS.get(Path(name).suffix.lower(), open)(name, "rb") as file:
        try:
            return file.read()
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise ValueError(f"cannot be read: {error}.") from None


def _read_text(name: str, options: ReadOptions, missing: frozenset[str]) -> Cells:
    content = read_bytes(name)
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


def parquet() -> Any:
    """pyarrow, with its Parquet module."""
    try:
        import pyarrow.parquet
    except ImportError:
        raise ValueError("Parquet needs pyarrow: pip install pyarrow") from None
    return pyarrow


def _read_parquet(name: str) -> pd.DataFrame:
    Path(name).stat()
    pyarrow = parquet()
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
    ending = format_of(name)
    missing = spelling.MISSING | {spelling.tidy(cell).lower() for cell in options.na}
    with naming(name):
        if ending in NOT_READ:
            raise ValueError(f"a {ending} file is {NOT_READ[ending]}.")
        if ending not in (".npy", *PARQUET):
            return table.from_cells(_read_text(name, options, missing), options, missing)
        content = _map_array(name) if ending == ".npy" else _read_parquet(name)
        if isinstance(content, np.ndarray) and not content.dtype.names:
            return _from_array(content, options)
        options.refuse_all_but(COLUMN_OPTIONS + ROW_OPTIONS, f"a {ending} file")
        return table.from_cells(_from_frame(pd.DataFrame(content), options), options, missing)
