"""Settle a text file's separator, header row and decimal mark from its first rows."""

import csv
import io
import itertools
import re
from collections import Counter
from typing import NamedTuple

from jaxem.cli import spelling
from jaxem.cli.options import BLANKS, NO_HEADER, ReadOptions
from jaxem.cli.spelling import marks_of

# In order of preference. A file of one column is read with the first.
SEPARATORS = ("\t", ";", ",", "|", BLANKS)
SAMPLE_CHARACTERS = 100_000
SAMPLE_LINES = 50
# Aligned columns agree on nearly every row; prose, split at its spaces, does not.
BLANKS_AGREEMENT = 0.8
# A decimal mark must show itself in this share of the cells that it would turn into thousands.
MARK_SUPPORT = 0.1
# This many numbers are in rising order by chance once in 40,320 rows.
RISING_COLUMNS = 8

Rows = dict[int, list[str]]


class Layout(NamedTuple):
    """Rows count from 1. `first` is the row where the data may begin."""

    sep: str
    decimal: str
    header: int
    first: int
    names: list[str]
    width: int


def for_parser(text: str, sep: str) -> str:
    """The text, with runs of blanks made one space where they are the separator."""
    if sep != BLANKS:
        return text
    return re.sub(r"(?m)^ | $", "", re.sub(r"[ \t]+", " ", text))


def _split(sample: str, sep: str, options: ReadOptions) -> Rows:
    """The rows that have any text, by number."""
    lines = io.StringIO(for_parser(sample, sep))
    rows = {
        number: [spelling.tidy(cell) for cell in cells]
        for number, cells in enumerate(csv.reader(lines, delimiter=sep, skipinitialspace=True), 1)
        if any(map(str.strip, cells))
        and number >= (options.header or 0)
        and (number == options.header or not any(number in span for span in options.skip_rows))
    }
    if not options.header:
        return _without_comments(rows, sep)
    if sep == BLANKS and rows.get(options.header, [])[:1] == ["#"]:
        del rows[options.header][0]
    return rows


def _width(rows: Rows) -> int:
    """The usual number of cells, by the rows that hold a number if there are any."""
    data = [row for row in rows.values() if any(map(marks_of, row))] or rows.values()
    counts = Counter(map(len, data))
    return max(counts, key=lambda width: (counts[width], width), default=1)


def _without_comments(rows: Rows, sep: str) -> Rows:
    """Drop the # lines at the top, except a last one that names the columns, as NumPy's does."""
    marked = "#" if sep == BLANKS else "# "
    rest = dict(itertools.dropwhile(lambda item: item[1][0].startswith(marked), rows.items()))
    if not 0 < len(rest) < len(rows):
        return rows
    number, (first, *others) = list(rows.items())[-len(rest) - 1]
    names = [*filter(None, [first.lstrip("# ")]), *others]
    below = rest[min(rest)]
    is_header = len(names) == len(below) and any(map(marks_of, below))
    return {number: names} | rest if is_header and not any(map(marks_of, names)) else rest


def _separator(sample: str, options: ReadOptions) -> str:
    """The one on which most rows agree; among equals, the one that leaves numbers whole."""
    scores: dict[str, tuple[bool, int, int]] = {}
    for sep in SEPARATORS:
        rows = _split(sample, sep, options) if sep in sample else {}
        width = _width(rows)
        agreeing = sum(len(row) == width for row in rows.values())
        digits = sum(len(cell) for row in rows.values() for cell in row if marks_of(cell))
        enough = sep != BLANKS or not scores or agreeing >= BLANKS_AGREEMENT * len(rows)
        if width > 1 and enough:
            scores[sep] = (digits > 0, agreeing, digits)
    best = max(scores, key=scores.__getitem__, default=SEPARATORS[0])
    lines = list(_split(sample, SEPARATORS[0], options).items())
    split = [(number, row[0]) for number, row in lines if best in row[0]]
    if best not in (",", BLANKS) or not split or not all(marks_of(line) for _, line in split):
        return best
    # Every line that the separator would split is also a single number.
    if options.decimal == "," or options.thousands:
        return SEPARATORS[0]
    raise ValueError(
        f"row {split[0][0]}, {split[0][1]!r}, may be one number or several; "
        f"say --sep ';' for a single column, or --sep {best!r} for several."
    )


def _numeric_columns(rows: Rows, width: int, missing: frozenset[str]) -> list[int]:
    """The columns in which, from the first row with a number on, half the cells are numbers."""
    data = list(itertools.dropwhile(lambda row: not any(map(marks_of, row)), rows.values()))
    found = []
    for j in range(width):
        cells = [row[j] for row in data if j < len(row) and row[j].lower() not in missing]
        if cells and 2 * sum(bool(marks_of(cell)) for cell in cells) >= len(cells):
            found.append(j)
    return found


def _rises(row: list[str], numeric: list[int]) -> bool:
    try:
        values = [float(row[j].replace(",", ".")) for j in numeric]
    except (ValueError, IndexError):
        return False
    return all(before < after for before, after in itertools.pairwise(values))


