"""The algebra of dense and of diagonal covariances, behind one interface.

A "spread" is a stack of symmetric matrices: `[k, d, d]` if dense and `[k, d]` if diagonal. An
axis that the covariance form shares has length 1 and broadcasts.
"""

import abc
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxem.core import linalg
from jaxem.core.chunks import Cost
from jaxem.core.numerics import namespace
from jaxem.families.gaussian import gaps

Vectors = Float[Array, "k d"]
Spread = Any

# A wide quadratic form is taken in bands of about this many rows, and in at most this many.
BAND, MAX_BANDS = 128, 6


class Layout(abc.ABC):
    """Operations on spreads, and the features whose products give the log-density."""

    rank: int
    """The number of axes of one matrix."""

    @abc.abstractmethod
    def outer(self, a: Vectors, b: Vectors) -> Spread:
        """a b'."""

    @abc.abstractmethod
    def times(self, spread: Spread, v: Vectors) -> Vectors:
        """The matrix-vector products."""

    @abc.abstractmethod
    def diagonal(self, spread: Spread) -> Vectors: ...

    @abc.abstractmethod
    def from_diagonal(self, variances: Vectors) -> Spread: ...

    @abc.abstractmethod
    def invert(self, spread: Spread) -> tuple[Spread, Float[Array, " k"]]:
        """The inverses and the log-determinants."""

    @abc.abstractmethod
    def at_least(self, spread: Spread, floor: Vectors) -> Spread:
        """The likeliest covariances for these scatters that are not below the diagonal floor."""

    @abc.abstractmethod
    def gram(self, x: Float[Array, "d n"], weights: Float[Array, " n"]) -> Array:
        """The weighted sum of the outer products of rows."""

    @abc.abstractmethod
    def features(self, x: Float[Array, "d n"]) -> Float[Array, "f n"]:
        """1, x and the products of x."""

    @abc.abstractmethod
    def pack(self, constant: Array, linear: Vectors, precision: Spread, anchored: bool) -> Array:
        """The eta of constant + linear'x - x'(precision)x / 2."""

    @abc.abstractmethod
    def moments(self, stats: Array, anchored: bool) -> tuple[Array, Vectors, Spread]:
        """Counts, sums and sums of squares, from the gradient by eta."""

    @abc.abstractmethod
    def residual_density(self, eta: Array, residuals: Float[Array, "k d n"]) -> Array:
        """The log-densities of rows that each component sees from its own anchor."""

    @abc.abstractmethod
    def gappy_integral(self, eta: Array, x: gaps.Gappy, anchored: bool) -> Array:
        """What integrating the missing cells out adds to the log-densities with zero in them."""

    @abc.abstractmethod
    def gappy_fill(self, eta: Array, x: gaps.Gappy, anchored: bool, noise: Array) -> Array:
        """`[k, d, n]` draws of the missing cells from standard normal `noise`; means if it is 0."""

    @abc.abstractmethod
    def cost(self, d: int, k: int, anchored: bool, n_missing: int | None) -> Cost: ...


class Diagonal(Layout):
    """Features 1, x and x^2."""

    rank = 1

    def outer(self, a: Vectors, b: Vectors) -> Spread:
        return a * b

    def times(self, spread: Spread, v: Vectors) -> Vectors:
        return spread * v

    def diagonal(self, spread: Spread) -> Vectors:
        return spread

    def from_diagonal(self, variances: Vectors) -> Spread:
        return variances

    def invert(self, spread: Spread) -> tuple[Spread, Array]:
        return 1 / spread, jnp.log(spread).sum(axis=-1)

    def at_least(self, spread: Spread, floor: Vectors) -> Spread:
        return jnp.maximum(spread, jax.lax.stop_gradient(floor))

    def gram(self, x: Array, weights: Array) -> Array:
        return (x * x) @ weights

    def features(self, x: Array) -> Array:
        return jnp.concatenate([jnp.ones_like(x[:1]), x, x * x])

    def pack(self, constant: Array, linear: Vectors, precision: Spread, anchored: bool) -> Array:
        return jnp.concatenate([constant[:, None], linear, -precision / 2], axis=1)

    def moments(self, stats: Array, anchored: bool) -> tuple[Array, Vectors, Spread]:
        sums, squares = jnp.split(stats[:, 1:], 2, axis=1)
        return stats[:, 0], sums, squares

    def residual_density(self, eta: Array, residuals: Array) -> Array:
        constant, linear, quadratic = (part[..., None] for part in self.moments(eta, True))
        return constant + ((linear + quadratic * residuals) * residuals).sum(axis=1)

    def gappy_integral(self, eta: Array, x: gaps.Gappy, anchored: bool) -> Array:
        _, linear, quadratic = self.moments(eta, anchored)
        missing = jnp.isnan(x.values if x.values.ndim == 2 else x.values[0]).astype(eta.dtype)
        return (jnp.log(-jnp.pi / quadratic) / 2 - linear**2 / (4 * quadratic)) @ missing

    def gappy_fill(self, eta: Array, x: gaps.Gappy, anchored: bool, noise: Array) -> Array:
        _, linear, quadratic = (part[..., None] for part in self.moments(eta, anchored))
        return -linear / (2 * quadratic) + noise / jnp.sqrt(-2 * quadratic)

    def cost(self, d: int, k: int, anchored: bool, n_missing: int | None) -> Cost:
        if anchored:
            return Cost(shared=d, own=k * (3 * d + 2), flops=0)
        n_features = 1 + d * (2 if n_missing is None else 3)
        return Cost(shared=n_features, own=2 * k, flops=4 * k * n_features)


