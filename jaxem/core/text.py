"""Small pieces of the summaries that people read."""

import textwrap
from collections.abc import Iterable, Sequence

# The characters in a line, and the columns of the data that a table shows.
WIDTH, COLUMNS = 100, 6


def note(message: str) -> str:
    """A paragraph that stands out from a summary."""
    return textwrap.fill(f"Note: {message}", WIDTH, subsequent_indent="  ")


def column_names(columns: Sequence[str] | None, count: int) -> list[str]:
    """The data's own names, or else x0, x1 and so on."""
    return list(columns or (f"x{j}" for j in range(count)))


def more_columns(count: int) -> str:
    """A line to follow a table that shows only the first `COLUMNS` of so many, if it is needed."""
    return f"\n... and {counted(count - COLUMNS, 'more column')}" * (count > COLUMNS)


def table(header: Sequence[str], rows: Iterable[Sequence[object]], most: int = 12) -> str:
    """Right-aligned columns, with floats to five figures and at most `most` rows."""
    cells = [[f"{v:.5g}" if isinstance(v, float) else str(v) for v in row] for row in rows]
    lines = [list(header), *cells[:most]]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    text = ["  ".join(map(str.rjust, line, widths)).rstrip() for line in lines]
    return "\n".join(text + [f"... and {len(cells) - most} more"] * (len(cells) > most))


def counted(n: float, noun: str, plural: str | None = None) -> str:
    """Such as "1 row" and "1,200 rows"."""
    return f"{n:,} {noun if n == 1 else plural or noun + 's'}"


def listing(items: Sequence[object], most: int = 6) -> str:
    """Such as "a, b, c and 4 more"."""
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(map(str, items[:most])) + more
