"""What mixtures and hidden Markov models share: k components of one family, and their priors."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, Self

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, PyTree

from jaxem.core import checks, text
from jaxem.core.data import Dataset
from jaxem.core.leaves import overlay
from jaxem.core.model import Model, Params, Review
from jaxem.core.priors import Dirichlet
from jaxem.families import Family

# A component with less than this share of one row is reported as empty.
EMPTY = 1e-3


class ComponentModel(Model):
    """A model whose parameters are a named tuple, with the family's under `components`."""

    family: Family
    weight_prior: Dirichlet | None
    """The prior on the probabilities by which a component is chosen."""
    other_priors: tuple[Callable[[Params], Array], ...] = eqx.field(static=True)

    def __init__(self, family: Family, k: int, *, prior: Any = None) -> None:
        if not isinstance(family, Family):
            raise ValueError(f"family must be such as jaxem.families.Gaussian(), not {family!r}.")
        self.k = checks.whole_number("k", k)
        priors = [] if prior is None else prior if isinstance(prior, Sequence) else [prior]
        conjugate = [one for one in priors if not callable(one)]
        if len({type(one) for one in conjugate}) < len(conjugate):
            raise ValueError("prior has two conjugate priors of one kind; give at most one.")
        weight_prior = None
        for one in conjugate:
            if isinstance(one, Dirichlet):
                weight_prior = one
            else:
                family = family.with_prior(one)
        self.family, self.weight_prior = family, weight_prior
        self.other_priors = tuple(filter(callable, priors))
        self.fixed = None

    @abc.abstractmethod
    def active(self, params: Params | None) -> Any:
        """`[k]`: the components that these values, which may be NaN, do not rule out."""

    def log_prior(self, params: Params) -> Array | float:
        total = self.family.log_prior(params.components, self.active(self.fixed))
        return total + sum(prior(self.to_data_units(params)) for prior in self.other_priors)

    @property
    def closed_form(self) -> bool:
        return not self.other_priors

    def around(self, params: Params, dtype: str) -> Self:
        return self.replace(family=self.family.around(params.components, dtype))

    def amplification(self, params: Params) -> Array | float:
        return self.family.amplification(params.components, self.active(params))

    def encode(self, x: PyTree) -> PyTree:
        return self.family.encode(x)

    def to_data_units(self, params: Params) -> Params:
        return params._replace(components=self.family.to_data_units(params.components))

    def to_working_units(self, params: Params) -> Params:
        return params._replace(components=self.family.to_working_units(params.components))

    def not_estimated(self) -> Params:
        held = self.fixed or self.blank()
        components = overlay(held.components, self.family.uninformed(held.components))

        # A masked component has nothing to estimate. Shared leaves do not grow with k.
        def mask(leaf: np.ndarray, wider: np.ndarray) -> np.ndarray:
            return leaf if leaf.shape == wider.shape else np.where(self.active(held), leaf.T, 0).T

        components = jax.tree.map(mask, components, self.family.blank(self.k + 1))
        return held._replace(components=components)

    def review_components(self, params: Params, sizes: np.ndarray, table: Dataset) -> Review | None:
        """`review`, given the number `[restarts, k]` of the table's rows in each component."""
        fixed = self.fixed and self.fixed.components
        review = self.family.review(params.components, sizes, fixed, table)
        return review and review._replace(widened=params._replace(components=review.widened))

    def describe_components(self, params: Params, names: list[str], **first: Any) -> str:
        """A table with a line for each component: the columns `first`, then the family's."""
        columns = self.family.columns(params.components, names[: text.COLUMNS])
        rows = zip(range(self.k), *first.values(), *columns.values(), strict=True)
        return text.table(["", *first, *columns], rows) + text.more_columns(len(names))

    def extras(self) -> dict[str, Callable[[Any], Any]]:
        return self.family.extras()

    def ellipses(self, params: Params) -> tuple[np.ndarray, np.ndarray] | None:
        return self.family.ellipses(params.components)

    def decode(self, table: np.ndarray) -> Any:
        return self.family.decode(table)

    def for_scoring(self, params: Params) -> tuple[Self, Params]:
        family, components = self.family.for_scoring(params.components)
        return self.replace(family=family), params._replace(components=components)
