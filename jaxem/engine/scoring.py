"""Per-row results for new data, in float64, a slice at a time."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxem.core import bound as bounds
from jaxem.core import tables
from jaxem.core.chunks import Block, Cost, Rows, chunk, n_rows, round_up
from jaxem.core.compiling import program
from jaxem.core.data import Dataset
from jaxem.core.model import Model, Params
from jaxem.core.numerics import Precision, double_precision, tree_take
from jaxem.engine import plan
from jaxem.engine.devices import in_parallel
from jaxem.engine.starts import key_for
from jaxem.engine.workload import groups

# The working memory, in floats, that one call goes through, and its most rows.
CALL_FLOATS, CALL_ROWS = 1 << 22, 1 << 14
# The fewest rows in a chunk, and in a slice, whose groups would otherwise be mostly padding.
MIN_CHUNK, MIN_SLICE = 16, 512


@program(static_argnames="anchored")
def _prepare(model: Model, params: Params, anchored: bool) -> tuple[Model, Any, Array]:
    local = bounds.in_form(model, params, Precision("float64", anchored))
    return local, local.natural(params), jnp.asarray(local.amplification(params))


@program(static_argnames="what")
def _score(model: Model, eta: Any, block: Block, seed: tuple | None, what: str) -> Array:
    """The results with rows first, padding included."""

    def one(rows: Rows, i: Array) -> Array:
        if what == "log_prob":
            return model.log_partition(eta, rows) + model.log_base(rows)
        if what == "impute":
            key = None if seed is None else jax.random.fold_in(key_for(*seed), i)
            return model.impute(eta, rows, key)
        return model.predict(eta, rows) if what == "predict" else model.posterior(eta, rows)

    values = bounds.map_chunks(model, lambda *chunk: jnp.moveaxis(one(*chunk), -1, 0), block)
    return values.reshape(-1, *values.shape[2:])


def _call_rows(cost: Cost) -> int:
    return min(CALL_ROWS, round_up(int(CALL_FLOATS / (cost.shared + cost.own)) + 1))


class Scorer:
    """One set of parameters, ready on the device."""

    def __init__(self, model: Model, params: Params, columns: tuple[str, ...] | None) -> None:
        self.model, self.params = model.for_scoring(params)
        self.columns, self.machine = columns, plan.machine_for(jax.local_devices()[0])

    @functools.cached_property
    def _ready(self) -> tuple[Model, Any, bool]:
        local, eta, amplification = _prepare(self.model, self.params, False, quick=True)
        if amplification * Precision("float64", False).eps <= plan.MAX_ERROR["float64"]:
            return local, eta, False
        local, eta, _ = _prepare(self.model, self.params, True, quick=True)
        return local, eta, True

    def read(self, x: Any) -> Dataset:
        """New rows, checked against the training data."""
        data = self.model.read(x)
        tables.check_names(data, self.columns)
        self.model.check(data)
        return data

    def _calls(self, rows: Rows) -> Iterator[tuple[Any, int, Block]]:
        """The rows as (positions, their number, block), in blocks of few different shapes."""
        for index, group in groups(self.model, rows):
            n, cost = n_rows(group.weights), self.model.cost(group.x, self._ready[2])
            size = self.machine.chunk_size(cost, 1, n, itemsize=8)
            size = min(size, max(round_up(n), MIN_CHUNK))
            most = max(size, _call_rows(cost))
            for start in range(0, n, most):
                part, count = slice(start, start + most), min(most, n - start)
                some = group if count == n else tree_take(group, part)
                block = chunk(some, size, round_up(-(-count // size)))._replace(used=None)
                yield part if isinstance(index, slice) else index[part], count, block

    def _pieces(
        self, what: str, data: Dataset, part: slice, words: Any
    ) -> Iterator[tuple[Any, np.ndarray]]:
        """The results for a slice, as (positions in it, values)."""
        local, eta, _ = self._ready
        for number, (positions, count, block) in enumerate(self._calls(data.take(part))):
            key = None if words is None else (words, np.uint32(part.start + number))
            values = np.asarray(_score(local, eta, block, key, what, quick=data.small))
            yield positions, data.by_row(values[:count])

    def _slice_rows(self, data: Dataset) -> int:
        if len(data) <= MIN_SLICE:
            return MIN_SLICE
        _, first = next(groups(self.model, data.take(slice(1))))
        return max(MIN_SLICE, _call_rows(self.model.cost(first.x, self._ready[2])))

    def __call__(self, what: str, data: Dataset, words: np.ndarray | None = None) -> Any:
        """For every row: "log_prob", "posterior", "predict" or "impute"."""
        with double_precision():
            size = self._slice_rows(data)
        starts, made = range(0, len(data), size), dict[str, np.ndarray]()
        workers = min(1 if data.sequential else self.machine.workers, len(starts))

        def work(worker: int) -> None:
            for start in starts[worker::workers]:
                part = slice(start, start + size)
                for positions, values in self._pieces(what, data, part, words):
                    if not made:  # Only the first values tell its shape.
                        shape = len(data), *values.shape[1:]
                        made.setdefault("result", np.empty(shape, values.dtype))
                    made["result"][part][positions] = values

        in_parallel(work, workers)
        return data.present(made["result"])
