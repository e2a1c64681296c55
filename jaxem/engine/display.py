"""Fits in a notebook."""

from typing import TYPE_CHECKING

import jax
import numpy as np

from jaxem.core import markup
from jaxem.core.leaves import leaf_names

if TYPE_CHECKING:
    from jaxem.engine.results import Fit, Restarts

RESTARTS_SHOWN = 10
# Larger arrays are shown by their corners, so that a notebook stays small.
CELLS_SHOWN = 200


def _leaders(restarts: "Restarts") -> str:
    order = np.argsort(-restarts.score, stable=True)[:RESTARTS_SHOWN]
    columns = {
        "restart": order,
        "objective": [f"{value:.3f}" for value in restarts.objective[order]],
        "status": restarts.status[order],
        "steps": restarts.n_iter[order],
        "start": restarts.start[order],
        "collapsed": [count or "" for count in restarts.collapsed[order].sum(axis=1)],
    }
    return markup.table(list(columns), zip(*columns.values(), strict=True))


def of_restarts(restarts: "Restarts") -> str:
    """How the restarts ended, and the best of them."""
    return f"<div>{markup.tag('p', restarts)}{_leaders(restarts)}</div>"


def of_fit(fit: "Fit") -> str:
    """The summary, with its notes marked, and the parameters and restarts a click away."""
    title, _, body = repr(fit).partition("\nNote: ")[0].partition("\n")
    params = "".join(
        markup.tag("p", f"{name} {leaf.shape}")
        + markup.tag("pre", np.array2string(leaf, 100, 5, threshold=CELLS_SHOWN))
        for name, leaf in zip(leaf_names(fit.params), jax.tree.leaves(fit.params), strict=True)
    )
    parts = [
        markup.tag("strong", title),
        markup.tag("pre", body),
        markup.notes(fit.notes),
        markup.folded("Parameters", params),
        markup.folded("Best restarts", _leaders(fit.restarts)),
    ]
    return f"<div>{''.join(parts)}</div>"
