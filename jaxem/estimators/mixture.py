"""`sklearn.mixture.GaussianMixture`."""

import re
from typing import Any, ClassVar, Self

import jax
import numpy as np
from sklearn.base import DensityMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxem import models
from jaxem.algorithms import EM
from jaxem.core import checks
from jaxem.core.bound import Bound
from jaxem.engine.results import Fit
from jaxem.engine.scoring import Scorer
from jaxem.estimators.base import AUTO, Estimator, distinct_rows, row_weights, settled
from jaxem.families import GaussianParams
from jaxem.families.gaussian.forms import FORMS
from jaxem.models import MixtureParams
from jaxem.storage import learned

STARTS = {
    AUTO: None,
    "kmeans": "kmeans++",
    "k-means++": "kmeans++",
    "random": "random",
    "random_from_data": "rows",
}
# How the engine's errors name a starting value, and the argument that it came from.
GIVEN = re.compile(r"^init\W+(?:components\.)?(weights|means|covariances)(?:'\])?")
ARGUMENTS = {"weights": "weights_init", "means": "means_init", "covariances": "precisions_init"}


class RidgedEM(EM):
    """EM that adds to the diagonal of each covariance. No objective has that as its M step."""

    ridge: np.ndarray
    monotone: ClassVar[bool] = False

    def maximize(self, bound: Bound) -> MixtureParams:
        weights, (means, covariances) = bound.model.to_data_units(bound.maximize())
        ridged = GaussianParams(means, covariances + self.ridge)
        return bound.model.to_working_units(MixtureParams(weights, ridged))


