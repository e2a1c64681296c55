"""What `fit` returns: NumPy float64 in the data's own units."""

import dataclasses
import functools
import operator
import os
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxem.core import checks
from jaxem.core.data import Dataset
from jaxem.core.leaves import overlay
from jaxem.core.model import Model, Params
from jaxem.core.numerics import tree_take
from jaxem.engine import display, summary
from jaxem.engine.loop import Outcome, Status
from jaxem.engine.monitor import Traces
from jaxem.engine.ranking import alike, nat_at
from jaxem.engine.scoring import Scorer
from jaxem.engine.starts import Starts, seed_words


class FitWarning(UserWarning):
    """A fit has something in `fit.notes` that its user should know."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Restarts:
    """Every restart of a fit. Attributes have the restart axis first, and `[i]` is a `Fit`."""

    model: Model
    bound_model: Model
    """The model with the data's units and the fixed values, which `outcomes.params` are for."""
    outcomes: Outcome
    score: np.ndarray
    """What restarts are ranked by: the objective, less whatever was gained by collapsing."""
    causes: np.ndarray
    traces: Traces
    start: np.ndarray
    """The name of the strategy that each restart started from."""
    held: Params | None
    facts: summary.Facts
    data: Dataset | None
    """The training data, by reference. Pickles leave it out."""
    search: summary.Searched | None = None
    starts: Starts | None = None
    """What the restarts' first parameters can be drawn from again. Saved files leave it out."""

    def __getstate__(self) -> dict[str, Any]:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return fields | {"data": None}

    def __len__(self) -> int:
        return len(self.score)

    def __getitem__(self, index: int) -> "Fit":
        return Fit(self, range(len(self))[operator.index(index)])

    def __iter__(self) -> Iterator["Fit"]:
        return (self[i] for i in range(len(self)))

    def __repr__(self) -> str:
        return summary.of_restarts(self)

    def _repr_html_(self) -> str:
        return display.of_restarts(self)

    @property
    def searched(self) -> bool:
        """Whether these are the runs of a `Search`, and so no fair sample of the optima."""
        return self.search is not None

    @property
    def hits(self) -> int:
        """How many independent starts led to the best value."""
        if self.search is not None:
            return self.search.hits
        best = self.best.score
        nat = nat_at(self.bound_model, best, self.facts.weight, self.facts.row_weight)
        return int(alike(self.score, best, nat).sum())

    def in_data_units(self, params: Params) -> Params:
        """Working parameters as users see them, with the fixed values exactly as given."""
        with np.errstate(over="ignore"):
            params = overlay(self.bound_model.to_data_units(params), self.held)
        return jax.tree.map(np.array, params)

    @functools.cached_property
    def params(self) -> Params:
        """The parameters of every restart."""
        return self.in_data_units(self.outcomes.params)

    @property
    def best(self) -> "Fit":
        """The restart with the highest score; a sound one, if there is any."""
        sound = ~np.isin(self.status, [Status.DECREASED, Status.NON_FINITE])
        return self[int(np.where(sound | ~sound.any(), self.score, -np.inf).argmax())]

    def _shown(self, value: np.ndarray) -> np.ndarray:
        return self.bound_model.to_data_score(value)

    log_likelihood = property(lambda self: self._shown(self.outcomes.log_likelihood))
    objective = property(lambda self: self._shown(self.outcomes.objective))
    n_iter = property(lambda self: self.outcomes.n_iter)
    n_passes = property(lambda self: self.outcomes.n_passes)
    status = property(lambda self: np.array(list(Status))[self.outcomes.status])
    converged = property(lambda self: self.outcomes.status == Status.CONVERGED.code)
    collapsed = property(lambda self: self.causes != "", doc="`[restarts, k]` booleans.")
    trace = property(lambda self: [fit.trace for fit in self])


