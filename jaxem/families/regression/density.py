"""A regression's maths: natural parameters, the log-density and the M step."""

from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from jaxtyping import Array, Float

from jaxem.core import constraints, linalg
from jaxem.core.numerics import safe_divide
from jaxem.core.priors import NormalInverseGamma
from jaxem.families.family import Family
from jaxem.families.gaussian.density import LOG_2PI
from jaxem.families.gaussian.frame import Frame
from jaxem.families.gaussian.gaps import with_ones, zero_filled
from jaxem.families.gaussian.layouts import Dense
from jaxem.families.regression import design as designs
from jaxem.families.regression.design import Design

DENSE = Dense()
# Sums of squares are trusted to this many roundoffs.
NOISE = 32


class RegressionParams(NamedTuple):
    """Coefficients with any intercept first, and residual variances: `[k]`, or one if tied."""

    coefficients: Float[Array, "k q"]
    variances: Float[Array, "..."]


def least_squares(squares: Float[Array, "k m m"], old: Array, free: Array, noise: float) -> tuple:
    """Least squares on the sums of squares of [terms, y], as a step in the `free` coefficients.

    A ridge the size of rounding leaves as it was whatever the rows do not determine. Also returns
    the inverse of the ridged Gram matrix.
    """
    squares = safe_divide(squares, squares[:, :1, :1])
    gram, both = squares[:, :-1, :-1], DENSE.outer(free, free)
    ridge = jnp.where(free, noise * DENSE.diagonal(gram) + noise**2, 1)
    inverse = linalg.invert(gram * both + DENSE.from_diagonal(ridge))[0] * both
    return DENSE.times(inverse, squares[:, :-1, -1] - DENSE.times(gram, old)), inverse


