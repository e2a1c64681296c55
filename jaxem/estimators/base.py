"""What the estimators share: scikit-learn's options as those of `fit`, and its warnings."""

import numbers
import warnings
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state

from jaxem.core import checks, tables
from jaxem.core.data import Dataset, annotate
from jaxem.core.model import Model
from jaxem.engine.fit import fit
from jaxem.engine.loop import Status
from jaxem.engine.results import Fit, FitWarning
from jaxem.engine.stream import Stream

AUTO = "auto"
# To `fit`, a tolerance of 0 means never to stop early. This one stops when nothing moves.
STRICT = 1e-300


def row_weights(sample_weight: Any, n: int) -> np.ndarray | None:
    """Checked weights. One number stands for every row."""
    if isinstance(sample_weight, numbers.Real):
        sample_weight = np.full(n, sample_weight)
    annotate(Dataset(np.empty((n, 0))), sample_weight, None, 0)
    return None if sample_weight is None else np.asarray(sample_weight, np.float64)


def distinct_rows(x: Any, weights: np.ndarray | None, name: str, k: int) -> int:
    """How many of k components the rows can fill. scikit-learn warns of the rest, and goes on."""
    if x.shape[0] < k:
        raise ValueError(f"n_samples={x.shape[0]} should be >= {name}={k}.")
    data = tables.drop_empty_rows(annotate(tables.read_table(x), weights, None, k))
    count = tables.count_distinct_rows(data, k)
    if count < k:
        warnings.warn(
            f"Number of distinct clusters ({count}) found smaller than {name} ({k}). "
            "X has no more distinct rows, so the others repeat them.",
            ConvergenceWarning,
            stacklevel=3,
        )
    return count


def settled(result: Fit) -> bool:
    """Whether a fit has converged. A program that takes a step a call never shows EM's rate."""
    gain = abs(result.trace[-1] - result.trace[0]) if result.n_iter else np.inf
    tol = result.restarts.facts.tol
    return result.converged or (result.status == Status.MAX_ITER and bool(gain < tol))


class Estimator(BaseEstimator):
    """An estimator with `n_init`, `tol`, `max_iter`, `random_state` and `verbose`."""

    n_init: Any
    tol: Any
    max_iter: Any
    random_state: Any
    verbose: Any

    def _seed(self) -> int:
        if isinstance(self.random_state, numbers.Integral):
            return int(self.random_state)
        return int(check_random_state(self.random_state).randint(1 << 31))

    def _named(self, x: Any) -> Dataset:
        """The rows with their column names, for `fit_` to show."""
        names = getattr(self, "feature_names_in_", None)
        return Dataset(tables.read_table(x).x, None if names is None else tuple(names))

    def _fit(self, model: Model, x: Any, weights: Any, total: float, **options: Any) -> Fit:
        """Run the engine. `tol` is for each of the `total` rows or tokens, as in scikit-learn."""
        shared = {"max_iter": self.max_iter, "seed": self._seed(), "progress": bool(self.verbose)}
        if self.n_init != AUTO:
            shared["restarts"] = checks.whole_number("n_init", self.n_init)
        if self.tol is not None:
            shared["tol"] = max(checks.real_number("tol", self.tol) * total, STRICT)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FitWarning)
            result = fit(model, x, weights=weights, **shared | options)
        for note in result.notes:
            unfinished = result.status == Status.MAX_ITER and note.startswith("Not converged")
            if not (unfinished and settled(result)):
                warnings.warn(note, ConvergenceWarning if unfinished else FitWarning, stacklevel=3)
        self.__dict__.pop("_stream", None)
        return result

    def _update(self, x: Any, weights: Any, init: Any = None, **options: Any) -> Fit:
        """Learn from one more batch, going on from `fit_`, or from `init` if that is given."""
        stream = getattr(self, "_stream", None)
        if stream is None or init is not None:
            init = self.fit_ if init is None else init
            stream = Stream(self._model(), init=init, seed=self._seed(), **options)
        self._stream = stream.update(x, weights)
        return stream.fit

    def _model(self) -> Model:
        """The model that the settings stand for."""
        raise NotImplementedError
