"""The start of a topic model: tempered EM (Hofmann 1999), cooled slowly.

Topics then part one at a time, along the corpus's strongest contrasts first. From a random start,
words settle in whichever topic they happened to favour, and LDA's bound never frees them.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from jaxem.core.chunks import Block
from jaxem.core.numerics import safe_divide, tree_take
from jaxem.core.scatter import add_rows
from jaxem.models.topics import special, tokens
from jaxem.models.topics.layout import Bags
from jaxem.models.topics.tokens import Logits, Tally

STEPS = 150
# The power to which each token's posterior is raised, at the first step and the last.
FIRST_POWER, LAST_POWER = 0.65, 0.9
# The share of the random start that is kept at each step. Where the structure is weak, topics
# would otherwise become identical before it is cold enough for them to part.
JITTER = 0.01


def _log_shares(counts: Array, axis: int, given: Array | None) -> Array:
    if given is not None:
        whole = ~jnp.isnan(given).any(axis, keepdims=True)
        counts = jnp.where(whole, given.astype(counts.dtype), counts)
    return special.log(
        counts * safe_divide(jnp.ones((), counts.dtype), counts.sum(axis, keepdims=True))
    )


def anneal(key: PRNGKeyArray, block: Block, k: int, steps: Array, given: Logits | None) -> Logits:
    """Expected topic counts after a pass from random topics and `steps` tempered ones.

    `given` holds the shares of any documents and topics that are known, and NaN elsewhere.
    """
    x, weights = block.rows.x, block.rows.weights
    n_docs, n_words = x.corpus_shape
    # A start needs no more than float32, once the counts are of a size that it can hold.
    weighted = x.cells.counts * weights[..., None]
    scale = weighted.max()
    cells = Bags.of(x.cells.words, (weighted / scale).astype("float32"))
    noise = jax.random.uniform(key, (n_words, k), "float32", -1, 1)
    first = Logits(jnp.ones((n_docs, k), "float32"), jnp.ones((n_words, k), "float32"))

    def step(i: Array, counts: Logits) -> Logits:
        power = FIRST_POWER + (LAST_POWER - FIRST_POWER) * (i / STEPS).astype("float32")
        word = counts.word * (1 + jnp.where(i == 0, 0.5, JITTER).astype("float32") * noise)
        tables = tokens.tables(
            Logits(
                power * _log_shares(counts.doc, 1, given and given.doc),
                power * _log_shares(word, 0, given and given.word),
            )
        )

        def add_chunk(j: Array, tally: Tally) -> Tally:
            return tokens.add_products(tables, x.doc[j], tree_take(cells, j), tally)[0]

        tally = tokens.open_tally(tables, jax.tree.map(jnp.zeros_like, counts))
        return tokens.close_tally(tables, jax.lax.fori_loop(0, len(weights), add_chunk, tally))

    counts = jax.lax.fori_loop(0, steps + 1, step, first)
    doc_weights = add_rows(jnp.zeros(n_docs), x.doc, x.first * weights)
    return Logits(counts.doc.astype(float) * scale, counts.word.astype(float) * scale, doc_weights)
