"""The maths of x = mean + loadings z + noise, with z standard normal.

Everything is relative to an `Anchor`. With r = x - anchor's mean - anchor's loadings z, and with
`change` what the parameters add to that line, a cell's log-density is

    -(r - change . [1, z])^2 / (2 noise) - log(2 pi noise) / 2,

which is linear in 1, r^2, r [1, z] and [1, z][1, z]'. Near the anchor nothing cancels, however
small the noise is.
"""

from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxem.core import constraints, linalg
from jaxem.core.chunks import Rows
from jaxem.core.model import Model
from jaxem.core.numerics import safe_divide
from jaxem.families.gaussian import Gaussian
from jaxem.families.gaussian.density import LOG_2PI
from jaxem.families.gaussian.gaps import Gappy, with_ones, zero_filled
from jaxem.models.factors import integral

# A noise is driven no lower than this share of what the other columns leave unexplained. Stopping
# there forgoes under half this many nats a row, and the gradient is still well above rounding.
LEAST_SHARE = 1e-6


class FactorParams(NamedTuple):
    """The covariance is loadings loadings' + diag(noise). An isotropic noise is one number."""

    mean: Float[Array, " d"]
    loadings: Float[Array, "d k"]
    noise: Float[Array, "*d"]

    @property
    def line(self) -> Float[Array, "d 1+k"]:
        """The coefficients of [1, z]."""
        return jnp.column_stack([self.mean, self.loadings])


class Anchor(NamedTuple):
    """A line, and a basis z = T w in which a complete row's posterior covariance is about I."""

    line: Float[Array, "d 1+k"]
    basis: Float[Array, "1+k 1+k"]
    """Takes [1, w] to [1, z]."""


class Eta(NamedTuple):
    """The coefficients of the statistics, which come back in the same places."""

    seen: Float[Array, " d"]
    """Of 1, in the rows that have the column."""
    square: Float[Array, " d"]
    """Of r^2."""
    cross: Float[Array, "d 1+k"]
    """Of r [1, w]."""
    rows: Float[Array, "1+k 1+k"]
    """Of [1, w][1, w]', over all rows."""
    cells: Float[Array, "d 1+k 1+k"] | None
    """Of the same over the rows that have each column, unless all have."""


def orthonormaliser(gram: Float[Array, "k k"]) -> Float[Array, "k k"]:
    """An upper triangular T with T'(gram)T about I, even where `gram` is singular to rounding."""
    info = jnp.finfo(gram.dtype)
    ridge = 8 * len(gram) * info.eps * linalg.diagonal(gram) + info.tiny**0.5
    return linalg.cholesky(gram + jnp.diag(ridge))[1].T


def _anchor_at(params: FactorParams) -> Anchor:
    scaled, eye = params.loadings / jnp.sqrt(params.noise)[..., None], jnp.eye(params.line.shape[1])
    basis = eye.at[1:, 1:].set(orthonormaliser(eye[1:, 1:] + scaled.T @ scaled))
    return Anchor(params.line, basis)


def _noise_shares(params: FactorParams) -> Float[Array, " d"]:
    """Each column's noise, as a share of its variance given the other columns."""
    whitened = params.loadings @ _anchor_at(params).basis[1:, 1:]
    return jnp.maximum(1 - (whitened**2).sum(axis=1) / params.noise, constraints.KEEP * LEAST_SHARE)


class Noise(constraints.Positive):
    """Variances that no leap takes below `LEAST_SHARE`, as their gradient would be lost there."""

    near: Any = None

    def approach(self, safe: Array, far: Array) -> Array:
        least = self.near.noise * LEAST_SHARE / _noise_shares(self.near) if safe.ndim else 0.0
        least = jnp.maximum(super().approach(safe, 0 * safe), jnp.minimum(safe, least))
        return jnp.where(far < least, least, far)


