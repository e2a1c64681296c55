"""Rows as any pytree of arrays, whose leaves keep their shapes and whole numbers."""

import numbers
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from jaxem.core import tables, text
from jaxem.core.chunks import rows_last
from jaxem.core.data import Dataset
from jaxem.core.sources import Sliced


class _Stored(Sliced):
    """An array on disk, with rows of any shape."""

    def __init__(self, values: Any) -> None:
        self.values, self.shape = values, tuple(values.shape)

    def _read(self, start: int, stop: int) -> np.ndarray:
        return np.asarray(self.values[start:stop])


def _is_cells(node: Any) -> bool:
    """Whether a list or tuple holds numbers, or lists of them, and so stands for an array."""
    if isinstance(node, list) and node and isinstance(node[0], list | tuple):
        node = node[0]
    cell = numbers.Number | np.bool_ | str | None
    return isinstance(node, list | tuple) and all(isinstance(v, cell) for v in node[:1])


def _read_leaf(leaf: Any, name: str) -> Any:
    in_memory = isinstance(leaf, np.ndarray | list | tuple | range) or hasattr(leaf, "to_numpy")
    if (not isinstance(leaf, Iterable) and not np.shape(leaf)) or getattr(leaf, "shape", 1) == ():
        raise ValueError(
            f"{name} is the single value {leaf!r}, but needs one for each row; the function can "
            "take constants from its enclosing scope."
        )
    if isinstance(leaf, jax.Array):
        return leaf
    try:
        if hasattr(leaf, "toarray") or not (in_memory or hasattr(leaf, "shape")):
            return tables.read_table(leaf).x
        if not in_memory:
            return _Stored(leaf)
        if isinstance(leaf, np.ma.MaskedArray):
            leaf = np.where(leaf.mask, np.nan, leaf.data)
        array = np.asarray(leaf)
        if array.dtype.kind in "biu" or jax.dtypes.issubdtype(array.dtype, np.floating):
            return array
        return tables.read_table(leaf).x.reshape(array.shape)
    except ValueError as error:
        raise ValueError(str(error) if name == "x" else f"In {name}: {error}") from None


def read_rows(x: Any) -> Dataset:
    """Leaves with the same number of rows. A data frame is one leaf, whose rows are vectors."""
    if isinstance(x, Dataset):
        return x
    structure: Any
    paths, structure = jax.tree.flatten_with_path(x, is_leaf=_is_cells)
    names = [f"x{jax.tree_util.keystr(path)}" for path, _ in paths]
    leaves = [_read_leaf(leaf, name) for name, (_, leaf) in zip(names, paths, strict=True)]
    counts = [leaf.shape[0] for leaf in leaves]
    if len(set(counts)) > 1:
        found = [f"{name} has {count:,}" for name, count in zip(names, counts, strict=True)]
        raise ValueError(f"Every array needs the same number of rows, but {text.listing(found)}.")
    if not any(counts):
        raise ValueError("x has no rows.")
    named = [name for name in getattr(x, "columns", ()) if isinstance(name, str)]
    return Dataset(structure.unflatten(leaves), tuple(named) or None)


def one_row(x: PyTree) -> PyTree:
    """A stand-in for a chunk of one row of `x`."""

    def zeros(leaf: Any) -> np.ndarray:
        dtype = leaf[:1].dtype if isinstance(leaf, Sliced) else leaf.dtype
        return np.zeros((1, *leaf.shape[1:]), dtype)

    return rows_last(jax.tree.map(zeros, x))


def layout(x: PyTree) -> str:
    """The shapes in one row of `x`, such as `(array[3], scalar)`."""
    shapes = jax.tree.map(lambda a: f"array{list(a.shape[1:])}" if a.shape[1:] else "scalar", x)
    return str(shapes).replace("'scalar'", "scalar").replace("'array[", "array[").replace("]'", "]")
