"""What pLSA and LDA have in common: counts in, one E step, one start, and topics out."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from jaxem.core import bound, checks, text
from jaxem.core.chunks import Block, Cost, Rows, chunk, n_rows, round_up
from jaxem.core.data import Dataset
from jaxem.core.model import Model, Params
from jaxem.core.numerics import Precision
from jaxem.models.topics import annealing, corpus, tokens
from jaxem.models.topics.layout import Bags, Documents, Pieces
from jaxem.models.topics.tokens import Logits, Tables, Tally

# The default tolerance in nats for each token, which is a relative error in the perplexity. Small
# corpora can afford less, in proportion to their size.
TOL_PER_TOKEN, TOL_TOKENS, MIN_TOL_PER_TOKEN = 1e-4, 1e6, 1e-8
# By default, as many restarts as make this many non-zeros times topics, within these limits.
DEFAULT_WORK, MIN_RESTARTS, MAX_RESTARTS = 8e6, 2, 16
# Steps for the documents to suit topics that are given as a start.
SETTLING_STEPS = 100
# The floats in a chunk of a start's passes. A GPU takes large ones, as each costs a launch.
START_CHUNK_FLOATS = {"cpu": 1 << 17, "other": 1 << 26}
# Copies of the parameters that a step holds at once.
WORKING_COPIES = 12
# A piece is charged at least this much, which keeps restarts from being batched on a CPU: batched
# gathers and scatters take two to five times as long for each.
MIN_PIECE_FLOATS = 300
# About how many times folding in goes through a document.
FOLDING_STEPS = 100
SUMMARY_TOPICS, SUMMARY_WORDS = 20, 8


class TopicModel(Model):
    """Each document mixes k topics, and each topic is a distribution over words.

    The parameters have `topic_word`, and `doc_topic` with a row for each training document.
    """

    shape: tuple[int, int] | None = eqx.field(static=True, default=None, kw_only=True, repr=False)
    """The training corpus's documents and words, once the model is bound."""
    n_tokens: Any = eqx.field(default=None, kw_only=True, repr=False)
    """The weighted number of tokens in the training corpus."""
    doc_weights: Any = eqx.field(default=None, kw_only=True, repr=False)
    folding: bool = eqx.field(static=True, default=False, kw_only=True, repr=False)
    """Whether rows are new documents, which have no parameters of their own."""

    strategies: ClassVar[tuple[str, ...]] = ("annealed",)
    default_strategies: ClassVar[int | None] = 1
    batch_starts: ClassVar[bool] = False
    wide_vectors: ClassVar[bool] = False
    accelerates: ClassVar[bool] = False
    no_curvature: ClassVar[str] = (
        "Every document has parameters of its own, and most parameters lie at or near a boundary."
    )
    ridges: ClassVar[bool] = True
    row_leaves: ClassVar[tuple[str, ...]] = ("doc_topic",)

    @abc.abstractmethod
    def from_counts(self, counts: Logits) -> Params:
        """The parameters for the first expected topic counts."""

    @abc.abstractmethod
    def fold(self, eta: Logits, bags: Bags) -> tuple[Float[Array, "n k"], Float[Array, " n"]]:
        """The topic shares and the log-probability of new documents."""

    def log_partition(self, eta: Logits, rows: Rows) -> Float[Array, " n"]:
        return self.fold(eta, rows.x)[1] if self.folding else tokens.log_partition(eta, rows.x)

    def posterior(self, eta: Logits, rows: Rows) -> Float[Array, "k n"]:
        return self.fold(eta, rows.x)[0].T

    def prepare(self, eta: Logits) -> Tables:
        return tokens.tables(eta)

    def open_tally(self, prepared: Tables, totals: Logits) -> Tally:
        return tokens.open_tally(prepared, totals)

    def close_tally(self, prepared: Tables, tally: Tally) -> Logits:
        return tokens.close_tally(prepared, tally)

    def statistics(self, eta: Tables, rows: Rows, totals: Tally) -> tuple[Array, Tally]:
        return tokens.add_counts(eta, rows, totals)

    # Starts. Every document has parameters, so they see the whole corpus, already in chunks.

    def _start_rows(self, rows: Rows) -> Rows:
        floats = START_CHUNK_FLOATS["cpu" if jax.default_backend() == "cpu" else "other"]
        size = round_up(floats // (self.k * rows.x.cells.words.shape[1]) + 1)
        return chunk(rows, min(size, round_up(n_rows(rows)))).rows

    def seed_rows(self, data: Dataset) -> Rows:
        rows = data.take(slice(None))
        index, pieces = rows.x.pieces()
        return self._start_rows(Rows(pieces, rows.weights[index]))

    def init_rows(self, x: Any) -> Rows:
        data = self.read(x)
        if isinstance(data.x, Pieces):
            return self._start_rows(Rows(data.x, jnp.ones(len(data))))
        return self.seed_rows(data)

    def start(self, key: PRNGKeyArray, rows: Rows, strategy: Array, given: Params) -> Params:
        block, steps = Block(rows), jnp.where(strategy == 0, annealing.STEPS, 0)
        if given is None:
            return self.from_counts(annealing.anneal(key, block, self.k, steps, None))
        known = ~jnp.isnan(given.topic_word).any()
        shares = Logits(given.doc_topic, given.topic_word.T)
        counts = annealing.anneal(key, block, self.k, jnp.where(known, 0, steps), shares)
        precision = Precision(jnp.result_type(float).name, anchored=False)

        def settle(_: Array, params: Params) -> Params:
            return self.hold(bound.expect(self, params, [block], precision).maximize(), given)

        first = self.hold(self.from_counts(counts), given)
        return jax.lax.fori_loop(0, jnp.where(known, SETTLING_STEPS, 0), settle, first)

    # The data.

    def read(self, data: Any) -> Dataset:
        if isinstance(data, jax.Array) and data.ndim == 2 and data.size and not self.shape:
            if not isinstance(data, jax.core.Tracer):
                corpus.read_counts(np.asarray(data))
            return Dataset(Pieces.of_dense(data))
        matrix, names = corpus.read_named_counts(data)
        if self.shape and matrix.shape[1] != self.shape[1]:
            raise ValueError(
                f"counts has {matrix.shape[1]:,} columns, but the model has "
                f"{self.shape[1]:,} words; count new documents with the same vocabulary."
            )
        return Dataset(Documents.of(matrix), names)

    def bind(self, data: Dataset) -> tuple[Self, Dataset]:
        if isinstance(data.x, Pieces):
            data = dataclasses.replace(data, x=self.read(np.asarray(data.x.cells.counts)).x)
        n_docs, n_words = data.x.corpus_shape
        weights = np.zeros(n_docs)
        weights[slice(None) if data.kept is None else data.kept] = (
            1 if data.weights is None else data.weights
        )
        lengths = data.x.matrix.sum(axis=1)
        if not (weights * lengths).any():
            raise ValueError("counts has no words: every document is empty or has zero weight.")
        checks.require_memory(
            WORKING_COPIES * 8 * self.k * (n_docs + n_words),
            f"{self.name} on {n_docs:,} documents by {n_words:,} words",
            "use fewer topics, or drop rare words",
        )
        model = self.replace(
            shape=(n_docs, n_words),
            n_tokens=np.asarray(weights @ lengths),
            doc_weights=weights * (lengths > 0),
        )
        return model, data

    def _blanks(self) -> tuple[Any, Any]:
        assert self.shape is not None
        shapes = (self.k, self.shape[1]), (self.shape[0], self.k)
        return np.full(shapes[0], np.nan), np.full(shapes[1], np.nan)

    def split(self, x: Documents) -> Iterator[tuple[Any, PyTree]]:
        return x.bags() if self.folding else iter([x.pieces()])

    def cost(self, x: Pieces | Bags, anchored: bool) -> Cost:
        if isinstance(x, Bags):
            return Cost(0, FOLDING_STEPS * x.words.shape[1] * self.k, 0)
        cells = x.cells.words.shape[1]
        return Cost(2 * cells, max(cells * self.k, MIN_PIECE_FLOATS), 6 * cells * self.k)

    def default_tol(self, data: Dataset) -> float:
        size = float(self.n_tokens) / data.row_weight
        per_token = np.clip(TOL_PER_TOKEN * size / TOL_TOKENS, MIN_TOL_PER_TOKEN, TOL_PER_TOKEN)
        return float(self.n_tokens * per_token)

    def default_restarts(self, data: Dataset) -> int:
        pairs = DEFAULT_WORK / (data.x.matrix.nnz * self.k) // 2
        return int(np.clip(2 * pairs, MIN_RESTARTS, MAX_RESTARTS))

    # Results.

    def for_scoring(self, params: Params) -> tuple[Self, Params]:
        return self.replace(folding=True), params

    def extras(self) -> dict[str, Callable[[Any], Any]]:
        return {
            "topics": lambda fit: _shares(fit.params.topic_word),
            "perplexity": lambda fit: functools.partial(perplexity, fit),
            "top_words": lambda fit: functools.partial(top_words, fit),
        }

    def describe(self, params: Params, names: list[str]) -> str:
        by_doc = params.doc_topic if len(params.doc_topic) else params.topic_word.sum(axis=1)[None]
        shares = np.average(_shares(by_doc), axis=0, weights=self.doc_weights)
        words = corpus.top_words(params.topic_word, names, SUMMARY_WORDS)
        order = np.argsort(-shares, stable=True)
        lines = [f"{j:5}  {shares[j]:5.1%}  {' '.join(words[j])}" for j in order[:SUMMARY_TOPICS]]
        hidden = self.k - SUMMARY_TOPICS
        more = [f"... and {text.counted(hidden, 'smaller topic')}"] * (hidden > 0)
        return "\n".join(["topic  share  top words", *lines, *more])


def _shares(values: np.ndarray) -> np.ndarray:
    return values / values.sum(axis=-1, keepdims=True)


def perplexity(fit: Any, counts: Any) -> float:
    """exp(-log-probability for each token) of these documents, or 1 if they have no tokens."""
    total = fit.log_prob(counts).sum()
    n_tokens = corpus.read_counts(counts).sum()
    return float(np.exp(-total / n_tokens)) if n_tokens else 1.0


def top_words(fit: Any, vocabulary: Any = None, n: int = 10) -> list[list]:
    """The `n` likeliest words of each topic. The vocabulary defaults to a frame's column names."""
    words = fit.columns if vocabulary is None else vocabulary
    return corpus.top_words(fit.params.topic_word, words, n)
