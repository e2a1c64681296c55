"""Factor analysis: the time for a default fit, and the log-likelihood that it reaches."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks.harness import race

# Rows, columns and factors.
SHAPES = [(1_000, 20, 3), (100_000, 50, 5), (10_000, 500, 10), (200, 5_000, 5)]
SMALL = [(300, 8, 2)]
# jaxem may not be further below the peer than this many nats, in total.
AGREEMENT = 0.01


def table(n: int, d: int, k: int) -> np.ndarray:
    """Standardised columns, as scikit-learn's start needs them, with unequal noise."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n, k)) @ rng.normal(size=(k, d))
    x += rng.normal(size=(n, d)) * rng.uniform(0.5, 2, d) * k**0.5
    return x / x.std(axis=0)


def with_jaxem(n: int, d: int, k: int) -> Callable:
    import jaxem

    x = table(n, d, k)
    return lambda restarts: jaxem.fit(jaxem.FactorAnalysis(k), x, restarts=restarts).log_likelihood


def with_sklearn(n: int, d: int, k: int) -> Callable:
    from sklearn.decomposition import FactorAnalysis

    x = table(n, d, k)

    def call(_: Any) -> Callable:
        model = FactorAnalysis(k, random_state=0).fit(x)
        return lambda: log_likelihood(x - model.mean_, model.components_.T, model.noise_variance_)

    return call


def log_likelihood(centred: np.ndarray, loadings: np.ndarray, noise: np.ndarray) -> float:
    """Without the matrix of columns by columns that scikit-learn's own `score` would form."""
    y, sds = centred / noise**0.5, noise[:, None] ** 0.5
    axes, lengths, _ = np.linalg.svd(loadings / sds, full_matrices=False)
    squares = (y**2).sum() - ((y @ axes) ** 2 / (1 + lengths**-2)).sum()
    log_det = np.log(2 * np.pi * noise).sum() + np.log1p(lengths**2).sum()
    return -float(squares + len(y) * log_det) / 2


def run(small: bool, only: str) -> Iterator[dict[str, Any]]:
    for shape in SMALL if small else SHAPES:
        name = "{}x{} k={}".format(*shape)
        if only not in name:
            continue
        contenders = {"jaxem": (with_jaxem, shape, [1, None]), "peer": (with_sklearn, shape, [1])}
        ours, peer = race(contenders, rounds=1 if small else 2, budget=4).values()
        one, theirs = ours.seconds.get(1, math.nan), peer.seconds.get(1, math.nan)
        gap = ours.values.get(1, math.nan) - peer.values.get(1, math.nan)
        yield {
            "case": name,
            "one start s": ours.error or one,
            "default search s": ours.seconds.get(None, math.nan),
            "scikit-learn s": peer.error or theirs,
            "ratio, one start": theirs / one,
            "first call s": ours.first_seconds,
            "log-likelihood gap": gap,
            "ok": not (ours.error or gap < -AGREEMENT),
        }
