"""A model given by its log-joint."""

import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from jaxem.core import checks, constraints
from jaxem.core.chunks import Cost, Rows, rows_last
from jaxem.core.constraints import Constraint
from jaxem.core.data import Dataset
from jaxem.core.leaves import leaf_names, overlay, read_params
from jaxem.core.model import Params, Review
from jaxem.core.numerics import double_precision
from jaxem.models import seeding
from jaxem.models.joint import collapse, probes, starts
from jaxem.models.joint.density import Density, call
from jaxem.models.joint.maths import JointMaths, is_set
from jaxem.models.joint.rows import layout, one_row, read_rows

# The floats that a log-joint is taken to go through, besides those of its row.
FUNCTION_FLOATS = 16


class LogJoint(JointMaths):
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

    starter: Callable | None = eqx.field(static=True, repr=False)
    row_layout: str | None = eqx.field(static=True, repr=False)
    """The shapes in a row, once they are known."""

    strategies: ClassVar[tuple[str, ...]] = seeding.STRATEGIES
    takes_batches: ClassVar[bool] = True
    takes_labels: ClassVar[bool] = True
    takes_tilt: ClassVar[bool] = True
    any_rows: ClassVar[bool] = True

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
        sets = jax.tree.leaves(params, is_leaf=is_set)
        if not (isinstance(params, Mapping) and sets and all(map(is_set, sets))):
            raise ValueError(
                'params must be a dict of constraints, such as {"w": jaxem.constraints.Simplex(2), '
                f'"mean": jaxem.constraints.Real(2)}}, not {params!r}.'
            )
        self.k = checks.whole_number("k", k)
        self.density, self.sets = Density(fn, self.k), dict(params)
        self.starter, self.prior, self.summand, self.update = init, prior, statistics, m_step
        self.row_layout = self.no_totals = self.fixed = None
        constraints.each(_check_shape, self.sets, self._named(leaf_names(self.blank())))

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
        return Cost(shared=width, own=each + 3 * self.param_size * (not self._directions), flops=0)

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
