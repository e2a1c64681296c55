"""The sets that parameters live in, each with minimal free coordinates.

A model describes its parameters by a tree of constraints of the same structure. Coordinates are
minimal and carry no log-Jacobian, so maxima stay in place, Hessians have no false zeros, and
the number of coordinates is the number of parameters.
"""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PyTree

from jaxem.core import linalg
from jaxem.core.numerics import safe_divide

Shape = int | tuple[int, ...]

# How far a value at its floor is taken to be above it, so that its logarithm exists.
ABOVE_FLOOR = 1e-4
# The share of its distance from a boundary that a value keeps when it is pushed past it.
KEEP = 0.1


def _as_shape(shape: Shape) -> tuple[int, ...]:
    return tuple(int(size) for size in np.atleast_1d(shape))


def _log(value: Array) -> Array:
    return jnp.log(jnp.maximum(value, jnp.finfo(value.dtype).tiny))


class Constraint(eqx.Module):
    """A set of arrays of one shape. In `fixed` arrays, NaN marks an entry that is free."""

    shape: tuple[int, ...] = eqx.field(static=True, converter=_as_shape, default=())

    @abc.abstractmethod
    def constrain(self, free: Array) -> Array:
        """The value at the given coordinates."""

    @abc.abstractmethod
    def unconstrain(self, value: Array) -> Array:
        """The coordinates of a value."""

    def approach(self, safe: Array, far: Array) -> Array:
        """A value in the set near `far`, which may be outside, unlike `safe`; or else NaN."""
        return self.constrain(self.unconstrain(far))

    def violation(self, value: np.ndarray) -> str | None:
        """What the entries that are not NaN must satisfy and do not, if anything."""
        return None

    def hold(self, value: Array, fixed: Array) -> Array:
        """`value` with the fixed entries put in."""
        return jnp.where(jnp.isnan(fixed), value, fixed)

    def count(self, fixed: np.ndarray) -> int:
        """The number of coordinates left free."""
        return int(np.isnan(fixed).sum())


class Real(Constraint):
    """Any real array. Coordinates are whitened by `covariance`, if given, along the last axis.

    `covariance` is either variances that broadcast against the array or, with one more axis,
    matrices. It only changes how well conditioned a gradient step is.
    """

    covariance: Array | None = None

    def _map(self, value: Array, inverse: bool) -> Array:
        if self.covariance is None:
            return value
        if self.covariance.ndim > len(self.shape):
            return (linalg.cholesky(self.covariance)[inverse] * value[..., None, :]).sum(axis=-1)
        return value * self.covariance ** (-0.5 if inverse else 0.5)

    def constrain(self, free: Array) -> Array:
        return self._map(free, inverse=False)

    def unconstrain(self, value: Array) -> Array:
        return self._map(value, inverse=True)

    def approach(self, safe: Array, far: Array) -> Array:
        return far


class Positive(Constraint):
    """Entries above `floor`, by their logarithms."""

    floor: ArrayLike = 0.0

    def constrain(self, free: Array) -> Array:
        return jnp.exp(free) + self.floor

    def unconstrain(self, value: Array) -> Array:
        return _log(jnp.maximum(value - self.floor, ABOVE_FLOOR * self.floor))

    def approach(self, safe: Array, far: Array) -> Array:
        return jnp.maximum(far, self.floor + KEEP * (safe - self.floor))

    def violation(self, value: np.ndarray) -> str | None:
        return "be positive" if (value <= 0).any() else None


class UnitInterval(Constraint):
    """Probabilities, by their logits."""

    def constrain(self, free: Array) -> Array:
        return jax.nn.sigmoid(free)

    def unconstrain(self, value: Array) -> Array:
        return _log(value) - _log(1 - value)

    def approach(self, safe: Array, far: Array) -> Array:
        return jnp.clip(far, KEEP * safe, 1 - KEEP * (1 - safe))

    def violation(self, value: np.ndarray) -> str | None:
        return "lie between 0 and 1" if ((value < 0) | (value > 1)).any() else None


