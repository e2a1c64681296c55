"""The maths of k-means: each row belongs wholly to its nearest centre."""

from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from jaxem.core import constraints
from jaxem.core.chunks import RowMajor, Rows
from jaxem.core.model import Model
from jaxem.core.numerics import between, namespace, safe_divide
from jaxem.core.units import Units
from jaxem.families.gaussian.gaps import Gappy, zero_filled
from jaxem.models.kmeans import empty, kernels


class KMeansParams(NamedTuple):
    """The centre of each cluster."""

    centers: Float[Array, "k d"]


class Natural(NamedTuple):
    """-|r - c|^2 / 2 is linear in these, for a row r and centre c that are relative to an anchor.

    Their gradient is each cluster's weight, sum of r, sum of |r|^2 and weight of missing cells.
    """

    offset: Float[Array, " k"]
    slope: Float[Array, "k d"]
    curvature: Float[Array, " k"]
    gaps: Float[Array, "k d"]
    """Takes back what `offset` charges for a column, where its cell is missing."""


Chunk = Float[Array, "d n"] | RowMajor | Gappy


def _columns(x: Chunk) -> Float[Array, "d n"]:
    return x.values.T if isinstance(x, RowMajor) else x.values if isinstance(x, Gappy) else x


class KMeansDensity(Model):
    """The half of `KMeans` that runs on the device."""

    width: int | None = eqx.field(static=True, repr=False)
    units: Units | None = eqx.field(repr=False)
    row_weight: Any = eqx.field(repr=False)
    anchors: Float[Array, "k d"] | None = eqx.field(repr=False)
    """The points about which each cluster's sums are taken, where that is not the origin."""
    scoring: bool = eqx.field(static=True, repr=False)

    def natural(self, params: KMeansParams) -> Natural:
        shift = params.centers if self.anchors is None else params.centers - self.anchors
        halves = shift**2 / 2
        return Natural(-halves.sum(axis=1), shift, jnp.full(self.k, -0.5, shift.dtype), halves)

    def _centers(self, eta: Natural) -> Float[Array, "k d"]:
        return eta.slope if self.anchors is None else eta.slope + self.anchors

    def assign(self, eta: Natural, rows: Rows) -> Int[Array, " n"]:
        """Each row's label if it has one, and else its nearest centre; the first, in a tie."""
        if self.anchors is None:
            values, missing = self._residuals(eta, rows.x, None)
            scores = eta.slope @ values.T
            scores = scores if missing is None else scores + eta.gaps @ missing.T
            z = kernels.first_max(scores, eta.offset[:, None])
        else:
            z = kernels.nearest(self._centers(eta), _columns(rows.x))
        if rows.labels is None:
            return z
        return jnp.where(rows.labels < 0, z, rows.labels.astype(z.dtype))

    def _residuals(self, eta: Natural, x: Chunk, z: Array | None) -> tuple[Array, Array | None]:
        """`[n, d]`: rows less their anchors, with zero in missing cells, and which those are."""
        r = _columns(x).T if self.anchors is None else _columns(x).T - self.anchors[z]
        r = r.astype(eta.slope.dtype)
        return (zero_filled(r), jnp.isnan(r).astype(r.dtype)) if isinstance(x, Gappy) else (r, None)

    def log_joint(self, eta: Natural, x: Chunk, z: Int[Array, " n"]) -> Float[Array, " n"]:
        """Minus half the squared distance from each row to the centre `z`."""
        r, missing = self._residuals(eta, x, z)
        total = eta.offset[z] + (r * (eta.slope[z] + eta.curvature[z, None] * r)).sum(axis=1)
        return total if missing is None else total + (eta.gaps[z] * missing).sum(axis=1)

    def log_partition(self, eta: Natural, rows: Rows) -> Float[Array, " n"]:
        if rows.responsibilities is not None:
            every = jnp.broadcast_to(jnp.arange(self.k)[:, None], rows.responsibilities.shape)
            scores = jax.lax.map(lambda z: self.log_joint(eta, rows.x, z), every)
            return (rows.responsibilities * scores).sum(axis=0)
        scores = self.log_joint(eta, rows.x, self.assign(eta, rows))
        return self.to_data_score(scores) if self.scoring else scores

    def statistics(self, eta: Natural, rows: Rows, totals: Natural) -> tuple[Array, Natural]:
        if rows.responsibilities is not None:
            return super().statistics(eta, rows, totals)
        z = self.assign(eta, rows)
        r, missing = self._residuals(eta, rows.x, z)
        w = rows.weights.astype(r.dtype)[:, None]
        squares = w * (r**2).sum(axis=1, keepdims=True)
        tables = [w * r, jnp.hstack([w, squares])] + ([] if missing is None else [w * missing])
        sums, scalars, *gaps = kernels.tally(self.k, z, tables)
        # The squares are nearly all of an anchored value, and a scatter adds them less accurately.
        value = jnp.vdot(scalars[:, 0], eta.offset) + jnp.vdot(sums, eta.slope) - squares.sum() / 2
        if gaps:
            value += jnp.vdot(gaps[0], eta.gaps)
        return value, Natural(
            offset=totals.offset + scalars[:, 0],
            slope=totals.slope + sums,
            curvature=totals.curvature + scalars[:, 1],
            gaps=totals.gaps + gaps[0] if gaps else totals.gaps,
        )

    def m_step(self, stats: Natural, params: KMeansParams) -> KMeansParams:
        seen = stats.offset[:, None] - stats.gaps
        shift = safe_divide(stats.slope, seen)
        means = shift if self.anchors is None else shift + self.anchors
        means = jnp.where(seen > 0, means, params.centers)
        inertias = (stats.curvature - (shift * stats.slope).sum(axis=1)) / self.row_weight
        return KMeansParams(empty.reseed(means, stats.offset / self.row_weight, inertias))

    def constraints(self, params: KMeansParams) -> PyTree:
        return KMeansParams(constraints.Real(params.centers.shape[-2:]))  # type: ignore[arg-type]

    def around(self, params: KMeansParams, dtype: str) -> Self:
        return self.replace(anchors=jax.lax.stop_gradient(params.centers))

    def recentre(self, stats: Natural, source: Self) -> Natural:
        assert self.anchors is not None
        shift = (0 if source.anchors is None else source.anchors) - self.anchors
        sums = stats.slope + (stats.offset[:, None] - stats.gaps) * shift
        squares = stats.curvature + (shift * (stats.slope + sums)).sum(axis=1)
        return stats._replace(slope=sums, curvature=squares)

    def sizes(self, stats: Natural) -> Float[Array, " k"]:
        return stats.offset

    def toward(
        self, old: KMeansParams, new: KMeansParams, trust: Array, least: Array
    ) -> KMeansParams:
        return KMeansParams(between(old.centers, new.centers, trust))

    def amplification(self, params: KMeansParams) -> Array | float:
        return 1.0 if self.anchors is not None else 1 + (params.centers**2).sum(axis=1).max()

    def nat(self, value: Any, weight: Any) -> Any:
        """The pooled variance: in its units the objective is a Gaussian's log-likelihood."""
        xp = namespace(value)
        variance = -2 * value / weight / (self.width or 1)
        return xp.maximum(variance, xp.finfo(xp.asarray(variance).dtype).tiny)

    def encode(self, x: Chunk) -> Chunk:
        z = _columns(x).astype(float) if self.units is None else self.units.encode(_columns(x))
        return x._replace(values=z) if isinstance(x, Gappy) else z

    def to_data_units(self, params: KMeansParams) -> KMeansParams:
        return params if self.units is None else KMeansParams(self.units.to_data(params.centers))

    def to_working_units(self, params: KMeansParams) -> KMeansParams:
        return params if self.units is None else KMeansParams(self.units.to_working(params.centers))

    def to_data_score(self, value: Any) -> Any:
        scale = 1.0 if self.units is None else self.units.scale.min()
        with np.errstate(over="ignore"):
            return value * scale * scale

    def predict(self, eta: Natural, rows: Rows) -> Int[Array, " n"]:
        return self.assign(eta, rows).astype(int)

    def posterior(self, eta: Natural, rows: Rows) -> Float[Array, "k n"]:
        return jax.nn.one_hot(self.assign(eta, rows), self.k, axis=0)

    def impute(self, eta: Natural, rows: Rows, key: PRNGKeyArray | None) -> Float[Array, "d n"]:
        if key is not None:
            raise ValueError(f"{self.name} has no spread to draw from; leave the seed out.")
        centers = self.to_data_units(KMeansParams(self._centers(eta))).centers
        return centers[self.assign(eta, rows)].T
