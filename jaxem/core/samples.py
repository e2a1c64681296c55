"""Samples that stand in for a large table, and miss no group worth a component."""

import dataclasses

import numpy as np

from jaxem.core.chunks import Rows
from jaxem.core.data import SCAN_CELLS, Dataset
from jaxem.core.units import SAMPLE_ROWS, Units, describe_columns

# The bulk of the data is marked out by this many random rows.
LANDMARKS = 32
# Distances only set the odds. They are float32 where the bulk is near enough for none to cancel,
# and no value is taken to be so far that its square would overflow there.
NEAR, FARTHEST = 30.0, 1e15


@dataclasses.dataclass(frozen=True, eq=False)
class Sample(Dataset):
    """Some rows with the total weight of all, so that a prior counts as it does on all."""

    @classmethod
    def of(cls, rows: Rows, data: Dataset) -> "Sample":
        """The `rows` drawn from `data`."""
        return cls(rows.x, data.columns, rows.weights, rows.labels)

    @property
    def row_weight(self) -> float:
        return self.total_weight / len(self)


def _reach(z: np.ndarray, landmarks: np.ndarray) -> np.ndarray:
    """Each row's squared distance to the nearest landmark."""
    z = z.astype(landmarks.dtype, copy=False)
    distances = (-2 * landmarks) @ z.T
    distances += (landmarks**2).sum(axis=1, keepdims=True)
    return np.maximum(distances.min(axis=0) + np.einsum("nd,nd->n", z, z), 0)


def _top(values: np.ndarray, count: int) -> np.ndarray:
    return np.argpartition(-values, min(count, len(values) - 1))[:count]


def importance_sample(data: Dataset, units: Units, size: int) -> Rows:
    """`size` weighted rows, on which any sum over rows is about what it is on all.

    A row's chance grows with its distance from the bulk, so that a few far rows are not missed, as
    they would be by a plain sample. This is priority sampling (Duffield, Lund and Thorup, 2007),
    in one pass and in memory that does not grow with the data.
    """
    if len(data) <= size:
        return data.take(slice(None))
    kind = size, units.centre.tobytes(), units.scale.tobytes()
    return data.remember(kind, lambda: _by_priority(data, units, size))


def _by_priority(data: Dataset, units: Units, size: int) -> Rows:
    def points(rows: Rows) -> np.ndarray:
        z = units.to_working(rows.x)
        z[np.isnan(z)] = 0
        return np.clip(z, -FARTHEST, FARTHEST, out=z)

    landmarks, rng = points(data.sample(LANDMARKS)), np.random.default_rng(0)
    if np.abs(landmarks).max() < NEAR:
        landmarks = landmarks.astype(np.float32)
    step = max(1, SCAN_CELLS // 8 // max(landmarks.shape))
    # For each row in the running: its position, share of the weight, reach and ticket.
    parts, bars, mean_reach = [], np.zeros(2), 0.0
    for start in range(0, len(data), step):
        rows = data.take(slice(start, start + step))
        shares, reach = rows.weights / data.total_weight, _reach(points(rows), landmarks)
        tickets, mean_reach = shares / (1 - rng.random(len(shares))), mean_reach + shares @ reach
        part = np.stack([start + np.arange(len(shares)), shares, reach, tickets])
        parts.append(part[:, (tickets >= bars[0]) | (tickets * reach > bars[1])])
        if sum(part.shape[1] for part in parts) > 4 * size:
            part = np.hstack(parts)
            keys = np.stack([part[3], part[3] * part[2]])
            tops = np.stack([_top(key, size + 1) for key in keys])
            parts, bars = [part[:, np.unique(tops)]], np.take_along_axis(keys, tops, 1).min(axis=1)
    positions, shares, reach, tickets = np.hstack(parts)
    boost = np.maximum(1, reach / (mean_reach or 1))
    order = np.argsort(-tickets * boost)
    chosen, bar = order[:size], (tickets * boost)[order[size]]
    positions, shares = positions[chosen].astype(int), np.maximum(shares, bar / boost)[chosen]
    if data.labels is not None:
        missed = np.setdiff1d(data.label_examples(), positions)
        positions = np.append(positions, missed)
        shares = np.append(shares, data.take(missed).weights / data.total_weight)
    order = positions.argsort()
    weights = shares[order] * (data.total_weight / shares.sum())
    return data.take(positions[order])._replace(weights=weights)


def table_sample(data: Dataset, size: int) -> Rows:
    """`importance_sample` of a table, with each column in units of its own spread."""
    centre, spread, *_ = describe_columns(data, data.sample(SAMPLE_ROWS))
    return importance_sample(data, Units.near(centre, np.where(spread > 0, spread, 1)), size)
