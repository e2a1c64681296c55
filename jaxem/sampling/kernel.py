"""One sweep of the Gibbs sampler for LDA, for one chain.

With topic shares and topics integrated out, a token of word w in document d takes topic t with
probability proportional to

    (n[d, t] + alpha) * (n[w, t] + eta) / (n[t] + words * eta),

where the counts leave the token out (Griffiths and Steyvers). The tokens of a step share no
document and no word, so only the totals n[t] tie them together. They are all taken out and drawn
independently, and a Metropolis-Hastings test makes up for the totals having been held still.

Very long documents and very frequent words are not integrated out. Their probabilities are drawn
at the start of each sweep and stand in for their factor above. The other words then share what is
left of each topic, which is again Dirichlet, so they stay collapsed. Every move leaves the exact
posterior invariant.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxem.sampling import draws
from jaxem.sampling.posterior import Chain, Posterior


class _Tokens(NamedTuple):
    """What one step resamples."""

    document: Int[Array, " lanes"]
    document_read: Int[Array, " lanes"]
    word: Int[Array, " lanes"]
    word_read: Int[Array, " lanes"]
    topic: Int[Array, " lanes"]
    uniforms: Float[Array, "lanes+1 2"]


def _get(array: Array, index: Array | tuple) -> Array:
    return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _add(table: Array, rows: Array | int, columns: Array, amount: Array | int) -> Array:
    cells = table.ravel().at[rows * table.shape[-1] + columns]
    added = cells.add(amount, mode="promise_in_bounds", wrap_negative_indices=False)
    return added.reshape(table.shape)


def _count(chain: Chain, tokens: _Tokens, topic: Array, sign: int) -> Chain:
    """Put the tokens into the tables of documents and words, or take them out."""
    return chain._replace(
        documents=_add(chain.documents, tokens.document, topic, sign),
        words=_add(chain.words, tokens.word, topic, sign),
    )


def _propose(post: Posterior, chain: Chain, tokens: _Tokens, scale: Array) -> Array:
    """A topic for each token, independently, given all the tokens of other steps."""
    rows, columns = draws.grid(post.k)
    dtype, always = chain.words.dtype, tokens.word[0] >= 0
    alpha = jnp.pad(post.alpha.astype(dtype), (0, rows * columns - post.k))

    by_topic = draws.stored(jnp.stack([alpha, scale]), always)
    # 1 where collapsed and 0 where not: XLA's loop is faster with products than with `where`.
    masks = jnp.stack([tokens.document == tokens.document_read, tokens.word == tokens.word_read])
    masks = draws.stored(masks.astype(dtype), always)

    def weights(row: int, column: Array | None) -> Array:
        def look_up(table: Array, owner: Array | int) -> Array:
            if column is None:
                return _get(table.reshape(-1, rows, columns), (owner, row))
            return _get(table.ravel(), (owner * rows + row) * columns + column)

        d, w = masks[..., None] if column is None else masks
        share = look_up(chain.documents, tokens.document_read) + d * look_up(by_topic, 0)
        word = look_up(chain.words, tokens.word_read) + w * post.eta.astype(dtype)
        return share * word * (w * look_up(by_topic, 1) + (1 - w))

    return draws.categorical(weights, post.k, tokens.uniforms[:-1], always)


def _log_acceptance(post: Posterior, others: Array, old: Array, new: Array) -> Array:
    """From the topic totals without the step's tokens, and with their old and new topics.

    c tokens that join a total of m divide the target by m (m + 1) ... (m + c - 1), prior
    included, and the proposal by m ** c.
    """
    rising = functools.partial(_get, post.total_terms)
    log_total = rising(others + 1) - rising(others)
    return ((new - old) * log_total - (rising(new) - rising(old))).sum()


def _step(
    post: Posterior, left: Array, chain: Chain, tokens: _Tokens
) -> tuple[Chain, tuple[Array, Array]]:
    """Resample the tokens of one step. `left` is the collapsed words' share of each topic."""
    collapsed = (tokens.word == tokens.word_read).astype(jnp.int32)
    chain = _count(chain, tokens, tokens.topic, -1)
    others = _add(chain.totals, 0, tokens.topic, -collapsed)
    scale = (left / (others + post.collapsed_prior)).astype(chain.words.dtype)
    proposed = _propose(post, chain, tokens, scale)
    totals = _add(others, 0, proposed, collapsed)
    accept = jnp.log(tokens.uniforms[-1, 0]) <= _log_acceptance(post, others, chain.totals, totals)
    topic = jnp.where(accept, proposed, tokens.topic)
    chain = chain._replace(totals=jnp.where(accept, totals, chain.totals))
    return _count(chain, tokens, topic, 1), (topic, accept)


def _draw_uncollapsed(post: Posterior, chain: Chain, key: Array) -> tuple[Chain, Array]:
    """Draw the uncollapsed rows given the topics; also the collapsed words' share of each topic."""
    k, width = post.k, chain.words.shape[1]
    long, frequent = post.schedule.documents.uncollapsed, post.schedule.words.uncollapsed
    if not len(long) + len(frequent):
        return chain, jnp.ones(width)
    shapes = [chain.documents[long, :k] + post.alpha, chain.words[frequent, :k] + post.eta]
    if len(frequent) < post.n_words:
        shapes.append(chain.totals[None, :k] + post.collapsed_prior)
    logs = draws.log_gamma_variates(key, jnp.concatenate(shapes))

    def dirichlet(logs: Array, axis: int) -> Array:
        return jnp.pad(jax.nn.softmax(logs, axis), ((0, 0), (0, width - k)))

    def write(table: Array, rows: Array) -> Array:
        return table.at[len(table) - len(rows) :].set(rows.astype(table.dtype))

    topics = dirichlet(logs[len(long) :], axis=0)
    return chain._replace(
        documents=write(chain.documents, dirichlet(logs[: len(long)], axis=1)),
        words=write(chain.words, topics[: len(frequent)]),
    ), topics[-1]


def sweep(post: Posterior, chain: Chain, key: Array) -> tuple[Chain, Array]:
    """Resample every token once. Returns the chain and the share of steps that were accepted.

    Needs float64 enabled.
    """
    rows_key, tokens_key = jax.random.split(key)
    chain, left = _draw_uncollapsed(post, chain, rows_key)
    documents, words = post.schedule
    steps, lanes = chain.topics.shape
    uniforms = draws.uniform_pairs(tokens_key, (steps, lanes + 1))
    tokens = _Tokens(
        documents.counted, documents.read, words.counted, words.read, chain.topics, uniforms
    )
    step: Callable = functools.partial(_step, post, left)
    chain, (topics, accepted) = lax.scan(step, chain, tokens)
    return chain._replace(topics=topics), accepted.mean()
