"""What the estimators of topics share."""

from typing import Any

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted, check_non_negative, validate_data

from jaxem.engine.results import Fit
from jaxem.engine.scoring import Scorer
from jaxem.estimators.base import Estimator, row_weights
from jaxem.models.topics.model import TopicModel


class TopicEstimator(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator):
    """An estimator of documents by words, which scores by `components_`."""

    components_: np.ndarray

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only = tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _read(self, X: Any, reset: bool = False) -> Any:
        if not reset:
            check_is_fitted(self, "components_")
        X = validate_data(self, X, reset=reset, accept_sparse="csr", dtype=[np.float64, np.float32])
        check_non_negative(X, type(self).__name__)
        return X

    def _lengths(self, X: Any, sample_weight: Any = None) -> np.ndarray:
        """The weighted number of tokens in each document."""
        lengths = np.asarray(X.sum(axis=1, dtype=np.float64)).ravel()
        weights = row_weights(sample_weight, len(lengths))
        return lengths if weights is None else lengths * weights

    def _fit_counts(self, X: Any, sample_weight: Any, **options: Any) -> Fit:
        model, X = self._model(), self._read(X, reset=True)
        weights = row_weights(sample_weight, X.shape[0])
        return self._fit(model, X, weights, self._lengths(X, weights).sum(), **options)

    def _held(self) -> tuple[TopicModel, Any]:
        """A model of new documents, and its parameters, from the attributes."""
        raise NotImplementedError

    def _score(self, what: str, X: Any) -> np.ndarray:
        model, params = self._held()
        scorer = Scorer(model.replace(shape=(0, X.shape[1])), params, None)
        return scorer(what, scorer.read(X))

    def _total(self, X: Any, sample_weight: Any) -> float:
        scores = self._score("log_prob", X)
        weights = row_weights(sample_weight, len(scores))
        return float(scores.sum() if weights is None else weights @ scores)

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)
