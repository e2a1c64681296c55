"""Standard errors from the observed information, in the parameters' own units."""

from typing import NamedTuple

import jax
import numpy as np

from jaxem.core import text
from jaxem.core.leaves import leaf_names
from jaxem.core.model import Params
from jaxem.core.numerics import tree_take
from jaxem.study.chart import flatten, unflatten
from jaxem.study.curvature import Curvature, Products

# Errors need the whole matrix: eight of this size squared are then a gigabyte.
MAX_PARAMETERS = 4096
# A logarithm or a logit with a standard error of this much cannot be told from its boundary.
BOUNDARY_ERROR = 10.0
TABLE_ROWS = 24


class Errors(NamedTuple):
    """Standard errors with the entries on a boundary held there, or why there are none."""

    values: Params | None = None
    root: np.ndarray | None = None
    """A matrix whose product with its transpose is the covariance of the entries."""
    boundary: tuple[str, ...] = ()
    withheld: str = ""


def entry_names(params: Params) -> list[str]:
    """A name such as `components.means[1, 0]` for each entry, in the order of `flatten`."""
    leaves = zip(leaf_names(params), jax.tree.leaves(params), strict=True)
    return [
        name + (str(list(index)) if index else "")
        for name, leaf in leaves
        for index in np.ndindex(np.shape(leaf))
    ]


def estimates_table(params: Params, columns: dict[str, Params]) -> str:
    """Each entry's estimate beside some further values."""
    values = np.column_stack([flatten(tree) for tree in (params, *columns.values())])
    rows = ((name, *row) for name, row in zip(entry_names(params), values.tolist(), strict=True))
    return text.table(["", "estimate", *columns], rows, TABLE_ROWS)


def _roots(curvature: Curvature, products: Products) -> tuple[np.ndarray, np.ndarray]:
    """Roots of the covariance, as moves and as mixtures of the products' moves."""
    spectrum = curvature.solve(products)
    mixtures = spectrum.mixtures / np.sqrt(abs(spectrum.fractions))[:, None]
    flat, along = curvature.chart.symmetries
    # Of all equivalent parameters, those that are nearest to the fit's.
    mixtures -= mixtures @ (products.moves @ along.T) @ (flat @ products.moves.T)
    return mixtures @ products.moves, mixtures


def from_curvature(curvature: Curvature, products: Products | None) -> Errors:
    """The errors at a maximum, from the products with every coordinate if those are at hand."""
    chart = curvature.chart
    if (count := int(chart.free.sum())) > MAX_PARAMETERS:
        return Errors(
            withheld=f"They would need a matrix of {count:,} parameters squared; use bootstrap."
        )
    if count == 0:
        return Errors(jax.tree.map(np.zeros_like, chart.params))
    products = products or curvature.dense()
    moves, mixtures = _roots(curvature, products)
    root = (mixtures @ products.changes).T
    most = BOUNDARY_ERROR / curvature.setting.data.row_weight**0.5
    edge = (chart.entry >= 0) & (np.linalg.norm(moves, axis=0) > most)
    unknown = np.isin(np.arange(len(root)), chart.entry[edge])
    if edge.any():
        inside, varied = tree_take(products, ~edge[chart.free]), root.any(axis=1)
        root = (_roots(curvature, inside)[1] @ inside.changes).T
        unknown |= varied & ~root.any(axis=1)
    root[unknown] = np.nan
    # In units such as 1e200 the squares would overflow.
    values = unflatten(np.hypot.reduce(root, axis=1, initial=0), chart.params)
    if not edge.any():
        return Errors(values, root)
    names = tuple(np.array(entry_names(chart.params), object)[chart.entry[edge]])
    why = f"On a boundary, where estimates are not normal: {text.listing(names, 4)}."
    return Errors(values, root, names, why)
