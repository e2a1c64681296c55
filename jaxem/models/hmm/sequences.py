"""The caller's sequences as a data set whose rows are whole sequences."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from typing import Any, ClassVar, Self

import jax
import numpy as np

from jaxem.core import text
from jaxem.core.data import SMALL_CELLS, Dataset
from jaxem.core.numerics import namespace
from jaxem.families import Family, Regression
from jaxem.models.hmm.steps import Steps, choose_grids, times


@dataclasses.dataclass(frozen=True, eq=False)
class Runs:
    """Some sequences, as runs of rows in one table of steps."""

    table: Dataset
    """All the steps. Once bound, it keeps those that say something, with their weights."""
    says: np.ndarray
    """Which of the table's rows those are."""
    starts: np.ndarray
    lengths: np.ndarray
    observed: np.ndarray
    """How many steps of each sequence say something."""
    grids: np.ndarray

    @property
    def shape(self) -> tuple[int, int]:
        """Sequences by columns."""
        return len(self.starts), self.table.x.shape[1]

    def __getitem__(self, rows: slice | np.ndarray) -> "Runs":
        own = self.starts, self.lengths, self.observed, self.grids
        return Runs(self.table, self.says, *(values[rows] for values in own))

    def padded(self, turns: int, pieces: int) -> Steps:
        """The sequences on one grid. A step that says nothing copies one that does."""
        time = times(turns, pieces)
        rows = np.minimum(self.starts[:, None, None] + time, len(self.says) - 1)
        seen = (time < self.lengths[:, None, None]) & self.says[rows]
        cells = self.table.x.take(np.where(seen, rows, self.says.argmax()).ravel(), axis=0)
        cells = cells if cells.dtype == np.float32 else cells.astype(float, copy=False)
        return Steps.of(cells, seen, self.lengths.astype(np.int32))

    def groups(self) -> Iterator[tuple[Any, Steps]]:
        """(Row index, steps) for each grid."""
        if (self.grids == self.grids[0]).all():
            yield slice(None), self.padded(*self.grids[0])
            return
        for grid in np.unique(self.grids, axis=0):
            index = np.flatnonzero((self.grids == grid).all(axis=1))
            yield index, self[index].padded(*grid)

    def progress(self) -> np.ndarray:
        """How far through its sequence each step of the table is, from 0 to 1."""
        since = np.arange(len(self.says)) - np.repeat(self.starts, self.lengths)
        return (since + 0.5) / np.repeat(self.lengths, self.lengths)


@dataclasses.dataclass(frozen=True, eq=False)
class Sequences(Dataset):
    """`x` is `Runs`. Weights are by sequence, but totals count steps, as BIC and tolerances do."""

    single: bool = False
    """Whether the caller gave one sequence, and not a list."""

    row_name: ClassVar[str] = "sequence"

    @property
    def _in_use(self) -> Runs:
        return self.x if self.kept is None else self.x[self.kept]

    @functools.cached_property
    def total_weight(self) -> float:
        return float((self._in_use.observed * (1 if self.weights is None else self.weights)).sum())

    @property
    def row_weight(self) -> float:
        return min(1.0, self.total_weight / self._in_use.observed.sum())

    @property
    def small(self) -> bool:
        return len(self.x.says) * self.width <= SMALL_CELLS

    @property
    def extent(self) -> str:
        steps = int(self._in_use.lengths.sum())
        weight = f" (observed weight {self.total_weight:,.6g})" * (self.total_weight != steps)
        return f"{text.counted(len(self), 'sequence')}, {text.counted(steps, 'step')}{weight}"

    def weighted_steps(self) -> Dataset:
        """The steps of the sequences in use, each with its sequence's weight."""
        if self.weights is None and self.kept is None:
            return dataclasses.replace(self.x.table, weights=None, kept=None)
        weights = np.zeros(len(self.x.starts))
        weights[slice(None) if self.kept is None else self.kept] = (
            1 if self.weights is None else self.weights
        )
        weights = np.repeat(weights, self.x.lengths)
        return dataclasses.replace(self.x.table, weights=weights, kept=None).keep(weights > 0)

    def bound_to(self, table: Dataset) -> Self:
        """With the steps as a family has bound them, and without sequences that say nothing."""
        says = np.zeros(len(self.x.says), bool)
        says[slice(None) if table.kept is None else table.kept] = True
        observed = np.add.reduceat(says, self.x.starts, dtype=int)
        runs = dataclasses.replace(self.x, table=table, says=says, observed=observed)
        data = dataclasses.replace(self, x=runs)
        return data.keep(data._in_use.observed > 0)  # type: ignore[return-value]

    @contextlib.contextmanager
    def located(self) -> Iterator[None]:
        """Make an error that names a row of the table of steps name the sequence too."""

        def place(match: re.Match) -> str:
            sequence = np.searchsorted(self.x.starts, int(match[1]), side="right") - 1
            return f"at row {int(match[1]) - self.x.starts[sequence]} of sequence {sequence}"

        try:
            yield
        except ValueError as error:
            if self.single:
                raise
            raise ValueError(re.sub(r"at row (\d+)", place, str(error))) from None

    def by_row(self, values: np.ndarray) -> np.ndarray:
        return values if values.ndim == 1 else np.fromiter(values, object, len(values))

    def present(self, values: np.ndarray) -> Any:
        if values.dtype != object:
            return values[0] if self.single else values
        each = [own[:length].copy() for own, length in zip(values, self.x.lengths, strict=True)]
        return each[0] if self.single else each

    def completed(self, filled: Any, decode: Callable[[np.ndarray], Any]) -> Any:
        given = np.split(self.x.table.x, self.x.starts[1:])
        pairs = zip(given, [filled] if self.single else filled, strict=True)
        each = [Dataset(x, flat=self.flat).completed(own, decode) for x, own in pairs]
        return each[0] if self.single else each


