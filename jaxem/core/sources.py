"""Tables that are not in memory, behind the indexing that a `Dataset` needs."""

import mmap
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

# Scattered rows are read together if they fall in the same stretch of this many.
WINDOW_ROWS = 4096


def is_mapped(array: Any) -> bool:
    """Whether an array is a view of a file."""
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap)


class Sliced:
    """A table of which only slices of rows are ever asked, such as an HDF5 or Zarr array."""

    def __init__(self, values: Any) -> None:
        self.values = values
        self.shape = (values.shape[0], *(values.shape[1:] or (1,)))

    def _read(self, start: int, stop: int) -> np.ndarray:
        return np.asarray(self.values[start:stop]).reshape(stop - start, self.shape[1])

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        if isinstance(rows, slice):
            start, stop, step = rows.indices(self.shape[0])
            if step == 1:
                return self._read(start, stop)
            rows = np.arange(start, stop, step)
        chunks = getattr(self.values, "chunks", None) or [None]
        window = chunks[0] if isinstance(chunks[0], int) else WINDOW_ROWS
        runs = np.split(rows, np.flatnonzero(np.diff(rows // window)) + 1)
        return np.concatenate([self._read(int(r[0]), int(r[-1]) + 1)[r - r[0]] for r in runs])


class Batches(Sliced):
    """A source that yields the same batches of rows each time it is iterated.

    Reading forwards goes on from the last place, and reading backwards starts it again.
    """

    def __init__(self, source: Iterable, read: Callable[[Any], np.ndarray]) -> None:
        if isinstance(source, Iterator):
            raise ValueError(
                "x is an iterator, which gives its batches only once, and EM needs them at every "
                "step; pass an object whose __iter__ starts again from the first batch."
            )
        self.values, self._convert, self._lock = source, read, threading.Lock()
        self._first: np.ndarray | None = None
        n = sum(map(len, self._iterate()))
        self.shape = (n, 0 if self._first is None else self._first.shape[1])
        self._rest: Iterator[np.ndarray] = iter(())
        self._batch, self._start = np.empty((0, 0)), n

    def _iterate(self) -> Iterator[np.ndarray]:
        batches = (self._convert(batch) for batch in self.values if len(batch))
        for number, batch in enumerate(batches):
            if self._first is None:
                self._first = batch[:WINDOW_ROWS].copy()
            if batch.shape[1] != self._first.shape[1]:
                raise ValueError(
                    f"Batch {number} of x has {batch.shape[1]} columns, but the first has "
                    f"{self._first.shape[1]}."
                )
            if number == 0 and not np.array_equal(batch[:WINDOW_ROWS], self._first, equal_nan=True):
                raise self._changed()
            yield batch

    @staticmethod
    def _changed() -> ValueError:
        return ValueError(
            "x gave other batches when it was iterated again; it must give the same rows in the "
            "same order each time, so turn off any shuffling."
        )

    def _read(self, start: int, stop: int) -> np.ndarray:
        with self._lock:
            if start < self._start:
                self._rest, self._batch, self._start = self._iterate(), np.empty((0, 0)), 0
            parts: list[np.ndarray] = []
            while True:
                if start < self._start + len(self._batch):
                    # Copied, as a source may fill the same buffer with its next batch.
                    part = self._batch[max(start - self._start, 0) : stop - self._start]
                    if stop <= self._start + len(self._batch):
                        return np.concatenate([*parts, part])
                    parts.append(part.copy())
                batch = next(self._rest, None)
                if batch is None:
                    raise self._changed()
                self._batch, self._start = batch, self._start + len(self._batch)
