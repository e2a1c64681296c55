"""`sklearn.cluster.KMeans`."""

import functools
import warnings
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.base import ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin
from sklearn.metrics.pairwise import euclidean_distances
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxem import models
from jaxem.core import checks
from jaxem.core.units import Units
from jaxem.engine.results import Fit
from jaxem.engine.scoring import Scorer
from jaxem.estimators.base import AUTO, Estimator, distinct_rows, row_weights

STARTS = {"k-means++": None, "random": "rows"}
# How often a callable `init` is called unless `n_init` says, as in scikit-learn.
CALLS = 10


class _Densified:
    """A sparse matrix that is made dense only a slice at a time."""

    def __init__(self, matrix: Any) -> None:
        self.matrix, self.shape = matrix, matrix.shape

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self.matrix[rows].toarray()


def _dense(X: Any) -> Any:
    return _Densified(X) if sparse.issparse(X) else X


@functools.lru_cache(maxsize=4)
def _scorer(cells: bytes, k: int) -> Scorer:
    centers = np.frombuffer(cells).reshape(k, -1)
    d = centers.shape[1]
    units = Units.near(np.zeros(d), np.full(d, np.abs(centers).max() or 1.0))
    model = models.KMeans(k).replace(width=d, units=units)
    return Scorer(model, model.to_working_units(models.KMeansParams(centers)), None)  # type: ignore[arg-type]


class KMeans(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, Estimator):
    """scikit-learn's `KMeans`, with NaN cells and `partial_fit`.

    The arguments are scikit-learn's. By default jaxem searches for the least inertia. `algorithm`
    and `copy_x` have no effect: the steps are always Lloyd's, and X is never written to.
    """

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: Any = "k-means++",
        n_init: int | str = AUTO,
        max_iter: int | None = None,
        tol: float | None = None,
        verbose: int = 0,
        random_state: Any = None,
        copy_x: bool = True,
        algorithm: str = "lloyd",
    ) -> None:
        self.n_clusters = n_clusters
        self.init = init
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.verbose = verbose
        self.random_state = random_state
        self.copy_x = copy_x
        self.algorithm = algorithm

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _read(self, X: Any, reset: bool = False) -> Any:
        if not reset:
            check_is_fitted(self, "cluster_centers_")
        options = {"dtype": [np.float64, np.float32], "ensure_all_finite": "allow-nan"}
        return validate_data(self, X, reset=reset, accept_sparse="csr", **options)

    def _model(self) -> models.KMeans:
        checks.one_of("algorithm", self.algorithm, ("lloyd", "elkan"))
        return models.KMeans(checks.whole_number("n_clusters", self.n_clusters))

    def _starts(self, X: Any, k: int) -> dict[str, Any]:
        """The options that say where to start, for k clusters."""
        if isinstance(self.init, str):
            return {"init": STARTS[checks.one_of("init", self.init, STARTS)]}
        given = [self.init]
        if callable(self.init):
            calls = CALLS if self.n_init == AUTO else checks.whole_number("n_init", self.n_init)
            rng = check_random_state(self.random_state)
            given = [self.init(X, self.n_clusters, random_state=rng) for _ in range(calls)]
        centers = np.array([c.toarray() if sparse.issparse(c) else c for c in given], np.float64)
        if centers.shape[1:] != (wanted := (self.n_clusters, X.shape[1])):
            what = "features of the data" if centers.shape[1:2] == wanted[:1] else "clusters"
            raise ValueError(
                f"The shape of the initial centers {centers.shape[1:]} does not match the number "
                f"of {what}; it should be {wanted}."
            )
        if self.n_init not in (AUTO, len(centers)):
            message = f"init gives the centers, so there is one start, not n_init={self.n_init}."
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        return {"init": {"centers": centers[:, :k]}, "restarts": len(centers)}

    def _take(self, fit: Fit, X: Any) -> Self:
        self.fit_, self.n_iter_ = fit, fit.n_iter
        centers = fit.params.centers[np.arange(self.n_clusters) % fit.model.k]
        self.cluster_centers_ = centers.astype(X.dtype)
        self.labels_ = self._score("predict", X).astype(np.int32)
        return self

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Find the clusters. A weight of 2 is the row twice."""
        model, X = self._model(), self._read(X, reset=True)
        weights = row_weights(sample_weight, X.shape[0])
        k = distinct_rows(_dense(X), weights, "n_clusters", model.k)
        total = X.shape[0] if weights is None else weights.sum()
        data, options = self._named(_dense(X)), self._starts(X, k)
        self._take(self._fit(model.replace(k=k), data, weights, total, **options), X)
        self.inertia_ = self.fit_.inertia if X.dtype == np.float64 else self._inertia(X, weights)
        return self

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Learn from one batch, of which `labels_` and `inertia_` then tell."""
        if not hasattr(self, "cluster_centers_"):
            return self.fit(X, sample_weight=sample_weight)
        X, centers = self._read(X), self.cluster_centers_
        weights = row_weights(sample_weight, X.shape[0])
        known = self.fit_.params.centers.astype(centers.dtype) if hasattr(self, "fit_") else None
        same = known is not None and np.array_equal(centers, known)
        init = None if same else {"centers": centers}
        self._take(self._update(self._named(_dense(X)), weights, init), X)
        self.inertia_ = self._inertia(X, weights)
        return self

    def _score(self, what: str, X: Any) -> np.ndarray:
        """By `cluster_centers_`, since programs set and reorder those."""
        centers = np.asarray(self.cluster_centers_, np.float64)
        scorer = _scorer(centers.tobytes(), len(centers))
        return scorer(what, scorer.read(_dense(X)))

    def _inertia(self, X: Any, weights: np.ndarray | None) -> float:
        scores = self._score("log_prob", X)
        return -2 * float(scores.sum() if weights is None else weights @ scores)

    def predict(self, X: Any) -> np.ndarray:
        """The nearest centre to each row."""
        return self._score("predict", self._read(X)).astype(np.int32)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Minus the inertia of the rows."""
        X = self._read(X)
        return -self._inertia(X, row_weights(sample_weight, X.shape[0]))

    def transform(self, X: Any) -> np.ndarray:
        """The distance from each row to each centre, over the row's observed cells."""
        X, centers = self._read(X), np.asarray(self.cluster_centers_, np.float64)
        if sparse.issparse(X) and not np.isnan(X.data).any():
            return euclidean_distances(X, centers).astype(X.dtype)
        X = X.toarray() if sparse.issparse(X) else X
        # The distances come from a product, in which an offset would cancel.
        middle = np.median(centers, axis=0)
        shifted = X - middle
        gappy = np.unique(np.flatnonzero(np.isnan(X)) // X.shape[1])
        shifted[gappy] = 0
        distances = euclidean_distances(shifted, centers - middle)
        if len(gappy):
            squares = [np.nansum((X[gappy] - center) ** 2, axis=1) for center in centers]
            distances[gappy] = np.sqrt(squares).T
        return distances.astype(X.dtype, copy=False)

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> np.ndarray:
        """`fit`, then `labels_`."""
        return self.fit(X, sample_weight=sample_weight).labels_

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> np.ndarray:
        """`fit`, then `transform`."""
        return self.fit(X, sample_weight=sample_weight).transform(X)

    @property
    def _n_features_out(self) -> int:
        return len(self.cluster_centers_)
