"""Sparse counts as rows of one length, which is what a compiled pass needs."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from scipy import sparse

from jaxem.core.chunks import RowMajor, round_up
from jaxem.core.model import Module

# Cells in a piece. Longer pieces are no faster, and waste more at the end of each document.
MIN_PIECE, MAX_PIECE = 2, 16
# Whole documents are padded to the least of these lengths times a power of the step.
MIN_BAG, BAG_STEP = 16, 4


class Bags(NamedTuple):
    """Rows of cells `[rows, cells]`, in a chunk too, padded with zero counts."""

    word_cells: RowMajor
    count_cells: RowMajor

    @classmethod
    def of(cls, words: Any, counts: Any) -> Self:
        """The cells with these word numbers and counts."""
        return cls(RowMajor(words), RowMajor(counts))

    @property
    def words(self) -> Any:
        """The word number in each cell."""
        return self.word_cells.values

    @property
    def counts(self) -> Any:
        """The count in each cell."""
        return self.count_cells.values


class Pieces(Module):
    """Runs of a document's non-zero cells. Each is a row of a pass."""

    doc: Any
    first: Any
    """Whether this piece is the one that stands for its document, which has some words."""
    cells: Bags
    corpus_shape: tuple[int, int] = eqx.field(static=True)

    @classmethod
    def of_dense(cls, counts: Array) -> Self:
        """One piece for each document, for counts that are traced and so cannot be packed."""
        n_docs, n_words = counts.shape
        words = jnp.broadcast_to(jnp.arange(n_words), counts.shape)
        return cls(
            jnp.arange(n_docs), counts.any(axis=1), Bags.of(words, counts), (n_docs, n_words)
        )


def _pack(matrix: sparse.csr_array, length: int, rows_each: np.ndarray) -> Bags:
    """Each document's cells, spread over `rows_each` rows of this length."""
    shift = (rows_each.cumsum() - rows_each) * length - matrix.indptr[:-1]
    places = np.arange(matrix.nnz) + np.repeat(shift, np.diff(matrix.indptr))
    size = rows_each.sum() * length
    words, counts = np.zeros(size, np.int32), np.zeros(size)
    words[places], counts[places] = matrix.indices, matrix.data
    return Bags.of(words.reshape(-1, length), counts.reshape(-1, length))


@dataclasses.dataclass(frozen=True, eq=False)
class Documents:
    """Some rows of a corpus, which remember their places in it."""

    matrix: sparse.csr_array
    numbers: np.ndarray
    corpus_shape: tuple[int, int]
    piece_length: int

    @classmethod
    def of(cls, matrix: sparse.csr_array) -> Self:
        """A whole corpus."""
        n_docs, n_words = map(int, matrix.shape)
        length = np.clip(round_up(matrix.nnz // (4 * n_docs) + 1), MIN_PIECE, MAX_PIECE)
        return cls(matrix, np.arange(n_docs, dtype=np.int32), (n_docs, n_words), int(length))

    @property
    def shape(self) -> tuple[int, int]:
        """Documents by words."""
        return self.matrix.shape

    def __getitem__(self, rows: slice | np.ndarray) -> Self:
        return dataclasses.replace(self, matrix=self.matrix[rows], numbers=self.numbers[rows])

    def pieces(self) -> tuple[np.ndarray, Pieces]:
        """The row that each piece is from, and the pieces."""
        cells = np.diff(self.matrix.indptr)
        each = np.maximum(-(-cells // self.piece_length), 1)
        rows = np.repeat(np.arange(len(each)), each)
        first = (np.diff(rows, prepend=-1) > 0) & (cells[rows] > 0)
        bags = _pack(self.matrix, self.piece_length, each)
        return rows, Pieces(self.numbers[rows], first, bags, self.corpus_shape)

    def bags(self) -> Iterator[tuple[np.ndarray, Bags]]:
        """Groups (rows, whole documents). A document's padding depends on its own length alone."""
        cells = np.diff(self.matrix.indptr)
        shorter, length = -1, MIN_BAG
        while shorter < cells.max():
            rows = np.flatnonzero((cells > shorter) & (cells <= length))
            if len(rows):
                yield rows, _pack(self.matrix[rows], length, np.ones(len(rows), int))
            shorter, length = length, length * BAG_STEP
