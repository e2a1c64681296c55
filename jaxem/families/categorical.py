"""Independent categorical columns: in a mixture, latent class analysis."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxem.core import constraints, tables
from jaxem.core.data import Dataset
from jaxem.core.numerics import namespace
from jaxem.core.priors import Dirichlet
from jaxem.families import discrete, labels
from jaxem.families.discrete import Discrete, log
from jaxem.families.labels import Levels


class CategoricalParams(NamedTuple):
    """The probability of each of a column's levels, then zeros up to the longest column."""

    probs: Float[Array, "k d levels"]


def _spread(packed: Array, used: np.ndarray, otherwise: float = 0.0) -> Array:
    """The inverse of `array[:, used]`."""
    return jnp.where(
        used, packed[:, np.maximum(used.cumsum() - 1, 0).reshape(used.shape)], otherwise
    )


class RaggedSimplex(constraints.Simplex):
    """Distributions `[k, d, levels]` of which column j uses its first `sizes[j]` entries."""

    sizes: tuple[int, ...] = eqx.field(static=True, default=())

    @property
    def used(self) -> np.ndarray:
        return np.arange(self.shape[-1]) < np.array(self.sizes)[:, None]

    def constrain(self, free: Array) -> Array:
        if not free.size:
            return jnp.ones(self.shape, free.dtype)
        return super().constrain(_spread(free, self.used[:, 1:], -np.inf))

    def unconstrain(self, value: Array) -> Array:
        return super().unconstrain(value)[:, self.used[:, 1:]]

    def _closed(self, fixed: Any) -> Any:
        return namespace(fixed).where(self.used, fixed, 0)

    def violation(self, value: np.ndarray) -> str | None:
        if (np.nan_to_num(value) * ~self.used).any():
            return "be zero beyond each column's number of levels"
        return super().violation(self._closed(value))

    def hold(self, value: Array, fixed: Array) -> Array:
        return super().hold(value, self._closed(fixed))

    def count(self, fixed: np.ndarray) -> int:
        return super().count(self._closed(fixed))


def _is_list(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes)


def _read_levels(levels: Any) -> tuple[Any, ...] | None:
    """One tuple of labels, or a tuple of those."""
    if levels is None:
        return None
    entries = list(levels) if _is_list(levels) and not isinstance(levels, dict) else []
    nested = bool(entries) and all(map(_is_list, entries))
    columns = [tuple(map(labels.plain, one)) for one in (entries if nested else [entries])]
    for one in columns:
        gaps = any(label is None or label != label or _is_list(label) for label in one)
        if gaps or not one or len(set(one)) < len(one):
            raise ValueError(
                "levels must be a list of distinct labels for all columns, such as range(1, 6), "
                f"or one such list for each column; got {levels!r}."
            )
    return tuple(columns) if nested else columns[0]


