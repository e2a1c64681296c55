"""Folding in: the topic counts of new documents, with the topics held."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxem.core.numerics import safe_divide
from jaxem.models.topics.layout import Bags

# A document stops when no topic's share of its tokens moves by more than this in a step.
TOLERANCE = 1e-6
MAX_STEPS = 2000
# No factor falls further below the largest than this, in nats, so that no product underflows.
DEPTH = 300.0


def _factors(logits: Array) -> tuple[Array, Array]:
    peak = logits.max(axis=-1)
    return jnp.exp(jnp.maximum(logits - peak[..., None], -DEPTH)), peak


def fold_in(
    word_logits: Float[Array, "words k"],
    doc_logits: Callable[[Array], Array],
    bags: Bags,
    tolerance: float = TOLERANCE,
    max_steps: int = MAX_STEPS,
) -> tuple[Float[Array, "n k"], Float[Array, " n"]]:
    """Each document's topic counts, and its tokens' log-partition given those counts.

    `doc_logits` maps a document's topic counts to its logits. Every document starts from even
    shares and stops by its own test, so none depends on those that are scored with it.
    """
    k = word_logits.shape[1]

    def one(words: Array, counts: Array) -> tuple[Array, Array]:
        word, word_peak = _factors(word_logits[words])
        length = counts.sum()

        def step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            last, _, i = state
            doc = _factors(doc_logits(last))[0]
            topic_counts = doc * ((counts / (word @ doc)) @ word)
            return topic_counts, safe_divide(jnp.abs(topic_counts - last).max(), length), i + 1

        topic_counts, *_ = jax.lax.while_loop(
            lambda state: (state[1] > tolerance) & (state[2] < max_steps),
            step,
            (jnp.full(k, length / k), jnp.ones_like(length), jnp.zeros((), int)),
        )
        doc, doc_peak = _factors(doc_logits(topic_counts))
        return topic_counts, counts @ (jnp.log(word @ doc) + word_peak + doc_peak)

    return jax.vmap(one)(bags.words, bags.counts)
