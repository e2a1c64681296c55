"""Compiled programs on disk, found by their arguments. JAX's own cache has to trace them first."""

import contextlib
import hashlib
import os
import pickle
import platform
import re
import sys
import threading
from pathlib import Path
from typing import Any

import equinox
import jax
import jaxlib
import numpy as np
from jax.experimental import serialize_executable

import jaxem
from jaxem.core import writing
from jaxem.core.compiling import Program, make_room

CPU_INFO = Path("/proc/cpuinfo")


def _digest(*values: Any) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:32]


def _setting() -> str:
    """All that a program depends on but its arguments: the code, the processor and the flags."""
    sources = [path.read_bytes() for path in sorted(Path(jaxem.__file__).parent.rglob("*.py"))]
    versions = sys.version, *(module.__version__ for module in (equinox, jax, jaxlib, np))
    flags = sorted(item for item in os.environ.items() if item[0].startswith(("JAX_", "XLA_")))
    if CPU_INFO.exists():  # Hosts that share a home may differ, and containers change their names.
        processor = re.findall(r"(?m)^(?:model name|flags|Features).*", CPU_INFO.read_text())[:2]
    else:
        processor = [platform.node(), platform.processor()]
    return _digest(hashlib.sha256(b"".join(sources)).digest(), versions, flags, processor)


class Shelf:
    """Runs the programs of built-in models, whose maths their settings and shapes alone decide."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._setting = folder, _setting()
        self._loaded: dict[Any, Any] = {}
        self._locks: dict[Any, threading.Lock] = {}

    def __call__(self, program: Program, quick: bool, arguments: tuple) -> Any:
        values, static = program.separate(arguments)
        leaves, structure = jax.tree.flatten(values)
        kind = program.name, quick, static, structure, *map(jax.typeof, leaves)
        with self._locks.setdefault(kind, threading.Lock()):
            if (compiled := self._loaded.get(kind)) is None:
                if make_room():
                    self._loaded.clear()
                path = self._folder / f"{program.name}-{_digest(self._setting, kind)}"
                compiled = _load(path) or _keep(path, program.compile(quick, arguments))
                self._loaded[kind] = compiled
        return compiled(*values)


def _load(path: Path) -> Any:
    try:
        code, *examples = pickle.loads(path.read_bytes())
        return serialize_executable.deserialize_and_load(code, *map(jax.tree.structure, examples))
    except Exception:  # Whatever is wrong with a file, compiling again mends it.
        return None


def _keep(path: Path, compiled: Any) -> Any:
    code, *structures = serialize_executable.serialize(compiled)
    # The structure of a module does not survive pickling, but a module does.
    examples = [structure.unflatten([0] * structure.num_leaves) for structure in structures]
    with contextlib.suppress(OSError), writing.replacing(path, "compiled program") as file:
        pickle.dump((code, *examples), file)
    return compiled
