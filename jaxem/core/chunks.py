"""How rows are laid out for a pass: in chunks that fit the cache, with rows on the last axis."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from jaxem.core.numerics import namespace


class Rows(NamedTuple):
    """Some rows, and what the caller knows of each.

    Rows are on the first axis on the host. In a chunk, which is what a model's maths sees, they
    are on the last, where XLA vectorises the softmax over components.
    """

    x: PyTree
    weights: Any
    labels: Any = None
    """The known class of each row, or -1."""
    responsibilities: Any = None
    """A distribution over classes to use in place of the posterior."""
    tilt: Any = None
    """In a chunk, the `Tilt` by which the latent values are to be summed out, if any."""


class RowMajor(NamedTuple):
    """A table that stays `[rows, columns]` in a chunk, for a model that moves whole rows."""

    values: Any


class Block(NamedTuple):
    """Rows of one shape, as leaves `[chunks, ..., rows]`. Padding has zero weight."""

    rows: Rows
    used: Any = None
    """How many chunks hold rows, where that is not all. Similar tables then share a program."""


class Cost(NamedTuple):
    """What one row costs in a pass, from which chunks and batches of restarts are sized."""

    shared: float
    """Floats of working memory that all restarts share."""
    own: float
    """Floats of working memory for each restart."""
    flops: float
    """Matrix flops for each restart."""
    turns: float = 1
    """The turns of the loop that walks a long row, which alone have to fit in the cache."""


def n_rows(tree: PyTree) -> int:
    """The length of the first axis."""
    return jax.tree.leaves(tree)[0].shape[0]


def round_up(n: int, per_octave: int = 1) -> int:
    """The next of a few standard sizes, so that similar shapes share a compiled program."""
    n = int(n)
    step = max(1, (1 << max(n - 1, 1).bit_length() - 1) // per_octave)
    return max(1, -(-n // step) * step)


def pad(rows: Rows, length: int) -> Rows:
    """Extend to `length` with weightless copies of the first row, which every model can score."""
    extra = length - n_rows(rows)
    if extra == 0:
        return rows

    def extend(leaf: Any, filler: Any) -> Any:
        xp = namespace(leaf)
        return xp.concatenate([leaf, xp.broadcast_to(filler, (extra, *leaf.shape[1:]))])

    padded = jax.tree.map(lambda leaf: extend(leaf, leaf[:1]), rows._replace(weights=None))
    return padded._replace(weights=extend(rows.weights, np.zeros(1, rows.weights.dtype)))


def rows_last(rows: Rows) -> Rows:
    """The rows as a single chunk."""
    return jax.tree.map(lambda leaf: namespace(leaf).moveaxis(leaf, 0, -1), rows)


def chunk(rows: Rows, size: int, capacity: int | None = None) -> Block:
    """Cut rows into chunks of `size`, with room for `capacity` chunks if that is given."""
    used = -(-n_rows(rows) // size)
    count = capacity or used

    def cut(leaf: Any) -> Any:
        if isinstance(leaf, RowMajor):
            return RowMajor(leaf.values.reshape(count, size, -1))
        return namespace(leaf).moveaxis(leaf.reshape(count, size, *leaf.shape[1:]), 1, -1)

    rows = jax.tree.map(cut, pad(rows, count * size), is_leaf=lambda v: isinstance(v, RowMajor))
    return Block(rows, np.int32(used) if capacity else None)
