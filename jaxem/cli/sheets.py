"""Write a table, a piece at a time, as delimited text or Parquet."""

import codecs
import contextlib
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from jaxem.cli import files, spelling
from jaxem.cli.cells import Dialect
from jaxem.core.writing import replacing

# A spreadsheet would run such a cell as a formula, unless it is a number. Bare dashes are harmless.
FORMULA = re.compile(r"(?!-+$)(?:[\t\r]|\s*[-+=@])")


def as_text(cell: Any) -> Any:
    """The cell, behind an apostrophe if a spreadsheet would take it for a formula."""
    risky = isinstance(cell, str) and FORMULA.match(cell)
    return f"'{cell}" if risky and not spelling.marks_of(spelling.tidy(cell)) else cell


def _as_texts(column: pd.Series) -> pd.Series:
    """`as_text` of each cell. Most are numbers as the input spelt them, and need no closer look."""
    if not isinstance(column.dtype, pd.StringDtype):
        return column.map(as_text)
    others = ~column.str.fullmatch(spelling.plain(".,"), na=True)
    return column.mask(others, column[others].map(as_text)) if others.any() else column


def check_name(name: str) -> None:
    """Refuse a name that promises a format that is not written."""
    if (ending := files.format_of(name)) in (*files.NOT_READ, ".npy"):
        raise ValueError(f"--output cannot write {ending}; use .csv, .tsv or .parquet.")
    if ending in files.PARQUET:
        files.parquet()


def _separator(name: str | None, dialect: Dialect) -> str:
    """The input's, unless the name of the output calls for another."""
    ending = files.format_of(name or "")
    if ending == ".tsv" or (dialect.sep == " " and ending != ".csv"):
        return "\t"
    if ending == ".csv" and dialect.sep not in ",;":
        return ";" if dialect.decimal == "," else ","
    return dialect.sep


def _write_text(pieces: Iterable[pd.DataFrame], file: Any, sep: str, dialect: Dialect) -> None:
    encoder = codecs.getincrementalencoder(dialect.encoding)()
    for i, piece in enumerate(pieces):
        names = ["" if name in dialect.nameless else as_text(name) for name in piece.columns]
        texts = [name for name, kind in piece.dtypes.items() if kind.kind not in "iufbmM"]
        for name in texts:
            piece[name] = _as_texts(piece[name])
        options = {"sep": sep, "decimal": dialect.decimal, "lineterminator": "\n"}
        file.write(encoder.encode(piece.to_csv(index=False, header=i == 0 and names, **options)))


def _write_parquet(pieces: Iterable[pd.DataFrame], file: Any) -> None:
    pyarrow = files.parquet()
    tables = (pyarrow.Table.from_pandas(piece, preserve_index=False) for piece in pieces)
    first = next(tables)
    with pyarrow.parquet.ParquetWriter(file, first.schema) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)


def write(pieces: Iterable[pd.DataFrame], name: str | None, dialect: Dialect) -> None:
    """To a file, which appears only when it is whole, or else to standard output."""
    if name is None:
        return _write_text(pieces, sys.stdout.buffer, _separator(name, dialect), dialect)
    pack: Any = files.OPENERS.get(Path(name).suffix.lower(), lambda f, _: contextlib.nullcontext(f))
    with replacing(Path(name), "output") as raw, pack(raw, "wb") as file:
        if files.format_of(name) in files.PARQUET:
            return _write_parquet(pieces, file)
        return _write_text(pieces, file, _separator(name, dialect), dialect)
