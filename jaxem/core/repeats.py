"""Rows that repeat, as counts and answers to surveys do, need only be gone through once."""

import dataclasses

import numpy as np

from jaxem.core.chunks import Rows
from jaxem.core.data import Dataset

# All rows are only compared if this share of a sample of this size are repeats.
SAMPLE_ROWS, SAMPLE_REPEATS = 2048, 0.002
# The distinct rows are a copy, which must be at most this share of the table.
MOST_KEPT = 0.75


def _hashes(rows: Rows) -> np.ndarray:
    """A number for each row, which equal rows share and others almost never do."""
    cells = np.ascontiguousarray(rows.x, np.float64).view(np.uint64)
    odd = np.random.default_rng(0).integers(0, 1 << 63, 1 + cells.shape[1], np.uint64) * 2 + 1
    # Whole numbers differ only in their high bits, which a product would shift out.
    hashes = (cells ^ cells >> 32) @ odd[1:]
    return hashes if rows.labels is None else hashes + rows.labels.astype(np.uint64) * odd[0]


def merge_repeats(data: Dataset) -> Dataset:
    """Each distinct row of a table once, with the weight of all its copies, if that saves much."""
    # With weights under 1, the number of rows is also the number of observations.
    if data.small or data.on_disk or data.row_weight < 1 or not isinstance(data.x, np.ndarray):
        return data
    some = _hashes(data.take(slice(None, None, -(-len(data) // SAMPLE_ROWS))))
    if len(np.unique(some)) > (1 - SAMPLE_REPEATS) * len(some):
        return data
    hashes = np.concatenate([_hashes(rows) for _, rows in data.scan()])
    _, first, kind = np.unique(hashes, return_index=True, return_inverse=True)
    if len(first) > MOST_KEPT * len(data):
        return data
    kept = np.sort(first)
    distinct, kind = data.take(kept), np.searchsorted(kept, first)[kind]
    for start, rows in data.scan():
        own = kind[start : start + len(rows.x)]
        same = np.array_equal(rows.x, distinct.x[own], equal_nan=rows.x.dtype.kind == "f")
        if not same or (rows.labels is not None and (rows.labels != distinct.labels[own]).any()):
            return data
    weights = np.bincount(kind, data.weights).astype(np.float64)
    return dataclasses.replace(
        data, x=distinct.x, weights=weights, labels=distinct.labels, kept=None
    )
