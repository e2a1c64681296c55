"""The caller's rows on the host, with their weights and labels, read a slice at a time."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import jax
import numpy as np
from jaxtyping import PyTree

from jaxem.core import text
from jaxem.core.chunks import Rows, n_rows
from jaxem.core.sources import Batches, Sliced, is_mapped

# Cells read at a time by checks that go through all the data.
SCAN_CELLS = 1 << 20
SMALL_CELLS = 1 << 14
# Rows of each known class that a sample always includes.
ROWS_PER_LABEL = 32


def _native(values: Any, widen: bool) -> Any:
    """A slice in a type that JAX takes, without changing any value that float64 can hold."""
    if isinstance(values, jax.Array) and not isinstance(values, jax.core.Tracer):
        values = np.asarray(values)
    if not isinstance(values, np.ndarray):
        return values
    if jax.dtypes.issubdtype(values.dtype, np.floating):
        narrow = values.itemsize <= 4 and not widen
        return values.astype(np.float32 if narrow else np.float64, copy=False)
    return values.astype(values.dtype.newbyteorder("="), copy=False)


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """Rows that are never copied or converted whole, so they may live on disk."""

    x: PyTree
    """Leaves that have a `shape` and can be indexed by a slice or by increasing row numbers."""
    columns: tuple[str, ...] | None = None
    weights: np.ndarray | None = None
    labels: np.ndarray | None = None
    kept: np.ndarray | None = None
    """The row numbers in use, where some rows carry no information. Positions count these."""
    flat: bool = False
    """Whether the caller gave one column as a vector."""

    row_name: ClassVar[str] = "row"
    """What messages call the thing that has one weight."""

    def __len__(self) -> int:
        return n_rows(self.x) if self.kept is None else len(self.kept)

    @functools.cached_property
    def width(self) -> int:
        """The number of cells in a row."""
        return sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(self.x))

    @property
    def on_disk(self) -> bool:
        """Whether the rows are read as they are needed."""
        return any(isinstance(a, Sliced) or is_mapped(a) for a in jax.tree.leaves(self.x))

    @property
    def sequential(self) -> bool:
        """Whether rows are best read in order, by one thread."""
        return any(isinstance(leaf, Batches) for leaf in jax.tree.leaves(self.x))

    @property
    def whole(self) -> "Dataset":
        """These rows; or, if they are one process's share, a sample that stands for all."""
        return self

    @property
    def total_rows(self) -> int:
        """The number of rows, over all processes."""
        return len(self)

    @property
    def small(self) -> bool:
        """Whether compiles cost more than passes. Both float types are then read as float64."""
        return self.total_rows * self.width <= SMALL_CELLS

    @functools.cached_property
    def total_weight(self) -> float:
        """The number of rows, counted with their weights."""
        return float(len(self) if self.weights is None else self.weights.sum())

    @property
    def row_weight(self) -> float:
        """The weight that counts as one observation: 1, unless the mean weight is less."""
        return min(1.0, self.total_weight / self.total_rows)

    @property
    def extent(self) -> str:
        """How many rows there are, as a summary says it."""
        weight = f" (total weight {self.total_weight:,.6g})"
        return text.counted(self.total_rows, "row") + weight * (
            self.total_weight != self.total_rows
        )

    def row_number(self, position: int) -> int:
        """Where the row at `position` is in the caller's data."""
        return int(position if self.kept is None else self.kept[position])

    def column_name(self, j: int | np.integer) -> str:
        """A column as a message names it."""
        return f"column {j if self.columns is None else repr(self.columns[j])}"

    def keep(self, mask: np.ndarray) -> "Dataset":
        """Only the positions where `mask` holds."""
        if mask.all():
            return self
        return dataclasses.replace(
            self,
            weights=None if self.weights is None else self.weights[mask],
            labels=None if self.labels is None else self.labels[mask],
            kept=np.flatnonzero(mask) if self.kept is None else self.kept[mask],
        )

    def take(self, positions: slice | np.ndarray) -> Rows:
        """The rows at increasing positions."""
        numbers = positions if self.kept is None else self.kept[positions]
        x = jax.tree.map(lambda leaf: _native(leaf[numbers], self.small), self.x)
        return Rows(
            x,
            np.ones(n_rows(x)) if self.weights is None else self.weights[positions],
            None if self.labels is None else self.labels[positions],
        )

    def scan(self) -> Iterator[tuple[int, Rows]]:
        """Every row once, as (first position, rows) in slices of a few megabytes."""
        size = max(1, SCAN_CELLS // max(self.width, 1))
        for start in range(0, len(self), size):
            yield start, self.take(slice(start, start + size))

    def by_row(self, values: np.ndarray) -> np.ndarray:
        """The results for one group of rows, in a form that joins with those of other groups."""
        return values

    def present(self, values: np.ndarray) -> Any:
        """The results for all rows, in the form in which the caller gave the rows."""
        return values

    def completed(self, filled: np.ndarray, decode: Callable[[np.ndarray], Any]) -> Any:
        """The caller's table, with the missing cells taken from the presented table `filled`."""
        for start, rows in self.scan():
            np.copyto(filled[start : start + len(rows.x)], rows.x, where=~np.isnan(rows.x))
        filled = decode(filled)
        return filled[:, 0] if self.flat and isinstance(filled, np.ndarray) else filled

    @functools.cached_property
    def _samples(self) -> dict[Any, Rows]:
        return {}

    def remember(self, name: Any, draw: Callable[[], Rows]) -> Rows:
        """A sample that is drawn only the first time that it is asked for."""
        if name not in self._samples:
            self._samples[name] = draw()
        return self._samples[name]

    def sample(self, size: int) -> Rows:
        """About `size` rows, always the same, that stand for all and have their total weight."""
        if len(self) <= size:
            return self.take(slice(None))
        return self.remember(size, lambda: self._draw(size))

    def label_examples(self) -> np.ndarray:
        """The positions of the first few rows of each known class."""
        labels = np.empty(0, int) if self.labels is None else self.labels
        known = np.flatnonzero(labels >= 0)
        firsts = [known[labels[known] == z][:ROWS_PER_LABEL] for z in np.unique(labels[known])]
        return np.concatenate([known[:0], *firsts])

    def _draw(self, size: int) -> Rows:
        rng = np.random.default_rng(0)
        total = len(self) if self.weights is None else self.weights.sum()
        if self.weights is None:
            draws = rng.choice(len(self), size, replace=False, shuffle=False)
        else:
            points = (np.arange(size) + rng.random(size)) * (total / size)
            draws = np.searchsorted(self.weights.cumsum()[:-1], points)
        draws = np.append(draws, self.label_examples())
        positions, counts = np.unique(draws, return_counts=True)
        return self.take(positions)._replace(weights=counts * (total / len(draws)))


def _per_row(values: Any, name: str, data: Dataset) -> np.ndarray:
    n, row = len(data), data.row_name
    try:
        array = np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be numbers, one for each {row}: {error}") from None
    if array.shape != (n,):
        raise ValueError(
            f"{name} has shape {array.shape}, but x has {text.counted(n, row)}; give one per {row}."
        )
    return array


def _refuse_first(bad: np.ndarray, values: np.ndarray, name: str, rule: str) -> None:
    if bad.any():
        row = int(bad.argmax())
        raise ValueError(f"{name} has {values[row]:g} at row {row}; {rule}.")


def annotate(data: Dataset, weights: Any, labels: Any, n_classes: int) -> Dataset:
    """Check and attach row weights and labels, and set aside the rows of zero weight."""
    if labels is not None:
        labels = _per_row(labels, "labels", data)
        rule = f"labels are whole numbers from 0 to {n_classes - 1}, or -1 for unknown"
        _refuse_first(~np.isin(labels, np.arange(-1, n_classes)), labels, "labels", rule)
        data = dataclasses.replace(data, labels=labels.astype(np.int32))
    if weights is None:
        return data
    weights = _per_row(weights, "weights", data)
    bad = ~np.isfinite(weights) | (weights < 0)
    _refuse_first(bad, weights, "weights", "weights must be finite and not negative")
    if not weights.any():
        raise ValueError("weights are all zero, which leaves no rows to fit.")
    return dataclasses.replace(data, weights=weights).keep(weights > 0)
