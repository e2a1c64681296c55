"""Per-row results for new data, in float64, a slice at a time."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxem.core import bound as bounds
from jaxem.core import tables
from jaxem.core.chunks import Block, Rows, chunk, n_rows, round_up, unchunk
from jaxem.core.data import Dataset
from jaxem.core.model import Model, Params
from jaxem.core.numerics import Precision, double_precision
from jaxem.engine import plan
from jaxem.engine.feed import groups, in_parallel
from jaxem.engine.starts import key_for

# The working memory, in floats, that a slice goes through, and the fewest rows in a chunk.
SLICE_FLOATS, MIN_CHUNK = 1 << 22, 16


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
        posterior = model.posterior(eta, rows)
        return posterior.argmax(axis=-2) if what == "predict" else posterior

    return bounds.map_chunks(model, one, block)


class Scorer:
    """One set of parameters, ready on the device."""

    def __init__(self, model: Model, params: Params, columns: tuple[str, ...] | None) -> None:
        self.model, self.params = model.for_scoring(params)
        self.columns, self.machine = columns, plan.machine_for(jax.devices()[0])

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

    def _slice(self, what: str, rows: Rows, start: int, words: Any) -> np.ndarray:
        local, eta, anchored = self._ready
        result = None
        for number, (index, group) in enumerate(groups(self.model, rows)):
            n = n_rows(group)
            size = self.machine.chunk_size(self.model.cost(group.x, anchored), 1, n, itemsize=8)
            size = min(size, max(round_up(n), MIN_CHUNK))
            block = chunk(group, size, round_up(-(-n // size)))._replace(used=None)
            values = _score(local, eta, block, words, np.uint32(start + number), what)
            values = unchunk(np.asarray(values), n)
            if isinstance(index, slice):
                return values
            if result is None:
                result = np.empty((n_rows(rows), *values.shape[1:]), values.dtype)
            result[index] = values
        assert result is not None
        return result

    def __call__(self, what: str, data: Dataset, words: np.ndarray | None = None) -> np.ndarray:
        """ "log_prob", "posterior", "predict" or "impute" for every row."""
        with double_precision():
            _, first = next(groups(self.model, data.take(slice(1))))
            cost = self.model.cost(first.x, self._ready[2])
            size = round_up(int(SLICE_FLOATS / (cost.shared + cost.own)) + 1)
            head = self._slice(what, data.take(slice(size)), 0, words)
        result = np.empty((len(data), *head.shape[1:]), head.dtype)
        result[:size] = head
        starts = range(size, len(data), size)
        workers = min(self.machine.workers, len(starts))

        def work(worker: int) -> None:
            for start in starts[worker::workers]:
                part = slice(start, start + size)
                result[part] = self._slice(what, data.take(part), start, words)

        if workers:
            in_parallel(work, workers)
        return result
