"""k-means as a model: each row belongs wholly to its nearest centre."""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from jaxem.core import checks, constraints, tables, text
from jaxem.core.chunks import Cost, Rows
from jaxem.core.data import Dataset
from jaxem.core.model import Model
from jaxem.core.numerics import namespace, safe_divide
from jaxem.core.units import SAMPLE_ROWS, Units, describe_columns
from jaxem.families.gaussian.gaps import Gappy, group_rows, zero_filled
from jaxem.models.kmeans import empty, nearest, starts

SUMMARY_COLUMNS = 6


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


def _values(x: Array | Gappy) -> Float[Array, "d n"]:
    return x.values if isinstance(x, Gappy) else x


class KMeans(Model):
    """k-means, which minimises the inertia: the sum of squared distances to the nearest centre.

    The objective is -inertia / 2, and a step of `EM()` is a step of Lloyd's algorithm. Distances
    leave out a row's missing cells.

    Args:
        k: the number of clusters.
    """

    width: int | None = eqx.field(static=True, repr=False)
    units: Units | None = eqx.field(repr=False)
    row_weight: Any = eqx.field(repr=False)
    anchors: Float[Array, "k d"] | None = eqx.field(repr=False)
    """The points about which each cluster's sums are taken, where that is not the origin."""
    scoring: bool = eqx.field(static=True, repr=False)

    strategies: ClassVar[tuple[str, ...]] = starts.STRATEGIES
    default_strategies: ClassVar[int | None] = 1
    takes_labels: ClassVar[bool] = True

    def __init__(self, k: int) -> None:
        self.k = checks.whole_number("k", k)
        self.width = self.units = self.anchors = self.fixed = None
        self.row_weight, self.scoring = 1.0, False

    def natural(self, params: KMeansParams) -> Natural:
        shift = params.centers if self.anchors is None else params.centers - self.anchors
        halves = shift**2 / 2
        return Natural(-halves.sum(axis=1), shift, jnp.full(self.k, -0.5, shift.dtype), halves)

    def _centers(self, eta: Natural) -> Float[Array, "k d"]:
        return eta.slope if self.anchors is None else eta.slope + self.anchors

    def assign(self, eta: Natural, rows: Rows) -> Int[Array, " n"]:
        """Each row's label if it has one, and else its nearest centre."""
        z = nearest.nearest(self._centers(eta), _values(rows.x), isinstance(rows.x, Gappy))
        return z if rows.labels is None else jnp.where(rows.labels < 0, z, rows.labels).astype(int)

    def log_joint(self, eta: Natural, x: Array | Gappy, z: Int[Array, " n"]) -> Float[Array, " n"]:
        """Minus half the squared distance from each row to the centre `z`."""
        r = _values(x).T if self.anchors is None else _values(x).T - self.anchors[z]
        r, total = r.astype(eta.slope.dtype), eta.offset[z]
        if isinstance(x, Gappy):
            r, total = zero_filled(r), total + (eta.gaps[z] * jnp.isnan(r)).sum(axis=1)
        return total + (eta.slope[z] * r).sum(axis=1) + eta.curvature[z] * (r**2).sum(axis=1)

    def log_partition(self, eta: Natural, rows: Rows) -> Float[Array, " n"]:
        if rows.responsibilities is not None:
            every = jnp.broadcast_to(jnp.arange(self.k)[:, None], rows.responsibilities.shape)
            scores = jax.lax.map(lambda z: self.log_joint(eta, rows.x, z), every)
            return (rows.responsibilities * scores).sum(axis=0)
        scores = self.log_joint(eta, rows.x, self.assign(eta, rows))
        return self.to_data_score(scores) if self.scoring else scores

    def m_step(self, stats: Natural, params: KMeansParams) -> KMeansParams:
        seen = stats.offset[:, None] - stats.gaps
        shift = safe_divide(stats.slope, seen)
        means = shift if self.anchors is None else shift + self.anchors
        means = jnp.where(seen > 0, means, params.centers)
        inertias = (stats.curvature - (shift * stats.slope).sum(axis=1)) / self.row_weight
        sizes = stats.offset / self.row_weight
        return KMeansParams(empty.reseed(means, sizes == 0, means, sizes, inertias))

    def constraints(self, params: KMeansParams) -> PyTree:
        return KMeansParams(constraints.Real(params.centers.shape[-2:]))  # type: ignore[arg-type]

    def start(
        self, key: PRNGKeyArray, rows: Rows, strategy: Array, given: KMeansParams | None
    ) -> KMeansParams:
        centers = jnp.full((self.k, len(rows.x)), jnp.nan) if given is None else given.centers
        return KMeansParams(starts.draw_centers(key, rows, strategy, centers))

    # Precision and units.

    def around(self, params: KMeansParams, dtype: str) -> Self:
        return self.replace(anchors=jax.lax.stop_gradient(params.centers))

    def amplification(self, params: KMeansParams) -> Array | float:
        return 1.0 if self.anchors is not None else 1 + (params.centers**2).sum(axis=1).max()

    def nat(self, value: Any, weight: Any) -> Any:
        """The pooled variance: in its units the objective is a Gaussian's log-likelihood."""
        xp = namespace(value)
        variance = -2 * value / weight / (self.width or 1)
        return xp.maximum(variance, xp.finfo(xp.asarray(variance).dtype).tiny ** 0.5)

    def encode(self, x: PyTree) -> PyTree:
        values = _values(x)
        values = values.astype(float) if self.units is None else self.units.encode(values)
        return x._replace(values=values) if isinstance(x, Gappy) else values

    def to_data_units(self, params: KMeansParams) -> KMeansParams:
        return params if self.units is None else KMeansParams(self.units.to_data(params.centers))

    def to_working_units(self, params: KMeansParams) -> KMeansParams:
        return params if self.units is None else KMeansParams(self.units.to_working(params.centers))

    def to_data_score(self, value: Any) -> Any:
        with np.errstate(over="ignore"):
            return (
                value if self.units is None else value * self.units.scale[0] * self.units.scale[0]
            )

    # The data.

    def read(self, data: Any) -> Dataset:
        table = tables.read_table(data)
        if self.width is not None:
            tables.check_width(table, self.width)
        return table

    def check(self, data: Dataset) -> None:
        for start, rows in data.scan():
            tables.check_finite(data, start, rows.x)

    def bind(self, data: Dataset) -> tuple[Self, Dataset]:
        data = tables.drop_empty_rows(data)
        tables.require_distinct_rows(data, self.k)
        centre, spread, *_ = describe_columns(data, data.sample(SAMPLE_ROWS))
        # One scale for all columns, as any other would change the distances.
        units = Units.near(centre, np.full(len(centre), spread.max() or 1.0))
        units.check_range(data)
        return self.replace(width=len(centre), units=units, row_weight=data.row_weight), data

    def blank(self) -> KMeansParams:
        return KMeansParams(np.full((self.k, self.width or 0), np.nan))  # type: ignore[arg-type]

    def split(self, x: PyTree) -> Iterator[tuple[Any, PyTree]]:
        return group_rows(x, correlated=False)

    def with_gaps(self, x: PyTree) -> Gappy:
        return Gappy(x, jnp.zeros((len(x), 0), jnp.int32))

    def cost(self, x: PyTree, anchored: bool) -> Cost:
        d = _values(x).shape[1]
        return Cost(shared=d, own=self.k + 4 * d * anchored, flops=2 * self.k * d)

    # Results.

    def extras(self) -> dict[str, Callable[[Any], Any]]:
        return {"inertia": self._inertia}

    def _inertia(self, fit: Any) -> float:
        return float(self.to_data_score(abs(2 * fit.restarts.outcomes.log_likelihood[fit.index])))

    def headline(self, fit: Any) -> str:
        return f"inertia {fit.inertia:.10g}"

    def describe(self, params: KMeansParams, names: list[str]) -> str:
        rows = ((j, *center[:SUMMARY_COLUMNS]) for j, center in enumerate(params.centers))
        hidden = len(names) - SUMMARY_COLUMNS
        more = f"\n... and {text.counted(hidden, 'more column')}" * (hidden > 0)
        return text.table(["", *names[:SUMMARY_COLUMNS]], rows) + more

    def for_scoring(self, params: KMeansParams) -> tuple[Self, KMeansParams]:
        return self.replace(anchors=params.centers, scoring=True), params

    def posterior(self, eta: Natural, rows: Rows) -> Float[Array, "k n"]:
        return jax.nn.one_hot(self.assign(eta, rows), self.k, axis=0)

    def impute(self, eta: Natural, rows: Rows, key: PRNGKeyArray | None) -> Float[Array, "d n"]:
        if key is not None:
            raise ValueError(f"{self.name} has no spread to draw from; leave the seed out.")
        centers = self.to_data_units(KMeansParams(self._centers(eta))).centers
        return centers[self.assign(eta, rows)].T
