"""The maths of a product of families: their features and natural parameters, side by side."""

import itertools
import numbers
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxem.families.family import Family

Parts = dict[str, Any]
"""One value for each part, by its name."""


class ProductDensity(Family):
    """The half of `Product` that runs on the device."""

    families: Parts
    places: tuple[tuple[str, tuple[Any, ...]], ...] = eqx.field(static=True)
    """Each part's columns, which `bind` turns into positions."""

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

    def amplification(self, params: Parts, active: Array) -> Array | float:
        return sum(self._each("amplification", params, shared=(active,)).values())

    def encode(self, x: Any) -> Parts:
        return self._each("encode", self._cells(x))

    def to_data_units(self, params: Parts) -> Parts:
        return self._each("to_data_units", params)

    def to_working_units(self, params: Parts) -> Parts:
        return self._each("to_working_units", params)

    def _interleave(self, by_part: Parts, xp: Any) -> Any:
        """The parts' `[columns, rows]` in the order of the table."""
        order = np.argsort(np.concatenate(list(self._columns.values())))
        return xp.concatenate([by_part[name] for name, _ in self.places])[order]

    def impute(self, eta: Array, x: Any, shares: Array, key: PRNGKeyArray | None) -> Array:
        names = [name for name, _ in self.places]
        keys = (
            None
            if key is None
            else dict(zip(names, jax.random.split(key, len(names)), strict=True))
        )
        by_part = self._shares(eta), self._cells(x), dict.fromkeys(names, shares), keys
        return self._interleave(self._each("impute", *by_part), jnp)
