"""The protocol between a model and the engine: its maths, its data and its results."""

from typing import ClassVar, Self

import jax
import numpy as np
from jaxtyping import Array, Float, PyTree

from jaxem.core.data import Dataset
from jaxem.core.model.module import Module, Params
from jaxem.core.model.reading import MIN_SEED_ROWS
from jaxem.core.model.reports import Reports, Review
from jaxem.core.numerics import between

__all__ = ["MIN_SEED_ROWS", "Model", "Module", "Params", "Review"]


class Model(Reports):
    """A latent-variable model, given as `natural` and `log_partition`.

    log p(x, z) is linear in `eta = natural(params)`, and `log_partition` sums z out. Its gradient
    is then the expected statistics, so the E step and the ELBO are the engine's, not the model's.

    `fit` first calls `bind`, and works with the model that it returns, whose parameters may be in
    standardised units. The pure functions use the model as it is.
    """

    takes_batches: ClassVar[bool] = False
    """Whether `OnlineEM` can fit it, which needs the methods below to be right."""

    def online(self) -> "Model":
        """The bound model as minibatches fit it. A leaf with an entry for each row is empty."""
        return self

    def with_rows(self, params: Params, posterior: np.ndarray, data: Dataset) -> Params:
        """Parameters of `online()` with those leaves filled in, given the rows' `posterior`."""
        return params

    def for_stream(self) -> Self:
        """The bound model for training rows yet to come, which may break patterns in these."""
        return self

    def recentre(self, stats: PyTree, source: Self) -> PyTree:
        """Statistics that another form took, as this one, made by `around`, would have them."""
        return stats

    def sizes(self, stats: PyTree) -> Float[Array, " k"] | None:
        """The weight of each component's rows, if every statistic has the component axis first."""
        return None

    def toward(self, old: Params, new: Params, trust: Array, least: Array) -> Params:
        """`old`, with each component moved by its share `trust` of the way to `new`.

        Weights, which cannot collapse, move by `least` at least.
        """
        return jax.tree.map(lambda a, b: between(a, b, trust.max()), old, new)

    @property
    def component_rows(self) -> float:
        """How many rows a component needs for a rough estimate."""
        return 32 + 8 * (self.count_params() / self.k) ** 0.5
