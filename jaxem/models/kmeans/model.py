"""k-means as a model: each row belongs wholly to its nearest centre."""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from jaxem.core import checks, constraints, tables, text
from jaxem.core.chunks import Cost, RowMajor, Rows, n_rows, pad, round_up, rows_last
from jaxem.core.data import Dataset
from jaxem.core.model import MIN_SEED_ROWS, Model
from jaxem.core.numerics import between, namespace, safe_divide
from jaxem.core.samples import importance_sample
from jaxem.core.units import SAMPLE_ROWS, Units, describe_columns
from jaxem.families.gaussian.gaps import Gappy, group_rows, zero_filled
from jaxem.models.kmeans import empty, kernels, moves, starts

SUMMARY_COLUMNS = 6
MIN_SEED_SIZE = 4096
MOVE_ROWS_PER_CLUSTER = 128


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
    accelerates: ClassVar[bool] = False
    takes_batches: ClassVar[bool] = True
    takes_labels: ClassVar[bool] = True
    no_curvature: ClassVar[str] = (
        "Each row belongs wholly to one centre, so derivatives do not see a row change cluster."
    )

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

    def start(
        self, key: PRNGKeyArray, rows: Rows, strategy: Array, given: KMeansParams | None
    ) -> KMeansParams:
        centers = None if given is None else given.centers
        return KMeansParams(starts.draw_centers(key, rows, self.k, strategy, centers))

    @property
    def seed_size(self) -> int:
        return max(MIN_SEED_SIZE, super().seed_size)

    def seed_rows(self, data: Dataset) -> Rows:
        rows = self.subsample(data, self.seed_size)
        return rows_last(pad(rows, max(round_up(n_rows(rows)), MIN_SEED_ROWS)))

    def subsample(self, data: Dataset, size: int) -> Rows:
        assert self.units is not None
        return importance_sample(data, self.units, size)

    def moves(
        self, rng: np.random.Generator, data: Dataset, leaders: KMeansParams, count: int
    ) -> tuple[KMeansParams, np.ndarray]:
        assert self.units is not None
        rows = self.subsample(data, max(self.seed_size, MOVE_ROWS_PER_CLUSTER * self.k))
        points = np.nan_to_num(self.units.to_working(rows.x))
        held = None if self.fixed is None else ~np.isnan(self.fixed.centers).all(axis=1)
        best = np.asarray(leaders.centers)
        centers, parents = moves.breed(rng, points, rows.weights, best, held, count)
        return KMeansParams(centers), parents  # type: ignore[arg-type]

    # Precision and units.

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

    # The data.

    def read(self, data: Any) -> Dataset:
        return tables.read_columns(data, self.width)

    def check(self, data: Dataset) -> None:
        tables.check_all_finite(data)

    def bind(self, data: Dataset) -> tuple[Self, Dataset]:
        data = tables.drop_empty_rows(data)
        tables.require_distinct_rows(data, self.k)
        centre, spread, *_ = describe_columns(data, data.sample(SAMPLE_ROWS))
        # One scale for all columns, except a constant so large that it would then overflow.
        units = Units.near(centre, np.maximum(spread.max() or 1.0, np.abs(centre) / 1e300))
        units.check_range(data)
        return self.replace(width=len(centre), units=units, row_weight=data.row_weight), data

    def blank(self) -> KMeansParams:
        return KMeansParams(np.full((self.k, self.width or 0), np.nan))  # type: ignore[arg-type]

    def split(self, x: PyTree) -> Iterator[tuple[Any, PyTree]]:
        for index, group in group_rows(x, correlated=False):
            wide = not isinstance(group, Gappy) and x.shape[1] >= kernels.MIN_ROW_MAJOR
            yield index, RowMajor(group) if wide else group

    def with_gaps(self, x: PyTree) -> Gappy:
        return Gappy(x, jnp.zeros((len(x), 0), jnp.int32))

    def cost(self, x: PyTree, anchored: bool) -> Cost:
        d = jax.tree.leaves(x)[0].shape[1]
        own = (2 * self.k + 2 * d if anchored else self.k / 2) + 8
        return Cost(shared=d / 4, own=own, flops=2 * self.k * d)

    # Results.

    def data_notes(self, data: Dataset) -> list[str]:
        if data.labels is None or data.labels.min() < 0:
            return []
        return [
            f"Cluster {j} is empty, so its centre means nothing: no row has the label {j}, or -1."
            for j in np.setdiff1d(np.arange(self.k), data.labels)
        ]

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

    def predict(self, eta: Natural, rows: Rows) -> Int[Array, " n"]:
        return self.assign(eta, rows).astype(int)

    def posterior(self, eta: Natural, rows: Rows) -> Float[Array, "k n"]:
        return jax.nn.one_hot(self.assign(eta, rows), self.k, axis=0)

    def impute(self, eta: Natural, rows: Rows, key: PRNGKeyArray | None) -> Float[Array, "d n"]:
        if key is not None:
            raise ValueError(f"{self.name} has no spread to draw from; leave the seed out.")
        centers = self.to_data_units(KMeansParams(self._centers(eta))).centers
        return centers[self.assign(eta, rows)].T
