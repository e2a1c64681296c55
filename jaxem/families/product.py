"""Tables of mixed types: groups of columns that are independent within a component."""

import functools
import itertools
import numbers
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxem.core.chunks import Cost
from jaxem.core.data import Dataset
from jaxem.core.model import Review
from jaxem.core.numerics import tree_take
from jaxem.families import labels, parts
from jaxem.families.family import Family

Parts = dict[str, Any]
"""One value for each part, by its name."""


class Product(Family):
    """p(x) = the product over parts of each part's density of its own columns.

    Each keyword names a part, as `(family, columns)`. Columns are names or positions, and each
    belongs to exactly one part. The parameters are a dict by those keywords:

        Product(size=(Gaussian(), ["mass", "length"]), kind=(Categorical(), "island"))
    """

    families: Parts
    places: tuple[tuple[str, tuple[Any, ...]], ...] = eqx.field(static=True)
    """Each part's columns, which `bind` turns into positions."""

    takes_text: ClassVar[bool] = True

    def __init__(self, **named: tuple[Family, Any]) -> None:
        self.families, self.places = parts.read_parts(named)
        self.width = None

    @property
    def _columns(self) -> dict[str, list[int]]:
        if not all(isinstance(j, numbers.Integral) for _, some in self.places for j in some):
            raise ValueError(
                "Product looks up column names only in `fit`, on one host; here it needs positions."
            )
        return {name: list(some) for name, some in self.places}

    def _each(self, method: str, *by_part: Parts | None, shared: tuple = ()) -> Parts:
        """Each part's `method`, called with its own entry of each of `by_part`, then `shared`."""
        return {
            name: getattr(self.families[name], method)(
                *(values and values[name] for values in by_part), *shared
            )
            for name, _ in self.places
        }

    def _cells(self, x: Any, axis: int = 0) -> Parts:
        """Each part's columns, unless `split` has already dealt them out."""
        if isinstance(x, dict):
            return x
        return {name: x.take(np.array(some), axis) for name, some in self._columns.items()}

    def _shares(self, eta: Float[Array, "k f"]) -> Parts:
        """Each part's columns of eta or of the statistics. The first is the model's own."""
        ends = [1]
        for name, _ in self.places:
            family = self.families[name]
            ends.append(ends[-1] + jax.eval_shape(family.natural, family.blank(len(eta))).shape[1])
        spans = zip(self.places, itertools.pairwise(ends), strict=True)
        return {name: eta[:, a:b] for (name, _), (a, b) in spans}

    def features(self, x: Any) -> Float[Array, "f n"]:
        features = list(self._each("features", self._cells(x)).values())
        return jnp.concatenate([features[0][:1], *features])

    def natural(self, params: Parts) -> Float[Array, "k f"]:
        etas = list(self._each("natural", params).values())
        return jnp.hstack([jnp.zeros_like(etas[0][:, :1]), *etas])

    def log_density(self, eta: Array, x: Any) -> Float[Array, "k n"]:
        return sum(
            self._each("log_density", self._shares(eta), self._cells(x)).values(), eta[:, :1]
        )

    def shared_features(self, x: Any, dtype: Any) -> Array | None:
        features = list(self._each("shared_features", self._cells(x), shared=(dtype,)).values())
        if any(part is None for part in features):
            return None
        return jnp.concatenate([features[0][:1], *features])

    def log_base(self, x: Any) -> Array | float:
        return sum(self._each("log_base", self._cells(x)).values())

    def log_prior(self, params: Parts, active: Array) -> Array | float:
        return sum(self._each("log_prior", params, shared=(active,)).values())

    def m_step(self, stats: Array) -> Parts:
        return self._each("m_step", self._shares(stats))

    def update(self, stats: Array, params: Parts, fixed: Parts | None) -> Parts:
        return self._each("update", self._shares(stats), params, fixed)

    def constraints(self, params: Parts) -> Parts:
        return self._each("constraints", params)

    def with_prior(self, prior: Any) -> Self:
        raise ValueError("Give each part of a Product its own prior, as in Poisson(prior=...).")

    def embed(self, x: Any) -> Array:
        return jnp.concatenate(list(self._each("embed", self._cells(x)).values()))

    def locate(self, params: Parts) -> Array | None:
        located = self._each("locate", params)
        k = next((len(points) for points in located.values() if points is not None), None)
        if k is None:
            return None
        for name, some in self.places:
            if located[name] is None:
                located[name] = jnp.full((k, len(some)), jnp.nan)
        points = jnp.hstack(list(located.values()))
        # Where only some parts are given, the others are alike in every component.
        return jnp.where(
            jnp.isnan(points).all(axis=1, keepdims=True), points, jnp.nan_to_num(points)
        )

    def start(self, x: Any, shares: Array) -> Parts:
        return self._each("start", self._cells(x), shared=(shares,))

    def around(self, params: Parts, dtype: str) -> Self:
        return self.replace(families=self._each("around", params, shared=(dtype,)))

    def recentre(self, stats: Array, source: Self) -> Array:
        moved = self._each("recentre", source._shares(stats), source.families)
        return jnp.hstack([stats[:, :1], *moved.values()])

    def for_stream(self) -> Self:
        return self.replace(families=self._each("for_stream"))

    def amplification(self, params: Parts, active: Array) -> Array | float:
        return sum(self._each("amplification", params, shared=(active,)).values())

    def encode(self, x: Any) -> Parts:
        return self._each("encode", self._cells(x))

    def to_data_units(self, params: Parts) -> Parts:
        return self._each("to_data_units", params)

    def to_working_units(self, params: Parts) -> Parts:
        return self._each("to_working_units", params)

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

    def _interleave(self, by_part: Parts, xp: Any) -> Any:
        """The parts' `[columns, rows]` in the order of the table."""
        order = np.argsort(np.concatenate(list(self._columns.values())))
        return xp.concatenate([by_part[name] for name, _ in self.places])[order]

    def decode(self, table: np.ndarray) -> np.ndarray:
        decoded = self._each("decode", self._cells(table, 1))
        as_tables = {
            n: np.column_stack(v) if isinstance(v, tuple) else v for n, v in decoded.items()
        }
        return self._interleave({name: cells.T for name, cells in as_tables.items()}, np).T

    def impute(self, eta: Array, x: Any, shares: Array, key: PRNGKeyArray | None) -> Array:
        names = [name for name, _ in self.places]
        keys = (
            None
            if key is None
            else dict(zip(names, jax.random.split(key, len(names)), strict=True))
        )
        by_part = self._shares(eta), self._cells(x), dict.fromkeys(names, shares), keys
        return self._interleave(self._each("impute", *by_part), jnp)

    def sample(self, rng: np.random.Generator, params: Parts, z: np.ndarray) -> np.ndarray:
        drawn = {
            name: self.families[name].sample(rng, params[name], z).T for name, _ in self.places
        }
        return self._interleave(drawn, np).T
