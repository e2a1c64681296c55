"""Whether chains have forgotten where they began."""

import numpy as np
from scipy import special

# Each half of a chain needs two draws to have a variance.
MIN_DRAWS = 4


def _normal_scores(x: np.ndarray) -> np.ndarray:
    """The normal quantile of each value's rank. Ties share their mean rank."""
    _, index, counts = np.unique(x, return_inverse=True, return_counts=True)
    ranks = counts.cumsum() - (counts - 1) / 2
    return special.ndtri((ranks - 3 / 8) / (x.size + 1 / 4))[index].reshape(x.shape)


def _scale_reduction(x: np.ndarray) -> float:
    if (x == x[:, :1]).all():
        return 1.0 if (x == x[0, 0]).all() else np.inf
    n = x.shape[1]
    return float(np.sqrt((n - 1) / n + x.mean(axis=1).var(ddof=1) / x.var(axis=1, ddof=1).mean()))


def r_hat(draws: np.ndarray) -> float:
    """The split, rank-normalised R-hat of `[chains, draws]`, or NaN if there are too few.

    It is near 1 when the halves of all chains agree in both location and spread
    (Vehtari, Gelman, Simpson, Carpenter and Bürkner).
    """
    if draws.shape[1] < MIN_DRAWS:
        return np.nan
    half = draws.shape[1] // 2
    halves = np.concatenate([draws[:, :half], draws[:, -half:]])
    spread = abs(halves - np.median(halves))
    return max(_scale_reduction(_normal_scores(x)) for x in (halves, spread))
