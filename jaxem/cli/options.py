"""The options that say how to read a table, for every subcommand that reads one."""

import argparse
import dataclasses
import re
import sys
from collections.abc import Callable, Sequence
from typing import Self

BLANKS = " "
SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": BLANKS, "comma": ",", "semicolon": ";"}
NO_HEADER = 0
LAST_ROW = sys.maxsize


def at_least(least: int) -> Callable[[str], int]:
    """The type of an option that is a whole number."""

    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(
                f"expected a whole number of at least {least}, not {text!r}"
            )
        return int(text)

    return parse


def _separator(text: str) -> str:
    separator = SEPARATOR_NAMES.get(text, text)
    if len(separator) != 1 or not separator.isascii() or separator in '"\r\n':
        raise argparse.ArgumentTypeError(f"expected one character, tab or space, not {text!r}")
    return separator


def _header(text: str) -> int:
    if text != "none" and not (text.isdecimal() and int(text)):
        raise argparse.ArgumentTypeError(f"expected a row number from 1, or none, not {text!r}")
    return NO_HEADER if text == "none" else int(text)


def _rows(text: str) -> list[range]:
    spans = []
    for part in ("1-" if text == "all" else text).split(","):
        match = re.fullmatch(r"\s*([1-9]\d{0,15})(-(\d{0,16}))?\s*", part)
        if match:
            last = int(match[3] or LAST_ROW - 1) if match[2] else int(match[1])
            spans.append(range(int(match[1]), last + 1))
        if not (match and spans[-1]):
            raise argparse.ArgumentTypeError(f"expected rows such as 2,10-12,345-, not {text!r}")
    return spans


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """What the user said about a file. Whatever is left empty is worked out from the file."""

    columns: Sequence[str] = ()
    exclude: Sequence[str] = ()
    weights: str | None = None
    skip_rows: Sequence[range] = ()
    keep_rows: Sequence[range] = ()
    na: Sequence[str] = ()
    sep: str | None = None
    decimal: str | None = None
    thousands: str | None = None
    header: int | None = None
    encoding: str | None = None
    fitted: Sequence[str] = ()
    """The names of a saved fit's columns, which are then the ones to read."""
    every_row: bool = False
    """Whether the rows are to be written out again, so that none is left out."""

    @classmethod
    def of(cls, args: argparse.Namespace) -> Self:
        """The options on a parsed command line."""
        values = {field.name: getattr(args, field.name, None) for field in dataclasses.fields(cls)}
        return cls(**{name: value for name, value in values.items() if value is not None})

    def refuse_all_but(self, allowed: Sequence[str], what: str) -> None:
        """Raise for an option that was given and has no meaning for `what`."""
        allowed = (*allowed, "fitted", "every_row")
        for field in dataclasses.fields(self):
            if field.name not in allowed and getattr(self, field.name) != field.default:
                raise ValueError(f"--{field.name.replace('_', '-')} does not apply to {what}.")


def add_arguments(parser: argparse.ArgumentParser, fitting: bool = True) -> None:
    """Declare the options in `ReadOptions`."""
    add = parser.add_argument_group(
        "columns and rows", "Rows are numbered as in a spreadsheet: the file's first line is row 1."
    ).add_argument
    add(
        "-c",
        "--columns",
        action="append",
        metavar="NAMES",
        help="the columns to use, such as a,b,c or first:last "
        f"(default: {'the numeric ones' if fitting else 'those of the fit'})",
    )
    add("-x", "--exclude", action="append", metavar="NAMES", help="columns to leave out")
    if fitting:
        add("-w", "--weights", metavar="NAME", help="a column of row weights; 2 is the row twice")
    add(
        "--skip-rows",
        type=_rows,
        action="extend",
        metavar="ROWS",
        help="rows to leave out, such as 2,10-12,345-",
    )
    add(
        "--keep-rows",
        type=_rows,
        action="extend",
        metavar="ROWS",
        help="rows that are data, though they look like totals or are short; or all",
    )
    add("--na", action="append", metavar="TEXT", help="one more spelling of a missing cell")

    add = parser.add_argument_group(
        "text files", "The layout is worked out from the file; a message says when that fails."
    ).add_argument
    add("--sep", type=_separator, metavar="CHAR", help="the separator: a character, tab or space")
    add("--decimal", choices=(".", ","), metavar="MARK", help="the decimal mark: . or ,")
    add("--thousands", choices=(".", ","), metavar="MARK", help="the thousands mark: . or ,")
    add("--header", type=_header, metavar="ROW", help="the row of column names, or none")
    add("--encoding", metavar="NAME", help="such as cp1252 or utf-16 (default: utf-8)")
