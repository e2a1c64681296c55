"""The protocol between a model and the engine."""

import abc
import copy
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from jaxem.core import constraints
from jaxem.core.chunks import Cost, Rows, n_rows, pad, round_up, rows_last
from jaxem.core.data import Dataset
from jaxem.core.numerics import between, exact_products

Params: TypeAlias = PyTree

# Starts are drawn from a sample of at least this many rows, and of this many per component.
SEED_ROWS = 2048
SEED_ROWS_PER_COMPONENT = 8
# Every table up to this size shares one compiled program for its starts.
MIN_SEED_ROWS = 512


def _bare(kind: type) -> Any:
    return object.__new__(kind)


class Module(eqx.Module):
    """An immutable tree of settings."""

    # Equinox makes each bound method a tree of its own, which costs 50 microseconds a call.
    __getattribute__ = object.__getattribute__

    def __reduce__(self) -> tuple:
        """Equinox keeps for ever a module that is made without `__init__`, as a copy would be."""
        return _bare, (type(self),), self.__dict__

    def replace(self, **fields: Any) -> Self:
        """A copy with other values of some fields."""
        changed = copy.copy(self)
        for name, value in fields.items():
            object.__setattr__(changed, name, value)
        return changed


class Review(NamedTuple):
    """What a model makes of fitted parameters, which have a leading restart axis."""

    widened: Params
    """The parameters less whatever was gained by collapsing. Restarts are ranked by these."""
    causes: np.ndarray
    """`[restarts, k]`: why each component counts as collapsed, or an empty string."""


