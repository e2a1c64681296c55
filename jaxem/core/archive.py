"""Files of arrays under a versioned JSON header: an .npz without pickles, never half written."""

import glob
import json
import os
import uuid
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np


def write(path: Path, kind: str, version: int, header: dict, arrays: Sequence[np.ndarray]) -> None:
    """Replace the file at once, so that a kill at any moment leaves the old one or the new."""
    text = json.dumps({"format": f"jaxem {kind}", "version": version, **header})
    target = path.resolve()
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with open(partial, "xb") as file:
            np.savez(file, *arrays, header=np.frombuffer(text.encode(), np.uint8))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise type(error)(error.errno, f"Cannot write the {kind}: {error.strerror}", path) from None
    finally:
        partial.unlink(missing_ok=True)


def remove_partials(path: Path) -> None:
    """Delete what writers of this file left behind when they were killed."""
    target = path.resolve()
    for partial in target.parent.glob(f".{glob.escape(target.name)}.????????.partial"):
        partial.unlink(missing_ok=True)


def read(path: Path, kind: str, version: int, way_out: str = "") -> tuple[dict, list[np.ndarray]]:
    """The header and the arrays, or an error that names the file."""

    def refuse(problem: str) -> ValueError:
        return ValueError(f"{path} {problem}. {way_out}".strip())

    with open(path, "rb") as file:
        try:
            if zipfile.ZipFile(file).testzip():
                raise zipfile.BadZipFile
            file.seek(0)
            stored: Any = np.load(file, allow_pickle=False)
            header = json.loads(stored["header"].tobytes())
            found, newest = header["format"], int(header["version"])
            arrays = [stored[f"arr_{i}"] for i in range(len(stored) - 1)]
        except Exception:  # Damage can surface as almost any error of zipfile, NumPy or json.
            raise refuse(f"is damaged, or is not a jaxem {kind}") from None
    if found != f"jaxem {kind}":
        raise refuse(f"is not a jaxem {kind}, but a {found}")
    if newest > version:
        raise refuse(f"is from a newer jaxem (format {newest}; this one reads up to {version})")
    return header, arrays
