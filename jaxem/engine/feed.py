"""The training data, shared out among workers: kept on the devices, or read again at each pass."""

import copy
import mmap
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, Self

import jax
import numpy as np

from jaxem.core.chunks import Block, Rows, chunk, n_rows, round_up
from jaxem.core.numerics import Precision
from jaxem.core.sources import is_mapped
from jaxem.engine import devices as hardware
from jaxem.engine.devices import Device, in_parallel
from jaxem.engine.workload import Workload, groups

# A block is at most this much work, so that Ctrl-C is heard.
MAX_BLOCK_SECONDS = 0.2
# A pass shorter than this is not worth sharing among workers.
MIN_SHARED_SECONDS = 2e-3


def _paged_in(rows: Rows) -> Rows:
    """Touch every page of a mapped file, so that the reader waits for the disk, not a worker."""
    for leaf in filter(is_mapped, jax.tree.leaves(rows.x)):
        leaf[:: max(1, mmap.PAGESIZE // max(abs(leaf.strides[0]), 1))].max()
    return rows


class Feed:
    """Blocks of the data in their own units and dtype, which serve every precision.

    A worker is a host thread that drives a device, or one core of a CPU. With `apart`, or if a
    pass is short, one worker holds all the rows, and the others are free for other restarts.
    """

    keeps: ClassVar[bool] = True
    """Whether every pass has the same rows."""
    in_step: ClassVar[bool] = False
    """Whether the restarts of a batch must begin together."""

    def __init__(
        self, work: Workload, devices: tuple[Device, ...], lanes: int, anchored: bool, apart: bool
    ) -> None:
        model, data, machine = work.model, work.data, work.machine
        self.work, self.model, self.data, self.machine = work, model, data, machine
        self.lanes, self.anchored, self.itemsize = lanes, anchored, 4
        """The pass that the chunks are sized for."""
        seconds = work.seconds(Precision("float32", anchored), lanes) * len(data) / data.total_rows
        size, room = work.row_bytes * len(data), machine.room(data.on_disk)

        own = hardware.local(devices)
        everyone = list(own * max(1, machine.workers // len(own)))
        count = 1 if apart else int(np.clip(2 * seconds / MIN_SHARED_SECONDS, 1, len(everyone)))
        count = min(count, data.total_rows)
        if hardware.span_hosts(devices) or (len(own) > 1 and (count > 1 or size > room)):
            count = len(everyone)
        self.homes: list[Device] = everyone[:count]
        """The device of each worker that holds a share of the rows."""
        self.spare: list[Device] = everyone[count : len(everyone) // count * count : count]
        """The devices on which further teams of workers could take restarts of their own."""
        self.devices = devices if count >= len(own) else own[:1]
        """All that hold rows, on every host."""

        parts = max(seconds / MAX_BLOCK_SECONDS, size / machine.block_bytes)
        self.slice_rows = max(1, -(-len(data) // (count * (1 + int(parts / count)))))
        self.shares: list[list[Block]] | None = None
        """Each worker's blocks, unless the data are too large to keep."""
        if size > room * (1 if machine.is_host else len(set(self.homes))):
            # Whole chunks need no padded copy.
            self.slice_rows = round_up(self.slice_rows + 1) // 2
            self.spare = []
        elif self.keeps:
            self.shares = self._load()

    def _load(self) -> list[list[Block]]:
        shares: list[list[Block]] = [[] for _ in self.homes]
        for blocks in self._stream():
            in_parallel(lambda w, blocks=blocks: shares[w].extend(blocks[w]), len(blocks))  # type: ignore[misc]
        return shares

    def make_room(self, lanes: int, precision: Precision) -> None:
        """Cut the rows again if need be: the anchored form can take a hundred times the memory."""
        itemsize = np.dtype(precision.dtype).itemsize

        def fits(x: Any) -> bool:
            size, _ = self._layout(x, self.slice_rows)
            return self.machine.fits(
                self.work.cost_of(x, precision.anchored), lanes, size, itemsize
            )

        if not all(map(fits, self.work.kinds)):
            self.lanes, self.anchored, self.itemsize = lanes, precision.anchored, itemsize
            if self.shares is not None:
                self.shares = None  # A card may not hold the rows twice.
                self.shares = self._load()

    def _layout(self, x: Any, n: int) -> tuple[int, int]:
        cost = self.work.cost_of(x, self.anchored)
        return self.machine.layout(cost, self.lanes, n, self.itemsize)

    @property
    def in_one_block(self) -> bool:
        """Whether one compiled loop can hold all the data."""
        alone = len(self.homes) == len(self.devices) == 1
        return alone and self.shares is not None and self.slice_rows >= len(self.data)

    def on(self, device: Device) -> Self:
        """The feed for a team on one of the `spare` devices."""
        if device == self.homes[0]:
            return self
        moved = copy.copy(self)
        moved.homes, moved.devices = [device], (device,)
        moved.shares = jax.device_put(self.shares, device)
        return moved

    def _blocks(self, whole: Rows, device: Device) -> Iterator[Block]:
        for index, rows in groups(self.model, whole):
            # A short last slice is padded to match the others, and shares their program.
            n = self.slice_rows if isinstance(index, slice) else n_rows(rows)
            block = chunk(rows, *self._layout(rows.x, n))
            # On an accelerator, a loop of unknown length waits for the host at every turn.
            block = block if self.machine.is_host else block._replace(used=None)
            yield jax.device_put(block, device)

    def _read_round(self, first: int) -> list[Rows]:
        starts = range(first, len(self.data), self.slice_rows)[: len(self.homes)]
        return [_paged_in(self.data.take(slice(s, s + self.slice_rows))) for s in starts]

    def _stream(self) -> Iterator[list[Iterable[Block]]]:
        firsts = range(0, len(self.data), self.slice_rows * len(self.homes))
        slices = self._read_round(0)
        for following in firsts[1:]:
            ahead = hardware.threads().submit(self._read_round, following)
            yield list(map(self._blocks, slices, self.homes))
            slices = ahead.result()
        yield list(map(self._blocks, slices, self.homes))

    def rounds(self) -> Iterable[list[Iterable[Block]]]:
        """A pass, as the blocks of each worker in turn. The next round is read meanwhile."""
        return self._stream() if self.shares is None else [list(self.shares)]