def _own(name: str, convert: Any, doc: str) -> Any:
    """A property that is this restart's entry in an array of `Restarts`."""
    return property(lambda self: convert(getattr(self.restarts, name)[self.index]), doc=doc)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """One restart's result: by default the best. `restarts` has them all."""

    restarts: Restarts
    index: int

    log_likelihood = _own("log_likelihood", float, "The total, at exactly `params`.")
    objective = _own("objective", float, "What was maximised: the log-likelihood plus any prior.")
    score = _own("score", float, "The objective, less whatever was gained by collapsing.")
    n_iter = _own("n_iter", int, "The number of steps.")
    n_passes = _own("n_passes", int, "The number of passes over the data.")
    status = _own("status", Status, "Why the restart stopped.")
    converged = _own("converged", bool, "Whether at most `tol` is left to gain.")

    def __getstate__(self) -> dict[str, Any]:
        return {"restarts": self.restarts, "index": self.index}

    def __getattr__(self, name: str) -> Any:
        extras = {} if name.startswith("_") else self.restarts.bound_model.extras()
        if name not in extras:
            raise AttributeError(f"'Fit' object has no attribute {name!r}")
        return extras[name](self)

    @property
    def model(self) -> Model:
        """The model, as it was passed to `fit`."""
        return self.restarts.model

    @property
    def columns(self) -> tuple[str, ...] | None:
        """The column names, if the data had any."""
        return self.restarts.facts.columns

    @property
    def working_params(self) -> Params:
        """The parameters in the units of `restarts.bound_model`."""
        return tree_take(self.restarts.outcomes.params, self.index)

    @functools.cached_property
    def params(self) -> Params:
        """The parameters."""
        return self.restarts.in_data_units(self.working_params)

    @property
    def trace(self) -> np.ndarray:
        """The objective at the start and after each of the `n_iter` steps."""
        return self.restarts._shown(self.restarts.traces.of(self.index))

    @property
    def collapsed(self) -> dict[int, str]:
        """The cause for each component that has collapsed."""
        return {j: cause for j, cause in enumerate(self.restarts.causes[self.index]) if cause}

    @property
    def n_params(self) -> int:
        """The number of free parameters."""
        return self.restarts.bound_model.count_params()

    @property
    def bic(self) -> float:
        """-2 log-likelihood + n_params log(total weight). Lower is better."""
        return -2 * self.log_likelihood + self.n_params * float(np.log(self.restarts.facts.weight))

    @property
    def aic(self) -> float:
        """-2 log-likelihood + 2 n_params. Lower is better."""
        return -2 * self.log_likelihood + 2 * self.n_params

    @property
    def notes(self) -> list[str]:
        """Whatever a user should know before relying on this fit."""
        return summary.notes(self)

    def __repr__(self) -> str:
        return summary.of_fit(self)

    def _repr_html_(self) -> str:
        return display.of_fit(self)

    def save(self, path: str | os.PathLike, *, restarts: bool = True) -> None:
        """Write a file for `jaxem.load`, without the rows. `restarts=False` drops the others."""
        from jaxem import storage  # It knows every model, which the engine must not.

        storage.save(self, path, restarts=restarts)

    @functools.cached_property
    def _scorer(self) -> Scorer:
        return Scorer(self.restarts.bound_model, self.working_params, self.columns)

    def log_prob(self, x: Any) -> np.ndarray:
        """The log-density of each row's observed cells."""
        return self._scorer("log_prob", self._scorer.read(x))

    def posterior(self, x: Any) -> np.ndarray:
        """`[n, k]`: the probability of each component for each row."""
        return self._scorer("posterior", self._scorer.read(x))

    def predict(self, x: Any) -> np.ndarray:
        """The most probable component of each row."""
        return self._scorer("predict", self._scorer.read(x))

    def impute(self, x: Any, seed: Any = None) -> np.ndarray:
        """A copy of `x` with each NaN replaced by its conditional mean, or with a seed a draw."""
        data = self._scorer.read(x)
        filled = self._scorer("impute", data, None if seed is None else seed_words(seed))
        return data.completed(filled, self._scorer.model.decode)

    def sample(self, n: int, seed: Any = 0, *, return_labels: bool = False) -> Any:
        """`n` new rows, and with `return_labels` the component of each."""
        rng, scorer = np.random.default_rng(seed_words(seed)), self._scorer
        x, z = scorer.model.sample(rng, scorer.params, checks.whole_number("n", n, 0))
        return (x, z) if return_labels else x
