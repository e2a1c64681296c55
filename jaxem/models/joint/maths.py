"""A log-joint as the engine takes it: the parameters for eta, and derivatives for statistics."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from jaxem.core import constraints
from jaxem.core.chunks import Rows
from jaxem.core.constraints import Constraint
from jaxem.core.leaves import leaf_names
from jaxem.core.model import Model, Params
from jaxem.core.newton import Expansion
from jaxem.core.tilts import allowed, sum_out
from jaxem.models.joint.density import Density, call
from jaxem.models.joint.rows import layout

# A pass takes the Hessian up to this many parameters, of which one class uses at most so many.
MAX_CURVED, MAX_CURVED_PER_CLASS = 512, 128


def is_set(node: Any) -> bool:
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


class JointMaths(Model):
    """The half of `LogJoint` that runs on the device."""

    density: Density
    sets: PyTree = eqx.field(repr=False)
    prior: Callable | None = eqx.field(static=True, repr=False)
    summand: Callable | None = eqx.field(static=True, repr=False)
    update: Callable | None = eqx.field(static=True, repr=False)
    no_totals: PyTree = eqx.field(repr=False)
    """Zeros like the totals of `statistics`, once the shapes in a row are known."""
    linear: ClassVar[bool] = False
    default_dtype: ClassVar[str | None] = "float64"

    def _named(self, leaves: list) -> Params:
        return jax.tree.structure(self.sets, is_leaf=is_set).unflatten(leaves)  # type: ignore[attr-defined]

    @property
    def _directions(self) -> int:
        """How many directional derivatives of the gradient a pass takes: none, without Hessian."""
        count = self.param_size if self.density.used is None else self.density.used.shape[1]
        small = count <= MAX_CURVED_PER_CLASS and self.param_size <= MAX_CURVED
        return count * (small and not self.closed_form)

    def natural(self, params: Params) -> Expansion:
        if self.closed_form:
            return Expansion(params, totals=self.no_totals)
        curvature = jnp.zeros((self.param_size, self.param_size)) if self._directions else None
        return Expansion(params, curvature, jnp.zeros(self.param_size))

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
