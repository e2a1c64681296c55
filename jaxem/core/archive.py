"""Files of arrays under a versioned JSON header: an .npz without pickles, never half written."""

import json
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxem.core.writing import replacing


def write(path: Path, kind: str, version: int, header: dict, arrays: Sequence[np.ndarray]) -> None:
    """Replace the file at once."""
    text = json.dumps({"format": f"jaxem {kind}", "version": version, **header})
    with replacing(path, kind) as file:
        np.savez(file, *arrays, header=np.frombuffer(text.encode(), np.uint8))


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
