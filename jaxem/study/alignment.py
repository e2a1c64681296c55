"""Parameters in the labelling, or the rotation, that is nearest to some others."""

import jax
import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from jaxem.core.leaves import leaf_names
from jaxem.core.model import Model, Params


class Aligner:
    """Finds which axes index a model's components by seeing which grow with k."""

    def __init__(self, model: Model) -> None:
        self.model, blank = model, model.blank()
        pairs = zip(
            *map(jax.tree.leaves, (blank, model.replace(k=model.k + 1).blank())), strict=True
        )
        self.axes = [np.flatnonzero(np.not_equal(a.shape, b.shape)).tolist() for a, b in pairs]
        self.sizes = [leaf.size for leaf in jax.tree.leaves(blank)]
        self.shared = [name not in model.row_leaves for name in leaf_names(blank)]
        """Which leaves belong to no single row."""

    @property
    def can_relabel(self) -> bool:
        """Whether any parameter is known to be a component's."""
        return any(self.axes)

    def _points(self, params: Params) -> np.ndarray:
        """Each component as a point. Of a matrix between components, it takes the diagonal."""
        parts = [np.zeros((self.model.k, 1))]
        for leaf, axes, shared in zip(jax.tree.leaves(params), self.axes, self.shared, strict=True):
            if axes and shared:
                leaf = np.moveaxis(leaf, axes, range(len(axes)))
                parts.append(leaf[(np.arange(self.model.k),) * len(axes)].reshape(self.model.k, -1))
        return np.hstack(parts)

    def order(self, params: Params, reference: Params) -> np.ndarray:
        """The component of `params` that matches each of the reference's."""
        ours, theirs = self._points(params), self._points(reference)
        return linear_sum_assignment(cdist(theirs, ours, "sqeuclidean"))[1]

    def permute(self, params: Params, order: np.ndarray) -> Params:
        """The parameters with their components in this order."""
        leaves, structure = jax.tree.flatten(params)
        for i, axes in enumerate(self.axes):
            for axis in axes:
                leaves[i] = leaves[i].take(order, axis)
        return jax.tree.unflatten(structure, leaves)

    def __call__(self, params: Params, reference: Params) -> Params:
        """By the model's own symmetry if it has one, and else by relabelling."""
        own = self.model.align(params, reference)
        return self.permute(params, self.order(params, reference)) if own is None else own