class FactorDensity(Model):
    """The half of `FactorAnalysis` that runs on the device."""

    isotropic: bool = eqx.field(static=True)
    cells: Gaussian = eqx.field(repr=False)
    """The cells given the factors. It keeps their units, their floors and their gaps."""
    complete: bool = eqx.field(static=True, repr=False)
    """Whether no cell is missing, so that all columns regress on the same rows."""
    anchor: Anchor | None = eqx.field(repr=False)

    def _anchor(self, d: int) -> Anchor:
        return self.anchor or Anchor(jnp.zeros((d, 1 + self.k)), jnp.eye(1 + self.k))

    def around(self, params: FactorParams, dtype: str) -> Self:
        return self.replace(anchor=_anchor_at(jax.lax.stop_gradient(params)))

    def amplification(self, params: FactorParams) -> Array:
        ratios = (params.line**2).sum(axis=1) / params.noise
        # The anchor's basis does not suit a row that lacks a column with little noise.
        return (1 + (jnp.sqrt(ratios) if self.anchor and self.complete else ratios)).sum()

    def natural(self, params: FactorParams) -> Eta:
        anchor, noise = self._anchor(len(params.mean)), params.noise + 0 * params.mean
        change = (params.line - anchor.line) @ anchor.basis
        cross, prior = change / noise[:, None], -anchor.basis[1:].T @ anchor.basis[1:] / 2
        rows = prior - cross.T @ change / 2 if self.complete else prior
        cells = None if self.complete else -cross[:, :, None] * change[:, None] / 2
        return Eta(-(jnp.log(noise) + LOG_2PI) / 2, -0.5 / noise, cross, rows, cells)

    def _split(self, eta: Eta, x: Array | Gappy) -> tuple[Array, Array, Array]:
        """Cells less the anchor's mean, 1 where they are seen, and the anchor's loadings on w."""
        line, basis = self._anchor(len(eta.seen))
        if isinstance(x, Gappy):
            assert not self.complete, "this model was bound to rows without gaps"
            y, seen = zero_filled(x.values - line[:, :1]), ~jnp.isnan(x.values)
        else:
            y, seen = x - line[:, :1], jnp.ones((len(x), 1))
        y, seen, slopes = (a.astype(eta.seen.dtype) for a in (y, seen, line @ basis[:, 1:]))
        return y, seen, slopes

    def _peak(
        self, eta: Eta, y: Array, seen: Array, slopes: Array, push: Array | float = 0.0
    ) -> tuple[Float[Array, "1+k n"], Array, Array]:
        """[1, w] at each row's posterior mean, its precision's log-determinant, and its form."""

        def over_seen(per_column: Array) -> Array:
            return jnp.tensordot(per_column, seen, (0, 0))

        form = eta.rows[..., None] + (0 if eta.cells is None else over_seen(eta.cells))
        form = form + form.swapaxes(0, 1)
        weighted = eta.cross[:, 1:] - eta.square[:, None] * slopes
        if seen.shape[1] == 1:
            half = (slopes.T @ weighted)[..., None]
        else:
            half = over_seen(slopes[:, :, None] * weighted[:, None])
        pull = (weighted - eta.square[:, None] * slopes).T @ y + form[1:, 0] + push
        pull -= over_seen(slopes * eta.cross[:, :1])
        w, log_det = integral.solve(half + half.swapaxes(0, 1) - form[1:, 1:], pull)
        return with_ones(w), log_det, form

    def log_partition(self, eta: Eta, rows: Rows) -> Float[Array, " n"]:
        # A Gaussian integral is its integrand's peak times a volume.
        y, seen, slopes = self._split(eta, rows.x)
        w, log_det, form = self._peak(eta, y, seen, slopes)
        r = (y - slopes @ w[1:]) * seen
        linear = eta.cross.T @ r + integral.times(form, w) / 2
        peak = eta.seen @ seen + eta.square @ (r * r) + (w * linear).sum(axis=0)
        volume = jnp.log(linalg.diagonal(self._anchor(len(y)).basis)).sum().astype(w.dtype)
        return peak + volume - log_det / 2

    def log_base(self, rows: Rows) -> Array | float:
        return self.cells.log_base(rows.x)

    def encode(self, x: Any) -> Any:
        return self.cells.encode(x)

    def _pool(self, per_column: Array) -> Array:
        return per_column.sum() if self.isotropic else per_column

    def floor(self, dtype: Any = float) -> Any:
        """The least noise, which keeps the likelihood finite where the factors fit exactly."""
        if self.cells.frame is None:
            return float(np.finfo(dtype).tiny) ** 0.25
        return self.cells.frame.floor[0] if self.isotropic else self.cells.frame.floor

    def m_step(self, stats: Eta, params: FactorParams) -> FactorParams:
        """Each column's regression on [1, z], as a change to the anchor's line."""
        line, basis = self._anchor(len(stats.seen))
        gram = basis @ (stats.rows[None] if stats.cells is None else stats.cells) @ basis.T
        cross, free = stats.cross @ basis.T, jnp.ones((1, 1 + self.k), bool)
        if self.fixed is not None:
            free = jnp.isnan(self.fixed.line)
        if stats.cells is not None:
            free &= stats.seen[:, None] > 0

        def apply(matrices: Array, vectors: Array) -> Array:
            return integral.times(jnp.moveaxis(matrices, 0, -1), vectors.T).T

        change = jnp.where(free, 0, self.hold(params).line - line)
        system = jnp.where(free[:, :, None] & free[:, None], gram, jnp.eye(1 + self.k))
        change += apply(linalg.invert(system)[0], free * (cross - apply(gram, change)))
        squares = stats.square + (change * (apply(gram, change) - 2 * cross)).sum(axis=1)
        noise = safe_divide(self._pool(squares), self._pool(stats.seen), params.noise)
        line += change
        return FactorParams(line[:, 0], line[:, 1:], jnp.maximum(noise, self.floor(noise.dtype)))

    def shortcut(self, stats: Eta, params: FactorParams, plain: FactorParams) -> FactorParams:
        """EM crawls where a column all but reveals a factor, as the factors then follow it.

        So each noise's step is scaled up to the observed information. The factors' own mean and
        covariance are estimated and folded into the line, as in Liu, Rubin and Wu's PX-EM.
        """
        basis, shares = self._anchor(len(stats.seen)).basis, _noise_shares(params)
        moments = basis @ stats.rows @ basis.T / stats.rows[0, 0]
        line = plain.line @ linalg.cholesky(moments)[0]
        if self.fixed is not None:
            # Folding would move held entries, so those lines are scaled like the noise.
            free = jnp.isnan(self.fixed.line)
            scaled = params.line + (plain.line - params.line) / shares[:, None]
            line = jnp.where(free[:, 1:].all() & free.all(axis=0), line, scaled)
        information = shares.mean() if self.isotropic else shares**2
        noise = params.noise + (plain.noise - params.noise) / information
        noise = self.constraints(plain).noise.approach(plain.noise, noise)
        return FactorParams(line[:, 0], line[:, 1:], noise)

    def constraints(self, params: FactorParams) -> Any:
        mean, loadings, noise = params
        return FactorParams(
            constraints.Real(mean.shape, noise),  # type: ignore[arg-type]
            constraints.Real(loadings.shape, noise[..., None]),  # type: ignore[arg-type]
            Noise(noise.shape, self.floor(noise.dtype), params),  # type: ignore[arg-type]
        )

    def posterior(self, eta: Eta, rows: Rows) -> Float[Array, "k n"]:
        w = self._peak(eta, *self._split(eta, rows.x))[0]
        return self._anchor(len(eta.seen)).basis[1:] @ w

    def predict(self, eta: Eta, rows: Rows) -> Array:
        return self.posterior(eta, rows)

    def impute(self, eta: Eta, rows: Rows, key: PRNGKeyArray | None) -> Float[Array, "d n"]:
        assert self.cells.frame is not None
        y, seen, slopes = self._split(eta, rows.x)
        (line, basis), noise = self._anchor(len(y)), -0.5 / eta.square[:, None]
        line, push, errors = line @ basis + eta.cross * noise, jnp.zeros(()), jnp.zeros(())
        if key is not None:
            # Jittering the prior's mean and the seen cells turns the peak into a posterior draw.
            draws = jax.random.normal(key, (self.k + len(y), y.shape[1]))
            errors = draws[self.k :] * jnp.sqrt(noise)
            push = basis[1:, 1:].T @ draws[: self.k] + line[:, 1:].T @ (seen * errors / noise)
        cells = line @ self._peak(eta, y, seen, slopes, push)[0] + errors
        return self.cells.frame.units.to_data(cells.T).T