class Simplex(Constraint):
    """Probabilities that sum to 1 along the last axis, by their log-ratios to the first."""

    def constrain(self, free: Array) -> Array:
        first = jnp.zeros((*free.shape[:-1], 1), free.dtype)
        return jax.nn.softmax(jnp.concatenate([first, free], axis=-1))

    def unconstrain(self, value: Array) -> Array:
        return _log(value[..., 1:]) - _log(value[..., :1])

    def approach(self, safe: Array, far: Array) -> Array:
        far = jnp.where(safe > 0, jnp.maximum(far, KEEP * safe), 0)
        return safe_divide(far, far.sum(axis=-1, keepdims=True))

    def violation(self, value: np.ndarray) -> str | None:
        excess = np.nansum(value, axis=-1) - 1
        excess = np.where(np.isnan(value).any(axis=-1), np.maximum(excess, 0), excess)
        wrong = (value < 0).any() or (np.abs(excess) > 1e-5).any()
        return "be non-negative and sum to 1" if wrong else None

    def hold(self, value: Array, fixed: Array) -> Array:
        free = jnp.isnan(fixed)
        held, rest = jnp.where(free, 0, fixed), jnp.where(free, value, 0)
        left = jnp.maximum(1 - held.sum(axis=-1, keepdims=True), 0)
        even = safe_divide(free.astype(value.dtype), free.sum(axis=-1, keepdims=True))
        return held + left * safe_divide(rest, rest.sum(axis=-1, keepdims=True), even)

    def count(self, fixed: np.ndarray) -> int:
        return int(np.maximum(np.isnan(fixed).sum(axis=-1) - 1, 0).sum())


class PositiveDefinite(Constraint):
    """Matrices above the diagonal matrix `floor`, by a packed log-Cholesky factor.

    The factor is relative to that of `near`, if given, which conditions steps from there well.
    """

    floor: ArrayLike = 0.0
    near: Array | None = None

    def _parts(self, like: Array) -> tuple[Array, Array, Array]:
        eye = jnp.eye(self.shape[-1], dtype=like.dtype)
        lower, inverse = (eye, eye) if self.near is None else linalg.cholesky(self.near)
        return eye * self.floor, lower, inverse

    def constrain(self, free: Array) -> Array:
        floor, basis, _ = self._parts(free)
        i, j = np.tril_indices(self.shape[-1])
        entries = jnp.where(i == j, jnp.exp(jnp.where(i == j, free, 0)), free)
        none = jnp.zeros(self.shape, free.dtype)
        lower = basis @ none.at[..., i, j].set(entries, unique_indices=True)
        return floor + lower @ lower.mT

    def unconstrain(self, value: Array) -> Array:
        floor, _, whiten = self._parts(value)
        excess = whiten @ (value - (1 - ABOVE_FLOOR) * floor) @ whiten.mT
        excess = linalg.at_least(excess, jnp.finfo(value.dtype).eps * linalg.diagonal(excess))
        i, j = np.tril_indices(self.shape[-1])
        entries = linalg.cholesky(excess)[0][..., i, j]
        return jnp.where(i == j, _log(entries), entries)

    def approach(self, safe: Array, far: Array) -> Array:
        # Only the diagonal is checked, for speed. An indefinite matrix gives a NaN objective.
        above = linalg.diagonal(far) >= self.floor + KEEP * (linalg.diagonal(safe) - self.floor)
        return jnp.where(above.all(axis=-1)[..., None, None], (far + far.mT) / 2, safe)

    def violation(self, value: np.ndarray) -> str | None:
        given = value[~np.isnan(value).all(axis=(-2, -1))]
        if np.isnan(given).any():
            return "be whole matrices, each either given or all NaN"
        sd = np.sqrt(np.maximum(np.diagonal(given, axis1=-2, axis2=-1), 0))
        if (sd > 0).all():
            unit = given / sd[..., None] / sd[..., None, :]
            if np.allclose(unit, unit.mT, atol=1e-5) and (np.linalg.eigvalsh(unit) > 0).all():
                return None
        return "be symmetric and positive definite"

    def count(self, fixed: np.ndarray) -> int:
        return int(np.tril(np.isnan(fixed)).sum())


def each(function: Any, constraints: PyTree, *trees: PyTree) -> PyTree:
    """Map `function(constraint, *leaves)` over a tree of constraints and trees like it."""
    return jax.tree.map(function, constraints, *trees, is_leaf=lambda c: isinstance(c, Constraint))


def constrain(constraints: PyTree, free: PyTree) -> PyTree:
    """Parameters from their coordinates."""
    return each(lambda c, u: c.constrain(u), constraints, free)


def unconstrain(constraints: PyTree, params: PyTree) -> PyTree:
    """The coordinates of parameters."""
    return each(lambda c, value: c.unconstrain(value), constraints, params)


def approach(constraints: PyTree, safe: PyTree, far: PyTree) -> PyTree:
    """Valid parameters near `far`."""
    return each(lambda c, *values: c.approach(*values), constraints, safe, far)


def count(constraints: PyTree, fixed: PyTree) -> int:
    """The number of free parameters."""
    return sum(jax.tree.leaves(each(lambda c, held: c.count(held), constraints, fixed)))
