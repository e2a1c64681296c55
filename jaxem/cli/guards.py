"""Refuse what is in a table but is not data: stray cells, and rows of units or totals."""

import re
from collections.abc import Iterator

import numpy as np
import pandas as pd

from jaxem.cli import spelling
from jaxem.cli.cells import Cells, among, list_rows
from jaxem.cli.columns import Column, counts_up
from jaxem.cli.options import ReadOptions
from jaxem.core import text

_TOTAL = r"(?:grand |sub[- ]?)?totals?|totale|totaal|totalt|sum|summe|summa|suma|somme|gesamt"
TOTAL_LABEL = re.compile(rf"(?i)(?:{_TOTAL}):?")
# Such as "Adelie Total", which only counts in the first column of text.
GROUP_TOTAL_LABEL = re.compile(rf"(?i)(?:{_TOTAL})[: ].{{1,30}}|.{{1,30}} (?:sub)?total:?")
# These are also the names of categories, so they count only in the last few rows.
STATISTIC_LABEL = re.compile(r"(?i)(?:mean|average|avg|median|std|sd|stdev|min|max|count)[.:]?")
FOOTER_ROWS = 8
# A label on more than this share of the rows is a category.
RARE = 0.2
# Totals and their terms are often rounded.
CLOSE_SUM, ROUGH_SUM = 1e-3, 2e-2
# Among fewer rows, one may be the sum of the others by chance.
SUM_TERMS = 3
SENTINELS = (-999, -9999, -99999, -999.9, -999.99)
# A spreadsheet may save dates as day numbers, which only the name gives away.
DATE_NAME = re.compile(r"(?i)(.*[ _.])?(date|datetime|timestamp)([ _.].*)?")
MOST_SHOWN = 20
LONGEST_SHOWN = 40


def _shown(cell: object) -> str:
    cell = str(cell).strip()
    return repr(cell if len(cell) <= LONGEST_SHOWN else cell[:LONGEST_SHOWN] + "...")


def _labelled_totals(cells: Cells) -> dict[int, str]:
    """The label of each row that calls itself a total."""
    found: dict[int, str] = {}
    texts = [column for _, column in cells.frame.items() if column.dtype.kind not in "iufbmM"]
    for j, column in enumerate(texts):
        codes, labels = pd.factorize(column.astype("string"))
        counts = np.bincount(codes + 1)[1:]
        above_footer = np.bincount(codes[:-FOOTER_ROWS] + 1, minlength=len(labels) + 1)[1:]
        for code, label in enumerate(map(str.strip, labels.tolist())):
            total = TOTAL_LABEL.fullmatch(label) or (j == 0 and GROUP_TOTAL_LABEL.fullmatch(label))
            footer = j == 0 and counts[code] == 1 and not above_footer[code]
            if (total and counts[code] <= max(1, RARE * len(codes))) or (
                footer and STATISTIC_LABEL.fullmatch(label)
            ):
                found |= dict.fromkeys(column.index[codes == code], label)
    return dict(sorted(found.items()))


def _is_sum(row: np.ndarray, others: np.ndarray, at_edge: bool) -> bool:
    """Whether a row is the sum of the others, judged by the columns that can tell.

    All of them may agree roughly. In the first or last row, half of them may agree closely.
    """
    # A row that is no larger than the others in any column may equal their sum by chance.
    if not (np.abs(row) > np.fmax(np.fmax.reduce(others), -np.fmin.reduce(others))).any():
        return False
    others = np.nan_to_num(others)
    telling = ~np.isnan(row) & (np.count_nonzero(others, axis=0) >= SUM_TERMS)
    errors = np.abs(others.sum(axis=0) / row - 1)[telling]
    if len(errors) > 1 and (errors < ROUGH_SUM).all():
        return True
    return at_edge and 2 * (errors < CLOSE_SUM).sum() >= len(errors) > 0


def _unlabelled_totals(x: np.ndarray, filled: np.ndarray) -> Iterator[int]:
    """The positions of a first row that sums the rest, and of a footer that sums those above."""
    positions = np.flatnonzero(filled)
    with np.errstate(all="ignore"):
        if len(positions) > SUM_TERMS and _is_sum(x[positions[0]], x[positions[1] :], True):
            yield positions[0]
        for position in positions[SUM_TERMS:][-FOOTER_ROWS:]:
            if _is_sum(x[position], x[:position], position == positions[-1]):
                yield position