class Model(Module):
    """A latent-variable model, given as `natural` and `log_partition`.

    log p(x, z) is linear in `eta = natural(params)`, and `log_partition` sums z out. Its gradient
    is then the expected statistics, so the E step and the ELBO are the engine's, not the model's.

    `fit` first calls `bind`, and works with the model that it returns, whose parameters may be in
    standardised units. The pure functions use the model as it is.
    """

    k: int = eqx.field(static=True)
    fixed: Params = eqx.field(default=None, kw_only=True, repr=False)
    """Values to hold, shaped like the parameters, with NaN wherever a value is free."""

    strategies: ClassVar[tuple[str, ...]] = ("random",)
    """The names of the ways to start. Restart i takes strategy i modulo their number."""
    default_strategies: ClassVar[int | None] = None
    """How many of the first strategies are used unless `init` names one; all if None."""
    batch_starts: ClassVar[bool] = True
    """Whether `start` gains from being vmapped."""
    wide_vectors: ClassVar[bool] = True
    """Whether a pass gains from 512-bit vectors, as loops over rows do and short loops do not."""
    accelerates: ClassVar[bool] = True
    """Whether `Accelerated()` suits it, and so is the default."""
    takes_batches: ClassVar[bool] = False
    """Whether `OnlineEM` can fit it, which needs the methods under "Minibatches" to be right."""
    takes_labels: ClassVar[bool] = False
    """Whether `log_partition` honours `rows.labels` and `rows.responsibilities`."""
    any_rows: ClassVar[bool] = False
    """Whether rows are any pytree of arrays, in which a NaN need not mean a missing cell."""
    takes_tilt: ClassVar[bool] = False
    """Whether `log_partition` honours `rows.tilt`, which annealed, stochastic and hard EM need."""
    linear: ClassVar[bool] = True
    """Whether log p(x, z) is linear in eta. If not, eta is an `Expansion`, from core/newton.py."""
    default_dtype: ClassVar[str | None] = None
    """The dtype of every pass, where `amplification` cannot tell when float32 is safe."""

    # The maths. It is traced for one restart and one chunk, with rows on the last axis.

    @abc.abstractmethod
    def natural(self, params: Params) -> PyTree:
        """The parameters in which log p(x, z) is linear."""

    @abc.abstractmethod
    def log_partition(self, eta: PyTree, rows: Rows) -> Float[Array, " n"]:
        """log p(x) of each row, less `log_base`, computed in the dtype of `eta`."""

    def log_base(self, rows: Rows) -> Array | float:
        """The part of each row's log-density that no parameter touches."""
        return 0.0

    def observations(self, rows: Rows) -> Array | float:
        """How many observations each row holds, as the data's `total_weight` counts them."""
        return 1.0

    def log_prior(self, params: Params) -> Array | float:
        """What the objective adds to the log-likelihood."""
        return 0.0

    @property
    def closed_form(self) -> bool:
        """Whether `m_step` maximises the bound."""
        return type(self).m_step is not Model.m_step

    def m_step(self, stats: PyTree, params: Params) -> Params:
        """The parameters that maximise <stats, natural> + log_prior. `params` are the last ones."""
        raise NotImplementedError(f"{self.name} has no closed-form M step; use GradientEM().")

    def shortcut(self, stats: PyTree, params: Params, plain: Params) -> Params | None:
        """A better guess at Newton's step than the M step's `plain`, which `Accelerated` tries."""
        return None

    def for_gradient_steps(self) -> Self:
        """The model as `GradientEM` uses it, where that needs other statistics than `m_step`."""
        return self

    @abc.abstractmethod
    def constraints(self, params: Params) -> PyTree:
        """A tree of constraints like `params`, whose coordinates may be scaled to suit them."""

    @abc.abstractmethod
    def start(self, key: PRNGKeyArray, rows: Rows, strategy: Array, given: Params) -> Params:
        """Parameters to start from, that suit the values in `given` (None, or like `fixed`)."""

    def prepare(self, eta: PyTree) -> PyTree:
        """What `statistics` is given in place of eta. It is made once for many chunks."""
        return eta

    def open_tally(self, prepared: PyTree, totals: PyTree) -> PyTree:
        """What `statistics` adds to in place of `totals`, over the chunks of one block."""
        return totals

    def close_tally(self, prepared: PyTree, tally: PyTree) -> PyTree:
        """The totals again, after the block."""
        return tally

    def statistics(self, eta: PyTree, rows: Rows, totals: PyTree) -> tuple[Array, PyTree]:
        """One chunk's weighted `log_partition`, and `totals` plus its gradient.

        This is the E step. Override it only to reach the same numbers by a faster layout.
        """
        value, stats = jax.value_and_grad(
            lambda eta: (self.log_partition(eta, rows) * rows.weights).sum()
        )(eta)
        return value, jax.tree.map(jnp.add, totals, stats)

    def hold(self, params: Params, fixed: Params = None) -> Params:
        """`params` with the fixed values put in."""
        fixed = self.fixed if fixed is None else fixed
        if fixed is None:
            return params
        return constraints.each(lambda c, *v: c.hold(*v), self.constraints(params), params, fixed)

    def implied(self, given: Params) -> Params:
        """`fixed`, with whatever EM can never change in the starts `given`, a batch on the host."""
        return self.fixed

    def init(self, key: PRNGKeyArray, x: Any) -> Params:
        """Parameters to start from, by the first strategy. Pure, so it can be vmapped over keys."""
        data = self.read(x)
        sample = data.take(slice(None, None, -(-len(data) // self.seed_size))).x
        with exact_products():
            return _first_start(self, key, Rows(sample, jnp.ones(n_rows(sample))))

    # Precision.

    def around(self, params: Params, dtype: str) -> Self:
        """The model in a form that does not cancel near `params`, for passes in `dtype`."""
        return self

    def amplification(self, params: Params) -> Array | float:
        """By how many times cancellation magnifies the roundoff in a row's log-density."""
        return 1.0

    # Minibatches.

    def online(self) -> "Model":
        """The bound model as minibatches fit it. A leaf with an entry for each row is empty."""
        return self

    def with_rows(self, params: Params, posterior: np.ndarray, data: Dataset) -> Params:
        """Parameters of `online()` with those leaves filled in, given the rows' `posterior`."""
        return params

    def for_stream(self) -> Self:
        """The bound model for training rows yet to come, which may break patterns in these."""
        return self

    def recentre(self, stats: PyTree, source: Self) -> PyTree:
        """Statistics that another form took, as this one, made by `around`, would have them."""
        return stats

    def sizes(self, stats: PyTree) -> Float[Array, " k"] | None:
        """The weight of each component's rows, if every statistic has the component axis first."""
        return None

    def toward(self, old: Params, new: Params, trust: Array, least: Array) -> Params:
        """`old`, with each component moved by its share `trust` of the way to `new`.

        Weights, which cannot collapse, move by `least` at least.
        """
        return jax.tree.map(lambda a, b: between(a, b, trust.max()), old, new)

    @property
    def component_rows(self) -> float:
        """How many rows a component needs for a rough estimate."""
        return 32 + 8 * (self.count_params() / self.k) ** 0.5

    # Units. Parameters may be NumPy or JAX arrays, with any leading axes.

    def encode(self, x: PyTree) -> PyTree:
        """A chunk in the units that the maths works in."""
        return x

    def to_data_units(self, params: Params) -> Params:
        """Working parameters as the user sees them."""
        return params

    def to_working_units(self, params: Params) -> Params:
        """The inverse of `to_data_units`."""
        return params

    def to_data_score(self, value: Any) -> Any:
        """An objective as the user sees it, where it depends on the working units."""
        return value

    def nat(self, value: Any, weight: Any) -> Any:
        """How much of the objective counts as one nat, where rows of this weight total `value`."""
        return 1.0

    # The data. All of this runs on the host, with rows on the first axis.

    @abc.abstractmethod
    def read(self, data: Any) -> Dataset:
        """Check the container and its shape, against the training data's if bound."""

    def check(self, data: Dataset) -> None:
        """Refuse values that cannot be scored."""

    @abc.abstractmethod
    def bind(self, data: Dataset) -> tuple[Self, Dataset]:
        """Check the training data and learn its shape and units; drop rows that say nothing."""

    def condense(self, data: Dataset) -> Dataset:
        """Fewer weighted rows that give the same sums at any parameters, if there are such."""
        return data

    def shaped(self, x: PyTree) -> Self:
        """For the pure functions, which do not bind: the model for rows shaped like `x`."""
        return self

    def explain(self, params: Params, data: Dataset) -> None:
        """Raise an error that says why the objective is not finite at a start, if that is known."""

    @abc.abstractmethod
    def blank(self) -> Params:
        """The bound model's parameters as NumPy arrays of NaN."""

    def split(self, x: PyTree) -> Iterator[tuple[Any, PyTree]]:
        """A slice of the data as groups (row index, arrays) that each have one shape."""
        yield slice(None), x

    def with_gaps(self, x: PyTree) -> PyTree | None:
        """Traced rows, which `split` cannot look at, in a form that allows any missing cells."""
        return None

    @abc.abstractmethod
    def cost(self, x: PyTree, anchored: bool) -> Cost:
        """What a row of the group `x` costs in a pass."""

    def default_tol(self, data: Dataset) -> float | None:
        """The tolerance for these data, where the engine's default does not suit."""
        return None

    def default_restarts(self, data: Dataset) -> int | None:
        """How many starts to run to the end, where the engine's default does not suit."""
        return None

    @property
    def seed_size(self) -> int:
        """How many rows `start` is given, at most."""
        return round_up(max(SEED_ROWS, SEED_ROWS_PER_COMPONENT * self.k))

    def seed_rows(self, data: Dataset) -> Rows:
        """The chunk that `start` draws from, with weights that count observations."""
        rows = data.sample(self.seed_size)
        rows = rows._replace(weights=rows.weights / data.row_weight)
        return rows_last(pad(rows, max(round_up(n_rows(rows)), MIN_SEED_ROWS)))

    # What a `Search` may use.

    def subsample(self, data: Dataset, size: int) -> Rows | None:
        """About `size` rows with the weight of all, if the same parameters can fit them."""
        return None

    def moves(
        self, rng: np.random.Generator, data: Dataset, leaders: Params, count: int
    ) -> tuple[Params, np.ndarray] | None:
        """`count` starts made from the best optima so far, and the index of each one's parent.

        The `leaders` are best first. Without moves, they are blended with fresh starts.
        """
        return None

    # Results.

    @property
    def name(self) -> str:
        """The model as a summary names it."""
        return f"{type(self).__name__}({self.k})"

    def canonical(self, params: Params) -> Params:
        """Of the equivalents of each restart's parameters, the one to report."""
        return params

    def count_params(self) -> int:
        """The number of free parameters of the bound model."""
        return constraints.count(self.constraints(self.blank()), self.not_estimated())

    def not_estimated(self) -> Params:
        """Like `blank`, with any number wherever a value is fixed or the data say nothing of it."""
        return self.fixed or self.blank()

    def review(self, params: Params, data: Dataset) -> Review | None:
        """Find collapsed components, if the model can have any."""
        return None

    def data_notes(self, data: Dataset) -> list[str]:
        """What the user should know about the training data."""
        return []

    def notes(self, params: Params, n: float) -> list[str]:
        """What the user should know about one fit to n observations, other than collapse."""
        return []

    def describe(self, params: Params, names: list[str]) -> str:
        """A few lines on parameters in the units of the data, whose columns have these names."""
        return ""

    def headline(self, fit: Any) -> str | None:
        """The summary's line of scores, where the log-likelihood and BIC would mislead."""
        return None

    def extras(self) -> dict[str, Callable[[Any], Any]]:
        """Further attributes of this model's fits, each as a function of the `Fit`."""
        return {}

    def for_scoring(self, params: Params) -> tuple[Self, Params]:
        """The model and parameters to use on new rows, which may break patterns in the old."""
        return self, params

    def posterior(self, eta: PyTree, rows: Rows) -> Float[Array, "k n"]:
        """The expected latent variable of each row in a chunk."""
        raise NotImplementedError(f"{self.name} has no posterior for single rows.")

    def predict(self, eta: PyTree, rows: Rows) -> Array:
        """The likeliest latent value of each row in a chunk."""
        return self.posterior(eta, rows).argmax(axis=-2)

    def decode(self, table: np.ndarray) -> Any:
        """A table like those that `read` makes, in the form in which the user gives it."""
        return table

    def impute(self, eta: PyTree, rows: Rows, key: PRNGKeyArray | None) -> Float[Array, "d n"]:
        """Conditional means of a chunk's missing cells, or draws given a key, in data units."""
        raise NotImplementedError(f"{self.name} cannot fill in missing cells.")

    def sample(self, rng: np.random.Generator, params: Params, n: int) -> tuple[Any, np.ndarray]:
        """New rows in the data's units, and their latent values."""
        raise NotImplementedError(f"{self.name} cannot draw new rows.")

    # Studies, on the host. Axes of `blank()` that grow with k are taken to index the components.

    no_curvature: ClassVar[str] = ""
    """Why second derivatives cannot tell a maximum from a saddle, if they cannot."""
    ridges: ClassVar[bool] = False
    """Whether maxima may be ridges of equivalent parameters, that curvature will not show."""
    row_leaves: ClassVar[tuple[str, ...]] = ()
    """The names of parameters that have an entry for each training row."""

    def flat_directions(self, params: Params) -> Params | None:
        """Changes to `params`, on a leading axis, that a symmetry such as rotation leaves free."""
        return None

    def align(self, params: Params, reference: Params) -> Params | None:
        """One fit's equivalent that is nearest to `reference`, if relabelling does not find it."""
        return None

    def simulate(self, rng: np.random.Generator, params: Params, data: Dataset) -> Dataset | None:
        """Data drawn in the shape of `data`, gaps included, if its rows cannot be resampled."""
        return None

    def ellipses(self, params: Params) -> tuple[np.ndarray, np.ndarray] | None:
        """Centres `[k, d]` and matrices `[k, d, d]` to draw, from parameters in data units."""
        return None


@jax.jit
def _first_start(model: Model, key: PRNGKeyArray, rows: Rows) -> Params:
    rows = rows_last(rows)
    return model.start(key, rows._replace(x=model.encode(rows.x)), jnp.int32(0), model.fixed)
