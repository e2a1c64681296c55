"""A table of which each process holds its own rows.

Every process must learn the same units, draw the same starts and make the same plan. So they
pool a sample, and all do those things on that.
"""

import dataclasses
import functools
import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from jaxem.core import tables
from jaxem.core.chunks import Rows
from jaxem.core.data import Dataset
from jaxem.core.model import Model
from jaxem.core.sources import Sliced

T = TypeVar("T")

# The pooled sample has this many rows, or fewer if they are wide, but enough for the starts.
SAMPLE_ROWS, SAMPLE_CELLS = 1 << 16, 1 << 22


def gather(make: Callable[[], T]) -> list[T]:
    """What every process makes. If one fails, all do, so that none is left waiting."""
    from jax.experimental.multihost_utils import process_allgather

    try:
        value, problem = make(), None
    except Exception as error:
        value, problem = None, str(error)
    message = np.frombuffer(pickle.dumps((value, problem)), np.uint8)
    size = int(process_allgather(np.int32(len(message))).max())
    messages = process_allgather(np.pad(message, (0, size - len(message))))
    results = [pickle.loads(message.tobytes()) for message in messages]
    for process, (_, problem) in enumerate(results):
        if problem is not None:
            raise ValueError(f"In process {process}: {problem}")
    return [value for value, _ in results]


def require_same(what: str, value: Any) -> None:
    """Refuse to go on if the processes differ, as they would wait for each other for ever."""
    if any(other != value for other in gather(lambda: value)):
        raise ValueError(f"The processes differ in their {what}, which must be the same in all.")


@dataclasses.dataclass(frozen=True, eq=False)
class Pooled(Dataset):
    """A sample from every process, whose weights total those of all rows."""

    count: int = 0

    @property
    def total_rows(self) -> int:
        return self.count


@dataclasses.dataclass(frozen=True, eq=False)
class Share(Dataset):
    """This process's rows. Its totals and samples are those of all processes."""

    pooled: Any = None

    @property
    def whole(self) -> Dataset:
        return self.pooled

    @property
    def total_rows(self) -> int:
        return self.pooled.total_rows

    @functools.cached_property
    def total_weight(self) -> float:
        return self.pooled.total_weight

    def sample(self, size: int) -> Rows:
        rows = self.pooled.sample(size)
        return rows._replace(labels=None) if self.labels is None else rows


def _witnesses(data: Dataset) -> np.ndarray:
    """The positions of each column's extremes and of a gap in it, which a sample may miss."""
    best, where = np.full((3, data.width), -np.inf), np.zeros((3, data.width), int)
    for start, rows in data.scan():
        x = np.hstack([a.reshape(len(a), -1) for a in jax.tree.leaves(rows.x)], dtype=float)
        for i, key in enumerate((np.fmax(x, -np.inf), np.fmax(-x, -np.inf), np.isnan(x))):
            better = key.max(axis=0) > best[i]
            best[i, better] = key.max(axis=0)[better]
            where[i, better] = start + key.argmax(axis=0)[better]
    return np.unique(where)


def _contribution(data: Dataset, size: int) -> Rows:
    """About `size` rows with the weight of all."""
    if len(data) <= size:
        return data.take(slice(None))
    sample, extra = data.sample(size), data.take(_witnesses(data))
    extra = extra._replace(weights=np.full(len(extra.weights), data.row_weight))
    rows = jax.tree.map(lambda *parts: np.concatenate(parts), sample, extra)
    return rows._replace(weights=rows.weights * (data.total_weight / rows.weights.sum()))


def bind(model: Model, read: Callable[[], Dataset]) -> tuple[Model, Dataset]:
    """`model.bind` over the rows of all processes, each of which calls `read` for its own."""
    own: list[Dataset] = []

    def check() -> tuple:
        data = read()
        if not (model.any_rows or isinstance(data.x, np.ndarray | jax.Array | Sliced)):
            raise ValueError(f"{model.name} cannot be shared among hosts; use jax.local_devices().")
        model.check(data)
        own.append(data if model.any_rows else data.keep(tables.find_empty(data)[0]))
        if not len(own[0]):
            raise ValueError("x has no value at all.")
        return len(own[0]), own[0].total_weight, (data.width, data.columns, data.labels is None)

    counts, weights, kinds = zip(*gather(check), strict=True)
    if len(set(kinds)) > 1:
        raise ValueError("The processes differ in their columns, or in whether they have labels.")
    data = own[0]
    size = max(min(SAMPLE_ROWS, SAMPLE_CELLS // data.width), model.seed_size, 2 * data.width)
    share = len(data) if sum(counts) <= size else 1 + int(size * data.total_weight / sum(weights))
    parts = gather(lambda: _contribution(data, share))
    rows = jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)
    bound, pooled = model.bind(
        Pooled(rows.x, data.columns, rows.weights, rows.labels, count=sum(counts))
    )
    fields = {field.name: getattr(data, field.name) for field in dataclasses.fields(Dataset)}
    return bound, Share(**fields, pooled=pooled)
