"""k-means: its density, with starts, data handling and reports."""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from jaxem.core import checks, tables, text
from jaxem.core.chunks import Cost, RowMajor, Rows, n_rows, pad, round_up, rows_last
from jaxem.core.data import Dataset
from jaxem.core.model import MIN_SEED_ROWS
from jaxem.core.samples import importance_sample
from jaxem.core.units import SAMPLE_ROWS, Units, describe_columns
from jaxem.families.gaussian.gaps import Gappy, group_rows
from jaxem.models.kmeans import kernels, moves, starts
from jaxem.models.kmeans.density import KMeansDensity, KMeansParams

MIN_SEED_SIZE = 4096
MOVE_ROWS_PER_CLUSTER = 128


class KMeans(KMeansDensity):
    """k-means, which minimises the inertia: the sum of squared distances to the nearest centre.

    The objective is -inertia / 2, and a step of `EM()` is a step of Lloyd's algorithm. Distances
    leave out a row's missing cells.

    Args:
        k: the number of clusters.
    """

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
        rows = ((j, *center[: text.COLUMNS]) for j, center in enumerate(params.centers))
        return text.table(["", *names[: text.COLUMNS]], rows) + text.more_columns(len(names))

    def for_scoring(self, params: KMeansParams) -> tuple[Self, KMeansParams]:
        return self.replace(anchors=params.centers, scoring=True), params