def _is_many(x: Any, family: Family) -> bool:
    if hasattr(x, "shape"):
        return len(x.shape) == 3
    if isinstance(x, tuple) and isinstance(family, Regression):
        return False
    if not isinstance(x, list | tuple) or not x:
        return False
    if not isinstance(x[0], list | tuple):
        return bool(getattr(x[0], "shape", ()))
    if isinstance(family, Regression) or any(not isinstance(one, list | tuple) for one in x):
        return True
    sizes = set(map(len, x))
    if len(sizes) > 1 or not x[0] or np.ndim(x[0][0]):
        return True
    if sizes == {1} or family.width is not None:
        return sizes != {1} and family.width == 1
    raise ValueError(
        f"x is {len(x):,} lists of {len(x[0]):,} values, which may be steps or sequences; pass "
        "np.array(x) for one sequence, or [np.array(one) for one in x] for several."
    )


def _on_host(x: Any) -> Any:
    """Only traced arrays stay JAX's: the others can be checked, and laid out at no compile."""
    if isinstance(x, tuple):
        return tuple(map(_on_host, x))
    return np.asarray(x) if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) else x


def _read_each(sequences: Iterable[Any], family: Family) -> list[Dataset]:
    parts: list[Dataset] = []
    for number, sequence in enumerate(sequences):
        try:
            parts.append(family.read(_on_host(sequence)))
            first, width = parts[0], parts[-1].x.shape[1]
            if width != first.x.shape[1]:
                has = text.counted(width, "column")
                raise ValueError(f"x has {has}, but the first sequence has {first.x.shape[1]}.")
            if parts[-1].columns != first.columns:
                raise ValueError(
                    f"x has columns {parts[-1].columns}, but the first sequence has "
                    f"{first.columns}; give all the same ones, in one order."
                )
        except ValueError as error:
            raise ValueError(f"In sequence {number}: {error}") from None
    return parts


def read_sequences(x: Any, family: Family, k: int) -> Sequences:
    """One sequence, a list of them, or an array `[sequences, steps, columns]`."""
    if isinstance(x, Sequences):
        return x
    x = _on_host(x)
    if isinstance(x, Iterable) and not hasattr(x, "shape"):
        x = x if isinstance(x, tuple | Mapping | Set | str) else list(x)
    many = _is_many(x, family)
    if many and hasattr(x, "shape") and 0 not in x.shape:
        stacked = x if isinstance(x, jax.Array) else np.asanyarray(x)
        parts, lengths = [family.read(stacked.reshape(-1, x.shape[2]))], [x.shape[1]] * len(x)
    else:
        parts = _read_each(x, family) if many and len(x) else [family.read(x)]
        lengths = list(map(len, parts))
    cells = [part.x if isinstance(part.x, np.ndarray | jax.Array) else part.x[:] for part in parts]
    joined = namespace(cells).concatenate(cells) if len(cells) > 1 else cells[0]
    table, sizes = dataclasses.replace(parts[0], x=joined), np.array(lengths)
    starts, says = sizes.cumsum() - sizes, np.ones(sizes.sum(), bool)
    runs = Runs(table, says, starts, sizes, sizes, choose_grids(sizes, k))
    return Sequences(runs, table.columns, flat=table.flat, single=not many)
