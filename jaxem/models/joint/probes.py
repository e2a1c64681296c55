"""What the host learns of a log-joint by trying it on the data, and the errors that come of it."""

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree

from jaxem.core import constraints, text
from jaxem.core.chunks import Rows, n_rows, pad, round_up, rows_last
from jaxem.core.compiling import program
from jaxem.core.data import Dataset
from jaxem.core.leaves import leaf_names
from jaxem.core.model import Params
from jaxem.core.numerics import tree_take
from jaxem.core.tilts import allowed
from jaxem.models.joint.density import Density

MIN_ROWS, MAX_ROWS = 512, 4096
# A class has collapsed if changing the parameters by this share, or this much where they are
# zero, moves the log-density of its rows by so many nats each.
NUDGE, LEAST_NUDGE, MAX_CHANGE = 1e-12, 1e-70, 0.1


def _chunks(data: Dataset) -> Iterator[tuple[int, Rows]]:
    """All rows as (first position, chunk), in chunks of one shape."""
    size = int(np.clip(round_up(len(data)), MIN_ROWS, MAX_ROWS))
    for start, rows in data.scan():
        for first in range(0, n_rows(rows), size):
            yield start + first, rows_last(pad(tree_take(rows, slice(first, first + size)), size))


def _strictly(function: Callable, *arguments: Any) -> Array:
    """`function`, where indexing past the end gives NaN. JAX would repeat the last entry."""

    def strict(equation: Any) -> Any:
        mode, dtype = equation.params.get("mode"), equation.outvars[0].aval.dtype
        fill = jax.lax.GatherScatterMode.FILL_OR_DROP
        if equation.primitive.name != "gather" or mode == fill or dtype.kind != "f":
            return equation
        return equation.replace(params=equation.params | {"mode": fill, "fill_value": np.nan})

    traced = jax.make_jaxpr(function)(*arguments)
    changed = traced.jaxpr.replace(eqns=[strict(e) if e.outvars else e for e in traced.jaxpr.eqns])
    return jax.core.eval_jaxpr(changed, traced.consts, *jax.tree.leaves(arguments))[0]


@program()
def _survey(density: Density, params: Params, x: PyTree) -> tuple[Array, Array, Array]:
    def depends(z: Array) -> Array:
        # NaN goes back through every product, even by zero, and through no index or branch.
        values, pull = jax.vjp(lambda params: density.column(params, x, z), params)
        return jnp.isnan(ravel_pytree(pull(jnp.full_like(values, jnp.nan))[0])[0])

    table = density.table(params, x)
    outside = jnp.isnan(_strictly(density.table, params, x)) & ~jnp.isnan(table)
    return ~jnp.isfinite(table).all(), outside, jax.vmap(depends)(jnp.arange(density.k))


def survey(density: Density, params: Params, data: Dataset) -> Density:
    """The density with what the data show of it. Refuses an index that is out of range."""
    density, gaps, depends = density.replace(gaps=False, used=None), False, np.array(False)
    for start, rows in _chunks(data):
        some, outside, found = jax.device_get(_survey(density, params, rows.x, small=True))
        if outside.any():
            row, z = np.argwhere(outside.T)[0]
            raise ValueError(
                f"The log-joint indexes past the end of an array at row "
                f"{data.row_number(start + row)} with z = {z}. Classes run from 0 to "
                f"{density.k - 1}, and codes in the data must start from 0 too; check the shapes "
                "in params."
            )
        gaps, depends = gaps or bool(some), depends | found
    # What no class seems to use may be behind a branch that other parameters would take.
    depends |= ~depends.any(axis=0) & (gaps or not depends.any())
    used = np.argsort(~depends, axis=1, stable=True)[:, : depends.sum(axis=1).max()]
    return density.replace(gaps=gaps, used=used.astype(np.int32))


@jax.jit
def _faults(density: Density, params: Params, rows: Rows) -> tuple[Array, Params]:
    table = allowed(density.table(params, rows.x), rows)
    return table, density.gradient(params, rows.x, jnp.isfinite(table).astype(table.dtype))


def _refuse(problem: str, way_out: str, params: Params) -> NoReturn:
    raise ValueError(f"{problem}. {way_out}. The start was:\n{show(params)}")


