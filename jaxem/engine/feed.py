"""The training data on the device, shared out among workers."""

import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax

from jaxem.core.chunks import Block, Rows, chunk, n_rows, round_up
from jaxem.core.data import Dataset
from jaxem.core.model import Model
from jaxem.core.numerics import double_precision, tree_take
from jaxem.engine.plan import Machine

T = TypeVar("T")

# Room for at least this many chunks, so that all small tables share their programs.
MIN_CAPACITY = 8
# A block is at most this much work, so that Ctrl-C is heard.
MAX_BLOCK_SECONDS = 0.2
# A pass shorter than this is not worth sharing among threads.
MIN_SHARED_SECONDS = 2e-3


@functools.cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_name_prefix="jaxem")


def in_parallel(work: Callable[[int], T], count: int) -> list[T]:
    """`work(0)` to `work(count - 1)`, at once. XLA's own threads do little for small chunks."""

    def run(worker: int) -> T:
        with double_precision():
            return work(worker)

    others = [_threads().submit(run, worker) for worker in range(1, count)]
    return [run(0), *(future.result() for future in others)]


def groups(model: Model, rows: Rows) -> Iterator[tuple[Any, Rows]]:
    """`model.split`, with each row's weight and label."""
    for index, x in model.split(rows.x):
        yield index, tree_take(rows._replace(x=None), index)._replace(x=x)


class Feed:
    """Blocks of the data in their own units and dtype, which serve every precision."""

    def __init__(
        self,
        model: Model,
        data: Dataset,
        machine: Machine,
        lanes: int,
        anchored: bool,
        device: Any,
        workers: int,
    ) -> None:
        self.model, self.data, self.machine, self.device = model, data, machine, device
        self.lanes, self.anchored = lanes, anchored
        sample = data.sample(model.seed_size)
        probe, count = [rows for _, rows in groups(model, sample)], n_rows(sample)
        seconds = [machine.seconds(model.cost(r.x, anchored), lanes) * n_rows(r) for r in probe]
        self.seconds = sum(seconds) * len(data) / count
        """The time for one worker to take a full batch of restarts through all rows."""
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(probe)) * len(data) / count
        parts = max(self.seconds / MAX_BLOCK_SECONDS, size / machine.block_bytes)
        workers = int(max(1, min(workers, 2 * self.seconds / MIN_SHARED_SECONDS, len(data))))
        self.slice_rows = -(-len(data) // (workers * (1 + int(parts / workers))))
        starts = range(0, len(data), self.slice_rows)
        self.shares: list[list[Block]] = in_parallel(
            lambda w: [block for start in starts[w::workers] for block in self._blocks(start)],
            min(workers, len(starts)),
        )
        self.small = len(starts) == 1
        """Whether one compiled loop can hold all the data."""

    def _blocks(self, start: int) -> Iterator[Block]:
        whole = self.data.take(slice(start, start + self.slice_rows))
        for index, rows in groups(self.model, whole):
            # A short last slice is padded to match the others, and shares their program.
            n = self.slice_rows if isinstance(index, slice) else n_rows(rows)
            size = self.machine.chunk_size(self.model.cost(rows.x, self.anchored), self.lanes, n)
            capacity = round_up(max(-(-n // size), MIN_CAPACITY), 8 if n > 16 * size else 1)
            yield jax.device_put(chunk(rows, size, capacity), self.device)
