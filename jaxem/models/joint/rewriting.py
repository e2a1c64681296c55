"""The user's function with some of its operations exchanged, as it is traced."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxem.core import linalg
from jaxem.core.numerics import safe_divide

Rule = Callable[[Any], Any]
"""From an equation of a jaxpr to the one that replaces it, or to itself."""


def _rewritten(value: Any, rule: Rule) -> Any:
    """A jaxpr, or whatever an equation's parameter holds. It is the same object if unchanged."""
    if isinstance(value, tuple):
        parts = [_rewritten(part, rule) for part in value]
        same = all(a is b for a, b in zip(parts, value, strict=True))
        return value if same else getattr(value, "_make", tuple)(parts)
    if not hasattr(value, "eqns"):
        return value
    if getattr(value, "jaxpr", value) is not value:
        inner = _rewritten(value.jaxpr, rule)
        return value if inner is value.jaxpr else value.replace(jaxpr=inner)
    equations = [rule(_with_inner(equation, rule)) for equation in value.eqns]
    same = all(a is b for a, b in zip(equations, value.eqns, strict=True))
    return value if same else value.replace(eqns=equations)


def _with_inner(equation: Any, rule: Rule) -> Any:
    params = {name: _rewritten(value, rule) for name, value in equation.params.items()}
    if all(params[name] is value for name, value in equation.params.items()):
        return equation
    if equation.primitive.name == "custom_jvp_call":  # Its derivative would bring the old back.
        return _as_call(functools.partial(_evaluate, params["call_jaxpr"]), equation)
    return equation.replace(params=params)


def _evaluate(closed: Any, *leaves: Any) -> list[Array]:
    return jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *leaves)


def _as_call(function: Callable, equation: Any) -> Any:
    shapes = [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in equation.invars]
    (call,) = jax.make_jaxpr(jax.jit(function))(*shapes).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


def apply(rule: Rule, function: Callable, *arguments: Any) -> Any:
    """`function(*arguments)`, with `rule` applied to every operation in it."""
    closed, shape = jax.make_jaxpr(function, return_shape=True)(*arguments)
    results = _evaluate(_rewritten(closed, rule), *jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(shape), results)


def strict_indexing(equation: Any) -> Any:
    """Indexing past the end gives NaN, where JAX would repeat the last entry."""
    fill = jax.lax.GatherScatterMode.FILL_OR_DROP
    if equation.primitive.name != "gather" or equation.params["mode"] == fill:
        return equation
    if equation.outvars[0].aval.dtype.kind != "f":
        return equation
    return equation.replace(params=equation.params | {"mode": fill, "fill_value": float("nan")})


def _cholesky(matrix: Array, **_: Any) -> Array:
    return linalg.cholesky(jnp.tril(matrix) + jnp.tril(matrix, -1).mT)[0]


@functools.partial(jnp.vectorize, signature="(d,d)->(d,d)")
def _invert_lower(lower: Array) -> Array:
    eye = jnp.eye(len(lower), dtype=lower.dtype)

    def substitute(done: Array, rows: tuple[Array, Array]) -> tuple[Array, None]:
        row, unit = rows
        return done + unit[:, None] * (unit - row @ done) / (row @ unit), None

    return jax.lax.scan(substitute, 0 * eye, (jnp.tril(lower), eye))[0]


def _triangular_solve(a: Array, b: Array, *, lower: bool, unit_diagonal: bool, **how: Any) -> Array:
    a = jnp.where(jnp.eye(a.shape[-1], dtype=bool) & unit_diagonal, 1, a)
    inverse = _invert_lower(a) if lower else _invert_lower(a.mT).mT
    inverse = inverse.mT if how["transpose_a"] else inverse
    return jnp.matmul(*((inverse, b) if how["left_side"] else (b, inverse)), precision="highest")


@functools.partial(jnp.vectorize, signature="(m,n)->(m,n),(r),(m)")
def _lu(matrix: Array) -> tuple[Array, Array, Array]:
    rows, columns = (jnp.arange(size, dtype="int32") for size in matrix.shape)

    def eliminate(carry: tuple[Array, Array], j: Array) -> tuple[tuple[Array, Array], Array]:
        pivot = rows[jnp.where(rows >= j, abs(carry[0][:, j]), -1).argmax()]
        a, order = (part[rows.at[j].set(pivot).at[pivot].set(j)] for part in carry)
        factors = safe_divide(a[:, j], a[j, j])[:, None]
        below = jnp.where(columns == j, factors, a - factors * a[j] * (columns > j))
        return (jnp.where(rows[:, None] > j, below, a), order), pivot

    (matrix, order), pivots = jax.lax.scan(eliminate, (matrix, rows), rows[: len(columns)])
    return matrix, pivots, order


_PLAIN: dict[str, Callable] = {
    "cholesky": _cholesky,
    "triangular_solve": _triangular_solve,
    "lu": _lu,
}


def without_lapack(equation: Any) -> Any:
    """Batched LAPACK calls can deadlock (see core/linalg.py), and a user's code is batched here."""
    plain = _PLAIN.get(equation.primitive.name)
    if plain is None or equation.outvars[0].aval.dtype.kind != "f":
        return equation
    return _as_call(functools.partial(plain, **equation.params), equation)
