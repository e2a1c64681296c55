"""Sequences as rows of a few shapes, which is what a compiled pass needs.

A loop over time is fast only if each turn has many steps to work on. Many sequences supply those
themselves. A few long ones are cut into pieces that are walked side by side, so a row is a grid:
step `piece * turns + turn` is at `[turn, piece]`.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Array, Bool, Int, PyTree

from jaxem.core.chunks import round_up
from jaxem.core.numerics import namespace

# Another shape costs a compile, so it must spare this many padded steps, and this share of all.
MIN_SPARED, MIN_SPARED_SHARE = 1 << 15, 0.4
# Sequences are cut if fewer than this many fit side by side, in this many floats.
FEW_ABREAST, ROOM = 32, 8e6
# A piece costs k^3 a step, which beats the loop's overhead up to this k and from this length.
MAX_CUT_STATES, MIN_CUT_LENGTH = 32, 256
MAX_ABREAST = 1024


class Steps(NamedTuple):
    """Sequences of one padded length. Shapes are those in a chunk; on the host, n comes first."""

    cells: PyTree
    """The family's rows, as leaves `[turns, columns, pieces, n]`."""
    seen: Bool[Array, "turns pieces n"]
    """False for padding and for steps that are known to say nothing."""
    lengths: Int[Array, " n"]

    @classmethod
    def of(cls, table: Any, seen: np.ndarray, lengths: np.ndarray) -> Self:
        """From a family's rows, in the order of the cells of `seen`, `[n, turns, pieces]`."""
        cells = jax.tree.map(lambda a: a.reshape(*seen.shape, a.shape[1]).swapaxes(2, 3), table)
        return cls(cells, seen, lengths)  # type: ignore[arg-type]

    def recast(self, form: Callable[[Any], PyTree | None]) -> Self | None:
        """With n first: the same steps in the `form` that a family makes of a table, if any."""
        table = form(self.cells.swapaxes(2, 3).reshape(self.seen.size, -1))
        return None if table is None else self.of(table, self.seen, self.lengths)  # type: ignore[arg-type]


def abreast(cells: PyTree) -> PyTree:
    """The cells of one turn as a family's chunk, `[columns, pieces * n]`."""
    return jax.tree.map(lambda a: a.reshape(len(a), math.prod(a.shape[1:])), cells)


def in_time(values: Any) -> Any:
    """`[turns, ..., pieces, n]` as `[steps, ..., n]`."""
    values = namespace(values).moveaxis(values, -2, 0)
    return values.reshape(-1, *values.shape[2:])


def times(turns: int, pieces: int) -> np.ndarray:
    """`[turns, pieces]`: the step at each place of a grid."""
    return np.arange(pieces * turns).reshape(pieces, turns).T


def _padded_lengths(lengths: np.ndarray) -> np.ndarray:
    top = round_up(lengths.max(), 8)
    padded = np.full(len(lengths), top)
    options = [-(-top >> halvings) for halvings in range(1, top.bit_length())]
    while options:
        spared = [((padded - size).clip(0) * (lengths <= size)).sum() for size in options]
        if max(spared) < max(MIN_SPARED, MIN_SPARED_SHARE * lengths.sum()):
            break
        size = options[np.argmax(spared)]
        padded = np.where(lengths <= size, np.minimum(padded, size), padded)
    return padded


def choose_grids(lengths: np.ndarray, k: int) -> np.ndarray:
    """`[n, 2]`: the turns and pieces of each sequence."""
    sizes, which, counts = np.unique(
        _padded_lengths(lengths), return_inverse=True, return_counts=True
    )
    grids = []
    for size, count in zip(sizes.tolist(), counts.tolist(), strict=True):
        together = max(1, min(count, ROOM // (k * size)))
        cut = together < FEW_ABREAST and k <= MAX_CUT_STATES and size >= MIN_CUT_LENGTH
        pieces = round_up(min(math.isqrt(size), MAX_ABREAST // together)) if cut else 1
        grids.append((-(-size // pieces), pieces))
    return np.array(grids)[which]
