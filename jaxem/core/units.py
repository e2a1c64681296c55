"""Robust units for the columns of a table, so that no offset or scale reaches the arithmetic."""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxem.core import tables
from jaxem.core.chunks import Rows
from jaxem.core.data import Dataset
from jaxem.core.model import Module

# Rows from which a column's centre, spread and resolution are estimated.
SAMPLE_ROWS = 2048
# Squares of working values, times any precision, must stay finite.
MAX_WORKING_VALUE = 1e100
# A column's tightest group is its narrowest run of this many distinct values, or one in this many.
RUN_LENGTH, RUNS = 8, 64
# Columns are described together, in as many cells as fit in a cache.
CELLS_AT_ONCE = 1 << 15


class Columns(NamedTuple):
    """What each column looks like, in the data's units. A constant column has zero spread."""

    centre: np.ndarray
    """The weighted median."""
    spread: np.ndarray
    """The weighted median of the deviations that are not zero."""
    tightest: np.ndarray
    """The width of the narrowest group of values. Unlike the spread, far groups leave it small."""
    step: np.ndarray
    """The gap between levels, where values are coded or rounded; else zero."""


def _median(values: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """`[d, 1]` lower medians, NaN aside: the same for integer weights as for repeated rows."""
    if weights is None:
        middle = ((~np.isnan(values)).sum(axis=1, keepdims=True) - 1) // 2
        return np.take_along_axis(np.sort(values), middle, 1)
    order = values.argsort()
    values = np.take_along_axis(values, order, 1)
    below = (weights[order] * ~np.isnan(values)).cumsum(axis=1)
    return np.take_along_axis(values, (2 * below < below[:, -1:]).sum(axis=1, keepdims=True), 1)


def _describe(values: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """The fields of `Columns` as `[4, d]`, for cells `[d, n]`."""
    # Halved, so that differences of the largest floats do not overflow.
    values = np.ascontiguousarray(values, np.float64) / 2
    centre = _median(values, weights)
    spread = _median(np.where(values == centre, np.nan, np.abs(values - centre)), weights)[:, 0]
    levels = np.sort(values)
    levels[:, 1:][levels[:, 1:] == levels[:, :-1]] = np.nan
    levels = np.sort(np.pad(levels, [(0, 0), (0, 1)], constant_values=np.nan))
    count, last = (~np.isnan(levels)).sum(axis=1), levels.shape[1] - 1

    def narrowest(run: np.ndarray) -> np.ndarray:
        ends = np.take_along_axis(levels, np.minimum(np.arange(last + 1) + run[:, None], last), 1)
        return np.fmin.reduce(ends - levels, axis=1)

    tightest = narrowest(np.minimum(np.maximum(RUN_LENGTH, count // RUNS), count - 1))
    seen = ~np.isnan(values)
    n = np.maximum(seen.sum(axis=1), 0 if weights is None else seen @ weights)
    step = np.fmin.reduce(np.diff(levels), axis=1) * (2 * count <= n)
    widths = np.minimum([spread, np.minimum(tightest, spread), step], np.finfo(float).max / 4)
    return 2 * np.nan_to_num(np.vstack([centre.T, widths]))


def _rare_values(data: Dataset, columns: np.ndarray) -> list[np.ndarray]:
    """The first few distinct values of some columns, from all the data."""
    found = [np.empty(0)] * len(columns)
    for _, rows in data.scan():
        for i, j in enumerate(columns):
            values = rows.x[:, j]
            if len(found[i]) < SAMPLE_ROWS and not (values == found[i][:1].sum()).all():
                found[i] = np.union1d(found[i], values[~np.isnan(values)])
            elif not len(found[i]):
                found[i] = np.zeros(1)
    return found


def describe_columns(data: Dataset, sample: Rows) -> Columns:
    """Describe each column from a sample, and from all rows where the sample shows no variation."""
    weights = None if data.weights is None else sample.weights
    parts = np.array_split(sample.x.T, min(sample.x.shape[1], -(-sample.x.size // CELLS_AT_ONCE)))
    described = np.hstack([_describe(part, weights) for part in parts])
    flat = np.flatnonzero(described[1] == 0)
    for j, values in zip(flat.tolist(), _rare_values(data, flat) if len(flat) else [], strict=True):
        described[:, j] = _describe(np.repeat(values, 2)[None], None)[:, 0]
    return Columns(*described)


class Units(Module):
    """The map z = (x - centre) / scale. Scales are powers of two, so dividing by them is exact."""

    centre: Float[np.ndarray, " d"]
    scale: Float[np.ndarray, " d"]

    @classmethod
    def near(cls, centre: np.ndarray, spread: np.ndarray) -> Self:
        """Units with the scales nearest to `spread`."""
        return cls(centre, np.exp2(np.clip(np.round(np.log2(spread)), -1020, 1020)))

    def to_working(self, points: Any) -> Any:
        """Points with columns last."""
        return points / self.scale - self.centre / self.scale

    def to_data(self, points: Any) -> Any:
        """The inverse of `to_working`."""
        return (points + self.centre / self.scale) * self.scale

    def encode(self, x: Float[Array, "d n"]) -> Float[Array, "d n"]:
        """A chunk in working units. Only a query can be far enough away to be clipped."""
        z = x * (1 / self.scale)[:, None] - (self.centre / self.scale)[:, None]
        return jnp.clip(z, -MAX_WORKING_VALUE, MAX_WORKING_VALUE)

    def check_range(self, data: Dataset) -> None:
        """Refuse a training cell so far from the rest of its column that its square overflows."""
        with np.errstate(over="ignore"):
            limit = MAX_WORKING_VALUE * self.scale
            for start, rows in data.scan():
                largest = max(abs(float(f.reduce(rows.x, axis=None))) for f in (np.fmax, np.fmin))
                if (largest + np.abs(self.centre) > limit).any():
                    far = np.abs(rows.x - self.centre) > limit
                    rule = "that is over 1e100 times its column's spread; use NaN if it is missing"
                    tables.refuse_cells(data, start, rows.x, far, rule)
