"""Finite mixtures of any family."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from jaxem.core import checks, constraints, tables, text
from jaxem.core.chunks import Cost, Rows
from jaxem.core.data import Dataset
from jaxem.core.leaves import overlay
from jaxem.core.model import Model, Params, Review
from jaxem.core.numerics import safe_log
from jaxem.core.priors import Dirichlet
from jaxem.core.products import weighted_sums
from jaxem.core.tilts import allowed, sum_out
from jaxem.families import Family, Gaussian
from jaxem.models import seeding

# A component with less than this share of one row is reported as empty.
EMPTY = 1e-3
SUMMARY_COLUMNS = 6


class MixtureParams(NamedTuple):
    """The weights, and the family's parameters with the component axis first."""

    weights: Float[Array, " k"]
    components: Any


class Mixture(Model):
    """p(x) = sum over z of weights[z] p(x | components[z]).

    Args:
        family: the density of a component, from `jaxem.families`.
        k: the number of components. One whose weight is fixed at zero takes no part.
        prior: for MAP estimates, one or a list of: a `Dirichlet` on the weights; the family's
            conjugate prior; any differentiable function from the parameters to a log-density.
    """

    family: Family
    weight_prior: Dirichlet | None
    other_priors: tuple[Callable[[MixtureParams], Array], ...] = eqx.field(static=True)

    strategies: ClassVar[tuple[str, ...]] = seeding.STRATEGIES
    takes_labels: ClassVar[bool] = True
    takes_tilt: ClassVar[bool] = True

    def __init__(self, family: Family, k: int, *, prior: Any = None) -> None:
        if not isinstance(family, Family):
            raise ValueError(f"family must be such as jaxem.families.Gaussian(), not {family!r}.")
        self.k = checks.whole_number("k", k)
        priors = [] if prior is None else prior if isinstance(prior, Sequence) else [prior]
        conjugate = [one for one in priors if not callable(one)]
        if len({type(one) for one in conjugate}) < len(conjugate):
            raise ValueError("prior has two conjugate priors of one kind; give at most one.")
        weight_prior = None
        for one in conjugate:
            if isinstance(one, Dirichlet):
                one.check(self.k)
                weight_prior = one
            else:
                family = family.with_prior(one)
        self.family, self.weight_prior = family, weight_prior
        self.other_priors = tuple(filter(callable, priors))
        self.fixed = None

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

    def _active(self, given: MixtureParams | None) -> Array:
        return jnp.ones(self.k, bool) if given is None else jnp.asarray(given.weights) != 0

    def log_prior(self, params: MixtureParams) -> Array | float:
        total = self.family.log_prior(params.components, self._active(self.fixed))
        if self.weight_prior is not None:
            total += self.weight_prior.log_density(params.weights)
        return total + sum(prior(self.to_data_units(params)) for prior in self.other_priors)

    @property
    def closed_form(self) -> bool:
        return not self.other_priors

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
        points, active = self.family.embed(rows.x), self._active(given)
        centers = None if given is None else self.family.locate(given.components)
        shares = seeding.partition(
            key, points, rows.weights, strategy, active, centers, rows.labels
        )
        if rows.labels is None and centers is None:
            shares = self.family.vary(jax.random.fold_in(key, 1), rows.x, shares)
        counts = shares.sum(axis=1) + active
        return MixtureParams(counts / counts.sum(), self.family.start(rows.x, shares))

    def around(self, params: MixtureParams, dtype: str) -> Self:
        return self.replace(family=self.family.around(params.components, dtype))

    def amplification(self, params: MixtureParams) -> Array | float:
        return self.family.amplification(params.components, params.weights > 0)

    def encode(self, x: PyTree) -> PyTree:
        return self.family.encode(x)

    def to_data_units(self, params: MixtureParams) -> MixtureParams:
        return params._replace(components=self.family.to_data_units(params.components))

    def to_working_units(self, params: MixtureParams) -> MixtureParams:
        return params._replace(components=self.family.to_working_units(params.components))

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

    def not_estimated(self) -> MixtureParams:
        held = self.fixed or self.blank()
        components = overlay(held.components, self.family.uninformed(held.components))

        # A masked component has nothing to estimate. Shared leaves do not grow with k.
        def mask(leaf: np.ndarray, wider: np.ndarray) -> np.ndarray:
            return leaf if leaf.shape == wider.shape else np.where(held.weights == 0, 0, leaf.T).T

        components = jax.tree.map(mask, components, self.family.blank(self.k + 1))
        return held._replace(components=components)

    def review(self, params: MixtureParams, data: Dataset) -> Review | None:
        fixed = self.fixed and self.fixed.components
        sizes = np.asarray(params.weights) * data.total_weight / data.row_weight
        review = self.family.review(params.components, sizes, fixed, data)
        return review and review._replace(widened=params._replace(components=review.widened))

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
        columns = self.family.columns(params.components, names[:SUMMARY_COLUMNS])
        rows = zip(range(self.k), params.weights, *columns.values(), strict=True)
        hidden = len(names) - SUMMARY_COLUMNS
        more = f"\n... and {text.counted(hidden, 'more column')}" * (hidden > 0)
        return text.table(["", "weight", *columns], rows) + more

    def extras(self) -> dict[str, Callable[[Any], Any]]:
        return self.family.extras()

    def ellipses(self, params: MixtureParams) -> tuple[np.ndarray, np.ndarray] | None:
        return self.family.ellipses(params.components)

    def decode(self, table: np.ndarray) -> Any:
        return self.family.decode(table)

    def for_scoring(self, params: MixtureParams) -> tuple[Self, MixtureParams]:
        family, components = self.family.for_scoring(params.components)
        return self.replace(family=family), params._replace(components=components)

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
