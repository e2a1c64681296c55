"""CSV, TSV and other delimited text, parsed by pandas."""

import codecs
import csv
import functools
import io
import re

import numpy as np
import pandas as pd

from jaxem.cli import layout
from jaxem.cli.cells import Cells, Dialect, among, check_spans, distinct_names
from jaxem.cli.options import ReadOptions

# What pandas and readr call a column without a name, which stays when the table is saved again.
MADE_UP_NAME = re.compile(r"Unnamed: \d+(\.\d+)?|\.\.\.\d+|")
# Before 3.1, pandas' default parser of floats could lose digits.
_PANDAS = tuple(map(int, pd.__version__.split(".")[:2]))
EXACT_FLOATS = {"float_precision": "round_trip"} if _PANDAS < (3, 1) else {}
LONGEST_CELL = 2**31 - 1


def decode(content: bytes, encoding: str | None) -> str:
    """Text without a byte-order mark, whose lines end in a newline alone."""
    try:
        text = content.decode(encoding or "utf-8")
    except LookupError:
        raise ValueError(f"--encoding {encoding} is not the name of a text encoding.") from None
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"line {line} is not {encoding or 'UTF-8'} text; name the encoding, "
            "such as --encoding cp1252 or --encoding utf-16."
        ) from None
    if "\0" in text:
        raise ValueError("this is not text; if it is UTF-16, say --encoding utf-16.")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _count_cells(content: bytes, sep: str, strict: bool = False) -> np.ndarray:
    """The number of cells in each row, which pandas hides by padding the short ones."""
    lines = io.TextIOWrapper(io.BytesIO(content), "utf-8")
    counts: list[int] = []
    try:
        counts.extend(
            map(len, csv.reader(lines, delimiter=sep, skipinitialspace=True, strict=strict))
        )
    except csv.Error:
        raise ValueError(f"row {len(counts) + 1} has a quote that is not closed.") from None
    # An unclosed quote swallows the rows after it, so cells of several lines must be well formed.
    if not strict and len(counts) < content.count(b"\n"):
        return _count_cells(content, sep, strict=True)
    return np.array(counts)


def _filled(frame: pd.DataFrame) -> np.ndarray:
    """Whether each row has any value."""
    return frame.replace(r"^\s*$", np.nan, regex=True).notna().to_numpy().any(axis=1)


def _is_row_names(column: pd.Series) -> bool:
    labels = column.dropna()
    if pd.api.types.is_numeric_dtype(labels) and (labels % 1 != 0).any():
        return False
    return labels.is_unique


def _check_widths(
    frame: pd.DataFrame, counts: np.ndarray, width: int, sep: str, options: ReadOptions
) -> None:
    """Refuse rows with more or fewer cells than there are columns: their cells may have moved."""
    for row in frame.index[_filled(frame.iloc[:, width:])][:1]:
        raise ValueError(
            f"row {row} has {counts[row - 1]} cells, but the table has {width} columns; put "
            f"quotes round any cell that holds {sep!r}, or say --skip-rows {row}. "
            "If the layout was misjudged, say --header or --sep."
        )
    # A separator at the end of most lines makes a column that the others need not have.
    needed = width
    while needed and frame.iloc[:, needed - 1].isna().all():
        needed -= 1
    short = frame[(counts[frame.index - 1] < needed) & ~among(frame.index, options.keep_rows)]
    # A row of a single cell of text is a note, which moves no number.
    lone_text = (counts[short.index - 1] == 1) & ~short[0].astype(str).str.match(r"[-+.\d]")
    for row in short.index[_filled(short) & ~lone_text][:1]:
        raise ValueError(
            f"row {row} has only {counts[row - 1]} of {width} cells; say --skip-rows {row}, "
            "or --keep-rows all if the cells that short rows lack are their last."
        )


def read_cells(content: bytes, options: ReadOptions, missing: frozenset[str]) -> Cells:
    """The cells below the header. Columns that are not plainly numbers stay text."""
    csv.field_size_limit(LONGEST_CELL)
    text = decode(content, options.encoding)
    encoding = options.encoding or ("utf-8-sig" if content.startswith(codecs.BOM_UTF8) else "utf-8")
    found = layout.settle(text, options, missing)
    content = (layout.for_parser(text, found.sep).removesuffix("\n") + "\n").encode()
    del text
    counts = _count_cells(content, found.sep)
    check_spans(options.skip_rows, len(counts))
    numbers = np.arange(1, len(counts) + 1)
    wanted = (numbers >= found.first) & (counts > 0) & ~among(numbers, options.skip_rows)
    if not wanted.any():
        raise ValueError("there are no rows of data.")
    parse = functools.partial(
        pd.read_csv,
        sep=found.sep,
        decimal=found.decimal,
        header=None,
        names=range(counts[wanted].max()),
        skiprows=np.flatnonzero(~wanted),
        skip_blank_lines=False,
        skipinitialspace=True,
        keep_default_na=False,
        low_memory=False,
    )
    try:
        gaps = ["", "NA", "NaN", "nan"]
        frame = parse(io.BytesIO(content), na_values=gaps, **EXACT_FLOATS).set_axis(numbers[wanted])
    except ValueError:
        _count_cells(content, found.sep, strict=True)
        raise

    names = found.names or [""] * found.width
    # R's write.table gives the row names no cell in the header.
    one_short = len(names) == found.width - 1 and _filled(frame.iloc[:, len(names) :]).mean() > 0.5
    if one_short and _is_row_names(frame[0]):
        names = ["", *names]
    frame = frame.reindex(columns=range(max(len(names), frame.shape[1])))
    _check_widths(frame, counts, len(names), found.sep, options)

    names = ["" if MADE_UP_NAME.fullmatch(name) else name for name in names]
    distinct = distinct_names(names)
    notes = [f"the header is row {found.header}"] * (found.header > 1)
    notes += [f"no header, and the data begin at row {found.first}"] * (not found.header)
    notes += ["decimal commas"] * (found.decimal == ",")
    unnamed = frozenset(made for made, name in zip(distinct, names, strict=True) if not name)

    def verbatim() -> pd.DataFrame:
        cells = parse(io.BytesIO(content), dtype=str, na_values=[""])
        return cells.reindex(columns=range(len(names))).set_axis(distinct, axis=1)

    return Cells(
        frame.iloc[:, : len(names)].set_axis(distinct, axis=1),
        unnamed,
        distinct[: next((j for j, name in enumerate(names) if name), 0)],
        found.decimal,
        bool(found.header),
        notes,
        Dialect(found.sep, found.decimal, encoding, unnamed if found.header else frozenset()),
        verbatim,
    )
