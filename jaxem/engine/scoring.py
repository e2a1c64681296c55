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
from jaxem.core.chunks import Block, Cost, Rows, chunk, n_rows, round_up, unchunk
from jaxem.core.data import Dataset
from jaxem.core.model import Model, Params
from jaxem.core.numerics import Precision, double_precision, tree_take
from jaxem.engine import plan
from jaxem.engine.devices import in_parallel
from jaxem.engine.feed import groups
from jaxem.engine.starts import key_for

# The working memory, in floats, that one call goes through.
CALL_FLOATS = 1 << 22
# The fewest rows in a chunk, and in a slice, whose groups would otherwise be mostly padding.
MIN_CHUNK, MIN_SLICE = 16, 512


@functools.partial(jax.jit, static_argnames="anchored")
def _prepare(model: Model, params: Params, anchored: bool) -> tuple[Model, Any, Array]:
    local = bounds.in_form(model, params, Precision("float64", anchored))
    return local, local.natural(params), jnp.asarray(local.amplification(params))


@functools.partial(jax.jit, static_argnames="what")
def _score(model: Model, eta: Any, block: Block, words: Any, number: Array, what: str) -> Array:
    def one(rows: Rows, i: Array) -> Array:
        if what == "log_prob":
            return model.log_partition(eta, rows) + model.log_base(rows)
        if what == "impute":
            key = None if words is None else jax.random.fold_in(key_for(words, number), i)
            return model.impute(eta, rows, key)
        return model.predict(eta, rows) if what == "predict" else model.posterior(eta, rows)

    return bounds.map_chunks(model, one, block)


def _call_rows(cost: Cost) -> int:
    return round_up(int(CALL_FLOATS / (cost.shared + cost.own)) + 1)


class Scorer:
    """One set of parameters, ready on the device."""

    def __init__(self, model: Model, params: Params, columns: tuple[str, ...] | None) -> None:
        self.model, self.params = model.for_scoring(params)
        self.columns, self.machine = columns, plan.machine_for(jax.local_devices()[0])

    @functools.cached_property
    def _ready(self) -> tuple[Model, Any, bool]:
        local, eta, amplification = _prepare(self.model, self.params, anchored=False)
        if amplification * Precision("float64", False).eps <= plan.MAX_ERROR["float64"]:
            return local, eta, False
        return *_prepare(self.model, self.params, anchored=True)[:2], True

    def read(self, x: Any) -> Dataset:
        """New rows, checked against the training data."""
        data = self.model.read(x)
        tables.check_names(data, self.columns)
        self.model.check(data)
        return data

    def _calls(self, rows: Rows) -> Iterator[tuple[np.ndarray, Block]]:
        """The rows as (positions, block), in blocks of few different shapes."""
        for index, group in groups(self.model, rows):
            n, cost = n_rows(group), self.model.cost(group.x, self._ready[2])
            size = self.machine.chunk_size(cost, 1, n, itemsize=8)
            size = min(size, max(round_up(n), MIN_CHUNK))
            most, positions = max(size, _call_rows(cost)), np.arange(n_rows(rows.weights))[index]
            for start in range(0, n, most):
                part = tree_take(group, slice(start, start + most))
                block = chunk(part, size, round_up(-(-n_rows(part) // size)))
                yield positions[start : start + most], block._replace(used=None)

    def _slice(self, what: str, data: Dataset, part: slice, words: Any) -> np.ndarray:
        local, eta, _ = self._ready
        rows, result = data.take(part), None
        for number, (positions, block) in enumerate(self._calls(rows)):
            values = _score(local, eta, block, words, np.uint32(part.start + number), what)
            values = data.by_row(unchunk(np.asarray(values), len(positions)))
            if result is None:
                result = np.empty((n_rows(rows), *values.shape[1:]), values.dtype)
            result[positions] = values
        assert result is not None
        return result

    def __call__(self, what: str, data: Dataset, words: np.ndarray | None = None) -> Any:
        """ "log_prob", "posterior", "predict" or "impute" for every row."""
        with double_precision():
            _, first = next(groups(self.model, data.take(slice(1))))
            size = max(MIN_SLICE, _call_rows(self.model.cost(first.x, self._ready[2])))
            head = self._slice(what, data, slice(0, size), words)
        result = np.empty((len(data), *head.shape[1:]), head.dtype)
        result[:size] = head
        starts = range(size, len(data), size)
        workers = min(1 if data.sequential else self.machine.workers, len(starts))

        def work(worker: int) -> None:
            for start in starts[worker::workers]:
                part = slice(start, start + size)
                result[part] = self._slice(what, data, part, words)

        if workers:
            in_parallel(work, workers)
        return data.present(result)
