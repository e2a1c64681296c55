"""The protocol between a density and the models that have k copies of it."""

import abc
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from jaxem.core import tables
from jaxem.core.chunks import Cost
from jaxem.core.data import Dataset
from jaxem.core.model import Module, Params, Review


class Family(Module):
    """k densities with log p(x | z) = natural(params)[z] @ features(x) + log_base(x).

    The first feature is always 1. A model adds its log-weights to that column, and reads the
    expected counts from it. Methods that share a name with one of `Model` have its meaning.
    """

    width: int | None = eqx.field(static=True, default=None, kw_only=True, repr=False)
    """The number of columns, once bound."""

    takes_text: ClassVar[bool] = False
    """Whether cells may be text, which `read` or else `bind` turns into numbers."""
    repeats: ClassVar[bool] = False
    """Whether cells take few values, so that many rows may be alike."""

    # The maths, with rows on the last axis.

    @abc.abstractmethod
    def features(self, x: PyTree) -> Float[Array, "f n"]:
        """The sufficient statistics of each row."""

    @abc.abstractmethod
    def natural(self, params: Params) -> Float[Array, "k f"]:
        """The coefficients of the features."""

    @abc.abstractmethod
    def m_step(self, stats: Float[Array, "k f"]) -> Params:
        """The best parameters for each component's weighted sums of features."""

    @abc.abstractmethod
    def constraints(self, params: Params) -> PyTree: ...

    def log_density(self, eta: Float[Array, "k f"], x: PyTree) -> Float[Array, "k n"]:
        """log p(x | z) less `log_base`. All restarts share this product and its features."""
        return eta @ self.features(x).astype(eta.dtype)

    def shared_features(self, x: PyTree, dtype: Any) -> Float[Array, "f n"] | None:
        """The features, if `log_density` is just eta times them: the E step is then faster."""
        plain = type(self).log_density is Family.log_density
        return self.features(x).astype(dtype) if plain else None

    def log_base(self, x: PyTree) -> Array | float:
        return 0.0

    def log_prior(self, params: Params, active: Array) -> Array | float:
        """The log-density of the prior, over the components that are `active`."""
        return 0.0

    def update(self, stats: Float[Array, "k f"], params: Params, fixed: Params) -> Params:
        """`m_step`, where an empty component keeps its last parameters.

        Override this if the step needs those parameters, or if holding one leaf moves the best
        value of another.
        """
        some_empty = (stats[:, 0] == 0).any()
        return jax.tree.map(
            lambda new, old: jnp.where(some_empty & jnp.isnan(new), old, new),
            self.m_step(stats),
            params,
        )

    def with_prior(self, prior: Any) -> Self:
        """The family with a conjugate prior."""
        raise ValueError(f"{type(self).__name__} does not take a {type(prior).__name__} prior.")

    # Starts.

    def embed(self, x: PyTree) -> Float[Array, "e n"]:
        """Rows as points, without NaN, among which distances mean something."""
        return jnp.nan_to_num(x.astype(float))

    def locate(self, params: Params) -> Float[Array, "k e"] | None:
        """Components as points like those of `embed`, where the family can say."""
        return None

    def vary(
        self, key: PRNGKeyArray, x: PyTree, shares: Float[Array, "k n"]
    ) -> Float[Array, "k n"]:
        """Now and then other shares, for maxima that no partition by distance leads to."""
        return shares

    def start(self, x: PyTree, shares: Float[Array, "k n"]) -> Params:
        """Parameters for the weight that each row gives to each component."""
        # A little of every row, or a probability that starts at zero would stay there.
        shares = shares + 0.05 * shares.mean(axis=0)
        return self.m_step(shares @ self.features(x).T)

    # Precision and units.

    def around(self, params: Params, dtype: str) -> Self:
        return self

    def recentre(self, stats: Float[Array, "k f"], source: Self) -> Float[Array, "k f"]:
        """Override this if `around` changes the statistics."""
        return stats

    def for_stream(self) -> Self:
        return self

    def amplification(self, params: Params, active: Array) -> Array | float:
        return 1.0

    def encode(self, x: PyTree) -> PyTree:
        return x

    def to_data_units(self, params: Params) -> Params:
        return params

    def to_working_units(self, params: Params) -> Params:
        return params

    # The data, on the host.

    @property
    def expects_text(self) -> bool:
        """Whether some column is known to hold text."""
        return False

    def read(self, data: Any) -> Dataset:
        return tables.read_columns(data, self.width)

    def check(self, data: Dataset) -> None:
        tables.check_all_finite(data)

    def bind(self, data: Dataset, k: int) -> tuple[Self, Dataset]:
        return self.replace(width=data.x.shape[1]), tables.drop_empty_rows(data)

    @abc.abstractmethod
    def blank(self, k: int) -> Params: ...

    def split(self, x: PyTree) -> Iterator[tuple[Any, PyTree]]:
        yield slice(None), x

    def with_gaps(self, x: PyTree) -> PyTree | None:
        return None

    def cost(self, x: PyTree, k: int, anchored: bool) -> Cost:
        chunk = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((*leaf.shape[1:], 1), leaf.dtype), x)
        n_features = len(jax.eval_shape(lambda x: self.features(self.encode(x)), chunk))
        return Cost(shared=n_features, own=2 * k, flops=4 * k * n_features)

    # Results.

    @property
    def name(self) -> str:
        return f"{type(self).__name__}()"

    def uninformed(self, params: Params) -> Params | None:
        """`params`, with NaN except where the data leave nothing to estimate."""
        return None

    def review(
        self, params: Params, sizes: np.ndarray, fixed: Params, data: Dataset
    ) -> Review | None:
        """As `Model.review`, given the number of rows `[restarts, k]` in each component."""
        return None

    def data_notes(self, data: Dataset) -> list[str]:
        return []

    def columns(self, params: Params, names: list[str]) -> dict[str, np.ndarray]:
        """Headings and one value per component, for a summary."""
        return {}

    def extras(self) -> dict[str, Callable[[Any], Any]]:
        return {}

    def ellipses(self, params: Params) -> tuple[np.ndarray, np.ndarray] | None:
        return None

    def decode(self, table: np.ndarray) -> Any:
        return table

    def for_scoring(self, params: Params) -> tuple[Self, Params]:
        return self, params

    def impute(
        self, eta: Array, x: PyTree, shares: Float[Array, "k n"], key: PRNGKeyArray | None
    ) -> Float[Array, "d n"]:
        """Each component's conditional means, or draws given a key, averaged by `shares`."""
        raise NotImplementedError(f"{self.name} cannot fill in missing cells.")

    def sample(self, rng: np.random.Generator, params: Params, z: np.ndarray) -> Any:
        """One row in the data's units from each of the components `z`."""
        raise NotImplementedError(f"{self.name} cannot draw new rows.")
