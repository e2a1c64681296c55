"""Complete rows enter the likelihood only by their mean and scatter, which d + 1 rows can carry."""

import numpy as np
from scipy.linalg import helmert

from jaxem.core.data import Dataset
from jaxem.families.gaussian.frame import Frame

# The rows are replaced only where that costs under about 1e-10 of any residual variance: no
# direction may be thinner than this against the sums of squares, nor against a column's offset.
THINNEST, THINNEST_TO_OFFSET = 1e-6, 1e-12


def condense(data: Dataset, frame: Frame) -> Dataset:
    """The complete rows as the corners of a simplex, then the others; or `data` as it is."""
    live, units = ~frame.constant, frame.units
    d = int(live.sum())
    if d == 0 or len(data) < 2 * (d + 1):
        return data
    total, sums, squares = 0.0, np.zeros(len(live)), np.zeros((len(live), len(live)))
    gappy: list[tuple[np.ndarray, np.ndarray]] = []
    for _, rows in data.scan():
        z, weights = rows.x * (1 / units.scale), rows.weights
        z -= units.centre / units.scale
        if (gaps := np.isnan(z @ np.ones(len(live)))).any():
            # The others would have to be copied, for a pass that they would still dominate.
            if data.on_disk or sum(len(w) for _, w in gappy) + gaps.sum() > len(data) / 2:
                return data
            gappy.append((rows.x[gaps], weights[gaps]))
            z, weights = z[~gaps], weights[~gaps]
        total, sums = total + weights.sum(), sums + weights @ z
        z = z if data.weights is None else z * np.sqrt(weights)[:, None]
        squares += z.T @ z

    mean, squares = sums[live] / total, squares[np.ix_(live, live)] / total
    covariance, offsets = squares - np.outer(mean, mean), (units.centre / units.scale)[live]
    try:
        np.linalg.cholesky(
            covariance - np.diag(THINNEST * np.diag(squares) + THINNEST_TO_OFFSET * offsets**2)
        )
    except np.linalg.LinAlgError:
        return data
    corners = np.zeros((d + 1, len(live)))
    corners[:, live] = mean + (d + 1) ** 0.5 * (np.linalg.cholesky(covariance) @ helmert(d + 1)).T
    parts = [(units.to_data(corners), np.full(d + 1, total / (d + 1))), *gappy]
    x, weights = map(np.concatenate, zip(*parts, strict=True))
    return Dataset(x, data.columns, weights)
