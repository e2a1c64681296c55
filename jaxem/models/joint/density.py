"""The user's function of one row and one class, over a chunk, with its derivatives."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxem.core.model import Module, Params
from jaxem.core.newton import Expansion
from jaxem.core.numerics import tree_where
from jaxem.models.joint import rewriting, rows

TRACED = (
    "Its arguments are traced by JAX, so use jnp.where in place of `if`, jax.numpy and jax.scipy "
    "in place of math, NumPy and SciPy, and jnp.asarray(table)[z] to index a constant."
)


def call(what: str, function: Callable, **arguments: Any) -> Any:
    """Call a function of the user's, and put any failure in terms of that function."""
    try:
        return rewriting.apply(rewriting.without_lapack, function, *arguments.values())
    except Exception as error:
        shapes = ", ".join(
            f"{name} = {rows.layout(jax.tree.map(lambda a: a[None], value))}"
            for name, value in arguments.items()
        )
        traced = isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError)
        cause = (str(error).splitlines() or [""])[0].rstrip(".")
        raise ValueError(
            f"The {what} raised {type(error).__name__}: {cause}. It is called as "
            f"({', '.join(arguments)}), with {shapes}. {TRACED * traced}".rstrip()
        ) from error


def _finite(values: Array) -> Array:
    return jnp.where(jnp.isfinite(values), values, 0)


def _in_dtype(x: PyTree, params: Params) -> PyTree:
    """Whole numbers are widened too, as JAX takes the logarithm of an int32 in float32."""
    dtype = jnp.result_type(*jax.tree.leaves(params))
    wide: dict[str, Any] = {
        "b": bool,
        "i": f"int{8 * dtype.itemsize}",
        "u": f"int{8 * dtype.itemsize}",
    }
    return jax.tree.map(lambda leaf: jnp.asarray(leaf).astype(wide.get(leaf.dtype.kind, dtype)), x)


class Density(Module):
    """`function(params, row, z)` for the classes z from 0 to k - 1. Rows are on the last axis."""

    function: Callable = eqx.field(static=True)
    k: int = eqx.field(static=True)
    gaps: bool = eqx.field(static=True, default=True)
    """Whether some rows may be impossible in some classes, with derivatives that are NaN there."""
    used: Int[Array, "k m"] | None = None
    """The entries of the flat parameters that each class depends on, where those are known."""

    def _value(self, params: Params, row: PyTree, z: Array) -> Array:
        value = call("log-joint", self.function, params=params, row=row, z=z)
        if getattr(value, "size", 0) != 1 or value.dtype.kind not in "fi":
            got = (
                f"{value.dtype}{list(value.shape)}"
                if hasattr(value, "dtype")
                else repr(type(value))
            )
            raise ValueError(
                f"The log-joint must return one float, log p(row, z), but it returned {got}. It "
                "is given one row and one class z: index the parameters by z, and sum over the "
                "row's cells."
            )
        return jnp.asarray(value, jnp.result_type(*jax.tree.leaves(params))).reshape(())

    def column(
        self, params: Params, x: PyTree, z: Array, possible: Any = None
    ) -> Float[Array, " n"]:
        """The log-joints of one class. No derivative comes from rows that are not `possible`."""

        def value(row: PyTree, possible: Any) -> Array:
            if possible is None:
                return self._value(params, row, z)
            return self._value(tree_where(possible, params, jax.lax.stop_gradient(params)), row, z)

        values = jax.vmap(value, -1)(_in_dtype(x, params), possible)
        return jnp.where(values == -jnp.inf, -jnp.inf, values)

    def possible(self, params: Params, x: PyTree) -> Bool[Array, "k n"] | None:
        """Which rows each class can have, where that may not be all."""
        if not self.gaps:
            return None
        return self.replace(gaps=False).table(jax.lax.stop_gradient(params), x) != -jnp.inf

    def table(self, params: Params, x: PyTree) -> Float[Array, "k n"]:
        """log p(row, z) for every class and row."""
        column = jax.vmap(lambda z, possible: self.column(params, x, z, possible))
        return column(jnp.arange(self.k), self.possible(params, x))

    def gradient(self, params: Params, x: PyTree, shares: Float[Array, "k n"]) -> Params:
        """That of the log-joints weighted by `shares`."""
        return jax.vjp(lambda params: self.table(params, x), params)[1](shares)[0]

    def second_order(self, params: Params, x: PyTree, shares: Float[Array, "k n"]) -> Expansion:
        """The gradient, the Hessian, and the squared scores of each class and row."""
        flat, unravel = ravel_pytree(params)
        every = jnp.broadcast_to(jnp.arange(len(flat)), (self.k, len(flat)))
        used = every if self.used is None else self.used

        def of_class(z: Array, used: Array, shares: Array, possible: Any) -> tuple[Array, ...]:
            def slope(flat: Array) -> tuple[Array, Array]:
                values, pull = jax.vjp(lambda f: self.column(unravel(f), x, z, possible), flat)
                return pull(shares)[0], values

            basis = jax.nn.one_hot(used, len(flat), dtype=flat.dtype)
            push = jax.vmap(lambda v: jax.jvp(slope, (flat,), (v,)), out_axes=(None, 0))
            (gradient, _), (hessian, scores) = push(basis)
            return gradient, hessian, jnp.where(shares > 0, shares * scores**2, 0).sum(axis=1)

        gradient, hessian, squares = jax.vmap(of_class)(
            jnp.arange(self.k), used, shares, self.possible(params, x)
        )
        # Curvature only shapes the step, so an entry that overflows can be done without.
        hessian = jnp.zeros((len(flat), len(flat)), flat.dtype).at[used].add(_finite(hessian))
        squares = jnp.zeros_like(flat).at[used].add(_finite(squares))
        return Expansion(unravel(gradient.sum(axis=0)), (hessian + hessian.T) / 2, squares)

    def first_order(self, params: Params, x: PyTree, shares: Float[Array, "k n"]) -> Expansion:
        """The gradient and the squared scores of each row, at a cost in proportion to p."""
        weights = shares.sum(axis=0)

        def score(row: PyTree, q: Array) -> Array:
            chunk = jax.tree.map(lambda leaf: leaf[..., None], row)
            return ravel_pytree(self.gradient(params, chunk, q[:, None]))[0]

        scores = jax.vmap(score, -1)(x, shares / jnp.where(weights > 0, weights, 1))
        return Expansion(
            ravel_pytree(params)[1](weights @ scores), None, _finite(weights @ scores**2)
        )

    def totals(self, statistics: Callable, params: Params, x: PyTree, shares: Array) -> PyTree:
        """Each class's sums of `statistics(params, row, z)`, weighted by `shares`."""

        def of_class(z: Array, shares: Array) -> PyTree:
            def of_row(row: PyTree) -> PyTree:
                values = call("statistics function", statistics, params=params, row=row, z=z)
                return jax.tree.map(lambda v: jnp.asarray(v, shares.dtype), values)

            def total(values: Array) -> Array:
                return (jnp.where(shares > 0, values, 0) if self.gaps else values) @ shares

            return jax.tree.map(total, jax.vmap(of_row, -1, -1)(_in_dtype(x, params)))

        return jax.vmap(of_class)(jnp.arange(self.k), shares)