class GaussianMixture(DensityMixin, Estimator):
    """scikit-learn's `GaussianMixture`, with `sample_weight`, NaN cells and `partial_fit`.

    The arguments are scikit-learn's. By default jaxem searches for the best optimum, runs it to
    convergence, and needs no `reg_covar`.
    """

    def __init__(
        self,
        n_components: int = 1,
        *,
        covariance_type: str = "full",
        tol: float | None = None,
        reg_covar: float = 0.0,
        max_iter: int | None = None,
        n_init: int | str = AUTO,
        init_params: str = AUTO,
        weights_init: Any = None,
        means_init: Any = None,
        precisions_init: Any = None,
        random_state: Any = None,
        warm_start: bool = False,
        verbose: int = 0,
        verbose_interval: int = 10,
    ) -> None:
        self.n_components = n_components
        self.covariance_type = covariance_type
        self.tol = tol
        self.reg_covar = reg_covar
        self.max_iter = max_iter
        self.n_init = n_init
        self.init_params = init_params
        self.weights_init = weights_init
        self.means_init = means_init
        self.precisions_init = precisions_init
        self.random_state = random_state
        self.warm_start = warm_start
        self.verbose = verbose
        self.verbose_interval = verbose_interval

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _read(self, X: Any, reset: bool = False) -> np.ndarray:
        kinds = [np.float64, np.float32]
        return validate_data(self, X, reset=reset, dtype=kinds, ensure_all_finite="allow-nan")

    def _model(self) -> models.GaussianMixture:
        form = checks.one_of("covariance_type", self.covariance_type, FORMS)
        return models.GaussianMixture(checks.whole_number("n_components", self.n_components), form)

    @property
    def _correlated(self) -> bool:
        return FORMS[self.covariance_type].correlated

    def _start(self, k: int) -> Any:
        """The `init` option, for the first k components."""
        strategy = STARTS[checks.one_of("init_params", self.init_params, STARTS)]
        given = {"weights": self.weights_init, "means": self.means_init}
        if self.precisions_init is not None:
            precisions = np.asarray(self.precisions_init, np.float64)
            try:
                with np.errstate(divide="ignore"):
                    inverse = np.linalg.inv(precisions) if self._correlated else 1 / precisions
            except np.linalg.LinAlgError:
                raise ValueError("precisions_init must be square and positive definite.") from None
            given["covariances"] = inverse
        given = {name: value for name, value in given.items() if value is not None}
        return given if given and k == self.n_components else strategy

    def _params(self) -> MixtureParams:
        """The parameters as the attributes have them, since programs set and reorder those."""
        means = np.asarray(self.means_, np.float64)
        components = GaussianParams(means, np.asarray(self.covariances_, np.float64))  # type: ignore[arg-type]
        return MixtureParams(np.asarray(self.weights_, np.float64), components)  # type: ignore[arg-type]

    def _untouched(self) -> bool:
        return hasattr(self, "fit_") and all(
            jax.tree.leaves(jax.tree.map(np.array_equal, self._params(), self.fit_.params))
        )

    def _take(self, fit: Fit) -> Self:
        weights, (means, covariances) = fit.params
        order = np.arange(self.n_components) % len(weights)
        self.fit_ = fit
        self.weights_ = weights[order] / np.bincount(order)[order]
        self.means_ = means[order]
        self.covariances_ = covariances[... if self.covariance_type == "tied" else order].copy()
        if self._correlated:
            root = np.tril(np.linalg.inv(np.linalg.cholesky(self.covariances_))).mT
            self.precisions_cholesky_, self.precisions_ = root, root @ root.mT
        else:
            self.precisions_ = 1 / self.covariances_
            self.precisions_cholesky_ = np.sqrt(self.precisions_)
        self.converged_, self.n_iter_ = settled(fit), fit.n_iter
        self.lower_bound_ = fit.log_likelihood / fit.restarts.facts.weight
        self.lower_bounds_ = (fit.trace[1:] / fit.restarts.facts.weight).tolist()
        return self

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit the mixture. A weight of 2 is the row twice."""
        model, warm = self._model(), self.warm_start and hasattr(self, "means_")
        X = self._read(X, reset=not warm)
        weights = row_weights(sample_weight, len(X))
        k = distinct_rows(X, weights, "n_components", model.k)
        options = {"init": self._start(k)}
        if warm and k == model.k:
            options = {"init": self._params(), "restarts": 1}
        if ridge := checks.real_number("reg_covar", self.reg_covar):
            shape = np.eye(X.shape[1]) if self._correlated else np.ones(())
            options |= {"algorithm": RidgedEM(ridge * shape), "dtype": "float64"}
        if self.tol == 0 and self.max_iter is not None:  # Exactly so many textbook steps.
            options = {"algorithm": EM(), "tol": 0} | options
        total = len(X) if weights is None else weights.sum()
        try:
            fitted = self._fit(model.replace(k=k), self._named(X), weights, total, **options)
        except ValueError as error:
            error.args = (GIVEN.sub(lambda found: ARGUMENTS[found[1]], str(error)),)
            raise
        return self._take(fitted)

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Learn from one batch by online EM. The first batch is fitted in full."""
        if self.reg_covar:
            raise ValueError("partial_fit cannot apply reg_covar, and needs none; leave it at 0.")
        if not hasattr(self, "means_"):
            return self.fit(X, sample_weight=sample_weight)
        X, init = self._read(X), None if self._untouched() else self._params()
        return self._take(self._update(self._named(X), row_weights(sample_weight, len(X)), init))

    def _scorer(self) -> Scorer:
        check_is_fitted(self, "means_")
        if self._untouched():
            return self.fit_._scorer
        weights, (means, covariances) = params = self._params()
        form, d = FORMS[self.covariance_type], means.shape[1]
        sd = np.sqrt(form.layout.diagonal(form.spread(covariances)).mean(axis=0))
        none = np.zeros(d, bool)
        columns = {"centre": weights @ means, "scale": np.broadcast_to(sd, d)}
        family = {"width": d, "columns": columns | {"constant": none, "dependent": none}}
        model = learned.restore(self._model().replace(k=len(means)), {"family": family})
        return Scorer(model, model.to_working_units(params), None)

    def _score(self, what: str, X: Any) -> np.ndarray:
        scorer = self._scorer()
        return scorer(what, scorer.read(self._read(X)))

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest component of each row."""
        return self.predict_proba(X).argmax(axis=1)

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> np.ndarray:
        """`fit`, then `predict`."""
        return self.fit(X, sample_weight=sample_weight).predict(X)

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each component for each row."""
        return self._score("posterior", X)

    def score_samples(self, X: Any) -> np.ndarray:
        """The log-density of each row's observed cells."""
        return self._score("log_prob", X)

    def _total(self, X: Any, sample_weight: Any) -> tuple[float, float]:
        """The log-likelihood and the number of rows."""
        scores = self.score_samples(X)
        weights = row_weights(1 if sample_weight is None else sample_weight, len(scores))
        assert weights is not None
        return float(weights @ scores), float(weights.sum())

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The mean log-density of the rows."""
        total, n = self._total(X, sample_weight)
        return total / n

    def _n_parameters(self) -> int:
        return self._scorer().model.count_params()

    def bic(self, X: Any, sample_weight: Any = None) -> float:
        """The Bayesian information criterion. Lower is better."""
        total, n = self._total(X, sample_weight)
        return -2 * total + self._n_parameters() * float(np.log(n))

    def aic(self, X: Any, sample_weight: Any = None) -> float:
        """Akaike's information criterion. Lower is better."""
        return -2 * self._total(X, sample_weight)[0] + 2 * self._n_parameters()

    def sample(self, n_samples: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """New rows and their components, in order of component."""
        scorer, rng = self._scorer(), np.random.default_rng(self._seed())
        x, z = scorer.model.sample(rng, scorer.params, checks.whole_number("n_samples", n_samples))
        order = np.argsort(z, stable=True)
        return x[order], z[order]
