"""Conjugate priors, for which the MAP update stays in closed form."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from jaxtyping import Array, ArrayLike

from jaxem.core.checks import real_number
from jaxem.core.model import Module
from jaxem.core.numerics import safe_log


def _numbers(name: str, values: ArrayLike, least: float, *, above: bool = False) -> np.ndarray:
    array = np.asarray(values, np.float64)
    for value in array.flat:
        real_number(name, float(value), least, above=above)
    return array


def _check_shape(name: str, values: np.ndarray, shape: tuple[int, ...]) -> None:
    """Refuse values that are neither one number nor the last axes of `shape`."""
    if values.shape != shape[len(shape) - values.ndim :]:
        each = shape[0] if len(shape) == 1 else f"an array of shape {shape}"
        raise ValueError(f"{name} has shape {values.shape}; give one number, or {each}.")


class Dirichlet(Module):
    """A prior on probabilities: `concentration - 1` pseudo-counts, one number or one for each."""

    concentration: np.ndarray

    def __init__(self, concentration: ArrayLike) -> None:
        # Below 1 the density is infinite at the boundary, so there is no mode to find.
        self.concentration = _numbers("A Dirichlet prior's concentration", concentration, 1.0)

    def check(self, *shape: int) -> None:
        """Refuse a concentration that does not suit probabilities of this shape."""
        _check_shape("The Dirichlet prior", self.concentration, shape)

    def log_density(self, p: Array) -> Array:
        """Summed over the distributions along the last axis. Zeros count as absent outcomes."""
        alpha = jnp.broadcast_to(self.concentration, p.shape)
        terms = jnp.where(p == 0, 0, (alpha - 1) * safe_log(p) - gammaln(alpha))
        return terms.sum() + gammaln(jnp.where(p == 0, 0, alpha).sum(axis=-1)).sum()


class Beta(Module):
    """A prior on probabilities: `a - 1` pseudo-counts of 1 and `b - 1` of 0, for each column."""

    a: np.ndarray
    b: np.ndarray

    def __init__(self, a: ArrayLike, b: ArrayLike) -> None:
        self.a, self.b = _numbers("A Beta prior's a", a, 1.0), _numbers("A Beta prior's b", b, 1.0)

    def check(self, *shape: int) -> None:
        """Refuse values that do not suit probabilities of this shape."""
        _check_shape("The Beta prior's a", self.a, shape)
        _check_shape("The Beta prior's b", self.b, shape)

    def log_density(self, p: Array) -> Array:
        """Summed over the entries."""
        constant = gammaln(self.a + self.b) - gammaln(self.a) - gammaln(self.b)
        return (constant + (self.a - 1) * safe_log(p) + (self.b - 1) * safe_log(1 - p)).sum()


class Gamma(Module):
    """A prior on rates: `shape - 1` pseudo-counts over `rate` rows, for each column."""

    shape: np.ndarray
    rate: np.ndarray

    def __init__(self, shape: ArrayLike, rate: ArrayLike) -> None:
        self.shape = _numbers("A Gamma prior's shape", shape, 1.0)
        self.rate = _numbers("A Gamma prior's rate", rate, 0.0, above=True)

    def check(self, *shape: int) -> None:
        """Refuse values that do not suit rates of this shape."""
        _check_shape("The Gamma prior's shape", self.shape, shape)
        _check_shape("The Gamma prior's rate", self.rate, shape)

    def log_density(self, rates: Array) -> Array:
        """Summed over the entries."""
        constant = self.shape * jnp.log(self.rate) - gammaln(self.shape)
        return (constant + (self.shape - 1) * safe_log(rates) - self.rate * rates).sum()


class NormalInverseGamma(Module):
    """A regression's prior: variance ~ InverseGamma(dof / 2, scale / 2), and
    coefficients ~ Normal(mean, variance * inv(precision)), with the intercept first.

    `precision` may be a number, a diagonal or a matrix. `fit` takes what is None from one
    regression on all rows: its coefficients, the information in a hundredth of a row, and its
    residual variance over k^2. Those values follow any change of units.
    """

    mean: np.ndarray | None
    precision: np.ndarray | None
    scale: np.ndarray | None
    dof: float = eqx.field(static=True)

    def __init__(
        self,
        mean: ArrayLike | None = None,
        precision: ArrayLike | None = None,
        scale: float | None = None,
        dof: float = 3.0,
    ) -> None:
        self.mean = None if mean is None else np.asarray(mean, np.float64)
        self.precision = None if precision is None else np.asarray(precision, np.float64)
        self.scale = None if scale is None else np.asarray(real_number("scale", scale, above=True))
        self.dof = real_number("dof", dof, above=True)


class NormalInverseWishart(Module):
    """covariance ~ InverseWishart(scale, dof), and mean ~ Normal(mean, covariance / shrinkage).

    A diagonal or spherical variance has the one-dimensional case, an inverse gamma, with its
    entry or the mean of the diagonal of `scale`. `scale` may be a number, a diagonal or a matrix.
    `fit` takes what is None from the data: their mean, their variances over k^(2/d), and d + 2.
    """

    mean: np.ndarray | None
    scale: np.ndarray | None
    shrinkage: float = eqx.field(static=True)
    dof: float | None = eqx.field(static=True)

    def __init__(
        self,
        mean: ArrayLike | None = None,
        shrinkage: float = 0.01,
        scale: ArrayLike | None = None,
        dof: float | None = None,
    ) -> None:
        self.mean = None if mean is None else np.asarray(mean, np.float64)
        self.scale = None if scale is None else np.asarray(scale, np.float64)
        self.shrinkage = real_number("shrinkage", shrinkage, above=True)
        self.dof = None if dof is None else real_number("dof", dof, above=True)
