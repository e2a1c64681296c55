"""pLSA in the manner of scikit-learn's `LatentDirichletAllocation`."""

from typing import Any, Self

import numpy as np
from scipy import sparse

from jaxem.core import checks
from jaxem.estimators.base import AUTO, row_weights
from jaxem.estimators.topics import TopicEstimator
from jaxem.models import topics
from jaxem.models.topics.model import TopicModel

# In `PLSA.partial_fit`, a word counts this much in every topic, so that a new one can gain a place.
UNSEEN = 1e-3


class PLSA(TopicEstimator):
    """pLSA with the interface of `LatentDirichletAllocation`. Rows of `components_` sum to 1.

    The priors, of 1 or more, are the `alpha` and `eta` of `jaxem.PLSA`. `tol` is for each token.
    """

    def __init__(
        self,
        n_components: int = 10,
        *,
        doc_topic_prior: float | None = None,
        topic_word_prior: float | None = None,
        n_init: int | str = AUTO,
        max_iter: int | None = None,
        tol: float | None = None,
        learning_decay: float = 0.7,
        verbose: int = 0,
        random_state: Any = None,
    ) -> None:
        self.n_components = n_components
        self.doc_topic_prior = doc_topic_prior
        self.topic_word_prior = topic_word_prior
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.learning_decay = learning_decay
        self.verbose = verbose
        self.random_state = random_state

    def _model(self) -> topics.PLSA:
        k = checks.whole_number("n_components", self.n_components)
        return topics.PLSA(k, alpha=self.doc_topic_prior, eta=self.topic_word_prior)

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Find the topics of documents by words. A weight of 2 is the document twice."""
        self.fit_ = self._fit_counts(X, sample_weight)
        self.components_, self.n_iter_ = self.fit_.params.topic_word.copy(), self.fit_.n_iter
        self.topic_tokens_ = (
            self._lengths(self._read(X), sample_weight) @ self.fit_.params.doc_topic
        )
        return self

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Blend one batch's expected counts into the topics. `fit_` is then out of date, and goes.

        The first batch is fitted in full.
        """
        if not hasattr(self, "components_"):
            return self.fit(X, sample_weight=sample_weight)
        X = self._read(X)
        weights, cells = row_weights(sample_weight, X.shape[0]), sparse.coo_array(X, dtype=float)
        cells.data = cells.data * (1 if weights is None else weights[cells.row])
        if not (new := cells.sum()):
            return self
        counts = self.components_ * self.topic_tokens_[:, None]
        smooth = (counts + UNSEEN) / (counts + UNSEEN).sum(axis=1, keepdims=True)
        shares = self._score("posterior", X)
        cells.data /= np.einsum("nk,kn->n", shares[cells.row], smooth[:, cells.col])
        total = self.topic_tokens_.sum() + new
        step = (new / total) ** checks.real_number("learning_decay", self.learning_decay)
        counts *= (1 - step) * total / (total - new)
        counts += step * total / new * smooth * (cells.T @ shares).T
        counts += step * ((self.topic_word_prior or 1) - 1)
        self.topic_tokens_ = np.maximum(counts.sum(axis=1), np.finfo(float).tiny)
        self.components_ = counts / self.topic_tokens_[:, None]
        self.__dict__.pop("fit_", None)
        return self

    def _held(self) -> tuple[TopicModel, Any]:
        k = len(self.components_)
        model = self._model().replace(k=k, n_tokens=np.asarray(self.topic_tokens_.sum()))
        return model, topics.PLSAParams(np.asarray(self.components_, np.float64), np.ones((0, k)))  # type: ignore[arg-type]

    def transform(self, X: Any) -> np.ndarray:
        """Each document's topic shares."""
        X = self._read(X)
        return self._score("posterior", X).astype(X.dtype)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The log-likelihood of the documents, each at its own best shares."""
        return self._total(self._read(X), sample_weight)

    def perplexity(self, X: Any) -> float:
        """exp(-score for each token)."""
        return float(np.exp(-self.score(X) / self._lengths(self._read(X)).sum()))
