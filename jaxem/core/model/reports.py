"""The part of the model protocol that explains and uses fitted parameters."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from jaxem.core import constraints
from jaxem.core.chunks import Rows
from jaxem.core.data import Dataset
from jaxem.core.model.module import Params
from jaxem.core.model.reading import Reading


class Review(NamedTuple):
    """What a model makes of fitted parameters, which have a leading restart axis."""

    widened: Params
    """The parameters less whatever was gained by collapsing. Restarts are ranked by these."""
    causes: np.ndarray
    """`[restarts, k]`: why each component counts as collapsed, or an empty string."""


class Reports(Reading):
    """What results and studies ask of a model."""

    # Results.

    def canonical(self, params: Params) -> Params:
        """Of the equivalents of each restart's parameters, the one to report."""
        return params

    def count_params(self) -> int:
        """The number of free parameters of the bound model."""
        return constraints.count(self.constraints(self.blank()), self.not_estimated())

    def not_estimated(self) -> Params:
        """Like `blank`, with any number wherever a value is fixed or the data say nothing of it."""
        return self.fixed or self.blank()

    def review(self, params: Params, data: Dataset) -> Review | None:
        """Find collapsed components, if the model can have any."""
        return None

    def data_notes(self, data: Dataset) -> list[str]:
        """What the user should know about the training data."""
        return []

    def notes(self, params: Params, n: float) -> list[str]:
        """What the user should know about one fit to n observations, other than collapse."""
        return []

    def describe(self, params: Params, names: list[str]) -> str:
        """A few lines on parameters in the units of the data, whose columns have these names."""
        return ""

    def headline(self, fit: Any) -> str | None:
        """The summary's line of scores, where the log-likelihood and BIC would mislead."""
        return None

    def extras(self) -> dict[str, Callable[[Any], Any]]:
        """Further attributes of this model's fits, each as a function of the `Fit`."""
        return {}

    def for_scoring(self, params: Params) -> tuple[Self, Params]:
        """The model and parameters to use on new rows, which may break patterns in the old."""
        return self, params

    def posterior(self, eta: PyTree, rows: Rows) -> Float[Array, "k n"]:
        """The expected latent variable of each row in a chunk."""
        raise NotImplementedError(f"{self.name} has no posterior for single rows.")

    def predict(self, eta: PyTree, rows: Rows) -> Array:
        """The likeliest latent value of each row in a chunk."""
        return self.posterior(eta, rows).argmax(axis=-2)

    def decode(self, table: np.ndarray) -> Any:
        """A table like those that `read` makes, in the form in which the user gives it."""
        return table

    def impute(self, eta: PyTree, rows: Rows, key: PRNGKeyArray | None) -> Float[Array, "d n"]:
        """Conditional means of a chunk's missing cells, or draws given a key, in data units."""
        raise NotImplementedError(f"{self.name} cannot fill in missing cells.")

    def sample(self, rng: np.random.Generator, params: Params, n: int) -> tuple[Any, np.ndarray]:
        """New rows in the data's units, and their latent values."""
        raise NotImplementedError(f"{self.name} cannot draw new rows.")

    # Studies, on the host. Axes of `blank()` that grow with k are taken to index the components.

    no_curvature: ClassVar[str] = ""
    """Why second derivatives cannot tell a maximum from a saddle, if they cannot."""
    ridges: ClassVar[bool] = False
    """Whether maxima may be ridges of equivalent parameters, that curvature will not show."""
    row_leaves: ClassVar[tuple[str, ...]] = ()
    """The names of parameters that have an entry for each training row."""

    def flat_directions(self, params: Params) -> Params | None:
        """Changes to `params`, on a leading axis, that a symmetry such as rotation leaves free."""
        return None

    def align(self, params: Params, reference: Params) -> Params | None:
        """One fit's equivalent that is nearest to `reference`, if relabelling does not find it."""
        return None

    def simulate(self, rng: np.random.Generator, params: Params, data: Dataset) -> Dataset | None:
        """Data drawn in the shape of `data`, gaps included, if its rows cannot be resampled."""
        return None

    def ellipses(self, params: Params) -> tuple[np.ndarray, np.ndarray] | None:
        """Centres `[k, d]` and matrices `[k, d, d]` to draw, from parameters in data units."""
        return None