class RegressionDensity(Family):
    """The half of `Regression` that runs on the device.

    The log-density is a quadratic form in [1, x, y], so the statistics are a Gaussian's. With an
    `anchor`, y is replaced by its residual from those coefficients, so that nothing cancels.
    """

    intercept: bool = eqx.field(static=True, default=True, kw_only=True)
    tied: bool = eqx.field(static=True, default=False, kw_only=True)
    prior: NormalInverseGamma | None = None
    design: Design | None = eqx.field(default=None, kw_only=True, repr=False)
    response: str | None = eqx.field(static=True, default=None, kw_only=True, repr=False)
    anchor: Float[Array, "k 1+p"] | None = eqx.field(default=None, kw_only=True, repr=False)
    stats_dtype: str | None = eqx.field(static=True, default=None, kw_only=True, repr=False)

    @property
    def frame(self) -> Frame | None:
        """The units of [x, y], once bound."""
        return None if self.design is None else self.design.frame

    def _design(self, params: RegressionParams) -> Design:
        p = params.coefficients.shape[-1] - self.intercept
        return self.design or Design.plain(p, self.intercept)

    def _offsets(self, centred: Array) -> Array:
        return centred if self.anchor is None else centred - self.anchor

    def _pool(self, per_component: Array) -> Array:
        return per_component.sum() if self.tied else per_component

    def features(self, x: Float[Array, "1+p n"]) -> Float[Array, "f n"]:
        squares = DENSE.features(zero_filled(x)) * ~jnp.isnan(x[-1])
        return with_ones(squares)

    def natural(self, params: RegressionParams) -> Float[Array, "k f"]:
        b = self._offsets(self._design(params).centred(params.coefficients))
        variances = jnp.broadcast_to(params.variances, len(b))
        # The residual over its standard deviation is w . [1, x, y].
        w = jnp.hstack([-b, jnp.ones_like(b[:, :1])]) / jnp.sqrt(variances)[:, None]
        constant = -(w[:, 0] ** 2 + jnp.log(variances) + LOG_2PI) / 2
        precision = DENSE.outer(w[:, 1:], w[:, 1:])
        form = DENSE.pack(constant, -w[:, :1] * w[:, 1:], precision, self.anchor is not None)
        return jnp.hstack([jnp.zeros_like(form[:, :1]), form])

    def log_density(self, eta: Float[Array, "k f"], x: Array) -> Float[Array, "k n"]:
        if self.anchor is None:
            return eta @ self.features(x.astype(eta.dtype))
        residuals = zero_filled(x[-1]) - self.anchor @ with_ones(x[:-1])
        seen = jnp.broadcast_to(x, (len(eta), *x.shape)).at[:, -1].set(residuals).astype(eta.dtype)
        return eta[:, :1] + DENSE.residual_density(eta[:, 1:], seen) * ~jnp.isnan(x[-1])

    def shared_features(self, x: Array, dtype: Any) -> Array | None:
        return self.features(x.astype(dtype)) if self.anchor is None else None

    def m_step(self, stats: Float[Array, "k f"]) -> RegressionParams:
        k, size = len(stats), DENSE.square(stats[:, 1:], self.anchor is not None).shape[1] - 2
        zeros = jnp.zeros((k, size + self.intercept))
        return self.update(stats, RegressionParams(zeros, self._pool(jnp.ones(k))), None)

    def update(
        self, stats: Array, params: RegressionParams, fixed: RegressionParams | None
    ) -> RegressionParams:
        design, size = self._design(params), params.coefficients.shape[1]
        squares = DENSE.square(stats[:, 1:], self.anchor is not None)
        squares, rows = (squares + squares.mT) / 2, squares[:, 0, 0]
        filled, scale, pseudo_rows = rows > 0, 0.0, 0.0
        if self.prior is not None:
            mean, precision, scale = design.hyper(self.prior, size)
            mean = jnp.broadcast_to(self._offsets(mean), (len(rows), len(mean)))
            # The prior acts as rows whose y lies exactly on its mean.
            terms = jnp.concatenate([DENSE.from_diagonal(jnp.ones_like(mean)), mean[..., None]], 2)
            squares += filled[:, None, None] * (terms.mT @ precision @ terms)
            rows, pseudo_rows = rows + filled * design.live.sum(), self.prior.dof + 2

        noise = NOISE * float(jnp.finfo(self.stats_dtype or stats.dtype).eps)
        old = self._offsets(design.centred(params.coefficients))
        held = jnp.zeros(old.shape, bool)
        if fixed is not None:
            held = design.padded(~jnp.isnan(fixed.coefficients))
        step, inverse = least_squares(squares, old, design.live & ~held.at[:, 0].set(False), noise)
        # A held intercept is one linear equation in the centred coefficients.
        normal = held[:, :1] * (jnp.eye(old.shape[1])[0] - design.centre[:-1])
        pull = DENSE.times(inverse, normal)
        step -= pull * safe_divide((normal * step).sum(1), (normal * pull).sum(1))[:, None]

        w = jnp.hstack([-old - step, jnp.ones_like(old[:, :1])])
        divisor = self._pool(rows) + pseudo_rows
        variances = self._pool((w * DENSE.times(squares, w)).sum(axis=1)) + scale
        rounding = noise * self._pool((w**2 * DENSE.diagonal(squares)).sum(axis=1))
        variances = safe_divide(jnp.maximum(variances, rounding), divisor)
        variances = jnp.maximum(variances, self._floor(variances.dtype))
        step = step.at[:, 0].add(-step @ design.centre[:-1])
        return RegressionParams(
            params.coefficients + step[:, -size:],
            jnp.where(divisor > pseudo_rows, variances, params.variances),
        )

    def _floor(self, dtype: Any) -> Any:
        return float(np.finfo(dtype).tiny) ** 0.5 if self.frame is None else self.frame.floor[-1]

    def log_prior(self, params: RegressionParams, active: Array) -> Array | float:
        if self.prior is None:
            return 0.0
        design, half = self._design(params), self.prior.dof / 2
        mean, precision, scale = design.hyper(self.prior, params.coefficients.shape[1])
        live, offset = design.live, design.centred(params.coefficients) - mean
        log_det = linalg.invert(precision * (live[:, None] * live) + jnp.diag(1.0 - live))[1]
        log_det += 2 * (live * jnp.log(design.scale[:-1])).sum()
        log_variances = jnp.log(params.variances) + 2 * jnp.log(design.scale[-1])
        distance = (offset * (offset @ precision)).sum(axis=1) / params.variances
        normal = (log_det - live.sum() * (log_variances + LOG_2PI) - distance) / 2
        rate = scale / 2 / params.variances
        gamma = half * jnp.log(rate) - rate - gammaln(half) - log_variances
        return jnp.where(active, normal + gamma / (active.sum() if self.tied else 1), 0).sum()

    def constraints(self, params: RegressionParams) -> Any:
        b, variances = params
        return RegressionParams(
            designs.Coefficients(b.shape, self._design(params), variances[..., None] ** 0.5),  # type: ignore[arg-type]
            constraints.Positive(variances.shape, self._floor(variances.dtype)),  # type: ignore[arg-type]
        )

    def around(self, params: RegressionParams, dtype: str) -> Self:
        anchor = self._design(params).centred(params.coefficients)
        return self.replace(anchor=jax.lax.stop_gradient(anchor), stats_dtype=dtype)

    def recentre(self, stats: Array, source: Self) -> Array:
        assert self.anchor is not None
        squares = DENSE.square(stats[:, 1:], source.anchor is not None)
        shift = -source._offsets(self.anchor)
        # The new residual is the old one plus `shift` times the terms.
        move = DENSE.from_diagonal(jnp.ones(squares.shape[:2])).at[:, -1, :-1].set(shift)
        return jnp.hstack([stats[:, :1], (move @ squares @ move.mT).reshape(len(stats), -1)])

    def for_stream(self) -> Self:
        assert self.design is not None
        if not (live := self.design.live[1:]).all():
            raise ValueError(
                f"In the first rows, column {live.argmin()} of x is constant or a linear function "
                "of earlier ones, so its coefficient would never be learned; begin with a batch "
                "in which it is not, or drop it."
            )
        return self

    def amplification(self, params: RegressionParams, active: Array) -> Array:
        design = self._design(params)
        ratios = 1 + design.centred(params.coefficients) ** 2 @ design.extent / params.variances
        return jnp.where(active, ratios if self.anchor is None else jnp.sqrt(ratios), 1).max()

    def encode(self, x: Array) -> Array:
        return x.astype(float) if self.frame is None else self.frame.encode(x)

    def log_base(self, x: Array) -> Array | float:
        return 0.0 if self.design is None else -jnp.log(self.design.scale[-1]) * ~jnp.isnan(x[-1])

    def to_data_units(self, params: RegressionParams) -> RegressionParams:
        design, (b, variances) = self._design(params), params
        unit = design.scale[-1]
        return RegressionParams(b * design.units(b.shape[-1]), variances * unit * unit)

    def to_working_units(self, params: RegressionParams) -> RegressionParams:
        design, (b, variances) = self._design(params), params
        unit = design.scale[-1]
        return RegressionParams(b / design.units(b.shape[-1]), variances / unit / unit)
