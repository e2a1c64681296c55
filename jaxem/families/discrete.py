"""What the families of counts and categories share."""

import math
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxem.core import tables
from jaxem.core.data import Dataset
from jaxem.core.model import Params
from jaxem.core.numerics import in_any_batch, safe_divide, safe_log
from jaxem.families.family import Family

# Stands in for log 0: about the least that float64 holds. Unlike a vast number, it lets the other
# cells of a row decide its class when one cell is impossible under every component.
LOG_TINY = -700.0
# From here on, three terms of Stirling's series are exact in float64.
STIRLING_FROM = 64
# Counts below this have their log-factorials in a table.
TABLED = 4096
# A start has this share of the average component and this count of everything, as a probability
# that began at zero would stay there.
START_BLEND, START_COUNT = 0.05, 0.01
# Beyond this, float64 skips whole numbers.
MAX_COUNT = 2.0**53


def log(p: Array) -> Array:
    """log p, no lower than `LOG_TINY`."""
    return jnp.maximum(safe_log(p), LOG_TINY)


def ratio(a: Array, b: Array) -> Array:
    """a / b, or NaN for 0 / 0, where `Discrete.update` keeps the last value."""
    return safe_divide(a, b, jnp.nan)


def observed(x: Array) -> tuple[Array, Array]:
    """The cells as floats with 0 where they are missing, and 1 where they are not."""
    seen = ~jnp.isnan(x)
    return jnp.where(seen, x, 0).astype(float), seen.astype(float)


def stack(*features: Float[Array, "_ n"]) -> Float[Array, "f n"]:
    """1, then the features."""
    return jnp.concatenate([jnp.ones_like(features[0][:1]), *features])


def mean_filled(points: Float[Array, "e n"], seen: Float[Array, "e n"]) -> Float[Array, "e n"]:
    """Points for seeding, with each missing cell at the mean of its column."""
    means = safe_divide((points * seen).sum(axis=1), seen.sum(axis=1))
    return jnp.where(seen > 0, points, means[:, None])


def stirling_error(x: Array) -> Array:
    """log x! - (x log x - x) for whole numbers. Far faster than `gammaln`, and nothing cancels."""
    few = [math.lgamma(n + 1) - n * math.log(n or 1) + n for n in range(STIRLING_FROM)]
    table = jnp.asarray(few, x.dtype)
    many = jnp.maximum(x, STIRLING_FROM)
    inverse = 1 / many
    series = inverse * (1 / 12 - inverse**2 * (1 / 360 - inverse**2 / 1260))
    small = table.at[jnp.clip(x, 0, STIRLING_FROM - 1).astype("int32")]
    return jnp.where(
        x < STIRLING_FROM,
        small.get(mode="promise_in_bounds"),
        jnp.log(2 * np.pi * many) / 2 + series,
    )


def log_factorial(x: Array) -> Array:
    """log x! for whole numbers."""

    def by_formula() -> Array:
        return x * jnp.log(jnp.maximum(x, 1)) - x + stirling_error(x)

    def by_table() -> Array:
        table = jnp.asarray([math.lgamma(n + 1) for n in range(TABLED)], x.dtype)
        return table.at[jnp.clip(x, 0).astype("int32")].get(mode="promise_in_bounds")

    # Two logarithms a cell would be most of a pass on a CPU. On a GPU, a branch waits for the host.
    return jax.lax.platform_dependent(
        cpu=lambda: jax.lax.cond(in_any_batch((x >= TABLED).any()), by_formula, by_table),
        default=by_formula,
    )


class Discrete(Family):
    """A family of whole numbers or labels. It has no units, and its likelihood is bounded."""

    prior: Any = None
    complete: bool = eqx.field(static=True, default=False, kw_only=True, repr=False)
    """Whether no cell is missing, which spares some work. Only `bind` can know."""

    repeats: ClassVar[bool] = True
    conjugate: ClassVar[type]
    """The kind of prior."""
    rule: ClassVar[str] = "counts are whole numbers from 0, with NaN for a missing cell"

    def __check_init__(self) -> None:
        if self.prior is not None and not isinstance(self.prior, self.conjugate):
            kind, given = self.conjugate.__name__, type(self.prior).__name__
            raise ValueError(f"{self.name} takes a {kind} prior, not a {given}.")

    def with_prior(self, prior: Any) -> Self:
        if self.prior is not None:
            raise ValueError(f"{self.name} already has a prior; give only one.")
        family = self.replace(prior=prior)
        family.__check_init__()
        return family

    def log_prior(self, params: Params, active: Array) -> Array | float:
        if self.prior is None:
            return 0.0
        return jnp.where(active, jax.vmap(self.prior.log_density)(params[0]), 0).sum()

    def update(self, stats: Float[Array, "k f"], params: Params, fixed: Params) -> Params:
        # A component may have rows, and yet none in which some column is observed.
        sound = ~jnp.isnan(stats).any()
        return jax.tree.map(
            lambda new, old: jnp.where(sound & jnp.isnan(new), old, new),
            self.m_step(stats),
            params,
        )

    def start(self, x: Array, shares: Float[Array, "k n"]) -> Params:
        stats = shares @ self.features(x).T
        stats += START_BLEND * stats.mean(axis=0) + START_COUNT
        return self.m_step(stats)

    def _unknown(self, k: int) -> Any:
        """NaN for each component and column."""
        assert self.width is not None
        return np.full((k, self.width), np.nan)

    def allows(self, x: np.ndarray) -> np.ndarray:
        """Which cells are values of this family."""
        valid = (x >= 0) & (x <= MAX_COUNT) if x.dtype.kind != "b" else np.ones_like(x)
        return valid & (x == np.floor(x)) if x.dtype.kind == "f" else valid

    def check(self, data: Dataset) -> None:
        for start, rows in data.scan():
            bad = ~self.allows(rows.x) & ~np.isnan(rows.x)
            tables.refuse_cells(data, start, rows.x, bad, self.rule)

    def bind(self, data: Dataset, k: int) -> tuple[Self, Dataset]:
        self.check(data)
        # Before empty rows are set aside, as a model may keep them.
        complete = not any(np.isnan(rows.x.min()) for _, rows in data.scan())
        bound, data = super().bind(data, k)
        if self.prior is not None:
            self.prior.check(*bound.blank(k)[0].shape[1:])
        return bound.replace(complete=complete), data

    def for_stream(self) -> Self:
        return self.replace(complete=False)

    def for_scoring(self, params: Params) -> tuple[Self, Params]:
        return self.replace(complete=False), params

    def columns(self, params: Params, names: list[str]) -> dict[str, np.ndarray]:
        return dict(zip(names, params[0].T, strict=False))
