"""Conjugate priors, for which the MAP update stays in closed form."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from jaxtyping import Array, ArrayLike

from jaxem.core.checks import real_number
from jaxem.core.model import Module
from jaxem.core.numerics import safe_log


class Dirichlet(Module):
    """A prior on probabilities: `concentration - 1` pseudo-counts, one number or one for each."""

    concentration: np.ndarray

    def __init__(self, concentration: ArrayLike) -> None:
        self.concentration = np.asarray(concentration, np.float64)
        # Below 1 the density is infinite at the boundary, so there is no mode to find.
        for value in self.concentration.flat:
            real_number("A Dirichlet prior's concentration", value, 1.0)

    def check(self, size: int) -> None:
        """Refuse a concentration of the wrong length."""
        if self.concentration.shape not in ((), (size,)):
            raise ValueError(
                f"The Dirichlet prior has shape {self.concentration.shape}; give one "
                f"concentration, or {size}."
            )

    def log_density(self, p: Array) -> Array:
        """Summed over the distributions along the last axis. Zeros count as absent outcomes."""
        alpha = jnp.broadcast_to(self.concentration, p.shape)
        terms = jnp.where(p == 0, 0, (alpha - 1) * safe_log(p) - gammaln(alpha))
        return terms.sum() + gammaln(jnp.where(p == 0, 0, alpha).sum(axis=-1)).sum()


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
