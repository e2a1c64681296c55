"""The E step that pLSA and LDA share: a token takes topic z in proportion to exp(doc + word).

`log_partition` is the definition. `add_counts` reaches its gradient with no exp for each token.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxem.core.chunks import Rows
from jaxem.core.numerics import LOG_ZERO, in_any_batch, log_sum_exp
from jaxem.core.scatter import TRUSTED, add_rows
from jaxem.models.topics.layout import Bags, Pieces

# Rows that fill whole vector registers are faster to gather and add, even though they are longer.
VECTOR = 8
UNROLLED_WIDTHS = (24, 32)
# The gathered factors of a batch of pieces stay in the cache of a core at this size.
CPU_BATCH_FLOATS = 1 << 16
# XLA hands longer sums to a library whose every call costs more than the sum.
CPU_BATCH_CELLS = 2048


class Logits(NamedTuple):
    """The natural parameters. Their expected statistics, in the same shape, are topic counts."""

    doc: Float[Array, "documents k"]
    word: Float[Array, "words k"]
    once: Float[Array, " documents"] | None = None
    """A term that each document adds once. Its statistic is the document's weight."""


class Tables(NamedTuple):
    """Logits with their exponentials, whose rows are padded with zeros."""

    logits: Logits
    doc: Float[Array, "documents width"]
    word: Float[Array, "words width"]


class Tally(NamedTuple):
    """The topic counts so far are `counts`, plus these sums times the tables."""

    counts: Logits
    doc: Float[Array, "documents width"]
    word: Float[Array, "words width"]


def _floor(dtype: Any) -> float:
    """The least factor, whose square is still a normal number."""
    return 8 * float(jnp.finfo(dtype).tiny) ** 0.5


def tables(logits: Logits) -> Tables:
    """Exponentials are floored, as a topic that underflowed for a word could never take it back."""
    k = logits.doc.shape[1]
    padding = -k % VECTOR if k > VECTOR // 2 else 0

    def factors(values: Array) -> Array:
        values = jnp.pad(values, ((0, 0), (0, padding)), constant_values=LOG_ZERO)
        floored = jnp.exp(jnp.maximum(values, math.log(_floor(values.dtype))))
        return jnp.where(values < LOG_ZERO / 2, 0, floored)

    return Tables(logits, factors(logits.doc), factors(logits.word))


def _check_shapes(logits: Logits, x: Pieces) -> None:
    """After this, the corpus's indices can be trusted."""
    expected = (len(logits.doc), len(logits.word))
    if x.corpus_shape != expected:
        raise ValueError(
            f"The parameters are for {expected[0]:,} documents by {expected[1]:,} words, but "
            f"counts has shape {x.corpus_shape}. For other documents, use a fit's posterior, "
            "log_prob or perplexity."
        )


def _token_logits(logits: Logits, x: Pieces) -> Float[Array, "n cells k"]:
    return logits.doc.at[x.doc].get(**TRUSTED)[:, None] + logits.word.at[x.cells.words].get(
        **TRUSTED
    )


def _log_sums(token_logits: Float[Array, "n cells k"]) -> Float[Array, "n cells"]:
    sums = log_sum_exp(jnp.moveaxis(token_logits, -1, 0))
    return jnp.where(sums < LOG_ZERO / 2, -jnp.inf, sums)


def log_partition(logits: Logits, x: Pieces) -> Float[Array, " n"]:
    """The sum over each piece's tokens of log sum_z exp(doc[z] + word[z])."""
    _check_shapes(logits, x)
    counts = x.cells.counts.astype(logits.doc.dtype)
    total = (counts * jnp.where(counts != 0, _log_sums(_token_logits(logits, x)), 0)).sum(axis=1)
    return total if logits.once is None else total + x.first * logits.once[x.doc]


def open_tally(tables: Tables, counts: Logits) -> Tally:
    """A tally that stands at `counts`."""
    return Tally(counts, jnp.zeros_like(tables.doc), jnp.zeros_like(tables.word))


def close_tally(tables: Tables, tally: Tally) -> Logits:
    """The topic counts that a tally stands at."""

    def add(counts: Array, factors: Array, sums: Array) -> Array:
        k = counts.shape[1]
        return counts + factors[:, :k].astype(counts.dtype) * sums[:, :k]

    return tally.counts._replace(
        doc=add(tally.counts.doc, tables.doc, tally.doc),
        word=add(tally.counts.word, tables.word, tally.word),
    )


