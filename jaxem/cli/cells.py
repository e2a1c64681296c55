"""A file's cells before any column is chosen, whatever its format."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxem.cli.options import LAST_ROW


class Dialect(NamedTuple):
    """How a text file is written, so that whatever opens it will open the output too."""

    sep: str = ","
    decimal: str = "."
    encoding: str = "utf-8"
    nameless: frozenset[str] = frozenset()
    """The columns whose cell in the header is empty."""


class Cells(NamedTuple):
    """`frame` is indexed by row number, and its columns have distinct names."""

    frame: pd.DataFrame
    unnamed: frozenset[str] = frozenset()
    """The columns whose names were made up."""
    row_labels: Sequence[str] = ()
    """The columns of row labels that R or pandas wrote."""
    decimal: str = "."
    has_header: bool = True
    notes: Sequence[str] = ()
    dialect: Dialect = Dialect()
    verbatim: Callable[[], pd.DataFrame] | None = None
    """For a text file: `frame` with every cell as it was written."""


def distinct_names(names: Iterable[object]) -> list[str]:
    """The names on one line each; an empty one is x and its position, and a repeat gets .1, .2."""
    given = [" ".join(str(name).split()) for name in names]
    reserved, found = set(given), dict[str, None]()
    for j, name in enumerate(given):
        stem, repeat = name or f"x{j}", 0
        new = stem
        while new in found or (new != name and new in reserved):
            repeat += 1
            new = f"{stem}.{repeat}"
        found[new] = None
    return list(found)


def among(numbers: np.ndarray | pd.Index, spans: Sequence[range]) -> np.ndarray:
    """Which row numbers lie in any of the spans."""
    inside = np.zeros(len(numbers), bool)
    for span in spans:
        inside |= (numbers >= span.start) & (numbers < span.stop)
    return inside


def check_spans(spans: Sequence[range], n_rows: int) -> None:
    """Refuse to skip rows that the file does not have."""
    for span in spans:
        if (row := span.start if span.stop == LAST_ROW else span.stop - 1) > n_rows:
            raise ValueError(f"--skip-rows has row {row}, but the last row is {n_rows}.")


def list_rows(numbers: Iterable[int], most: int | None = None) -> str:
    """Increasing row numbers as the options take them, such as 2,10-12."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    shown = [f"{first}-{last}" if last > first else f"{first}" for first, last in runs[:most]]
    return ",".join(shown) + ",..." * (len(shown) < len(runs))
