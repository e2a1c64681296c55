"""Tables of mixed types: groups of columns that are independent within a component."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self

import numpy as np
from jaxtyping import Array

from jaxem.core.chunks import Cost
from jaxem.core.data import Dataset
from jaxem.core.model import Review
from jaxem.core.numerics import tree_take
from jaxem.families import labels
from jaxem.families.family import Family
from jaxem.families.product import parts
from jaxem.families.product.density import Parts, ProductDensity


class Product(ProductDensity):
    """p(x) = the product over parts of each part's density of its own columns.

    Each keyword names a part, as `(family, columns)`. Columns are names or positions, and each
    belongs to exactly one part. The parameters are a dict by those keywords:

        Product(size=(Gaussian(), ["mass", "length"]), kind=(Categorical(), "island"))
    """

    takes_text: ClassVar[bool] = True

    def __init__(self, **named: tuple[Family, Any]) -> None:
        self.families, self.places = parts.read_parts(named)
        self.width = None

    def with_prior(self, prior: Any) -> Self:
        raise ValueError("Give each part of a Product its own prior, as in Poisson(prior=...).")

    def for_stream(self) -> Self:
        return self.replace(families=self._each("for_stream"))

    @property
    def repeats(self) -> bool:  # type: ignore[override]
        return all(family.repeats for family in self.families.values())

    @property
    def expects_text(self) -> bool:
        return any(family.expects_text for family in self.families.values())

    def _tables(self, data: Dataset) -> dict[str, Dataset]:
        return {
            name: parts.select(data, some, self.families[name].takes_text)
            for name, some in parts.positions(self.places, data)
        }

    def read(self, data: Any) -> Dataset:
        table = super().read(labels.read_cells(data, self.expects_text))
        places = parts.positions(self.places, table)
        if not labels.has_text(table):
            return table
        return parts.join(table, places, self._each("read", self._tables(table)))

    def check(self, data: Dataset) -> None:
        self._each("check", {n: parts.select(data, some) for n, some in self._columns.items()})

    def bind(self, data: Dataset, k: int) -> tuple[Self, Dataset]:
        places, bound = (
            parts.positions(self.places, data),
            self._each("bind", self._tables(data), shared=(k,)),
        )
        families, tables = ({name: pair[i] for name, pair in bound.items()} for i in (0, 1))
        data = parts.join(data, places, tables) if labels.has_text(data) else data
        if all(table.kept is not None for table in tables.values()):
            wanted = functools.reduce(np.union1d, [table.kept for table in tables.values()])
            data = data.keep(
                np.isin(np.arange(len(data)) if data.kept is None else data.kept, wanted)
            )
        return self.replace(families=families, places=places, width=data.x.shape[1]), data

    def blank(self, k: int) -> Parts:
        return self._each("blank", shared=(k,))

    def split(self, x: np.ndarray) -> Iterator[tuple[Any, Parts]]:
        groups = {name: list(g) for name, g in self._each("split", self._cells(x, 1)).items()}
        every = np.arange(len(x))
        for chosen in itertools.product(*groups.values()):
            if all(isinstance(index, slice) for index, _ in chosen):
                yield slice(None), dict(zip(groups, (cells for _, cells in chosen), strict=True))
                continue
            rows = functools.reduce(np.intersect1d, [every[index] for index, _ in chosen])
            if len(rows):
                cells = [tree_take(cells, np.searchsorted(every[i], rows)) for i, cells in chosen]
                yield rows, dict(zip(groups, cells, strict=True))

    def with_gaps(self, x: Array) -> Parts | None:
        cells = self._cells(x, 1)
        gappy = {name: g for name, g in self._each("with_gaps", cells).items() if g is not None}
        return cells | gappy if gappy else None

    def cost(self, x: Any, k: int, anchored: bool) -> Cost:
        costs = self._each("cost", self._cells(x, 1), shared=(k, anchored)).values()
        shared, own, flops, _ = map(sum, zip(*costs, strict=True))
        return Cost(shared, own, flops)

    @property
    def name(self) -> str:
        return f"Product({', '.join(f'{n}={self.families[n].name}' for n, _ in self.places)})"

    def uninformed(self, params: Parts) -> Parts:
        return {n: found or params[n] for n, found in self._each("uninformed", params).items()}

    def review(
        self, params: Parts, sizes: np.ndarray, fixed: Parts | None, data: Dataset
    ) -> Review | None:
        widened, causes = dict(params), np.full(sizes.shape, "", object)
        for name, table in self._tables(data).items():
            if review := self.families[name].review(
                params[name], sizes, fixed and fixed[name], table
            ):
                widened[name] = review.widened
                new = (causes == "") & (review.causes != "")
                causes[new] = f"in part {name!r}, " + review.causes[new]
        return Review(widened, causes)

    def data_notes(self, data: Dataset) -> list[str]:
        return list(itertools.chain(*self._each("data_notes", self._tables(data)).values()))

    def columns(self, params: Parts, names: list[str]) -> dict[str, np.ndarray]:
        shown: dict[str, np.ndarray] = {}
        for name, some in self._columns.items():
            own = [names[j] for j in itertools.takewhile(lambda j: j < len(names), some)]
            for heading, values in self.families[name].columns(params[name], own).items():
                shown[f"{name} {heading}" if heading in shown else heading] = values
        return shown

    def extras(self) -> dict[str, Callable[[Any], Any]]:
        found = self._each("extras")

        def gather(extra: str, fit: Any) -> Parts:
            return {name: own[extra](fit) for name, own in found.items() if extra in own}

        return {extra: functools.partial(gather, extra) for own in found.values() for extra in own}

    def for_scoring(self, params: Parts) -> tuple[Self, Parts]:
        pairs = self._each("for_scoring", params)
        families, params = ({name: pair[i] for name, pair in pairs.items()} for i in (0, 1))
        return self.replace(families=families), params

    def decode(self, table: np.ndarray) -> np.ndarray:
        decoded = self._each("decode", self._cells(table, 1))
        as_tables = {
            n: np.column_stack(v) if isinstance(v, tuple) else v for n, v in decoded.items()
        }
        return self._interleave({name: cells.T for name, cells in as_tables.items()}, np).T

    def sample(self, rng: np.random.Generator, params: Parts, z: np.ndarray) -> np.ndarray:
        drawn = {
            name: self.families[name].sample(rng, params[name], z).T for name, _ in self.places
        }
        return self._interleave(drawn, np).T
