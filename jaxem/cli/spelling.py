"""How numbers and missing cells are written in files."""

import re

MISSING = frozenset(
    {
        *("", "-", "--", "---", "\N{EN DASH}", "\N{EM DASH}", "?", ".", "..", "\\n"),
        *("na", "n/a", "n.a.", "#n/a", "#na", "<na>", "nan", "-nan"),
        *("null", "(null)", "none", "nil", "missing"),
    }
)
OTHER_MARK = {".": ",", ",": "."}
# Marks between thousands that are never a decimal mark.
GROUPING = " '\N{RIGHT SINGLE QUOTATION MARK}"
LOOKALIKES = {
    "\N{MINUS SIGN}": "-",
    "\N{NO-BREAK SPACE}": " ",
    "\N{NARROW NO-BREAK SPACE}": " ",
    "\N{THIN SPACE}": " ",
}
_TO_ASCII = str.maketrans(LOOKALIKES)

# A number in any convention, perhaps with a currency, a bound or a unit. Such cells make a column
# count as numeric, so that it is refused by row instead of being left out as text.
NUMBER_LIKE = (
    r"[-+(<>=~'\"$€£¥ ]*"
    rf"(?:[0-9]+(?:(?:,[0-9]{{2}})*[.,{GROUPING}][0-9]{{3}})*(?:[.,][0-9]*)?|[.,][0-9]+)"
    r"(?:[eEdD][-+]?[0-9]+)?(?: ?[-%$€£¥)*\"]| ?°[CF]?| [A-Za-zµ/²³]{1,5}|[mck]?[mg]|m?s)?"
)


def plain(decimal: str) -> str:
    """The pattern of a number without thousands marks, given the possible decimal marks."""
    digits = rf"(?:[0-9]+(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)"
    return rf"[-+]?(?:{digits}(?:[eE][-+]?[0-9]+)?|[iI]nf(?:inity)?|INF)"


def grouped(marks: str, decimal: str) -> str:
    """The pattern of a number with one of `marks` between its thousands."""
    return rf"[-+]?[1-9][0-9]{{0,2}}(?:[{marks}][0-9]{{3}})+(?:[{decimal}][0-9]+)?"


_WITH_MARK = {
    mark: re.compile(f"{plain(mark)}|{grouped(other + GROUPING, mark)}")
    for mark, other in OTHER_MARK.items()
}


def tidy(cell: str) -> str:
    """A cell without its padding, and with ASCII spaces and minus signs."""
    return cell.translate(_TO_ASCII).strip()


def marks_of(cell: str) -> str:
    """The decimal marks with which a cell is a number: both for 12 or 1,234, none for text."""
    return "".join(mark for mark, pattern in _WITH_MARK.items() if pattern.fullmatch(cell))
