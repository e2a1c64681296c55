"""Choose a table's columns, and turn their cells into numbers."""

import contextlib
import difflib
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxem.cli import spelling
from jaxem.cli.cells import Cells, distinct_names
from jaxem.cli.options import ReadOptions
from jaxem.core import text

ID_NAME = re.compile(r"(?i)(.*[ _.])?(id|idx|index|no\.?|nr\.?)|row(names?|id)?|#")
# A column of fewer rows may count up by chance.
COUNTER_ROWS = 10


class Column(NamedTuple):
    """A column as numbers, with NaN for the cells that are missing or `bad`."""

    values: np.ndarray
    bad: np.ndarray
    number_like: int
    """How many of the bad cells look like numbers all the same."""
    thousands: str = ""

    @property
    def n_numbers(self) -> int:
        """How many cells are numbers."""
        return int((~np.isnan(self.values)).sum())

    @property
    def mostly_numeric(self) -> bool:
        """Whether at least half of the cells that are there are numbers, or look like them."""
        return 2 * (self.n_numbers + self.number_like) >= self.n_numbers + self.bad.sum() > 0


def _thousands_mark(cells: pd.Series, plain: pd.Series, decimal: str) -> str:
    """The mark between thousands, where the column shows that it is no slip for a decimal mark."""
    mark = spelling.OTHER_MARK[decimal]
    marked = cells[~plain]
    marked = marked[marked.str.fullmatch(spelling.grouped(mark, decimal))]
    proven = marked.str.contains(rf"[{mark}][0-9]{{3}}[.,]").any()
    # Beside 1,200 the other numbers are whole and need no mark themselves.
    consistent = cells[plain].str.fullmatch("[-+]?[0-9]{1,3}").all()
    return mark if proven or consistent else ""


def _has_decimal_points(cells: pd.Series) -> bool:
    """Whether every cell is a number with a point or no mark, and most points cannot group."""
    pointed = cells[cells.str.contains(".", regex=False)]
    grouping = pointed.str.fullmatch(spelling.grouped(".", ",")).sum()
    return 2 * grouping < len(pointed) and cells.str.fullmatch(spelling.plain(".")).all()


def _parse_text(column: pd.Series, decimal: str, thousands: str, missing: frozenset[str]) -> Column:
    codes, distinct = pd.factorize(column.astype("string"))
    cells = pd.Series([spelling.tidy(cell) for cell in distinct.tolist()] + [""], dtype="string")
    there = ~cells.str.lower().isin(missing)
    if decimal == "," and _has_decimal_points(cells[there]):
        decimal, thousands = ".", ""
    plain = cells.str.fullmatch(spelling.plain(decimal)) & there
    thousands = thousands or _thousands_mark(cells, plain, decimal)
    marks = thousands + spelling.GROUPING
    good = (plain | (cells.str.fullmatch(spelling.grouped(marks, decimal)) & there)).to_numpy(bool)
    values = np.full(len(cells), np.nan)
    digits = cells[good].str.replace(f"[{marks}]", "", regex=True).str.replace(decimal, ".")
    values[good] = [float(cell) for cell in digits.tolist()]
    bad = there.to_numpy(bool) & ~good
    like = bad & cells.str.fullmatch(spelling.NUMBER_LIKE).to_numpy(bool)
    used = thousands if thousands and cells[good].str.contains(thousands, regex=False).any() else ""
    # The code of a missing cell is -1, which picks the empty cell at the end.
    return Column(values[codes], bad[codes], int(like[codes].sum()), used)


def parse(column: pd.Series, decimal: str, options: ReadOptions, missing: frozenset[str]) -> Column:
    """A column of any type as numbers."""
    if column.dtype.kind in "iuf":
        values = column.to_numpy(np.float64, na_value=np.nan, copy=True)
        parsed = Column(values, np.zeros(len(values), bool), 0)
    else:
        parsed = _parse_text(column, decimal, options.thousands or "", missing)
    for spelled in options.na:
        with contextlib.suppress(ValueError):
            parsed.values[parsed.values == float(spelled.replace(decimal, "."))] = np.nan
    return parsed


