"""LDA with no parameters for documents: each minibatch is folded in, and then forgotten.

This is the scheme of Hoffman, Blei and Bach (2010), except that documents meet the mean topics, as
in scoring. Under E[log p], a word would stay in whichever topics its first few batches gave it.
"""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxem.core.model import Model
from jaxem.core.numerics import log_sum_exp
from jaxem.models.topics import dirichlet, folding
from jaxem.models.topics.layout import Bags
from jaxem.models.topics.lda import LDA, LDAParams
from jaxem.models.topics.special import gammaln
from jaxem.models.topics.tokens import Logits

# The tolerance and the most steps of folding in, for statistics that are averaged anyway.
ROUGH = 2e-3, 20
DOCUMENTS_PER_TOPIC = 32


class OnlineLDA(LDA):
    """`LDA.online()`. In eta, `doc` and `once` are the coefficients of log p(shares | alpha)."""

    @classmethod
    def of(cls, lda: LDA) -> Self:
        """The topics of a bound model."""
        fields = {field.name: getattr(lda, field.name) for field in dataclasses.fields(lda)}
        return object.__new__(cls).replace(**fields).for_stream().replace(folding=True)

    def natural(self, params: LDAParams) -> Logits:
        alpha = jnp.asarray(self._alpha(params))
        constant = gammaln(alpha.sum(keepdims=True)) - gammaln(alpha).sum()
        return Logits(alpha[None], super().natural(params).word, constant)

    def fold(self, eta: Logits, bags: Bags) -> tuple[Float[Array, "n k"], Float[Array, " n"]]:
        # The shares are at a maximum, so the statistics need no derivative through the folding.
        held = jax.lax.stop_gradient(eta)
        assert eta.once is not None
        assert held.once is not None
        alpha, bags = held.doc[0], Bags.of(bags.words, bags.counts.astype(eta.word.dtype))
        counts, _ = folding.fold_in(
            held.word, lambda n: dirichlet.expected_log(alpha + n), bags, *ROUGH
        )
        q = alpha + counts
        log_shares = dirichlet.expected_log(q)
        logits = jnp.moveaxis(eta.word[bags.words] + log_shares[:, None], -1, 0)
        bound = (bags.counts * log_sum_exp(logits)).sum(axis=1) - dirichlet.divergence(q, alpha)
        bound += log_shares @ (eta.doc[0] - alpha) + (eta.once - held.once)
        return q / q.sum(axis=1, keepdims=True), bound

    # The fast E step is for documents that have parameters. These take the plain gradient.
    prepare, statistics = Model.prepare, Model.statistics  # type: ignore[assignment]
    open_tally, close_tally = Model.open_tally, Model.close_tally  # type: ignore[assignment]

    def m_step(self, stats: Logits, params: LDAParams) -> LDAParams:
        params = params._replace(topic_word=self.eta + stats.word.T)
        if params.alpha is None or stats.once is None:
            return params
        return params._replace(alpha=dirichlet.improve(params.alpha, stats.doc[0] / stats.once))

    @property
    def component_rows(self) -> float:
        return DOCUMENTS_PER_TOPIC
