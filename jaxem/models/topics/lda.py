"""Latent Dirichlet allocation by variational EM (Blei, Ng and Jordan 2003).

The documents' Dirichlets are parameters, like the topics', so a step is one pass with no inner
loop, and coordinate ascent can never lower the bound.
"""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from jaxem.core import checks
from jaxem.core.data import Dataset
from jaxem.core.numerics import safe_divide
from jaxem.models.topics import dirichlet
from jaxem.models.topics.folding import fold_in
from jaxem.models.topics.layout import Bags
from jaxem.models.topics.model import TopicModel
from jaxem.models.topics.tokens import Logits

LEARN = "auto"
# E[log p] is about -1 / concentration, and must stay well above the stand-in for log 0.
MIN_CONCENTRATION = 1e-12


class LDAParams(NamedTuple):
    """The parameters of the variational Dirichlets: expected counts plus the prior."""

    topic_word: Float[Array, "k words"]
    doc_topic: Float[Array, "documents k"]
    alpha: Float[Array, " k"] | None = None
    """The prior on a document's shares, where it is learned."""


def _read_alpha(alpha: Any, k: int) -> np.ndarray:
    if isinstance(alpha, str):
        raise ValueError(f"alpha must be a number, {k} numbers or {LEARN!r}, not {alpha!r}.")
    if np.shape(alpha) not in ((), (k,)):
        raise ValueError(f"alpha has shape {np.shape(alpha)}; give one number, or {k}.")
    values = np.broadcast_to(alpha, k).tolist()
    return np.array([checks.real_number("alpha", value, MIN_CONCENTRATION) for value in values])


class LDA(TopicModel):
    """Topics ~ Dirichlet(eta), a document's shares ~ Dirichlet(alpha), and words as in pLSA.

    The objective is a lower bound on the log-evidence, the one that scikit-learn and gensim
    report. `log_likelihood` is the documents' part of it, without the topics' divergence.

    Args:
        k: the number of topics.
        alpha: one number, one for each topic, or "auto" to learn one for each. The default is 1/k.
        eta: one number. The default is 1/k.
    """

    alpha: np.ndarray
    """One for each topic; where they are learned, the values to start from."""
    eta: np.ndarray
    learns_alpha: bool = eqx.field(static=True)

    takes_batches: ClassVar[bool] = True

    def __init__(self, k: int, *, alpha: Any = None, eta: float | None = None) -> None:
        self.k = checks.whole_number("k", k)
        self.learns_alpha = isinstance(alpha, str) and alpha == LEARN
        self.alpha = _read_alpha(1 / k if alpha is None or self.learns_alpha else alpha, self.k)
        eta = 1 / k if eta is None else eta
        self.eta = np.asarray(checks.real_number("eta", eta, MIN_CONCENTRATION))

    def _alpha(self, params: LDAParams) -> Any:
        return self.alpha if params.alpha is None else params.alpha

    def natural(self, params: LDAParams) -> Logits:
        word = params.topic_word.T
        if self.folding:
            # New documents meet the mean topics: E[log p] of an unseen word is about -1 / eta.
            return Logits(jnp.zeros((0, self.k)), jnp.log(word / word.sum(axis=0)))
        return Logits(
            dirichlet.expected_log(params.doc_topic),
            dirichlet.expected_log(word, axis=0),
            -dirichlet.divergence(params.doc_topic, jnp.asarray(self._alpha(params))),
        )

    def log_prior(self, params: LDAParams) -> Array:
        return -dirichlet.divergence(params.topic_word.T, jnp.asarray(self.eta), axis=0).sum()

    def _update(self, counts: Logits, alpha: Any) -> LDAParams:
        assert counts.once is not None
        doc_topic = alpha + safe_divide(counts.doc, counts.once[:, None])
        return LDAParams(self.eta + counts.word.T, doc_topic, alpha if self.learns_alpha else None)

    def from_counts(self, counts: Logits) -> LDAParams:
        return self._update(counts, jnp.asarray(self.alpha))

    def m_step(self, stats: Logits, params: LDAParams) -> LDAParams:
        params = self.hold(self._update(stats, self._alpha(params)))
        if params.alpha is None or stats.once is None:
            return params
        mean_log = stats.once @ dirichlet.expected_log(params.doc_topic) / stats.once.sum()
        learned = self.hold(params._replace(alpha=dirichlet.improve(params.alpha, mean_log)))
        return self._update(stats, learned.alpha)

    def constraints(self, params: LDAParams) -> PyTree:
        each = (None if leaf is None else dirichlet.Concentrations(leaf.shape) for leaf in params)
        return LDAParams(*each)  # type: ignore[arg-type]

    def blank(self) -> LDAParams:
        alpha: Any = np.full(self.k, np.nan) if self.learns_alpha else None
        return LDAParams(*self._blanks(), alpha)

    def online(self) -> "LDA":
        from jaxem.models.topics.online import OnlineLDA  # It is a subclass.

        return OnlineLDA.of(self)

    def for_stream(self) -> Self:
        assert self.shape is not None
        fixed = self.fixed and self.fixed._replace(doc_topic=self.fixed.doc_topic[:0])
        return self.replace(shape=(0, self.shape[1]), n_tokens=None, doc_weights=None, fixed=fixed)

    def with_rows(self, params: LDAParams, posterior: np.ndarray, data: Dataset) -> LDAParams:
        alpha, lengths = self._alpha(params), data.x.matrix.sum(axis=1)
        doc_topic: Any = np.tile(alpha, (len(lengths), 1))
        used = slice(None) if data.kept is None else data.kept
        doc_topic[used] = posterior * (alpha.sum() + lengths[used, None])
        return params._replace(doc_topic=doc_topic)

    def for_scoring(self, params: LDAParams) -> tuple[Self, LDAParams]:
        return self.replace(folding=True, alpha=self._alpha(params)), params

    def fold(self, eta: Logits, bags: Bags) -> tuple[Float[Array, "n k"], Float[Array, " n"]]:
        counts, value = fold_in(eta.word, lambda n: dirichlet.expected_log(self.alpha + n), bags)
        q = self.alpha + counts
        bound = value - dirichlet.divergence(q, jnp.asarray(self.alpha))
        return q / q.sum(axis=1, keepdims=True), bound

    def extras(self) -> dict[str, Callable[[Any], Any]]:
        return super().extras() | {"alpha": lambda fit: np.array(self._alpha(fit.params))}

    def headline(self, fit: Any) -> str:
        alpha = fit.alpha
        span = f"{alpha.min():.3g}" + f" to {alpha.max():.3g}" * bool(np.ptp(alpha) > 0)
        tokens = "" if self.n_tokens is None else f" of {self.n_tokens:,.0f} tokens"
        return (
            f"lower bound {fit.objective:.3f} on the log-evidence{tokens}, "
            f"alpha {span}{' (learned)' * self.learns_alpha}, eta {self.eta:.3g}"
        )
