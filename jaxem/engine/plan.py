"""Sizes of chunks and of batches of restarts, and the precisions to try, from shapes alone.

Nothing here reads a clock, so the same call always runs the same programs.
"""

import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import psutil

from jaxem.core.chunks import Cost, round_up
from jaxem.core.numerics import FAST_PRODUCTS, Precision

# On a CPU a block has room for this many chunks at least, so that small tables share programs.
MIN_CHUNKS, MIN_CHUNK_ROWS = 8, 64
# A larger file stays in the system's page cache, and out of this process's own memory.
CACHED_FILE_BYTES = 256e6
# The shares of a card's memory for the data and for a program's temporaries. The rest is for the
# state of a batch of restarts, and for the caller.
DATA_SHARE, WORKING_SHARE = 0.6, 1 / 8
# A card idles while the host reads a loop's test, so steps shorter than this go several to a test.
BURST_SECONDS, BURST = 2e-3, 4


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
    memory: float
    is_host: bool = True
    fast_products: bool = False
    """Whether `FAST_PRODUCTS` are faster than float32's own."""

    def seconds(self, cost: Cost, lanes: int, itemsize: int = 4) -> float:
        """The time for one row and a batch of restarts."""
        memory = (cost.shared + lanes * cost.own) / self.floats
        return (memory + lanes * cost.flops / self.flops) * itemsize / 4

    def fits(self, cost: Cost, lanes: int, size: int, itemsize: int) -> bool:
        """Whether there is memory for a pass over chunks of this size."""
        row_bytes = itemsize * (cost.shared + lanes * cost.own)
        return self.is_host or size == 1 or size * row_bytes <= self.max_chunk_bytes

    def burst(self, step_seconds: float) -> int:
        """How many steps a compiled loop takes between two tests of whether to go on."""
        return 1 if self.is_host or step_seconds > BURST_SECONDS else BURST

    def chunk_size(self, cost: Cost, lanes: int, n: int, itemsize: int = 4) -> int:
        """Rows in a chunk: a power of two, unless rows are long, which makes padding dear."""
        row_bytes = itemsize * (cost.shared + lanes * cost.own)
        if cost.turns > 1:
            most = np.clip(self.max_chunk_bytes / row_bytes, 1, self.chunk_rows[0])
            if not self.is_host:  # Each turn is a launch, however many rows it takes.
                most = max(0.875 * self.chunk_bytes / row_bytes, 1)  # Rounded up by an eighth.
            return round_up(-(-n // -(-n // int(most))), 8)
        least, most = self.chunk_rows
        if self.is_host:
            least = min(least, max(MIN_CHUNK_ROWS, round_up(n) // MIN_CHUNKS))
        most = min(most, n // MIN_CHUNKS if self.is_host else round_up(n))
        size = np.clip(self.chunk_bytes / row_bytes, least, max(least, most))
        return 1 << int(np.log2(max(1, min(size, self.max_chunk_bytes / row_bytes))))

    def layout(self, cost: Cost, lanes: int, n: int, itemsize: int = 4) -> tuple[int, int]:
        """The size of chunks for n rows, and how many a block has room for."""
        size = self.chunk_size(cost, lanes, n, itemsize)
        count = -(-n // size)
        if cost.turns > 1:
            return size, count
        if self.is_host:  # Empty chunks are skipped, so spare room costs no time.
            return size, round_up(max(count, MIN_CHUNKS), 8 if count > 16 else 1)
        return min(size, round_up(-(-n // count), 1 if count == 1 and n < 1e5 else 16)), count

    def room(self, on_disk: bool) -> float:
        """The most bytes of data to keep on the device. More are read again at each pass."""
        if not self.is_host:
            return DATA_SHARE * self.memory
        return CACHED_FILE_BYTES if on_disk else self.memory / 8


def _cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def accelerator(memory: float, fast_products: bool) -> Machine:
    """The figures for a card with this much memory."""
    # Compiled programs hold up to three times what a `Cost` counts, and may copy their block.
    chunk_bytes = min(WORKING_SHARE * memory / 8, 1e9)
    return Machine(
        workers=1,
        flops=4e13,
        floats=2e11,
        chunk_bytes=chunk_bytes,
        max_chunk_bytes=2 * chunk_bytes,  # So that float64 can finish on the same chunks.
        chunk_rows=(1024, 1 << 18),
        block_bytes=2 * chunk_bytes,
        batch_floats=8192,
        memory=memory,
        is_host=False,
        fast_products=fast_products,
    )


def _has_fast_products(device: Any) -> bool:
    """Data-centre cards since the A100. On others, three bfloat16 products gain little or lose."""
    if "cuda" not in device.client.platform_version.lower():
        return False
    capability = float(device.compute_capability)
    return capability == 8 or 9 <= capability < 11


def machine_for(device: Any) -> Machine:
    """The figures for a device."""
    if device.platform != "cpu":
        memory = (device.memory_stats() or {}).get("bytes_limit", 8e9)
        return accelerator(memory, _has_fast_products(device))
    return Machine(
        workers=_cores(),
        flops=2e11,
        floats=1.5e9,
        chunk_bytes=250e3,
        max_chunk_bytes=64e6,
        chunk_rows=(256, 1024),
        block_bytes=16e6,
        batch_floats=512,
        memory=_host_memory(),
    )


@functools.cache
def _host_memory() -> float:
    return psutil.virtual_memory().total


class Rung(NamedTuple):
    """A precision, and the error in a row's log-density at which a restart leaves it."""

    precision: Precision
    max_error: float


# Float32 only has to get near a maximum, as float64 finishes.
MAX_ERROR = {"float32": 1e-3, "float64": 1e-9, FAST_PRODUCTS: 1e-2}
# Nor need a run on a sample, and a pass in the anchored form takes several times as long.
SAMPLE_ERROR = 1e-3
# Under this many seconds a pass, float32 would not earn back its compile.
MIN_FLOAT32_SECONDS = 5e-4
# Under this many seconds for a pass of every restart, nor would the expanded form.
MIN_EXPANDED_SECONDS = 2e-3
# Under this many flops for each float moved, memory sets the pace whatever the product.
MIN_FAST_FLOPS = 64
# The most restarts in a batch, and the most bytes of parameters.
MAX_LANES, MAX_LANE_BYTES = 64, 8e6
# A batch leaves room in a chunk for this many long rows, over which their loop is vectorised.
MIN_LONG_ROWS = 64


def choose_lanes(machine: Machine, cost: Cost, restarts: int, param_bytes: float) -> int:
    """How many restarts to run at once, in batches of even size."""
    most = max(machine.batch_floats * cost.turns, cost.shared / 2) / cost.own
    if cost.turns > 1:
        most = min(most, machine.max_chunk_bytes / (4 * cost.own * MIN_LONG_ROWS))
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
    # Most cards are tens of times slower in float64, so there the whole batch counts.
    seconds = machine.seconds(cost(False), 1 if machine.is_host else lanes) * n
    if dtype is None and seconds >= MIN_FLOAT32_SECONDS:
        precisions.insert(0, Precision("float32", forms[0]))
        if machine.fast_products and cost(forms[0]).flops > MIN_FAST_FLOPS * cost(forms[0]).own:
            precisions.insert(0, Precision("float32", forms[0], FAST_PRODUCTS))
    errors = [MAX_ERROR.get(p.products, MAX_ERROR[p.dtype]) for p in precisions[:-1]] + [np.inf]
    return list(map(Rung, precisions, errors))


def for_sample(ladder: list[Rung]) -> list[Rung]:
    """The ladder for runs that only choose where to start on all rows."""
    return [rung._replace(max_error=max(rung.max_error, SAMPLE_ERROR)) for rung in ladder]


def exact_ladder(ladder: list[Rung]) -> list[Rung]:
    """The same forms in float64, from which a score is exact."""
    forms = sorted({rung.precision.anchored for rung in ladder})
    return [Rung(Precision("float64", f), np.inf if f else MAX_ERROR["float64"]) for f in forms]
