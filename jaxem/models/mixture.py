"""Finite mixtures of any family."""

from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from jaxem.core import constraints, tables
from jaxem.core.chunks import Cost, Rows
from jaxem.core.data import Dataset
from jaxem.core.model import Params, Review
from jaxem.core.numerics import between, safe_log
from jaxem.core.products import weighted_sums
from jaxem.core.repeats import merge_repeats
from jaxem.core.samples import table_sample
from jaxem.core.tilts import allowed, sum_out
from jaxem.families import Family, Gaussian
from jaxem.models import moves, seeding
from jaxem.models.components import EMPTY, ComponentModel


class MixtureParams(NamedTuple):
    """The weights, and the family's parameters with the component axis first."""

    weights: Float[Array, " k"]
    components: Any


class Mixture(ComponentModel):
    """p(x) = sum over z of weights[z] p(x | components[z]).

    Args:
        family: the density of a component, from `jaxem.families`.
        k: the number of components. One whose weight is fixed at zero takes no part.
        prior: for MAP estimates, one or a list of: a `Dirichlet` on the weights; the family's
            conjugate prior; any differentiable function from the parameters to a log-density.
    """

    strategies: ClassVar[tuple[str, ...]] = seeding.STRATEGIES
    takes_batches: ClassVar[bool] = True
    takes_labels: ClassVar[bool] = True
    takes_tilt: ClassVar[bool] = True

    def __init__(self, family: Family, k: int, *, prior: Any = None) -> None:
        super().__init__(family, k, prior=prior)
        if self.weight_prior is not None:
            self.weight_prior.check(self.k)

    def natural(self, params: MixtureParams) -> Float[Array, "k f"]:
        return self.family.natural(params.components).at[:, 0].add(safe_log(params.weights))

    def log_joint(self, eta: Float[Array, "k f"], rows: Rows) -> Float[Array, "k n"]:
        """log p(x, z) less `log_base`, for the classes that a row's label allows."""
        return allowed(self.family.log_density(eta, rows.x), rows)

    def log_partition(self, eta: Float[Array, "k f"], rows: Rows) -> Float[Array, " n"]:
        return sum_out(self.log_joint(eta, rows), rows)

    def statistics(self, eta: Array, rows: Rows, totals: Array) -> tuple[Array, Array]:
        features = self.family.shared_features(rows.x, eta.dtype)
        if features is None:
            return super().statistics(eta, rows, totals)
        value, shares = jax.value_and_grad(
            lambda logits: (sum_out(allowed(logits, rows), rows) * rows.weights).sum()
        )(eta @ features)
        return value, totals + weighted_sums(shares, features)

    def log_base(self, rows: Rows) -> Array | float:
        return self.family.log_base(rows.x)

    def active(self, params: MixtureParams | None) -> Any:
        return jnp.ones(self.k, bool) if params is None else params.weights != 0

    def log_prior(self, params: MixtureParams) -> Array | float:
        own = 0.0 if self.weight_prior is None else self.weight_prior.log_density(params.weights)
        return super().log_prior(params) + own

    def m_step(self, stats: Float[Array, "k f"], params: MixtureParams) -> MixtureParams:
        counts = stats[:, 0]
        if self.weight_prior is not None:
            counts += (self.weight_prior.concentration - 1) * (params.weights > 0)
        fixed = self.fixed and self.fixed.components
        return MixtureParams(
            counts / counts.sum(), self.family.update(stats, params.components, fixed)
        )

    def constraints(self, params: MixtureParams) -> PyTree:
        components = self.family.constraints(params.components)
        return MixtureParams(constraints.Simplex(self.k), components)  # type: ignore[arg-type]

    def start(
        self, key: PRNGKeyArray, rows: Rows, strategy: Array, given: MixtureParams | None
    ) -> MixtureParams:
        points, active = self.family.embed(rows.x), self.active(given)
        centers = None if given is None else self.family.locate(given.components)
        shares = seeding.partition(
            key, points, rows.weights, strategy, active, centers, rows.labels
        )
        if rows.labels is None and centers is None:
            shares = self.family.vary(jax.random.fold_in(key, 1), rows.x, shares)
        return self._from_shares(rows, shares, active)

    def _from_shares(self, rows: Rows, shares: Float[Array, "k n"], active: Array) -> MixtureParams:
        counts = shares.sum(axis=1) + active
        return MixtureParams(counts / counts.sum(), self.family.start(rows.x, shares))

    def condense(self, data: Dataset) -> Dataset:
        return merge_repeats(data) if self.family.repeats else data

    def subsample(self, data: Dataset, size: int) -> Rows:
        return table_sample(data, size)

    def moves(
        self, rng: np.random.Generator, data: Dataset, leaders: MixtureParams, count: int
    ) -> tuple[MixtureParams, np.ndarray]:
        return moves.split_and_merge(self, rng, data, leaders, count)

    def move(self, key: PRNGKeyArray, rows: Rows, parent: MixtureParams) -> MixtureParams:
        """A start like `parent`, but for one component, which is put somewhere else."""
        points, active = self.family.embed(rows.x), self.active(self.fixed)
        logits = allowed(moves.rough_density(self.family, self.natural(parent), rows.x), rows)
        return self._from_shares(rows, moves.relocate(key, points, rows, logits, active), active)

    def for_stream(self) -> Self:
        return self.replace(family=self.family.for_stream())

    def recentre(self, stats: Array, source: Self) -> Array:
        return self.family.recentre(stats, source.family)

    def sizes(self, stats: Array) -> Float[Array, " k"]:
        return stats[:, 0]

    def toward(
        self, old: MixtureParams, new: MixtureParams, trust: Array, least: Array
    ) -> MixtureParams:
        def move(a: Array, b: Array, wider: np.ndarray) -> Array:
            return between(a, b, trust.max() if a.shape == wider.shape else trust)

        weights = between(old.weights, new.weights, jnp.maximum(trust, least))
        moved = jax.tree.map(move, old.components, new.components, self.family.blank(self.k + 1))
        return self.hold(MixtureParams(weights / weights.sum(), moved))

    def read(self, data: Any) -> Dataset:
        return self.family.read(data)

    def check(self, data: Dataset) -> None:
        self.family.check(data)

    def bind(self, data: Dataset) -> tuple[Self, Dataset]:
        family, data = self.family.bind(data, self.k)
        tables.require_distinct_rows(data, self.k)
        return self.replace(family=family), data

    def blank(self) -> Params:
        return MixtureParams(np.full(self.k, np.nan), self.family.blank(self.k))  # type: ignore[arg-type]

    def split(self, x: PyTree) -> Iterator[tuple[Any, PyTree]]:
        return self.family.split(x)

    def with_gaps(self, x: PyTree) -> PyTree | None:
        return self.family.with_gaps(x)

    def cost(self, x: PyTree, anchored: bool) -> Cost:
        return self.family.cost(x, self.k, anchored)

    @property
    def name(self) -> str:
        return f"Mixture({self.family.name}, {self.k})"

    def review(self, params: MixtureParams, data: Dataset) -> Review | None:
        sizes = np.asarray(params.weights) * data.total_weight / data.row_weight
        return self.review_components(params, sizes, data)

    def data_notes(self, data: Dataset) -> list[str]:
        return self.family.data_notes(data)

    def notes(self, params: MixtureParams, n: float) -> list[str]:
        free = np.isnan((self.fixed or self.blank()).weights)
        empty = np.flatnonzero(free & (params.weights * n < EMPTY))
        return [
            f"Component {j} is empty: no row belongs to it, so its parameters mean nothing."
            for j in empty
        ]

    def describe(self, params: MixtureParams, names: list[str]) -> str:
        return self.describe_components(params, names, weight=params.weights)

    def posterior(self, eta: Array, rows: Rows) -> Float[Array, "k n"]:
        return jax.nn.softmax(self.log_joint(eta, rows), axis=0)

    def impute(self, eta: Array, rows: Rows, key: PRNGKeyArray | None) -> Float[Array, "d n"]:
        if key is None:
            return self.family.impute(eta, rows.x, self.posterior(eta, rows), None)
        class_key, cell_key = jax.random.split(key)
        z = jax.random.categorical(class_key, self.log_joint(eta, rows), axis=0)
        return self.family.impute(eta, rows.x, jax.nn.one_hot(z, self.k, axis=0), cell_key)

    def sample(
        self, rng: np.random.Generator, params: MixtureParams, n: int
    ) -> tuple[Any, np.ndarray]:
        z = rng.choice(self.k, n, p=np.asarray(params.weights / params.weights.sum()))
        return self.family.sample(rng, params.components, z), z


class GaussianMixture(Mixture):
    """`Mixture(families.Gaussian(covariance), k, prior=prior)`."""

    def __init__(self, k: int, covariance: str = "full", *, prior: Any = None) -> None:
        super().__init__(Gaussian(covariance), k, prior=prior)

    @property
    def name(self) -> str:
        return self.family.name.replace("Gaussian(", f"GaussianMixture({self.k}, ")
