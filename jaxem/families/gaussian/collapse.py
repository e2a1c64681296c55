"""Which components have collapsed, and how wide they would be had they not.

The likelihood of a mixture is unbounded, so restarts cannot be ranked by it. They are ranked by
the likelihood after each collapsed component is widened to the pooled covariance. A spike on a
few rows then loses what it gained, while a far outlier still pays for a component of its own.
This runs on the host, on parameters with a leading restart axis.
"""

import numpy as np

from jaxem.core import text
from jaxem.core.data import Dataset
from jaxem.families.gaussian.forms import Form
from jaxem.families.gaussian.frame import Frame

# Thin means a variance, in some direction, below this share of the pooled one.
THIN = 0.005
# Few means under this many rows for each of the d + 2 that the thinnest sliver needs.
FEW = 3
# A variance under this many times the floor is on the floor.
ON_FLOOR = 4


def _raise_thin(
    spread: np.ndarray, reference: np.ndarray, below: float
) -> tuple[np.ndarray, np.ndarray]:
    """Matrices whose eigenvalues relative to `reference` are 1 where they were `below`; how many.

    Whitening by the sum of the two keeps this accurate however unlike they are.
    """
    lower = np.linalg.cholesky(spread + reference)
    inverse = np.linalg.inv(lower)
    share, vectors = np.linalg.eigh(inverse @ reference @ inverse.mT)
    thin = share > 1 / (1 + below)
    directions = lower @ vectors
    lift = (directions * np.where(thin, 2 * share - 1, 0)[..., None, :]) @ directions.mT
    return spread + lift, thin.sum(axis=-1)


def _raise(
    form: Form, spread: np.ndarray, reference: np.ndarray, below: float
) -> tuple[np.ndarray, np.ndarray]:
    if form.correlated:
        return _raise_thin(spread, reference, below)
    thin = spread < below * reference
    return np.where(thin, reference, spread), thin.sum(axis=-1)


def _cause(form: Form, at_floor: np.ndarray, flat: int, size: float, data: Dataset) -> str:
    rows = text.counted(max(1, round(size)), "row")
    d = len(at_floor)
    if round(size) <= 1 and not form.tied:
        return "it holds a single row"
    if not flat:
        return f"it is a sliver through {rows}, far thinner than the other components"
    if at_floor.all():
        return f"its {rows} are identical"
    if form.correlated and round(size) <= d:
        return f"it has too few rows ({round(size)}) for a covariance of {d} columns"
    if at_floor.any():
        names = text.listing([data.column_name(j) for j in np.flatnonzero(at_floor)])
        return f"its {rows} have a single value in {names}"
    return f"its {rows} lie exactly on a plane"


def review(
    form: Form,
    frame: Frame,
    spread: np.ndarray,
    floor: np.ndarray,
    sizes: np.ndarray,
    free: np.ndarray,
    data: Dataset,
) -> tuple[np.ndarray, np.ndarray]:
    """The widened spreads `[restarts, k, ...]`, and why each component has collapsed, if it has.

    Only components that are `free` are judged. `floor` is each one's own, `[restarts, k, d]`.
    """
    layout, d = form.layout, len(frame.floor)
    void = frame.constant | frame.dependent
    # Void columns are on the floor in every component, by design.
    floor = np.where(void & (not form.isotropic), 1e-3 * floor, floor)
    precision = layout.diagonal(np.linalg.inv(spread) if form.correlated else 1 / spread)
    few = sizes < FEW * (2 + (d - void.sum() if form.correlated else 1))
    suspect = free & (few | ((precision * floor).sum(axis=-1) > 1 / ON_FLOOR))

    shares = form.broadcast(sizes / sizes.sum(axis=1, keepdims=True))
    pooled = np.broadcast_to((shares * spread).sum(axis=1, keepdims=True), spread.shape)
    coded = layout.from_diagonal(frame.resolution)  # type: ignore[arg-type]
    own = spread[suspect]
    _, flat = _raise(form, own, layout.from_diagonal(floor[suspect]), ON_FLOOR)
    raised, thin = _raise(form, own, _raise(form, pooled[suspect], coded, 1)[0], THIN)
    collapsed = ((flat > 0) | (few[suspect] & (thin > 0))) & (not void.all())

    widened, causes = spread.copy(), np.full(sizes.shape, "", object)
    at_floor = (layout.diagonal(spread) < ON_FLOOR * floor)[suspect]
    for i, (r, j) in zip(np.flatnonzero(collapsed), np.argwhere(suspect)[collapsed], strict=True):
        widened[r, j] = raised[i]
        causes[r, j] = _cause(form, at_floor[i], flat[i], sizes[r, j], data)
    # Every component alike, or a collapsed one would lose to one that has nearly collapsed.
    sharp = free & (precision @ frame.resolution > 1)
    widened[sharp] = _raise(form, widened[sharp], coded, 1)[0]
    return widened, causes
