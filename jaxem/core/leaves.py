"""Parameter values that the user gives: whole parameters, or a dict by leaf name."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxem.core import constraints
from jaxem.core.model import Model, Params


def leaf_names(params: Params) -> list[str]:
    """The dotted path of each leaf, such as `components.means`."""
    paths = jax.tree.leaves_with_path(params)
    return [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in paths]


def _find(name: str, names: list[str], option: str) -> int:
    matches = [i for i, full in enumerate(names) if f".{full}".endswith(f".{name}")]
    if name in names:
        return names.index(name)
    if len(matches) != 1:
        problem = "is ambiguous" if matches else "is not a parameter"
        raise ValueError(f"{option}: {name!r} {problem}; the model has {', '.join(names)}.")
    return matches[0]


def _as_leaf(value: Any, blank: np.ndarray, what: str, batched: bool) -> np.ndarray:
    """One leaf, from an array or a dict by component. Trailing axes of length 1 may be left out."""
    if isinstance(value, Mapping):
        leaf = blank.copy()
        for j, entry in value.items():
            if blank.ndim == 0 or j not in range(len(blank)):
                raise ValueError(f"{what} has no entry {j!r}: its shape is {blank.shape}.")
            leaf[j] = _as_leaf(entry, blank[j], f"{what}[{j}]", batched=False)
        return leaf
    try:
        leaf = np.array(value, np.float64)
    except (TypeError, ValueError):
        raise ValueError(f"{what} must be an array of numbers of shape {blank.shape}.") from None
    if np.isinf(leaf).any():
        raise ValueError(f"{what} has an infinite value.")
    if leaf.shape == blank.shape[: leaf.ndim] and leaf.size == blank.size:
        return leaf.reshape(blank.shape)
    if not (batched and leaf.ndim and leaf.shape[1:] == blank.shape and len(leaf)):
        raise ValueError(f"{what} has shape {leaf.shape}, but the model's is {blank.shape}.")
    return leaf


def read_params(model: Model, given: Any, option: str, batched: bool = False) -> Params:
    """Checked parameters in the data's units, with NaN for what is not given.

    If `batched`, values may have a leading restart axis, and the result always has one.
    """
    blank = model.blank()
    blanks = jax.tree.leaves(blank)
    structure: Any = jax.tree.structure(blank)
    names = leaf_names(blank)
    if structure == jax.tree.structure(given):
        given = dict(zip(names, jax.tree.leaves(given), strict=True))
    elif not isinstance(given, Mapping):
        raise ValueError(f"{option} must be the model's params or a dict of {', '.join(names)}.")
    leaves = list(blanks)
    for name, value in given.items():
        i = _find(name, names, option)
        leaves[i] = _as_leaf(value, blanks[i], f"{option}[{name!r}]", batched)

    def check(constraint: constraints.Constraint, value: np.ndarray, name: str) -> None:
        if rule := constraint.violation(value):
            raise ValueError(f"{option}: {name} must {rule}.")

    named = structure.unflatten(names)
    constraints.each(check, model.constraints(blank), structure.unflatten(leaves), named)
    if batched:
        pairs = list(zip(leaves, blanks, strict=True))
        counts = {len(leaf) for leaf, one in pairs if leaf.ndim > one.ndim} or {1}
        if len(counts) > 1:
            raise ValueError(
                f"{option} has leaves with {sorted(counts)} restarts; they must agree."
            )
        leaves = [np.broadcast_to(leaf, (*counts, *one.shape)) for leaf, one in pairs]
    return structure.unflatten(leaves)


def overlay(params: Params, given: Params | None) -> Params:
    """`params` on the host, with every value of `given` that is not NaN put in."""
    if given is None:
        return params
    return jax.tree.map(lambda a, b: np.where(np.isnan(b), a, b), params, given)
