"""Word counts and their vocabulary, for topic models."""

import dataclasses
import io
import zipfile
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.io
from scipy import sparse

from jaxem.cli import delimited, files, formats
from jaxem.cli.options import ReadOptions
from jaxem.cli.table import Table
from jaxem.core import text


@dataclasses.dataclass(frozen=True)
class Counts:
    """Documents by words."""

    x: sparse.csr_array
    vocabulary: Sequence[str] | None
    table: Table | None = None
    """The table that the counts came from, if they were not stored sparse."""

    @property
    def weights(self) -> np.ndarray | None:
        """The weight of each document."""
        return self.table.weights if self.table else None

    def describe(self) -> list[str]:
        """Lines that say what is fitted."""
        documents, words = self.x.shape
        size = f"{text.counted(documents, 'document')} (rows) x {text.counted(words, 'word')}"
        lines = self.table.describe() if self.table else []
        return [*lines, f"Counts: {size}, {self.x.sum():,.10g} in total"]

    def record(self) -> dict[str, Any]:
        """The same for JSON."""
        documents, words = self.x.shape
        size = {"documents": documents, "words": words, "total": float(self.x.sum())}
        return (self.table.record() if self.table else {}) | size


def _read_sparse(name: str) -> sparse.csr_array:
    content = io.BytesIO(files.read_bytes(name))
    if files.format_of(name) != ".npz":
        try:
            return sparse.csr_array(scipy.io.mmread(content))
        except (ValueError, OverflowError) as error:
            raise ValueError(f"not a Matrix Market file that can be read: {error}") from None
    try:
        matrix = sparse.load_npz(content)
        if hasattr(matrix, "check_format"):
            matrix.check_format(full_check=True)
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile, zlib.error):
        raise ValueError("not a whole sparse matrix, as scipy.sparse.save_npz writes.") from None
    if matrix.ndim != 2:
        raise ValueError(f"the matrix has shape {matrix.shape}; expected documents by words.")
    # Widened first, as repeated entries of a narrow type would overflow when they are added.
    return sparse.csr_array(matrix.astype(np.result_type(matrix.dtype, np.float64)))


def _read_vocabulary(name: str, encoding: str | None, shape: tuple[int, int]) -> list[str]:
    lines = delimited.decode(files.read_bytes(name), encoding).rstrip().split("\n")
    if len(lines) != shape[1]:
        flipped = len(lines) == shape[0]
        raise ValueError(
            f"there are {text.counted(len(lines), 'line')}, but the counts have "
            f"{text.counted(shape[1], 'column')}; "
            + ("if rows are words, say --transpose." if flipped else "give one word a line.")
        )
    return [line.strip() for line in lines]


def from_table(table: Table) -> sparse.csr_array:
    """The counts in a table, or an error that names the first cell that is not one."""
    x = table.x[:]
    for position, j in np.argwhere(~(x >= 0))[:1]:
        what = "no count" if np.isnan(x[position, j]) else f"{x[position, j]:g}"
        raise ValueError(
            f"row {table.rows[position]}, column {table.columns[j]!r} has {what}; "
            "a count is zero or more."
        )
    return sparse.csr_array(x, dtype=np.float64)


def read_counts(
    name: str, options: ReadOptions, vocabulary: str | None = None, transpose: bool = False
) -> Counts:
    """A sparse matrix, or a table whose column names are the words."""
    words: Sequence[str] | None = None
    table = None if files.format_of(name) in files.SPARSE else formats.read_table(name, options)
    with files.naming(name):
        if table is None:
            options.refuse_all_but(["encoding"] if vocabulary else [], "a sparse matrix")
            x = _read_sparse(name)
            x = x.T.tocsr() if transpose else x
        elif transpose:
            raise ValueError("--transpose applies only to a sparse matrix.")
        else:
            x, words = from_table(table), table.columns
    if vocabulary is not None:
        with files.naming(vocabulary):
            words = _read_vocabulary(vocabulary, options.encoding, x.shape)
    return Counts(x, words, table)