def explain(density: Density, params: Params, data: Dataset) -> None:
    """Raise for the first row at which the log-joint, or else its gradient, is not finite."""
    unsound: set[str] = set()
    for start, rows in _chunks(data):
        table, gradient = jax.device_get(_faults(density.replace(gaps=True), params, rows))
        wrong, impossible = ~(table < np.inf), (table == -np.inf).all(axis=0)
        if (bad := wrong.any(axis=0) | impossible).any():
            i = int(bad.argmax())
            z, row = wrong[:, i].argmax(), jax.tree.map(lambda a, i=i: a[..., i], rows.x)
            value = "-inf for every z" if impossible[i] else f"{table[z, i]} with z = {z}"
            missing = any(np.isnan(leaf).any() for leaf in jax.tree.leaves(row))
            with np.printoptions(threshold=12, precision=5):
                place = f"row {data.row_number(start + i)}, which is {jax.tree.map(str, row)}"
            _refuse(
                f"At the start, the log-joint is {value} at " + place.replace("'", ""),
                "Drop rows with NaN, or leave out their cells with jnp.where"
                if missing
                else "Check that row, and that the constraints in params keep every logarithm's "
                "argument positive; or give a start with init",
                params,
            )
        pairs = zip(leaf_names(gradient), jax.tree.leaves(gradient), strict=True)
        unsound |= {name for name, leaf in pairs if not np.isfinite(leaf).all()}
    if unsound:
        _refuse(
            f"At the start, the log-joint has no finite slope by {text.listing(sorted(unsound))}",
            "Look for a square root or power of zero, or for a jnp.where whose unused branch is "
            "NaN or infinite, and give that branch a harmless argument",
            params,
        )


@program()
def _jolts(density: Density, params: Params, nudged: Params, rows: Rows) -> Array:
    """Each class's weight, and how much its rows' log-density changes by each of two nudges."""
    table = density.table(params, rows.x)
    shares = jax.nn.softmax(allowed(table, rows), axis=0) * rows.weights
    change = abs(jax.vmap(density.table, (0, None))(nudged, rows.x) - table)
    changes = jnp.where(shares > 0, shares * jnp.fmin(change, 1), 0)
    return jnp.concatenate([shares[None], changes]).sum(axis=-1)


def collapsed(density: Density, sets: PyTree, params: Params, data: Dataset) -> np.ndarray:
    """`[restarts, k]`: the classes that are as narrow as rounding allows."""

    def nudge(constraint: constraints.Constraint, leaf: np.ndarray) -> np.ndarray:
        change = NUDGE * leaf * np.random.default_rng(0).uniform(0.5, 1, leaf.shape[1:])
        if isinstance(constraint, constraints.Simplex | constraints.UnitInterval):
            change = 0 * leaf
        if isinstance(constraint, constraints.PositiveDefinite):
            change = change * np.eye(leaf.shape[-1])
        change = change + LEAST_NUDGE * isinstance(constraint, constraints.Real)
        # Both ways, as a maximum may lie on an edge of the density's support.
        return np.stack([leaf + change, leaf - change], axis=1)

    density, nudged = density.replace(gaps=False), constraints.each(nudge, sets, params)
    sums = np.zeros((n_rows(params), 3, density.k))
    for _, rows in _chunks(data):
        rows = jax.device_put(rows)
        each = (tree_take((params, nudged), i) for i in range(len(sums)))
        sums += jax.device_get([_jolts(density, *one, rows, small=data.small) for one in each])
    weight = sums[:, 0]
    return (sums[:, 1:].min(axis=1) > MAX_CHANGE * weight) & (weight > data.row_weight / 2)


def show(params: Params) -> str:
    """One short line for each leaf."""
    names = leaf_names(params)
    with np.printoptions(threshold=12, edgeitems=2, formatter={"float": "{:.5g}".format}):
        values = [
            " ".join(str(np.asarray(leaf)[None])[1:-1].split()) for leaf in jax.tree.leaves(params)
        ]
    width = max(map(len, names))
    return "\n".join(f"{name:<{width}}  {value}" for name, value in zip(names, values, strict=True))