def refuse_totals(cells: Cells, x: np.ndarray, options: ReadOptions) -> None:
    """Refuse rows that are labelled as totals, or that add up as totals do."""
    numbers = cells.frame.index
    filled = ~np.isnan(x).all(axis=1)
    suspects = filled & ~among(numbers, options.keep_rows)
    labels = _labelled_totals(cells)
    found = {row: f"it says {_shown(label)}" for row, label in labels.items()}
    found = {row: why for row, why in found.items() if suspects[numbers.get_loc(row)]}
    for position in [] if found else list(_unlabelled_totals(x, filled)):
        if suspects[position]:
            found[numbers[position]] = "it is the sum of the other rows"
    for row, why in found.items():
        rows = list_rows(found, MOST_SHOWN)
        raise ValueError(
            f"row {row} looks like a row of totals: {why}; "
            f"say --skip-rows {rows}, or --keep-rows {rows} if it is data."
        )


def refuse_bad_cells(cells: Cells, columns: dict[str, Column]) -> None:
    """Refuse the first row of words, or else the first cell that is not a number."""
    frame, names = cells.frame, list(columns)
    for name, column in columns.items():
        if not column.mostly_numeric:
            words = frame[name][column.bad]
            what = f"text, such as {_shown(words.iloc[0])}" if len(words) else "empty"
            raise ValueError(f"column {name!r} is {what}; only numbers can be fitted.")
    bad = np.stack([column.bad for column in columns.values()], axis=1)
    if not bad.any():
        return
    position, j = np.argwhere(bad)[0]
    row, name, column = frame.index[position], names[j], columns[names[j]]
    cell = spelling.tidy(str(frame[name].iloc[position]))
    numeric = np.any([~np.isnan(other.values) for other in columns.values()], axis=0)
    wordy = bad.any(axis=1) & ~numeric
    like_number = re.fullmatch(spelling.NUMBER_LIKE, cell)
    at_top = not numeric[:position].any()
    if wordy[position] and not like_number and (len(names) > 1 or at_top):
        words = [_shown(frame[name].iloc[position]) for name in np.array(names)[bad[position]]]
        raise ValueError(
            f"row {row} has {text.listing(words, 4)} in place of numbers, like a row of units or "
            f"a note; say --skip-rows {list_rows(frame.index[wordy], MOST_SHOWN)}"
            + f", or --header {row} if it has the column names" * at_top
            + "."
        )
    mend, other = "mend it", spelling.OTHER_MARK[cells.decimal]
    if re.fullmatch(spelling.grouped(other, cells.decimal), cell):
        way_out = f"--thousands {other} if that is what {other!r} marks"
    elif spelling.marks_of(cell):
        way_out = f"--decimal {other} if the other numbers are written so too"
    elif at_top and not cells.has_header:
        way_out = f"--header {row} if that row has the column names"
    elif like_number:
        mend = "write plain numbers, with no unit, bound or bracket"
        way_out = f"--skip-rows {list_rows(frame.index[column.bad], MOST_SHOWN)}"
    elif len(cell) > LONGEST_SHOWN:
        way_out = f"--skip-rows {row}"
    else:
        way_out = f"--na {cell!r} if it means missing, or --skip-rows {row}"
    count = f" ({column.bad.sum():,} such cells)" * int(column.bad.sum() > 1)
    raise ValueError(
        f"row {row}, column {name!r} has {_shown(cell)}, which is not a number{count}; "
        f"{mend}, or say {way_out}, or --exclude {name!r}."
    )


def refuse_infinities(numbers: pd.Index, columns: dict[str, Column]) -> None:
    """Refuse the first infinite cell."""
    for name, column in columns.items():
        for position in np.flatnonzero(np.isinf(column.values))[:1]:
            raise ValueError(
                f"row {numbers[position]}, column {name!r} is infinite; "
                f"mend it, or say --na={column.values[position]} if it means missing."
            )


def refuse_weights(numbers: pd.Index, weights: np.ndarray, name: str) -> None:
    """Refuse the first weight that is missing or negative."""
    for position in np.flatnonzero(~(weights >= 0))[:1]:
        what = "no weight" if np.isnan(weights[position]) else f"the weight {weights[position]:g}"
        raise ValueError(
            f"row {numbers[position]}, column {name!r} has {what}; a weight is zero or more. "
            f"Mend it, or say --skip-rows {numbers[position]}."
        )


def doubts(columns: dict[str, Column]) -> list[str]:
    """Warnings of what may be data, and so is fitted, but probably is not."""
    found = []
    for name, column in columns.items():
        if counts_up(column):
            found.append(f"{name!r} counts up like row numbers; --exclude leaves it out.")
        elif DATE_NAME.fullmatch(name):
            found.append(f"{name!r} may be dates saved as numbers; --exclude leaves it out.")
        negative = column.values[column.values < 0]
        if len(negative) and negative[0] in SENTINELS and (negative == negative[0]).all():
            found.append(
                f"{name!r} has {negative[0]:g} and no other negative value; "
                f"if that means missing, say --na={negative[0]:g}."
            )
    return found
