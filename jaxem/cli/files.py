"""What a file's name says: how to open it, its format, and what messages call it."""

import bz2
import contextlib
import gzip
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

STANDARD_INPUT = "-"
OPENERS: dict[str, Callable[..., IO[bytes] | gzip.GzipFile]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
PARQUET = (".parquet", ".pq")
SPARSE = (".npz", ".mtx", ".mm")
NOT_READ = dict.fromkeys((".xls", ".xlsx", ".ods", ".numbers"), "a spreadsheet; save it as CSV")
NOT_READ |= dict.fromkeys((".json", ".jsonl"), "JSON; save it as CSV")
NOT_READ |= dict.fromkeys(SPARSE, "for word counts, with --model plsa or lda")
NOT_READ[".zip"] = "an archive; unpack it"


def label(name: str) -> str:
    """A file as messages call it."""
    return "standard input" if name == STANDARD_INPUT else name


def format_of(name: str) -> str:
    """The ending of a file's name, before any for compression."""
    path = Path(name.lower())
    return (path.with_suffix("") if path.suffix in OPENERS else path).suffix


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
    """Put a file's name before any complaint about its content."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{label(name)}: {error}") from None


@contextlib.contextmanager
def naming_data(name: str) -> Iterator[None]:
    """The library calls the data by its argument's name; call them by the file's."""
    try:
        yield
    except ValueError as error:
        raise ValueError(re.sub(r"^(x|counts)(?= )", lambda _: label(name), str(error))) from None


def read_bytes(name: str) -> bytes:
    """A file's content, unpacked if its name says that it is compressed."""
    if name == STANDARD_INPUT:
        return sys.stdin.buffer.read()
    with OPENERS.get(Path(name).suffix.lower(), open)(name, "rb") as file:
        try:
            return file.read()
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise ValueError(f"cannot be read: {error}.") from None


def parquet() -> Any:
    """pyarrow, with its Parquet module."""
    try:
        import pyarrow.parquet
    except ImportError:
        raise ValueError("Parquet needs pyarrow: pip install pyarrow") from None
    return pyarrow
