"""LDA's posterior over the topics of tokens: what is fixed, what a chain holds, and log p(w, z)."""

import math
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int
from scipy import sparse

from jaxem.sampling import draws
from jaxem.sampling.schedule import Schedule, Side, most_collapsed, schedule

# Float32 holds whole numbers up to here.
MOST_FLOAT32_COUNT = 2**24
# A token's weights go down to about alpha * eta / tokens, which must stay clear of underflow.
FLOAT32_PRIORS = 1e-9, 1e9
# Smoothed priors weigh this much beside the tokens of a mean document, and of a mean topic.
SMOOTH_ALPHA, SMOOTH_ETA = 0.2, 0.4


class Chain(NamedTuple):
    """The state of one chain. The tables have the rows that `Side` describes."""

    topics: Int[Array, "steps lanes"]
    documents: Float[Array, "rows padded_k"]
    words: Float[Array, "rows padded_k"]
    totals: Int[Array, " padded_k"]
    """The tokens of collapsed words in each topic."""


def _log_rising(start: np.ndarray | float, most: int) -> np.ndarray:
    """log Gamma(start + n) - log Gamma(start) for n = 0 to `most`, along the first axis."""
    logs = np.log(np.add.outer(np.arange(most), start))
    return np.concatenate([np.zeros_like(logs[:1]), logs.cumsum(axis=0)])


class Posterior(NamedTuple):
    """A corpus and its priors, with tables that spare the sampler nearly every log Gamma."""

    schedule: Schedule
    alpha: Float[Array, " k"]
    eta: Float[Array, ""]
    collapsed_prior: Float[Array, ""]
    """eta times the number of collapsed words."""
    document_terms: Float[Array, "counts k"]
    word_terms: Float[Array, "counts 1"]
    total_terms: Float[Array, " counts"]
    lengths: Int[Array, " documents"]
    frequencies: Int[Array, " words"]

    @classmethod
    def of(cls, counts: sparse.csr_array, alpha: np.ndarray, eta: float, steps: int) -> Self:
        """The posterior for whole-number `counts`, in NumPy arrays."""
        lengths, frequencies = (counts.sum(axis=axis).astype(np.int64) for axis in (1, 0))
        most = most_collapsed(steps)
        collapsed = frequencies[frequencies <= most]
        # With no collapsed word the prior is unused, and need only be positive.
        prior = eta * max(len(collapsed), 1)
        arrays: tuple = (
            np.asarray(alpha, np.float64),
            np.float64(eta),
            np.float64(prior),
            _log_rising(alpha, most),
            _log_rising(np.array([eta]), most),
            _log_rising(prior, collapsed.sum() + 1),
            lengths,
            frequencies,
        )
        return cls(schedule(counts, steps), *arrays)

    def smoothed(self, amount: Array) -> Self:
        """For the warm-up, priors that are larger at an `amount` of 1, and unchanged at 0.

        Under small priors a word seldom enters a topic that lacks it, so chains keep the
        accidents of their start. The tables are left alone: only proposals need be smooth.
        """
        per_topic = self.lengths.sum() / self.k
        alpha = SMOOTH_ALPHA * per_topic / (self.lengths > 0).sum()
        eta = SMOOTH_ETA * per_topic / (self.frequencies > 0).sum()
        growth = jnp.maximum(eta / self.eta, 1) ** amount
        return self._replace(
            alpha=self.alpha * jnp.maximum(alpha / self.alpha, 1) ** amount,
            eta=self.eta * growth,
            collapsed_prior=self.collapsed_prior * growth,
        )

    @property
    def k(self) -> int:
        """The number of topics."""
        return len(self.alpha)

    @property
    def n_words(self) -> int:
        """The size of the vocabulary."""
        return len(self.frequencies)

    @property
    def n_rows(self) -> int:
        """Documents and words together."""
        return len(self.lengths) + self.n_words


def start(post: Posterior, rng: np.random.Generator) -> Chain:
    """A chain, in NumPy arrays, with every token in a random topic."""
    documents, words = post.schedule
    width = math.prod(draws.grid(post.k))
    topics = rng.integers(post.k, size=words.counted.shape, dtype=np.int32)
    priors = np.hstack([post.alpha, post.eta])
    count = max(post.lengths.max(), post.frequencies.max())
    narrow = (priors.clip(*FLOAT32_PRIORS) == priors).all() and count <= MOST_FLOAT32_COUNT

    def table(side: Side, n: int) -> np.ndarray:
        rows = n + 1 + len(side.uncollapsed)
        counts = np.bincount((side.counted * width + topics).ravel(), minlength=rows * width)
        return counts.reshape(rows, width).astype(np.float32 if narrow else np.float64)

    totals = np.bincount(topics[words.counted == words.read], minlength=width).astype(np.int32)
    arrays: tuple = topics, table(documents, len(post.lengths)), table(words, post.n_words), totals
    return Chain(*arrays)


def _log_rising_sum(counts: Array, prior: Array) -> Array:
    return (lax.lgamma(counts + prior) - lax.lgamma(prior)).sum()


def _table_sum(counts: Array, prior: Array, terms: Array, uncollapsed: Array) -> Array:
    """`_log_rising_sum`, by look-up for all counts but those too large for `terms`."""
    index = jnp.where(counts < len(terms), counts, 0).astype(jnp.int32)
    index = index * terms.shape[1] + jnp.arange(terms.shape[1], dtype=jnp.int32)
    small = terms.ravel().at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
    large = counts[uncollapsed]
    return small.sum() + _log_rising_sum(jnp.where(large < len(terms), 0, large), prior)


def log_joint(post: Posterior, chain: Chain) -> Array:
    """log p(words, topics of tokens), with all topic shares and topics integrated out."""
    documents, words = post.schedule
    by_document = chain.documents[: len(post.lengths), : post.k]
    by_word = chain.words[: post.n_words, : post.k]
    totals = chain.totals[: post.k] + by_word[words.uncollapsed].astype(jnp.int32).sum(axis=0)
    return (
        _table_sum(by_document, post.alpha, post.document_terms, documents.uncollapsed)
        - _log_rising_sum(post.lengths, post.alpha.sum())
        + _table_sum(by_word, post.eta, post.word_terms, words.uncollapsed)
        - _log_rising_sum(totals, post.n_words * post.eta)
    )
