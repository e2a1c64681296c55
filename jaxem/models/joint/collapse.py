"""Classes that have shrunk onto a few rows, found without knowing what the parameters mean."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxem.core import constraints
from jaxem.core.chunks import Rows, n_rows
from jaxem.core.compiling import program
from jaxem.core.data import Dataset
from jaxem.core.model import Params, Review
from jaxem.core.newton import nudges
from jaxem.core.numerics import tree_take
from jaxem.core.tilts import allowed
from jaxem.models.joint.density import Density
from jaxem.models.joint.probes import chunks

# A class has collapsed if a nudge moves the log-density of its rows by so many nats each.
MAX_CHANGE = 0.1


@program()
def _jolts(density: Density, params: Params, nudged: Params, rows: Rows) -> Array:
    """Each class's weight, and how much its rows' log-density changes by each of two nudges."""
    table = density.table(params, rows.x)
    shares = jax.nn.softmax(allowed(table, rows), axis=0) * rows.weights
    change = abs(jax.vmap(density.table, (0, None))(nudged, rows.x) - table)
    changes = jnp.where(shares > 0, shares * jnp.fmin(change, 1), 0)
    return jnp.concatenate([shares[None], changes]).sum(axis=-1)


def _collapsed(density: Density, sets: PyTree, params: Params, data: Dataset) -> np.ndarray:
    """`[restarts, k]`: the classes that are as narrow as rounding allows."""
    # Both ways, as a maximum may lie on an edge of the density's support.
    nudged = jax.tree.map(lambda a, b: np.stack([a + b, a - b], 1), params, nudges(sets, params))
    density = density.replace(gaps=False)
    sums = np.zeros((n_rows(params), 3, density.k))
    for _, rows in chunks(data):
        rows = jax.device_put(rows)
        each = (tree_take((params, nudged), i) for i in range(len(sums)))
        sums += jax.device_get([_jolts(density, *one, rows, quick=data.small) for one in each])
    weight = sums[:, 0]
    return (sums[:, 1:].min(axis=1) > MAX_CHANGE * weight) & (weight > data.row_weight / 2)


def review(density: Density, sets: PyTree, params: Params, data: Dataset) -> Review:
    """A collapsed class is widened by giving it the positive parameters of the average other."""
    found = _collapsed(density, sets, params, data)

    def widen(constraint: constraints.Constraint, leaf: np.ndarray) -> np.ndarray:
        spread = isinstance(constraint, constraints.Positive | constraints.PositiveDefinite)
        if not (spread and constraint.shape[:1] == (density.k,)):
            return np.array(leaf)
        narrow = np.broadcast_to(found.T, leaf.T.shape).T
        usual = np.ma.masked_array(leaf, narrow).mean(axis=1, keepdims=True).filled(np.nan)
        return np.where(narrow, usual, leaf)

    widened = constraints.each(widen, sets, params)
    if len(some := np.flatnonzero(found.any(axis=1))):
        # Where that does not help, the restart ranks last.
        still = _collapsed(density, sets, tree_take(widened, some), data).any(axis=1)
        for leaf in jax.tree.leaves(widened):
            leaf[some[still]] = np.nan
    return Review(widened, np.where(found, "it is as narrow as rounding allows", ""))
