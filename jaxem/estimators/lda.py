"""`sklearn.decomposition.LatentDirichletAllocation`."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from scipy import special
from sklearn.utils import check_random_state

from jaxem.algorithms.online import OnlineEM
from jaxem.core import checks
from jaxem.engine.results import Fit
from jaxem.estimators.base import AUTO, row_weights
from jaxem.estimators.topics import TopicEstimator
from jaxem.models import topics
from jaxem.models.topics import dirichlet
from jaxem.models.topics.model import TopicModel
from jaxem.models.topics.tokens import Logits


class _Variational(topics.LDA):
    """LDA in which new documents meet E[log topics], as scikit-learn's do, not the mean topics."""

    def natural(self, params: topics.LDAParams) -> Logits:
        return Logits(jnp.zeros((0, self.k)), dirichlet.expected_log(params.topic_word.T, axis=0))


class LatentDirichletAllocation(TopicEstimator):
    """scikit-learn's `LatentDirichletAllocation`, with `sample_weight`, `n_init` and `tol`.

    By default jaxem anneals several starts and runs them to convergence. An iteration, for
    `max_iter` and `n_iter_`, is `max_doc_update_iter` passes, as jaxem has no inner loop.
    `learning_offset`, `evaluate_every`, `perp_tol`, `mean_change_tol` and `n_jobs` have no effect.
    """

    def __init__(
        self,
        n_components: int = 10,
        *,
        doc_topic_prior: Any = None,
        topic_word_prior: float | None = None,
        learning_method: str = "batch",
        learning_decay: float = 0.7,
        learning_offset: float = 10.0,
        max_iter: int | None = None,
        batch_size: int | None = None,
        evaluate_every: int = -1,
        total_samples: float | None = None,
        perp_tol: float = 0.1,
        mean_change_tol: float = 1e-3,
        max_doc_update_iter: int = 100,
        n_jobs: int | None = None,
        verbose: int = 0,
        random_state: Any = None,
        n_init: int | str = AUTO,
        tol: float | None = None,
    ) -> None:
        self.n_components = n_components
        self.doc_topic_prior = doc_topic_prior
        self.topic_word_prior = topic_word_prior
        self.learning_method = learning_method
        self.learning_decay = learning_decay
        self.learning_offset = learning_offset
        self.max_iter = max_iter
        self.batch_size = batch_size
        self.evaluate_every = evaluate_every
        self.total_samples = total_samples
        self.perp_tol = perp_tol
        self.mean_change_tol = mean_change_tol
        self.max_doc_update_iter = max_doc_update_iter
        self.n_jobs = n_jobs
        self.verbose = verbose
        self.random_state = random_state
        self.n_init = n_init
        self.tol = tol

    def _model(self) -> topics.LDA:
        k = checks.whole_number("n_components", self.n_components)
        return topics.LDA(k, alpha=self.doc_topic_prior, eta=self.topic_word_prior)

    def _online(self) -> OnlineEM:
        return OnlineEM(self.batch_size, decay=self.learning_decay)

    def _take(self, fit: Fit) -> Self:
        self.fit_, self.components_ = fit, fit.params.topic_word.copy()
        self.exp_dirichlet_component_ = np.exp(self._expected_log())
        self.doc_topic_prior_ = fit.alpha if np.ptp(fit.alpha) else float(fit.alpha[0])
        self.topic_word_prior_ = float(fit.restarts.bound_model.eta)  # type: ignore[attr-defined]
        self.n_batch_iter_ = fit.n_iter + 1
        return self

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Find the topics of documents by words. A weight of 2 is the document twice."""
        method = checks.one_of("learning_method", self.learning_method, ("batch", "online"))
        inner = checks.whole_number("max_doc_update_iter", self.max_doc_update_iter)
        options: dict[str, Any] = {"algorithm": self._online() if method == "online" else None}
        if self.max_iter is not None:
            options["max_iter"] = inner * checks.whole_number("max_iter", self.max_iter, 0)
        self._take(self._fit_counts(X, sample_weight, **options))
        self.n_iter_ = -(-self.fit_.n_iter // inner)
        self.bound_ = float(np.exp(-self.fit_.objective / self.fit_.restarts.bound_model.n_tokens))  # type: ignore[attr-defined]
        self.random_state_ = check_random_state(self.random_state)
        return self

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Learn from one batch by online variational EM. The first batch is fitted in full."""
        if not hasattr(self, "components_"):
            return self.fit(X, sample_weight=sample_weight)
        X, known = self._read(X), self.components_
        same = hasattr(self, "fit_") and np.array_equal(known, self.fit_.params.topic_word)
        weights, init = (
            row_weights(sample_weight, X.shape[0]),
            None if same else {"topic_word": known},
        )
        options = {"algorithm": self._online(), "total_weight": self.total_samples}
        return self._take(self._update(X, weights, init, **options))

    def _expected_log(self) -> np.ndarray:
        return special.psi(self.components_) - special.psi(self.components_.sum(axis=1))[:, None]

    def _held(self) -> tuple[TopicModel, Any]:
        k = len(self.components_)
        model = _Variational(k, alpha=self.doc_topic_prior_, eta=self.topic_word_prior_)  # type: ignore
        return model, topics.LDAParams(np.asarray(self.components_, np.float64), np.ones((0, k)))  # type: ignore[arg-type]

    def transform(self, X: Any, *, normalize: bool = True) -> np.ndarray:
        """Each document's topic shares, or else the parameters of their Dirichlet."""
        X = self._read(X)
        shares = self._score("posterior", X)
        prior = np.broadcast_to(self.doc_topic_prior_, shares.shape[1]).sum()
        return (shares if normalize else shares * (self._lengths(X) + prior)[:, None]).astype(
            X.dtype
        )

    def fit_transform(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, normalize: bool = True
    ) -> np.ndarray:
        """`fit`, then `transform`."""
        return self.fit(X, sample_weight=sample_weight).transform(X, normalize=normalize)

    def _divergence(self) -> float:
        """Of the topics from their prior."""
        q, eta = self.components_, self.topic_word_prior_
        terms = (q - eta) * self._expected_log() - special.gammaln(q) + special.gammaln(eta)
        totals = special.gammaln(q.sum(axis=1)) - special.gammaln(eta * q.shape[1])
        return float(terms.sum() + totals.sum())

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The lower bound on the log-evidence of the documents."""
        return self._total(self._read(X), sample_weight) - self._divergence()

    def perplexity(self, X: Any, sub_sampling: bool = False) -> float:
        """exp(-score for each token); with `sub_sampling`, as if X were `total_samples` long."""
        X = self._read(X)
        size = self.total_samples or self.fit_.restarts.facts.weight if sub_sampling else X.shape[0]
        bound = self._total(X, None) - self._divergence() * X.shape[0] / size
        return float(np.exp(-bound / self._lengths(X).sum()))
