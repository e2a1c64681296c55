"""Probabilistic latent semantic analysis (Hofmann 1999)."""

import math
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from jaxem.core import checks, constraints
from jaxem.core.numerics import LOG_ZERO
from jaxem.models.topics import special
from jaxem.models.topics.folding import fold_in
from jaxem.models.topics.layout import Bags
from jaxem.models.topics.model import TopicModel
from jaxem.models.topics.tokens import Logits


class PLSAParams(NamedTuple):
    """Probabilities, whose rows sum to 1."""

    topic_word: Float[Array, "k words"]
    doc_topic: Float[Array, "documents k"]


def _normalised(counts: Array, axis: int) -> Array:
    """Shares along an axis, which are even where there are no counts."""
    total = counts.sum(axis, keepdims=True)
    return jnp.where(total == 0, 1 / counts.shape[axis], counts / jnp.where(total == 0, 1, total))


def _log_dirichlet(concentration: float, p: Array) -> Array:
    """The log-density of each row under a symmetric Dirichlet. Held zeros add nothing."""
    size = p.shape[-1]
    constant = math.lgamma(size * concentration) - size * math.lgamma(concentration)
    return constant + (concentration - 1) * jnp.where(p == 0, 0, special.log(p)).sum(axis=-1)


class PLSA(TopicModel):
    """p(word | document) = sum over z of doc_topic[document, z] topic_word[z, word].

    Args:
        k: the number of topics.
        alpha: for MAP estimates, the concentration (1 or more) of a Dirichlet prior on each
            document's shares. It adds `alpha - 1` to every count of a topic in a document.
        eta: the same for each topic's words.
    """

    alpha: float | None = eqx.field(static=True)
    eta: float | None = eqx.field(static=True)

    strategies: ClassVar[tuple[str, ...]] = ("annealed", "random")

    def __init__(self, k: int, *, alpha: float | None = None, eta: float | None = None) -> None:
        self.k = checks.whole_number("k", k)
        # Below 1 the density is infinite at the boundary, so there is no mode to find.
        self.alpha = None if alpha is None else checks.real_number("PLSA's alpha", alpha, 1.0)
        self.eta = None if eta is None else checks.real_number("PLSA's eta", eta, 1.0)

    def natural(self, params: PLSAParams) -> Logits:
        return Logits(special.log(params.doc_topic), special.log(params.topic_word.T))

    @property
    def _prior_weights(self) -> Any:
        """A document of weight 2 is two documents, so its prior counts twice."""
        return jnp.ones(1) if self.doc_weights is None else self.doc_weights

    def log_prior(self, params: PLSAParams) -> Array | float:
        total: Array | float = 0.0
        if self.alpha is not None:
            total += (self._prior_weights * _log_dirichlet(self.alpha, params.doc_topic)).sum()
        if self.eta is not None:
            total += _log_dirichlet(self.eta, params.topic_word).sum()
        return total

    def from_counts(self, counts: Logits) -> PLSAParams:
        doc, word = counts.doc, counts.word
        if self.alpha is not None:
            doc += (self.alpha - 1) * self._prior_weights[:, None]
        if self.eta is not None:
            word += self.eta - 1
        return PLSAParams(_normalised(word, axis=0).T, _normalised(doc, axis=1))

    def m_step(self, stats: Logits, params: PLSAParams) -> PLSAParams:
        return self.from_counts(stats)

    def constraints(self, params: PLSAParams) -> PyTree:
        return PLSAParams(*(constraints.Simplex(leaf.shape) for leaf in params))  # type: ignore[arg-type]

    def blank(self) -> PLSAParams:
        return PLSAParams(*self._blanks())

    def fold(self, eta: Logits, bags: Bags) -> tuple[Float[Array, "n k"], Float[Array, " n"]]:
        def shares(counts: Array) -> Array:
            return _normalised(counts + (self.alpha or 1) - 1, axis=-1)

        # A word that no topic has says nothing of the shares. It scores as add-one smoothing would.
        unseen = eta.word.max(axis=1) < LOG_ZERO / 2
        strange = unseen[bags.words]
        known = Bags.of(bags.words, jnp.where(strange, 0, bags.counts))
        word_logits = jnp.where(unseen[:, None], 0, eta.word)
        counts, log_prob = fold_in(word_logits, lambda n: special.log(shares(n)), known)
        n_strange = (bags.counts * strange).sum(axis=1)
        return shares(counts), log_prob - n_strange * jnp.log(self.n_tokens + len(eta.word))

    def headline(self, fit: Any) -> str:
        prior = f", objective {fit.objective:.3f}" * (fit.objective != fit.log_likelihood)
        perplexity = math.exp(-fit.log_likelihood / self.n_tokens)
        return (
            f"log-likelihood {fit.log_likelihood:.3f}{prior}, "
            f"perplexity {perplexity:,.1f} on the {self.n_tokens:,.0f} training tokens"
        )
