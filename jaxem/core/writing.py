"""Files that are never half written."""

import contextlib
import glob
import os
import stat
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def replacing(path: Path, what: str) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once whole: a kill leaves the old one or the new."""
    target = path.resolve()
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        if path.exists() and not path.is_file():
            raise ValueError(f"Cannot write the {what} to {path}, which is not a plain file.")
        with open(partial, "xb") as file:
            if target.exists():  # A private file stays private.
                partial.chmod(stat.S_IMODE(target.stat().st_mode))
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise type(error)(error.errno, f"Cannot write the {what}: {error.strerror}", path) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def remove_partials(path: Path) -> None:
    """Delete what writers of this file left behind when they were killed."""
    target = path.resolve()
    for partial in target.parent.glob(f".{glob.escape(target.name)}.????????.partial"):
        partial.unlink(missing_ok=True)
