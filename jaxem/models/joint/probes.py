"""What the host learns of a log-joint by trying it on the data, and the errors that come of it."""

from collections.abc import Iterator
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree

from jaxem.core import text
from jaxem.core.chunks import Rows, n_rows, pad, round_up, rows_last
from jaxem.core.compiling import program
from jaxem.core.data import Dataset
from jaxem.core.leaves import leaf_names
from jaxem.core.model import Params
from jaxem.core.numerics import tree_take
from jaxem.core.tilts import allowed
from jaxem.models.joint import rewriting
from jaxem.models.joint.density import Density

MIN_ROWS, MAX_ROWS = 512, 4096


def chunks(data: Dataset) -> Iterator[tuple[int, Rows]]:
    """All rows as (first position, chunk), in chunks of one shape."""
    size = int(np.clip(round_up(len(data)), MIN_ROWS, MAX_ROWS))
    for start, rows in data.scan():
        for first in range(0, n_rows(rows), size):
            yield start + first, rows_last(pad(tree_take(rows, slice(first, first + size)), size))


@program()
def _survey(density: Density, params: Params, x: PyTree) -> tuple[Array, Array, Array]:
    def depends(z: Array) -> Array:
        # NaN goes back through every product, even by zero, and through no index or branch.
        values, pull = jax.vjp(lambda params: density.column(params, x, z), params)
        return jnp.isnan(ravel_pytree(pull(jnp.full_like(values, jnp.nan))[0])[0])

    table = density.table(params, x)
    strict = rewriting.apply(rewriting.strict_indexing, density.table, params, x)
    outside = jnp.isnan(strict) & ~jnp.isnan(table)
    return ~jnp.isfinite(table).all(), outside, jax.vmap(depends)(jnp.arange(density.k))


def survey(density: Density, params: Params, data: Dataset) -> Density:
    """The density with what the data show of it. Refuses an index that is out of range."""
    density, gaps, depends = density.replace(gaps=False, used=None), False, np.array(False)
    for start, rows in chunks(data):
        some, outside, found = jax.device_get(_survey(density, params, rows.x, quick=True))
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
    depends |= ~depends.any(axis=0)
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
    for start, rows in chunks(data):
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


def show(params: Params) -> str:
    """One short line for each leaf."""
    names = leaf_names(params)
    with np.printoptions(threshold=12, edgeitems=2, formatter={"float": "{:.5g}".format}):
        values = [
            " ".join(str(np.asarray(leaf)[None])[1:-1].split()) for leaf in jax.tree.leaves(params)
        ]
    width = max(map(len, names))
    return "\n".join(f"{name:<{width}}  {value}" for name, value in zip(names, values, strict=True))
