"""The normal-inverse-Wishart prior for each covariance form."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import multigammaln
from jaxtyping import Array

from jaxem.core.chunks import Rows
from jaxem.core.constraints import PositiveDefinite
from jaxem.core.numerics import namespace
from jaxem.core.priors import NormalInverseWishart
from jaxem.families.gaussian.forms import Form, GaussianParams


class Hyper(NamedTuple):
    """A prior's values for one form."""

    centre: GaussianParams
    """The mean, and the scale shaped as one component's covariance, so that units apply to it."""
    shrinkage: float
    dof: float
    block: int
    """The order of each inverse-Wishart matrix: d, or 1 for single variances."""

    @property
    def pseudo_rows(self) -> float:
        """What the inverse-Wishart density adds to the divisor of the scatter."""
        return self.dof + self.block + 1


def complete(prior: NormalInverseWishart, sample: Rows, k: int) -> NormalInverseWishart:
    """Check the prior against the data, and take from them the values that it leaves out."""
    x, d = sample.x.astype(np.float64), sample.x.shape[1]
    for name, value, most in (("mean", prior.mean, 1), ("scale", prior.scale, 2)):
        if value is not None and (value.ndim > most or set(value.shape) - {d}):
            raise ValueError(f"The prior's {name} has shape {value.shape}, for {d} columns.")
        if value is not None and not np.isfinite(value).all():
            raise ValueError(f"The prior's {name} must be finite.")
    seen = np.maximum(sample.weights @ ~np.isnan(x), np.finfo(float).tiny)
    mean = sample.weights @ np.nan_to_num(x) / seen
    variances = sample.weights @ np.nan_to_num(x - mean) ** 2 / seen
    scale = np.where(variances > 0, variances, 1) / k ** (2 / d)
    prior = prior.replace(
        mean=mean if prior.mean is None else prior.mean,
        scale=scale if prior.scale is None else prior.scale,
    )
    if rule := PositiveDefinite((d, d)).violation(_matrix(prior.scale, d)):
        raise ValueError(f"The prior's scale must {rule}.")
    return prior


def _matrix(scale: Any, d: int) -> np.ndarray:
    return scale if np.ndim(scale) == 2 else scale * namespace(scale).eye(d)


def for_form(prior: NormalInverseWishart, form: Form, d: int) -> Hyper:
    """The prior in the data's units."""
    if prior.mean is None or prior.scale is None:
        raise ValueError("Outside `fit`, a NormalInverseWishart prior needs its mean and scale.")
    block, dof = d if form.correlated else 1, d + 2 if prior.dof is None else prior.dof
    if dof <= block - 1:
        raise ValueError(f"The prior's dof must be above {block - 1}, not {dof:g}.")
    scale = jnp.asarray(_matrix(prior.scale, d))
    scale = scale if form.correlated else jnp.diagonal(scale)
    scale = scale.mean(keepdims=True) if form.isotropic else scale
    centre = GaussianParams(jnp.broadcast_to(prior.mean, (1, d)), form.covariances(scale[None]))
    return Hyper(centre, prior.shrinkage, dof, block)


def log_density(hyper: Hyper, form: Form, params: GaussianParams, active: Array) -> Array:
    """The prior's log-density over the active components, with all constants."""
    layout, d = form.layout, params.means.shape[1]
    spread, scale = form.spread(params.covariances), form.spread(hyper.centre.covariances)
    precision, log_det = layout.invert(spread)
    blocks = scale.shape[-1] // hyper.block
    wishart = (
        hyper.dof / 2 * (layout.invert(scale / 2)[1])
        - blocks * multigammaln(hyper.dof / 2, hyper.block)
        - hyper.pseudo_rows / 2 * log_det
        - (precision * scale).reshape(len(spread), -1).sum(axis=1) / 2
    )
    offset = params.means - hyper.centre.means
    distance = (offset * layout.times(precision, offset)).sum(axis=1)
    log_det = log_det * d / spread.shape[-1] + d * jnp.log(2 * jnp.pi / hyper.shrinkage)
    normal = -(log_det + hyper.shrinkage * distance) / 2
    return jnp.where(active, normal + (wishart / active.sum() if form.tied else wishart), 0).sum()
