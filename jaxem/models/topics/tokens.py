"""The E step that pLSA and LDA share: a token takes topic z in proportion to exp(doc + word).

`log_partition` is the definition. `add_counts` reaches its gradient with no exp for each token.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxem.core.chunks import Rows
from jaxem.core.numerics import LOG_ZERO, in_any_batch, log_sum_exp
from jaxem.models.topics.layout import Pieces

# Indices come from the corpus, whose shape `_check_shapes` has compared with the tables'.
TRUSTED: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


class Logits(NamedTuple):
    """The natural parameters. Their expected statistics, in the same shape, are topic counts."""

    doc: Float[Array, "documents k"]
    word: Float[Array, "words k"]
    once: Float[Array, " documents"] | None = None
    """A term that each document adds once. Its statistic is the document's weight."""


class Tables(NamedTuple):
    """Logits with their exponentials."""

    logits: Logits
    doc: Float[Array, "documents k"]
    word: Float[Array, "words k"]


def _floor(dtype: Any) -> float:
    """The least factor, whose square is still a normal number."""
    return 8 * float(jnp.finfo(dtype).tiny) ** 0.5


def tables(logits: Logits) -> Tables:
    """Exponentials are floored, as a topic that underflowed for a word could never take it back."""

    def factors(values: Array) -> Array:
        floored = jnp.maximum(jnp.exp(values), _floor(values.dtype))
        return jnp.where(values < LOG_ZERO / 2, 0, floored)

    return Tables(logits, factors(logits.doc), factors(logits.word))


def _check_shapes(logits: Logits, x: Pieces) -> None:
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


def add_counts(tables: Tables, rows: Rows, totals: Logits) -> tuple[Array, Logits]:
    """A chunk's weighted `log_partition`, and `totals` plus its expected topic counts."""
    x, logits, dtype = rows.x, tables.logits, tables.doc.dtype
    _check_shapes(logits, x)
    words, counts = x.cells.words, (x.cells.counts * rows.weights[:, None]).astype(dtype)
    doc, word = tables.doc.at[x.doc].get(**TRUSTED), tables.word.at[words].get(**TRUSTED)
    # Products, not sums of broadcasts, which XLA makes two to three times slower.
    p = jnp.where(counts != 0, jnp.einsum("nck,nk->nc", word, doc), 1)

    def add(totals: Logits, by_piece: Array, by_cell: Array) -> Logits:
        return totals._replace(
            doc=totals.doc.at[x.doc].add(by_piece.astype(totals.doc.dtype), **TRUSTED),
            word=totals.word.at[words].add(by_cell.astype(totals.word.dtype), **TRUSTED),
        )

    def by_products(totals: Logits) -> tuple[Array, Logits]:
        ratio = counts / p
        by_piece = doc * jnp.einsum("nc,nck->nk", ratio, word)
        return jnp.log(p), add(totals, by_piece, ratio[..., None] * doc[:, None] * word)

    def by_logits(totals: Logits) -> tuple[Array, Logits]:
        token_logits = _token_logits(logits, x)
        by_cell = counts[..., None] * jax.nn.softmax(token_logits)
        log_p = jnp.where(counts != 0, _log_sums(token_logits), 0)
        return log_p, add(totals, by_cell.sum(axis=1), by_cell)

    # Small Dirichlet parameters can leave a token nothing but floored factors.
    underflows = in_any_batch((p < _floor(dtype) / jnp.finfo(dtype).eps).any())
    log_p, totals = jax.lax.cond(underflows, by_logits, by_products, totals)
    value = (counts * log_p).sum(axis=1).astype(totals.doc.dtype).sum()
    if logits.once is None or totals.once is None:
        return value, totals
    weights = (x.first * rows.weights).astype(totals.once.dtype)
    value += (weights * logits.once[x.doc]).sum()
    return value, totals._replace(once=totals.once.at[x.doc].add(weights, **TRUSTED))
