"""Sizes of chunks and of batches of restarts, and the precisions to try, from shapes alone.

Nothing here reads a clock, so the same call always runs the same programs.
"""

import os
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jaxem.core.chunks import Cost, round_up
from jaxem.core.numerics import Precision


class Machine(NamedTuple):
    """Rough figures for one worker: a CPU core, or a whole accelerator."""

    workers: int
    flops: float
    floats: float
    """Floats of working memory that it gets through in a second."""
    chunk_bytes: float
    """The working memory to aim for: the cache of a core, or a slice of a card's memory."""
    max_chunk_bytes: float
    chunk_rows: tuple[int, int]
    block_bytes: float
    """The most data in one block."""
    batch_floats: float
    """The floats for each row, over all restarts, beyond which a batch gains no more speed."""

    def seconds(self, cost: Cost, lanes: int, itemsize: int = 4) -> float:
        """The time for one row and a batch of restarts."""
        memory = (cost.shared + lanes * cost.own) / self.floats
        return (memory + lanes * cost.flops / self.flops) * itemsize / 4

    def chunk_size(self, cost: Cost, lanes: int, n: int, itemsize: int = 4) -> int:
        """Rows in a chunk: a power of two."""
        row_bytes = itemsize * (cost.shared + lanes * cost.own)
        least, most = self.chunk_rows
        size = np.clip(self.chunk_bytes / row_bytes, least, max(least, min(most, n / 8)))
        return 1 << int(np.log2(max(1, min(size, self.max_chunk_bytes / row_bytes))))


def machine_for(device: jax.Device) -> Machine:  # type: ignore[name-defined]
    """The figures for a device."""
    if device.platform == "cpu":
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return Machine(cores or 1, 2e11, 1.5e9, 250e3, 64e6, (256, 1024), 16e6, 512)
    memory = (device.memory_stats() or {}).get("bytes_limit", 8e9)
    return Machine(1, 2e13, 1e11, memory / 32, memory / 8, (1024, 1 << 20), memory / 16, 8192)


class Rung(NamedTuple):
    """A precision, and the error in a row's log-density at which a restart leaves it."""

    precision: Precision
    max_error: float


# Float32 only has to get near a maximum, as float64 finishes.
MAX_ERROR = {"float32": 1e-3, "float64": 1e-9}
# Under this many seconds a pass, float32 would not earn back its compile.
MIN_FLOAT32_SECONDS = 5e-4
# Under this many seconds for a pass of every restart, nor would the expanded form.
MIN_EXPANDED_SECONDS = 2e-3
# The most restarts in a batch, and the most bytes of parameters.
MAX_LANES, MAX_LANE_BYTES = 64, 8e6


def choose_lanes(machine: Machine, cost: Cost, restarts: int, param_bytes: float) -> int:
    """How many restarts to run at once, in batches of even size."""
    most = max(machine.batch_floats, cost.shared / 2) / cost.own
    room = MAX_LANE_BYTES * machine.max_chunk_bytes / 64e6 / param_bytes
    most = int(np.clip(min(most, room), 1, MAX_LANES))
    return -(-restarts // -(-restarts // most)) if restarts < 8 * most else round_up(most + 1) // 2


def choose_ladder(
    machine: Machine, cost: Callable[[bool], Cost], n: int, restarts: int, dtype: str | None
) -> list[Rung]:
    """The precisions through which a restart passes, fastest first."""
    lanes = min(restarts, MAX_LANES)
    expanded, anchored = (machine.seconds(cost(form), lanes) / lanes for form in (False, True))
    forms = [False, True]
    if anchored <= expanded or 2 * anchored * n * restarts < MIN_EXPANDED_SECONDS:
        forms = [True]
    precisions = [Precision(dtype or "float64", form) for form in forms]
    if dtype is None and machine.seconds(cost(False), 1) * n >= MIN_FLOAT32_SECONDS:
        precisions.insert(0, Precision("float32", forms[0]))
    errors = [MAX_ERROR[precision.dtype] for precision in precisions[:-1]] + [np.inf]
    return list(map(Rung, precisions, errors))