def _scatter(sums: Any, docs: Array, words: Array, by_piece: Array, by_cell: Array) -> Any:
    return sums._replace(
        doc=add_rows(sums.doc, docs, by_piece), word=add_rows(sums.word, words, by_cell)
    )


def _batch_size(n: int, cells: int, width: int) -> int:
    """How many of a chunk's `n` pieces to take at a time."""
    if jax.default_backend() != "cpu":
        return n
    most = min(CPU_BATCH_FLOATS // width, CPU_BATCH_CELLS) // cells
    sizes = [size for size in range(most // 4 + 1, min(most, n) + 1) if n % size == 0]
    return max(sizes, default=n if most else 1)


def _vectorised(rows: Array) -> Array:
    """The same non-negative values, from a loop over topics that LLVM vectorises.

    It unrolls a short loop of few instructions into scalar code, which makes a pass 60% slower.
    A clamp that changes nothing is enough to put the loop over its limit.
    """
    if rows.shape[-1] not in UNROLLED_WIDTHS:
        return rows
    limits = jnp.finfo(rows.dtype)
    return jnp.where(rows < limits.tiny, 0, jnp.minimum(rows, limits.max))


def _least(dtype: Any) -> float:
    """The least sum of products in which floored factors are lost in the roundoff."""
    return _floor(dtype) / float(jnp.finfo(dtype).eps)


def add_products(
    tables: Tables, docs: Array, cells: Bags, tally: Tally
) -> tuple[Tally, tuple[Float[Array, "n cells"], Float[Array, " batches"]]]:
    """Tally the cells whose sums of products are not too small to trust.

    Also returns those sums, and each batch's log-partition, which is -inf if a cell was left out.
    """
    least = _least(tables.doc.dtype)

    def add_batch(tally: Tally, batch: tuple[Array, Bags]) -> tuple[Tally, Any]:
        docs, words, counts = batch[0], batch[1].words, batch[1].counts
        doc = tables.doc.at[docs].get(**TRUSTED)
        word = _vectorised(tables.word.at[words].get(**TRUSTED))
        # Sums are written as products, which XLA runs two to ten times faster on a CPU.
        p = jnp.einsum("nck,nk->nc", word, doc)
        ratio = jnp.where(p < least, 0, counts) / jnp.maximum(p, least)
        by_piece = jnp.einsum("nc,nck->nk", ratio, word)
        by_cell = _vectorised(ratio[..., None] * doc[:, None])
        tally = _scatter(tally, docs, words, by_piece, by_cell)
        trusted = jnp.where(counts == 0, 1, jnp.where(p < least, 0, p))
        return tally, (p, (counts * jnp.log(trusted)).sum())

    size = _batch_size(len(docs), cells.words.shape[1], tables.doc.shape[1])
    batches = jax.tree.map(lambda leaf: leaf.reshape(-1, size, *leaf.shape[1:]), (docs, cells))
    tally, (p, values) = jax.lax.scan(add_batch, tally, batches)
    return tally, (p.reshape(cells.words.shape), values)


def add_counts(tables: Tables, rows: Rows, tally: Tally) -> tuple[Array, Tally]:
    """A chunk's weighted `log_partition`, and the tally with its expected topic counts."""
    x, logits, dtype = rows.x, tables.logits, tables.doc.dtype
    _check_shapes(logits, x)
    words, counts = x.cells.words, (x.cells.counts * rows.weights[:, None]).astype(dtype)
    tally, (p, values) = add_products(tables, x.doc, Bags.of(words, counts), tally)
    value = values.astype(tally.counts.doc.dtype).sum()

    # Small Dirichlet parameters can leave a token nothing but floored factors.
    def by_logits(totals: Logits) -> tuple[Array, Logits]:
        token_logits = _token_logits(logits, x)
        by_cell = jnp.where(p < _least(dtype), counts, 0)[..., None] * jax.nn.softmax(token_logits)
        exact = jnp.vdot(counts, jnp.where(counts != 0, _log_sums(token_logits), 0))
        return exact.astype(value.dtype), _scatter(totals, x.doc, words, by_cell.sum(1), by_cell)

    value, totals = jax.lax.cond(
        in_any_batch(value == -jnp.inf), by_logits, lambda totals: (value, totals), tally.counts
    )
    if logits.once is not None and totals.once is not None:
        weights = (x.first * rows.weights).astype(value.dtype)
        value += weights @ logits.once.at[x.doc].get(**TRUSTED)
        totals = totals._replace(once=add_rows(totals.once, x.doc, weights))
    return value, tally._replace(counts=totals)
