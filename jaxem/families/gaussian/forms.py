"""The four covariance forms: a layout, and the axis along which it is shared."""

from typing import Any, NamedTuple

from jaxtyping import Array, Float

from jaxem.core.numerics import namespace
from jaxem.families.gaussian.layouts import Dense, Diagonal, Layout, Spread


class GaussianParams(NamedTuple):
    """Covariances are `[k, d, d]` if full, `[d, d]` tied, `[k, d]` diag and `[k]` spherical."""

    means: Float[Array, "k d"]
    covariances: Float[Array, "..."]


class Form(NamedTuple):
    """How the covariances that users see map to a spread."""

    layout: Layout
    shared: tuple[int, ...] = ()
    """The axes of the spread, counted from its end, that are held equal."""

    def spread(self, covariances: Any) -> Spread:
        """The covariances, with length 1 on the shared axis."""
        return namespace(covariances).expand_dims(covariances, self.shared)

    def covariances(self, spread: Spread) -> Any:
        """The inverse of `spread`."""
        return spread.squeeze(self.shared)

    def full_shape(self, k: int, d: int) -> tuple[int, ...]:
        """The shape of a spread that shares nothing."""
        return (k, *[d] * self.layout.rank)

    def pool(self, per_component: Spread) -> Spread:
        """Sum over the shared axis."""
        return per_component.sum(axis=self.shared, keepdims=True)

    def pool_max(self, per_column: Float[Array, "k d"]) -> Array:
        """The largest of the values that share a variance."""
        return per_column.max(axis=tuple(max(axis, -2) for axis in self.shared), keepdims=True)

    def broadcast(self, per_component: Any) -> Any:
        """One number for each component, shaped to multiply a spread."""
        return per_component.reshape(*per_component.shape, *[1] * self.layout.rank)

    @property
    def correlated(self) -> bool:
        """Whether columns may covary."""
        return self.layout.rank == 2

    @property
    def tied(self) -> bool:
        """Whether all components have one covariance."""
        return -3 in self.shared

    @property
    def isotropic(self) -> bool:
        """Whether all columns have one variance, so that they must keep one scale."""
        return -1 in self.shared


_DENSE, _DIAGONAL = Dense(), Diagonal()

FORMS = {
    "full": Form(_DENSE),
    "tied": Form(_DENSE, shared=(-3,)),
    "diag": Form(_DIAGONAL),
    "spherical": Form(_DIAGONAL, shared=(-1,)),
}