def _look_up(name: str, names: list[str], option: str) -> int:
    if (name := name.strip()) in names:
        return names.index(name)
    by_case = {other.lower(): other for other in names}
    close = difflib.get_close_matches(name.lower(), by_case, 1)
    hint = f"did you mean {by_case[close[0]]!r}?" if close else f"it has {text.listing(names, 12)}."
    raise ValueError(f"{option} names {name!r}, but the table has no such column; {hint}")


def _expand(lists: Sequence[str], names: list[str], option: str) -> list[str]:
    """The columns in lists such as `a,b` and `first:last`. A whole name always means itself."""
    found = []
    for listed in lists:
        for part in [listed] if listed in names else listed.split(","):
            ends = [part] if part.strip() in names else part.split(":", 1)
            first, last = (_look_up(end, names, option) for end in (ends[0], ends[-1]))
            if last < first:
                raise ValueError(f"{option} has {part!r}, but {names[last]!r} comes first.")
            found += names[first : last + 1]
    return list(dict.fromkeys(found))


def _find_fitted(names: list[str], fitted: Sequence[str]) -> list[str]:
    """The table's names for a fit's columns."""

    def bare(name: str) -> str:
        return re.sub(r"[ _.]", "", name).casefold()

    def find(name: str) -> str:
        """The name; or else the only one that differs from it just in case or spacing."""
        alike = [] if name in there else [other for other in spare if bare(other) == bare(name)]
        return spare.pop(spare.index(alike[0])) if len(alike) == 1 else name

    wanted, there = distinct_names(fitted), set(names)
    spare = sorted(there - set(wanted))
    wanted = list(map(find, wanted))
    if lacking := [repr(name) for name in wanted if name not in there]:
        raise ValueError(
            f"the fit needs the column{'s' * (len(lacking) > 1)} {text.listing(lacking)}, but the "
            f"table has {text.listing(names, 12)}; if the names differ, say --columns with the "
            f"table's names for {text.listing(wanted, 12)}, in that order."
        )
    return wanted


def select(names: list[str], options: ReadOptions) -> tuple[list[str], str | None, dict[str, str]]:
    """The columns that the options leave in, the weights column, and why the others are out."""
    weights = None
    if options.weights is not None:
        weights = names[_look_up(options.weights, names, "--weights")]
    chosen = _expand(options.columns, names, "--columns") or names
    if options.fitted and (not options.columns or set(chosen) == set(options.fitted)):
        chosen = _find_fitted(names, options.fitted)
    wanted = {*chosen, weights}
    left_out = {name: "not chosen" for name in names if name not in wanted}
    excluded = _expand(options.exclude, names, "--exclude")
    left_out |= {name: "excluded" for name in excluded if name != weights}
    chosen = [name for name in chosen if name not in left_out and name != weights]
    if not chosen:
        raise ValueError("--columns, --exclude and --weights leave no column to fit.")
    return chosen, weights, left_out


def counts_up(column: Column) -> bool:
    """Whether a column is consecutive whole numbers, as row numbers are."""
    values = column.values[~np.isnan(column.values)]
    return len(values) >= COUNTER_ROWS and values[0] % 1 == 0 and (np.diff(values) == 1).all()


def why_not_data(name: str, column: Column, cells: Cells) -> str | None:
    """Why a column is not fitted unless it is asked for, if it is not."""
    if not (column.n_numbers or column.bad.any()):
        return "empty"
    if name in cells.row_labels:
        return "an index"
    if not column.mostly_numeric:
        if column.n_numbers:
            return f"text, with {text.counted(column.n_numbers, 'number')}"
        return "text"
    first_unnamed = name in cells.unnamed and name == cells.frame.columns[0]
    if (first_unnamed or ID_NAME.fullmatch(name)) and cells.frame.shape[1] > 1:
        return "row numbers" if counts_up(column) else None
    return None
