"""Digests by which two calls of `fit` are known to be the same, and so may share a checkpoint."""

import functools
import hashlib
import re
from typing import Any

import jax
import numpy as np

from jaxem.algorithms import Algorithm
from jaxem.core.chunks import chunk
from jaxem.core.data import Dataset
from jaxem.core.model import Model
from jaxem.core.numerics import Precision
from jaxem.engine import hosts, loop
from jaxem.engine.checkpoint import Checkpoint
from jaxem.engine.programs import step
from jaxem.engine.starts import Starts
from jaxem.engine.workload import groups

# The rows that a step is traced on.
TRACED_ROWS = 8


def _add(digest: Any, tree: Any) -> None:
    for leaf in jax.tree.leaves(tree):
        if hasattr(leaf, "indptr"):
            _add(digest, (leaf.data, leaf.indices, leaf.indptr))
        else:
            array = np.ascontiguousarray(leaf)
            digest.update(f"{array.dtype}{array.shape}".encode())
            digest.update(repr(leaf).encode() if array.dtype == object else array.data)


def of_values(*values: Any) -> str:
    """The digest of some arrays, numbers and strings."""
    digest = hashlib.sha256()
    _add(digest, values)
    return digest.hexdigest()


def of_data(model: Model, data: Dataset) -> str:
    """The digest of every row, with its weight and label."""
    digest = hashlib.sha256()
    for _, rows in data.scan():
        _add(digest, [group for _, group in groups(model, rows)])
    return digest.hexdigest()


def of_step(model: Model, algorithm: Algorithm, data: Dataset) -> str:
    """The digest of a step's traced program, which sees into priors and optimisers too."""
    _, rows = next(groups(model, data.whole.take(slice(TRACED_ROWS))))
    blocks, precision = [chunk(rows, TRACED_ROWS)], Precision("float64", True)

    def one_step(model: Model, algorithm: Algorithm, blocks: list, params: Any) -> loop.State:
        zero = np.int32(0)
        state = loop.begin(algorithm, loop.Outcome(params, 0.0, 0.0, zero, zero, zero))
        return step(model, algorithm, state, blocks, loop.Limits(0.0, 1, 0.0), precision)

    traced = jax.make_jaxpr(one_step)(model, algorithm, blocks, model.blank())
    return of_values(re.sub("0x[0-9a-f]+", "", str(traced)), traced.consts, model, algorithm)


def open_checkpoint(
    path: Any, starts: Starts, data: Dataset, algorithm: Algorithm, settings: str, shared: bool
) -> Checkpoint | None:
    """The checkpoint, if there is one. Processes that share the fit must agree on everything."""
    if path is None and not shared:
        return None
    digests = {
        "settings": of_values(settings, starts.words, starts.strategies, starts.given),
        "model, algorithm or versions": of_step(starts.model, algorithm, data),
    }
    if shared:
        hosts.require_same("model or options", (digests, path is None))
    if path is None:
        return None
    rows = functools.partial(of_data, starts.model, data)
    digests = {"data": of_values(hosts.gather(rows) if shared else rows())} | digests
    if not shared:
        return Checkpoint(path, digests)
    opened: list[Checkpoint] = []
    hosts.gather(lambda: opened.append(Checkpoint(path, digests, jax.process_index() == 0)))
    hosts.require_same("checkpoint file", opened[0].position)
    return opened[0]