class Categorical(Discrete):
    """log p(x) = sum over columns j of log probs[j, x[j]].

    Cells are any numbers or strings, and each column has levels of its own. None, NaN or a data
    frame's null is a missing cell. `fit.levels` has the labels, in the order of `probs`.

    Args:
        prior: a `Dirichlet` on each column's probabilities, for MAP estimates.
        levels: the labels of all columns, or a list of labels for each column. By default `fit`
            takes those that occur, in sorted order.
    """

    levels: Any = eqx.field(static=True, default=None, converter=_read_levels, kw_only=True)

    conjugate: ClassVar[type] = Dirichlet
    takes_text: ClassVar[bool] = True

    @property
    def _shared(self) -> bool:
        """Whether one list of levels serves any number of columns."""
        return not isinstance(self.levels[0], tuple)

    def _levels(self, d: int) -> tuple[Levels, ...]:
        if self.levels is None:
            raise ValueError(
                "Categorical() finds its levels only in `fit`, on one host; here it needs them, "
                "as in Categorical(levels=range(3))."
            )
        levels = (self.levels,) * d if self._shared else self.levels
        if len(levels) != d:
            raise ValueError(f"x has {d} columns, but Categorical has levels for {len(levels)}.")
        return levels

    def _values(self, d: int) -> tuple[Float[np.ndarray, "d levels"], np.ndarray]:
        """The number that stands for each level, and which entries are levels."""
        levels = self._levels(d)
        values = np.full((d, max(map(len, levels))), np.nan)
        for row, known in zip(values, levels, strict=True):
            row[: len(known)] = labels.values(known)
        return values, ~np.isnan(values)

    def features(self, x: Float[Array, "d n"]) -> Float[Array, "f n"]:
        values, used = self._values(len(x))
        return discrete.stack(x[used.nonzero()[0]] == values[used][:, None]).astype(float)

    def natural(self, params: CategoricalParams) -> Float[Array, "k f"]:
        probs = params.probs[:, self._values(params.probs.shape[1])[1]]
        return jnp.hstack([jnp.zeros_like(probs[:, :1]), log(probs)])

    def m_step(self, stats: Float[Array, "k f"]) -> CategoricalParams:
        d = (stats.shape[1] - 1) // len(self.levels) if self._shared else len(self.levels)
        used = self._values(d)[1]
        counts = _spread(stats[:, 1:], used)
        if self.prior is not None:
            counts += (self.prior.concentration - 1) * used
        return CategoricalParams(discrete.ratio(counts, counts.sum(axis=2, keepdims=True)))

    def constraints(self, params: CategoricalParams) -> Any:
        sizes = tuple(map(len, self._levels(params.probs.shape[1])))
        return CategoricalParams(RaggedSimplex(params.probs.shape, sizes))  # type: ignore[arg-type]

    def blank(self, k: int) -> CategoricalParams:
        assert self.width is not None
        return CategoricalParams(np.full((k, *self._values(self.width)[0].shape), np.nan))  # type: ignore[arg-type]

    def embed(self, x: Array) -> Array:
        seen = ~jnp.isnan(x)[self._values(len(x))[1].nonzero()[0]]
        return 2**0.5 * discrete.mean_filled(self.features(x)[1:], seen)

    def locate(self, params: CategoricalParams) -> Array:
        return 2**0.5 * params.probs[:, self._values(params.probs.shape[1])[1]]

    @property
    def expects_text(self) -> bool:
        if self.levels is None:
            return False
        return not all(map(labels.is_numeric, [self.levels] if self._shared else self.levels))

    def read(self, data: Any) -> Dataset:
        table = super().read(labels.read_cells(data, self.expects_text))
        if self.levels is None or not labels.has_text(table):
            return table
        return labels.to_numbers(table, self._levels(table.x.shape[1]))

    def check(self, data: Dataset) -> None:
        levels = self._levels(data.x.shape[1])
        for start, rows in data.scan():
            tables.check_finite(data, start, rows.x)
            for j, cells in enumerate(np.ascontiguousarray(rows.x.T)):
                if (bad := ~np.isin(cells, labels.values(levels[j])) & ~np.isnan(cells)).any():
                    row = int(bad.argmax())
                    labels.refuse_label(data, start + row, j, labels.plain(cells[row]), levels[j])

    def bind(self, data: Dataset, k: int) -> tuple[Self, Dataset]:
        found = labels.find_levels(data) if self.levels is None else self._levels(data.x.shape[1])
        known = self.replace(levels=found)
        return super(Categorical, known).bind(known.read(data), k)

    def columns(self, params: CategoricalParams, names: list[str]) -> dict[str, np.ndarray]:
        by_column = zip(names, self.levels, params.probs.swapaxes(0, 1), strict=False)
        return {
            name: np.array([f"{known[p.argmax()]!s:.12} ({p.max():.0%})" for p in probs])
            for name, known, probs in by_column
        }

    def extras(self) -> dict[str, Callable[[Any], Any]]:
        return {"levels": lambda _: self.levels}

    def decode(self, table: np.ndarray) -> np.ndarray:
        return labels.to_labels(table, self.levels)

    def impute(self, eta: Array, x: Array, shares: Array, key: PRNGKeyArray | None) -> Array:
        """Labels have no mean, so without a key a cell gets its likeliest level."""
        values, used = self._values(len(x))
        scores = jnp.log(_spread(shares.T @ jnp.exp(eta[:, 1:]), used))
        places = scores.argmax(axis=2) if key is None else jax.random.categorical(key, scores)
        return jnp.take_along_axis(jnp.asarray(values), places.T, axis=1)

    def sample(
        self, rng: np.random.Generator, params: CategoricalParams, z: np.ndarray
    ) -> np.ndarray:
        table = np.empty((len(z), len(self.levels)))
        for j, known in enumerate(self.levels):
            for component, probs in enumerate(params.probs[:, j, : len(known)]):
                rows = np.flatnonzero(z == component)
                table[rows, j] = rng.choice(labels.values(known), len(rows), p=probs / probs.sum())
        return self.decode(table)
