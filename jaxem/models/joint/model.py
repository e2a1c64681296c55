"""A model given by its log-joint."""

import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from jaxem.core import checks, constraints
from jaxem.core.chunks import Cost, Rows, rows_last
from jaxem.core.constraints import Constraint
from jaxem.core.data import Dataset
from jaxem.core.leaves import leaf_names, overlay, read_params
from jaxem.core.model import Model, Params, Review
from jaxem.core.newton import Expansion
from jaxem.core.numerics import double_precision
from jaxem.core.tilts import allowed, sum_out
from jaxem.models import seeding
from jaxem.models.joint import collapse, probes, starts
from jaxem.models.joint.density import Density, call
from jaxem.models.joint.rows import layout, one_row, read_rows

# A pass takes the Hessian up to this many parameters, of which one class uses at most so many.
MAX_CURVED, MAX_CURVED_PER_CLASS = 512, 128
# The floats that a log-joint is taken to go through, besides those of its row.
FUNCTION_FLOATS = 16


def _is_set(node: Any) -> bool:
    return isinstance(node, Constraint)


def _inside(constraint: Constraint, value: Array) -> Array:
    """A value just off its boundary, where the user's logarithms and their slopes are finite."""
    if isinstance(constraint, constraints.Real | constraints.PositiveDefinite):
        return value
    info = jnp.finfo(value.dtype)
    most = 1 - info.eps if isinstance(constraint, constraints.UnitInterval) else jnp.inf
    on_edge = (value >= 0) & (value <= most + info.eps)
    moved = jax.lax.stop_gradient(jnp.clip(value, 1e3 * math.sqrt(info.tiny), most) - value)
    return value + jnp.where(on_edge, moved, 0)


