"""Word counts in, errors that name the cell out; and topics as lists of words."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from scipy import sparse

from jaxem.core import checks, tables
from jaxem.core.data import Dataset


def _from_sparse(counts: Any) -> sparse.csr_array:
    if counts.dtype.kind not in "biuf":
        raise ValueError(f"counts has type {counts.dtype}; word counts are real numbers.")
    if counts.ndim != 2 or 0 in counts.shape:
        raise ValueError(f"counts has shape {counts.shape}; expected (documents, words).")
    # Widened first, as repeated entries of a narrow type would overflow when they are added.
    return sparse.csr_array(counts.astype(np.float64))


def _from_table(table: Dataset) -> sparse.csr_array:
    parts = [sparse.csr_array(np.asarray(rows.x, np.float64)) for _, rows in table.scan()]
    return sparse.vstack(parts, format="csr")


def read_named_counts(counts: Any) -> tuple[sparse.csr_array, tuple[str, ...] | None]:
    """`read_counts`, and the column names of a data frame."""
    if sparse.issparse(counts):
        matrix, names = _from_sparse(counts), None
    else:
        if len(getattr(counts, "shape", ())) == 1 or (
            isinstance(counts, list | tuple) and counts and np.isscalar(counts[0])
        ):
            raise ValueError(
                "counts must be documents by words, such as CountVectorizer gives; "
                "a single document needs the shape (1, words)."
            )
        table = tables.read_table(counts)
        matrix, names = _from_table(table), table.columns
    matrix.sum_duplicates()
    bad = ~np.isfinite(matrix.data) | (matrix.data < 0)
    if bad.any():
        cell = int(bad.argmax())
        row, j = np.searchsorted(matrix.indptr, cell, side="right") - 1, matrix.indices[cell]
        raise ValueError(
            f"counts has {matrix.data[cell]:g} at row {row}, "
            f"column {j if names is None else repr(names[j])}; word counts must be finite and "
            "not negative, with 0 for a word that is absent."
        )
    matrix.eliminate_zeros()
    return matrix, names


def read_counts(counts: Any) -> sparse.csr_array:
    """Documents by words, sparse or dense, as a checked float64 copy with no stored zeros.

    Counts may be fractions, as tf-idf gives.
    """
    return read_named_counts(counts)[0]


def top_words(topic_word: Any, vocabulary: Iterable[Any] | None = None, n: int = 10) -> list[list]:
    """The `n` likeliest words of each topic, or their numbers if there is no vocabulary.

    The vocabulary has a word for each column, or maps words to columns.
    """
    topic_word = np.asarray(topic_word)
    order = np.argsort(-topic_word, axis=1, stable=True)[:, : checks.whole_number("n", n)]
    if vocabulary is None:
        return order.tolist()
    if isinstance(vocabulary, str):
        raise ValueError(f"vocabulary must be a list of words, not the string {vocabulary!r}.")
    if isinstance(vocabulary, Mapping):
        vocabulary = _by_column(vocabulary)
    words = vocabulary.tolist() if isinstance(vocabulary, np.ndarray) else list(vocabulary)
    if len(words) != topic_word.shape[1]:
        raise ValueError(
            f"vocabulary has {len(words):,} words, but the counts have {topic_word.shape[1]:,} "
            "columns; give one word for each column."
        )
    return [[words[j] for j in row] for row in order]


def _by_column(vocabulary: Mapping) -> list:
    columns = set(range(len(vocabulary)))
    if set(vocabulary.values()) == columns:
        return sorted(vocabulary, key=vocabulary.__getitem__)
    if set(vocabulary) == columns:
        return [vocabulary[j] for j in range(len(columns))]
    raise ValueError("A vocabulary that is a dict must pair each column number with one word.")
