"""HTML for notebooks. All text is escaped, and colours are left to the notebook's theme."""

from collections.abc import Iterable, Sequence
from html import escape


def tag(name: str, text: object, style: str = "") -> str:
    """One element round some text."""
    attribute = f' style="{style}"' * bool(style)
    return f"<{name}{attribute}>{escape(str(text))}</{name}>"


def table(header: Sequence[str], rows: Iterable[Sequence[object]], bold: int | None = None) -> str:
    """A table, of which one row may stand out."""
    head = "".join(tag("th", cell) for cell in header)
    body = "".join(
        "<tr>" + "".join(tag("td", c, "font-weight:bold" * (i == bold)) for c in row) + "</tr>"
        for i, row in enumerate(rows)
    )
    return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"


def folded(title: str, content: str) -> str:
    """HTML that shows only when its title is clicked."""
    return f"<details>{tag('summary', title, 'cursor:pointer')}{content}</details>"


def notes(texts: Iterable[str]) -> str:
    """Paragraphs that are hard to miss."""
    style = "border-left:3px solid #d97706;padding-left:0.6em"
    return "".join(tag("p", text, style) for text in texts)