def _numbers_are_names(number: int, rows: Rows, numeric: list[int]) -> bool:
    """Whether a first row such as 0,1,2 or 2019,2020,2021 is the header."""
    row = rows[number]
    numeric = [j for j in numeric if j < len(row) and (j or row[0])]
    # Such as the wavelengths above a table of spectra.
    doubtful = len(numeric) >= RISING_COLUMNS and [number] == [
        other for other in rows if _rises(rows[other], numeric)
    ]
    if numeric and all(re.fullmatch("[0-9]{1,9}", row[j]) for j in numeric):
        values = [int(row[j]) for j in numeric]
        steps = {after - before for before, after in itertools.pairwise(values)}
        below = (other[j] for other in rows.values() for j in numeric if j < len(other))
        fractions = any(re.search("[.,][0-9]", cell) for cell in below)
        from_zero = values == list(range(len(values)))
        # What pandas writes for a frame whose columns have no names.
        if from_zero and (not row[0] or (fractions and steps)):
            return True
        even = len(steps) == 1 and min(steps) > 0
        # Any two numbers are evenly spaced, so a pair needs more to set it apart.
        apart = len(values) > 2 or (steps == {1} and (fractions or values[0] >= 1000))
        doubtful = doubtful or from_zero or (even and apart)
    if doubtful:
        raise ValueError(
            f"row {number} ({', '.join(row[:4])}{', ...' * (len(row) > 4)}) may be column names "
            f"or data; say --header {number} or --header none."
        )
    return False


def _header(rows: Rows, width: int, numeric: list[int], missing: frozenset[str]) -> tuple[int, int]:
    """The header row, which is the fullest row of names above the numbers, and the next row."""
    filled, first = {}, None
    for number, row in rows.items():
        cells = [row[j] for j in numeric if j < len(row)]
        numbers = sum(bool(marks_of(cell)) for cell in cells)
        words = sum(bool(cell) and not marks_of(cell) for cell in cells)
        if all(cell.lower() in missing for cell in cells) and numeric:
            continue
        if words > numbers or not numeric:
            # A name that is left out at the left is that of an index, so it counts as there.
            count = sum(map(bool, row[1:])) + (len(row) == width - 1 and len(row) > 1)
            filled[number] = (not any(row[width:]), count)
        elif len(row) >= width or filled:
            first = first or number
            if 2 * numbers > len(numeric):
                break
    if filled:
        header = max(filled, key=filled.__getitem__)
        return header, header + 1
    first = first or min(rows)
    return (first, first + 1) if _numbers_are_names(first, rows, numeric) else (NO_HEADER, first)


def _decimal(rows: Rows, numeric: list[int], sep: str) -> str:
    votes: Counter[str] = Counter()
    doubtful: dict[str, list[tuple[int, str]]] = {".": [], ",": []}
    for number, row in rows.items():
        for cell in (row[j] for j in numeric if j < len(row)):
            if len(marks := marks_of(cell)) == 1:
                votes[marks] += 1
            for mark in marks if len(marks) == 2 else ():
                doubtful[mark] += [(number, cell)] * (mark in cell)
    for mark, other in spelling.OTHER_MARK.items():
        if votes[mark] > votes[other] and votes[mark] >= MARK_SUPPORT * len(doubtful[other]):
            return mark
    # Semicolons are used where a point separates thousands.
    for number, cell in doubtful[","] + doubtful["."] * (sep == ";"):
        mark = "," if "," in cell else "."
        raise ValueError(
            f"row {number} has {cell!r}, in which {mark!r} may mark decimals or thousands; "
            f"say --decimal {mark} or --thousands {mark}"
        )
    return "."


def settle(text: str, options: ReadOptions, missing: frozenset[str]) -> Layout:
    """The layout of `text`, whose lines end in a newline alone."""
    end = 0
    for _ in range(min((options.header or 0) + SAMPLE_LINES, len(text))):
        end = text.find("\n", end) + 1 or len(text)
    sample = text[: text.find("\n", max(end - 1, SAMPLE_CHARACTERS)) + 1 or None]
    sep = options.sep or _separator(sample, options)
    rows = _split(sample, sep, options)
    if options.header and options.header not in rows:
        raise ValueError(f"--header is {options.header}, but that row is empty or past the end.")
    if not rows:
        raise ValueError("there are no rows.")
    width = _width(rows)
    numeric = _numeric_columns(rows, width, missing)
    if options.header is None:
        header, first = _header(rows, width, numeric, missing)
    else:
        header, first = options.header, options.header + 1
    data = {number: row for number, row in rows.items() if number >= first}
    if options.thousands and options.thousands == options.decimal:
        raise ValueError("--decimal and --thousands must be different marks.")
    decimal = options.decimal or spelling.OTHER_MARK.get(options.thousands or "")
    decimal = decimal or _decimal(data, numeric, sep)
    return Layout(sep, decimal, header, first, rows.get(header, []), _width(data))
