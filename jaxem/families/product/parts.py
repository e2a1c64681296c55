"""Which columns of a table belong to which part of a `Product`."""

import dataclasses
import numbers
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxem.core import text
from jaxem.core.data import Dataset
from jaxem.families import labels
from jaxem.families.family import Family

Places = tuple[tuple[str, tuple[Any, ...]], ...]


def read_parts(named: Mapping[str, Any]) -> tuple[dict[str, Family], Places]:
    """Check the arguments of a `Product`."""
    example = 'Product(size=(Gaussian(), ["a", "b"]), kind=(Categorical(), "c"))'
    if not named:
        raise ValueError(f"A Product needs parts, as in {example}.")
    families, places = {}, []
    for name, part in named.items():
        family, some = part if isinstance(part, tuple | list) and len(part) == 2 else (None, ())
        many = isinstance(some, Iterable) and not isinstance(some, str)
        some = tuple(map(labels.plain, some if many else [some]))
        valid = all(isinstance(j, str | int) and not isinstance(j, bool) for j in some)
        if not (isinstance(family, Family) and some and valid):
            raise ValueError(f"Part {name!r} must be (family, columns), as in {example}.")
        if hasattr(family, "places"):
            raise ValueError(f"Part {name!r} is a Product; list its parts in the outer one.")
        families[name] = family.replace(width=len(some))
        places.append((name, some))
    return families, tuple(places)


def positions(places: Places, data: Dataset) -> Places:
    """The parts' columns as positions in a table, each of which they must use exactly once."""
    d, names = data.x.shape[1], data.columns or ()

    def find(part: str, column: Any) -> int:
        if isinstance(column, str) and column in names:
            return names.index(column)
        if isinstance(column, int) and -d <= column < d:
            return column % d
        has = text.listing(names, 12) if names else f"{text.counted(d, 'column')} without names"
        raise ValueError(f"Part {part!r} asks for column {column!r}, but x has {has}.")

    found = tuple((part, tuple(find(part, j) for j in some)) for part, some in places)
    uses = Counter(j for _, some in found for j in some)
    for j in range(d):
        if uses[j] != 1:
            problem = "is listed twice" if uses[j] else "is in no part"
            raise ValueError(
                f"In x, {data.column_name(j)} {problem}; give each column to exactly one part of "
                "the Product, or drop it."
            )
    return found


class _View:
    """Some columns of a table, which may be on disk."""

    def __init__(self, table: Any, columns: Sequence[int]) -> None:
        self.table, self.columns = table, np.array(columns)
        self.shape = (table.shape[0], len(columns))

    def __getitem__(self, rows: Any) -> np.ndarray:
        return self.table[rows][:, self.columns]


@dataclasses.dataclass(frozen=True, eq=False)
class _Part(Dataset):
    """Some columns, which messages name as the whole table does."""

    shown: tuple[str, ...] = ()

    def column_name(self, j: int | np.integer) -> str:
        return self.shown[j]


def _to_floats(part: Dataset) -> np.ndarray:
    for j, cells in enumerate(part.x.T):
        for kind in set(map(type, cells)):
            if not issubclass(kind, numbers.Real | np.bool_ | None):
                row = next(i for i, cell in enumerate(cells) if type(cell) is kind)
                raise ValueError(
                    f"x has {cells[row]!r} at row {row}, {part.column_name(j)}, which is not a "
                    "real number; give that column to a Categorical() part."
                )
    return part.x.astype(np.float64)


def select(data: Dataset, columns: Sequence[int], takes_text: bool = False) -> Dataset:
    """Some columns, with the rows' weights and labels; as numbers, unless the part takes text."""
    cells = data.x[:, list(columns)] if labels.has_text(data) else _View(data.x, columns)
    names = data.columns and tuple(data.columns[j] for j in columns)
    shown = tuple(map(data.column_name, columns))
    part = _Part(cells, names, data.weights, data.labels, data.kept, shown=shown)
    if takes_text or not labels.has_text(part):
        return part
    return dataclasses.replace(part, x=_to_floats(part))


def join(data: Dataset, places: Places, tables: Mapping[str, Dataset]) -> Dataset:
    """A table of objects with the numbers that its parts have made of them, once all have."""
    if any(map(labels.has_text, tables.values())):
        return data
    table = np.empty(data.x.shape, order="F")
    for name, some in places:
        table[:, list(some)] = tables[name].x
    return dataclasses.replace(data, x=table)