class LogJoint(Model):
    """Any model in which each row has one of k classes, given as log p(row, z).

    Args:
        fn: `fn(params, row, z)`, a scalar, written in JAX for one row and one class. `row` has
            the structure of the data, which may be any pytree of arrays with rows first.
        k: the number of classes.
        params: a dict of `jaxem.constraints`, such as `{"w": Simplex(2), "rate": Positive(2)}`.
        init: `init(key, x)`, a dict of starting values for some or all parameters, given a sample
            of the data. By default, starts are fitted to random partitions of the rows.
        prior: `prior(params)`, a log-density to add to the objective.
        statistics: `statistics(params, row, z)`, any pytree that a closed-form M step needs.
        m_step: `m_step(totals, params)`, the parameters that maximise the bound, prior included.
            `totals` are the statistics summed over rows by their posterior, with z first.
    """

    density: Density
    sets: PyTree = eqx.field(repr=False)
    starter: Callable | None = eqx.field(static=True, repr=False)
    prior: Callable | None = eqx.field(static=True, repr=False)
    summand: Callable | None = eqx.field(static=True, repr=False)
    update: Callable | None = eqx.field(static=True, repr=False)
    row_layout: str | None = eqx.field(static=True, repr=False)
    """The shapes in a row, once they are known."""
    no_totals: PyTree = eqx.field(repr=False)
    """Zeros like the totals of `statistics`, once the shapes in a row are known."""

    strategies: ClassVar[tuple[str, ...]] = seeding.STRATEGIES
    takes_batches: ClassVar[bool] = True
    takes_labels: ClassVar[bool] = True
    takes_tilt: ClassVar[bool] = True
    any_rows: ClassVar[bool] = True
    linear: ClassVar[bool] = False
    default_dtype: ClassVar[str | None] = "float64"

    def __init__(
        self,
        fn: Callable,
        k: int,
        params: PyTree,
        *,
        init: Callable | None = None,
        prior: Callable | None = None,
        statistics: Callable | None = None,
        m_step: Callable | None = None,
    ) -> None:
        optional = {"init": init, "prior": prior, "statistics": statistics, "m_step": m_step}
        for name, value in ({"fn": fn} | optional).items():
            if not callable(value) and (name == "fn" or value is not None):
                hint = "; give starting values to fit(init=...)" * (name == "init")
                raise ValueError(f"{name} must be a function, not {value!r}{hint}.")
        if (statistics is None) != (m_step is None):
            raise ValueError("m_step is given the totals of statistics, so give both or neither.")
        sets = jax.tree.leaves(params, is_leaf=_is_set)
        if not (isinstance(params, Mapping) and sets and all(map(_is_set, sets))):
            raise ValueError(
                'params must be a dict of constraints, such as {"w": jaxem.constraints.Simplex(2), '
                f'"mean": jaxem.constraints.Real(2)}}, not {params!r}.'
            )
        self.k = checks.whole_number("k", k)
        self.density, self.sets = Density(fn, self.k), dict(params)
        self.starter, self.prior, self.summand, self.update = init, prior, statistics, m_step
        self.row_layout = self.no_totals = self.fixed = None
        constraints.each(_check_shape, self.sets, self._named(leaf_names(self.blank())))

    def _named(self, leaves: list) -> Params:
        return jax.tree.structure(self.sets, is_leaf=_is_set).unflatten(leaves)  # type: ignore[attr-defined]

    @property
    def _size(self) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(self.blank()))

    @property
    def _directions(self) -> int:
        """How many directional derivatives of the gradient a pass takes: none, without Hessian."""
        count = self._size if self.density.used is None else self.density.used.shape[1]
        small = count <= MAX_CURVED_PER_CLASS and self._size <= MAX_CURVED
        return count * (small and not self.closed_form)

    # The maths.

    def natural(self, params: Params) -> Expansion:
        if self.closed_form:
            return Expansion(params, totals=self.no_totals)
        curvature = jnp.zeros((self._size, self._size)) if self._directions else None
        return Expansion(params, curvature, jnp.zeros(self._size))

    def _usable(self, params: Params) -> Params:
        inside = constraints.each(_inside, self.sets, params)
        if self.fixed is None:
            return inside
        return jax.tree.map(
            lambda a, b, f: jnp.where(jnp.isnan(f), a, b), inside, params, self.fixed
        )

    def log_joint(self, eta: Expansion, rows: Rows) -> Float[Array, "k n"]:
        """log p(x, z), for the classes that a row's label allows."""
        return allowed(self.density.table(self._usable(eta.params), rows.x), rows)

    def log_partition(self, eta: Expansion, rows: Rows) -> Float[Array, " n"]:
        table = self.log_joint(eta, rows)
        return jnp.where((table == -jnp.inf).all(axis=0), -jnp.inf, sum_out(table, rows))

    def posterior(self, eta: Expansion, rows: Rows) -> Float[Array, "k n"]:
        return jax.nn.softmax(self.log_joint(eta, rows), axis=0)

    def statistics(self, eta: Expansion, rows: Rows, totals: Expansion) -> tuple[Array, Expansion]:
        density, params = self.density, self._usable(eta.params)
        value, shares = jax.value_and_grad(
            lambda table: (sum_out(table, rows) * rows.weights).sum()
        )(self.log_joint(eta, rows))
        if self.closed_form:
            assert self.summand is not None
            # The gradient only guides acceleration here, so its failure is not the fit's.
            slope = jax.tree.map(jnp.nan_to_num, density.gradient(params, rows.x, shares))
            stats = Expansion(slope, totals=density.totals(self.summand, params, rows.x, shares))
        else:
            order = density.second_order if self._directions else density.first_order
            stats = order(params, rows.x, shares)
        if self.fixed is not None:
            free = jax.tree.map(
                lambda g, f: jnp.where(jnp.isnan(f), g, 0), stats.params, self.fixed
            )
            stats = stats._replace(params=free)
        return value, jax.tree.map(jnp.add, totals, stats)

    def log_prior(self, params: Params) -> Array | float:
        if self.prior is None:
            return 0.0
        value = call("prior", self.prior, params=self._usable(params))
        if getattr(value, "shape", None) != ():
            raise ValueError("The prior must return one float; sum it over the parameters.")
        return jnp.asarray(value)

    @property
    def closed_form(self) -> bool:
        # The user's step knows nothing of values that are held, which move the others' best.
        return self.update is not None and self.fixed is None

    def for_gradient_steps(self) -> Self:
        return self.replace(update=None)

    def m_step(self, stats: Expansion, params: Params) -> Params:
        assert self.update is not None
        new = call("m_step function", self.update, totals=stats.totals, params=params)
        return self._read_values(new, "m_step", partial=False)

    def _read_values(self, values: Any, source: str, partial: bool) -> Params:
        """Traced parameters from a function of the user's, with NaN for any that it left out."""
        blanks = dict(zip(leaf_names(self.blank()), jax.tree.leaves(self.blank()), strict=True))
        arrays = jax.tree.map(jnp.asarray, values, is_leaf=lambda v: isinstance(v, list))
        given = dict(zip(leaf_names(arrays), jax.tree.leaves(arrays), strict=True))
        if given.keys() - blanks.keys() or (not partial and given.keys() != blanks.keys()):
            raise ValueError(
                f"{source} must return a dict of {', '.join(blanks)}, but it returned "
                f"{layout(jax.tree.map(lambda a: a[None], arrays))}."
            )
        for name, value in given.items():
            if value.shape != blanks[name].shape:
                raise ValueError(
                    f"{source} returned {name} with the shape {value.shape}, but in params it has "
                    f"{blanks[name].shape}."
                )
        return self._named([jnp.asarray(leaf, float) for leaf in (blanks | given).values()])

    def constraints(self, params: Params) -> PyTree:
        def suited(constraint: Constraint, value: Array) -> Constraint:
            if not isinstance(constraint, constraints.PositiveDefinite):
                return constraint
            near = jax.lax.stop_gradient(value) if isinstance(value, jax.Array) else value
            return constraints.PositiveDefinite(constraint.shape, constraint.floor, near)

        return constraints.each(suited, self.sets, params)

    # Starts.

    def seed_rows(self, data: Dataset) -> Rows:
        if self.starter is None:
            return super().seed_rows(data)
        rows = data.sample(self.seed_size)  # Padding would show in what `init` makes of them.
        return rows_last(rows._replace(weights=rows.weights / data.row_weight))

    def _own_start(self, key: PRNGKeyArray, rows: Rows) -> tuple[Params, bool]:
        """The values that `init` gives, and whether those are all."""
        assert self.starter is not None
        x = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0), rows.x)
        values = call("init function", self.starter, key=key, x=x)
        whole = jax.tree.structure(values) == jax.tree.structure(self.blank())  # type: ignore[operator]
        return self._read_values(values, "init", partial=True), whole

    def start(self, key: PRNGKeyArray, rows: Rows, strategy: Array, given: Params) -> Params:
        if self.starter is not None:
            own, whole = self._own_start(key, rows)
            if whole:
                return own
            given = own if given is None else self.hold(own, given)
        shaped = self.shaped(jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0), rows.x))
        return starts.from_partition(shaped.replace(fixed=given), key, rows, strategy)

    # The data.

    def read(self, data: Any) -> Dataset:
        rows = read_rows(data)
        if self.row_layout not in (None, layout(rows.x)):
            raise ValueError(
                f"A row of x is {layout(rows.x)}, but the model was fitted to rows like "
                f"{self.row_layout}. Every array needs its axis of rows, even for one row."
            )
        return rows

    def shaped(self, x: PyTree) -> Self:
        if self.row_layout is not None:
            return self
        zeros = None
        if self.summand is not None:
            arguments = self.blank(), one_row(x), np.ones((self.k, 1))
            shapes = jax.eval_shape(lambda *a: self.density.totals(self.summand, *a), *arguments)  # type: ignore[arg-type]
            zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape), shapes)
        return self.replace(row_layout=layout(x), no_totals=zeros)

    def bind(self, data: Dataset) -> tuple[Self, Dataset]:
        """Every function of the user's is tried here, so that its faults show outside any loop."""
        with double_precision():
            model = self.shaped(data.x)
            params = jax.device_get(_middle(self.sets, self.blank()))
            if self.starter is not None:
                own = jax.device_get(_try_init(self, jax.random.key(0), self.seed_rows(data)))
                params = overlay(params, read_params(self, own, "init"))
            jax.eval_shape(lambda params: model.log_prior(params), params)
            if model.closed_form:
                jax.eval_shape(lambda *both: model.m_step(*both), model.natural(params), params)
            return model.replace(density=probes.survey(self.density, params, data)), data

    def explain(self, params: Params, data: Dataset) -> None:
        with double_precision():
            probes.explain(self.density, jax.device_get(self._usable(params)), data)
            value, slope = jax.value_and_grad(lambda p: self.log_prior(p) + 0.0)(params)
        if not np.isfinite([value, *(leaf.sum() for leaf in jax.tree.leaves(slope))]).all():
            raise ValueError(
                f"At the start, the prior is {value}, or its gradient is not finite; make it so "
                f"throughout the constraints in params. The start was:\n{probes.show(params)}"
            )

    def blank(self) -> Params:
        return constraints.each(lambda c: np.full(c.shape, np.nan), self.sets)

    def cost(self, x: PyTree, anchored: bool) -> Cost:
        width = sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(x))
        each = self.k * (width + FUNCTION_FLOATS) * (2 + self._directions)
        return Cost(shared=width, own=each + 3 * self._size * (not self._directions), flops=0)

    def subsample(self, data: Dataset, size: int) -> Rows:
        return data.sample(size)

    # Results.

    @property
    def name(self) -> str:
        function = getattr(self.density.function, "__name__", "fn").replace("<lambda>", "fn")
        return f"LogJoint({function}, {self.k})"

    def review(self, params: Params, data: Dataset) -> Review:
        return collapse.review(self.density, self.sets, params, data.whole)

    def notes(self, params: Params, n: float) -> list[str]:
        if not self.closed_form:
            return []
        try:
            read_params(self, params, "m_step")
        except ValueError as error:
            return [f"These scores mean nothing, as the parameters are not valid. {error}"]
        return []

    def describe(self, params: Params, names: list[str]) -> str:
        return probes.show(params)


def _check_shape(constraint: Constraint, name: str) -> None:
    shape = constraint.shape
    square = len(shape) >= 2 and shape[-1] == shape[-2]
    if isinstance(constraint, constraints.PositiveDefinite) and not square:
        raise ValueError(f"params[{name!r}] holds matrices, so its shape must end in (d, d).")
    if min(shape, default=not isinstance(constraint, constraints.Simplex)) < 1:
        raise ValueError(f"params[{name!r}] has the shape {shape}; give it at least one entry.")


@jax.jit
def _middle(sets: PyTree, blank: Params) -> Params:
    return constraints.constrain(sets, starts.zero_coordinates(sets, blank))


@jax.jit
def _try_init(model: LogJoint, key: PRNGKeyArray, rows: Rows) -> Params:
    return model._own_start(key, rows)[0]