@functools.cache
def _packing(m: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For z of length m: the pair (i, j) of each packed product, and the product of each pair."""
    products = np.arange(m * (m + 1) // 2)
    i = products % m
    j = (i + products // m) % m
    position = np.empty((m, m), np.int32)
    position[i, j] = position[j, i] = products
    return i, j, position


class Dense(Layout):
    """log p = z'Qz with z = [1, x]. Eta is Q if anchored, and else Q packed to match `features`."""

    rank = 2

    def outer(self, a: Vectors, b: Vectors) -> Spread:
        return a[..., :, None] * b[..., None, :]

    def times(self, spread: Spread, v: Vectors) -> Vectors:
        return (spread * v[..., None, :]).sum(axis=-1)

    def diagonal(self, spread: Spread) -> Vectors:
        return (spread * namespace(spread).eye(spread.shape[-1], dtype=spread.dtype)).sum(axis=-1)

    def from_diagonal(self, variances: Vectors) -> Spread:
        eye = namespace(variances).eye(variances.shape[-1], dtype=variances.dtype)
        return variances[..., None] * eye

    def invert(self, spread: Spread) -> tuple[Spread, Array]:
        return linalg.invert(spread)

    def at_least(self, spread: Spread, floor: Vectors) -> Spread:
        return linalg.at_least(spread, floor)

    def gram(self, x: Array, weights: Array) -> Array:
        return (x * weights) @ x.T

    def features(self, x: Array) -> Array:
        m, n = len(x) + 1, x.shape[1]
        shifts = m // 2 + 1
        # The barrier stops XLA from redoing the work that made x for every product.
        z = jax.lax.optimization_barrier(gaps.with_ones(x))
        # Row s of this reshape is z rolled by s, with no gather.
        rolled = jnp.tile(z, (shifts + 1, 1))[: shifts * (m + 1)].reshape(shifts, m + 1, n)[:, :m]
        return (z * rolled).reshape(-1, n)[: m * (m + 1) // 2]

    def pack(self, constant: Array, linear: Vectors, precision: Spread, anchored: bool) -> Array:
        top = jnp.concatenate([constant[:, None], linear / 2], axis=1)[:, None]
        rest = jnp.concatenate([linear[..., None] / 2, -precision / 2], axis=2)
        form = jnp.concatenate([top, rest], axis=1)
        if anchored:
            return form.reshape(len(form), -1)
        i, j, _ = _packing(form.shape[1])
        # Declared unique, so that a GPU needs no atomic additions for the gradient.
        packed = form.at[:, i, j].get(unique_indices=True)
        return packed * np.where(i == j, 1, 2).astype(form.dtype)

    def square(self, flat: Array, anchored: bool) -> Float[Array, "k m m"]:
        """Statistics as the sums of z z'."""
        if anchored:
            return flat.reshape(len(flat), math.isqrt(flat.shape[1]), -1)
        return flat[:, _packing(math.isqrt(2 * flat.shape[1]))[2]]

    def form(self, eta: Array, anchored: bool) -> Float[Array, "k m m"]:
        """Eta as Q."""
        if anchored:
            return self.square(eta, anchored)
        # The gradient of `square` would be a scatter with repeats, which race on a GPU.
        i, j, position = _packing(math.isqrt(2 * eta.shape[1]))
        none = jnp.zeros((len(eta), *position.shape), eta.dtype)
        half = none.at[:, i, j].set(eta / 2, unique_indices=True)
        return half + half.mT

    def moments(self, stats: Array, anchored: bool) -> tuple[Array, Vectors, Spread]:
        square = self.square(stats, anchored)
        square = (square + square.mT) / 2
        return square[:, 0, 0], square[:, 0, 1:], square[:, 1:, 1:]

    def residual_density(self, eta: Array, residuals: Array) -> Array:
        z, form = gaps.with_ones(residuals), self.form(eta, True)
        m = z.shape[1]
        if m <= BAND:
            return (z * (form @ z)).sum(axis=1)

        # Q is symmetric, so a band of its rows need only begin at the diagonal.
        def band(first: int) -> Array:
            twice = np.where(np.arange(m - first) < size, 1, 2).astype(z.dtype)
            rows = form[:, first : first + size, first:] * twice
            return (z[:, first : first + size] * (rows @ z[:, first:])).sum(axis=1)

        size = -(-m // min(-(-m // BAND), MAX_BANDS))
        return functools.reduce(jnp.add, map(band, range(0, m, size)))

    def gappy_integral(self, eta: Array, x: gaps.Gappy, anchored: bool) -> Array:
        return gaps.integral(self.form(eta, anchored), x)

    def gappy_fill(self, eta: Array, x: gaps.Gappy, anchored: bool, noise: Array) -> Array:
        return gaps.fill(self.form(eta, anchored), x, noise)

    def cost(self, d: int, k: int, anchored: bool, n_missing: int | None) -> Cost:
        m = d + 1
        if n_missing is not None:
            own = k * ((4 if anchored else 2) * m + 3 * (n_missing + 1) ** 2)
            return Cost(shared=m * (m + 1) // 2 * (not anchored), own=own, flops=6 * k * m * m)
        if anchored:
            return Cost(shared=d, own=k * (4 * m + 2), flops=4 * k * m * m)
        return Cost(shared=m * (m + 1) // 2, own=2 * k, flops=2 * k * m * (m + 1))
