"""Mixtures that differ only in k, fitted by one compiled program with spare components masked."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np

from jaxem.core.data import Dataset
from jaxem.core.model import Model
from jaxem.engine.results import Fit
from jaxem.models import GaussianMixture, Mixture

# Masked components cost as much as real ones. A fit may waste this many cells times components,
# which is about the time of a compile.
MAX_WASTE = 200_000


class Padded(Mixture):
    """A mixture with room for k components, whose priors and checks are those of `plain`."""

    plain: Mixture

    def __init__(self, plain: Mixture, k: int) -> None:
        super().__init__(plain.family, k)
        self.plain = plain

    def bind(self, data: Dataset) -> tuple[Any, Dataset]:
        bound, data = self.plain.bind(data)
        return bound.replace(k=self.k), data

    @property
    def mask(self) -> dict[str, np.ndarray]:
        """The `fixed` option that leaves the spare components out."""
        return {"weights": np.where(np.arange(self.k) < self.plain.k, np.nan, 0)}

    def trim(self, fit: Fit) -> Fit:
        """The fit as if the spare components had never been."""
        restarts, k = fit.restarts, self.plain.k
        bound = restarts.bound_model.replace(k=k, fixed=None)
        params = jax.tree.map(
            lambda leaf, blank: leaf[:, *map(slice, blank.shape)].copy(),
            restarts.outcomes.params,
            bound.blank(),
        )
        return dataclasses.replace(
            restarts,
            model=self.plain,
            bound_model=bound,
            outcomes=restarts.outcomes._replace(params=params),
            causes=restarts.causes[:, :k],
            held=None,
            starts=None,
        )[fit.index]


def _can_pad(model: Any) -> bool:
    """Subclasses, and priors with an entry for each component, may rely on the shapes."""
    if type(model) not in (Mixture, GaussianMixture) or model.other_priors:
        return False
    return model.weight_prior is None or model.weight_prior.concentration.ndim == 0


def share_programs(models: Sequence[Model], cells: int) -> list[dict[int, Model]]:
    """The models by position, in groups of one shape, for data with this many cells."""
    groups: list[dict[int, Any]] = []

    def joins(model: Model, largest: Model) -> bool:
        affordable = (largest.k - model.k) * cells <= MAX_WASTE
        return affordable and bool(eqx.tree_equal(model.replace(k=largest.k), largest))

    for i, model in sorted(enumerate(models), key=lambda pair: -pair[1].k):
        fitting = (g for g in groups if _can_pad(model) and joins(model, models[next(iter(g))]))
        if (group := next(fitting, None)) is None:
            groups.append({i: model})
        else:
            group[i] = model
    return [
        {i: Padded(m, models[next(iter(g))].k) for i, m in g.items()} if len(g) > 1 else g
        for g in groups
    ]
