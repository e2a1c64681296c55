"""Fits on the default device, through every precision, against answers worked out in float64."""

import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np

from benchmarks import suite_gaussian, suite_kmeans
from benchmarks.harness import reference_file
from tests import hard_inputs as hard

RESTARTS, WIDE_ROWS = 8, 100_000


@contextlib.contextmanager
def every_precision() -> Iterator[None]:
    """Start even a small table in the fastest precision, as a large one would be."""
    from jaxem.engine import plan

    thresholds = {"MIN_FLOAT32_SECONDS": 0, "MIN_EXPANDED_SECONDS": 0, "MIN_FAST_FLOPS": 0}
    with mock.patch.multiple(plan, **thresholds):
        yield


def _fit(model: str, k: int, x: Any, restarts: int = RESTARTS, **settings: Any) -> Any:
    """A fit, which the same call must give again bit for bit."""
    import jax

    import jaxem

    model = getattr(jaxem, model)(k, **settings)
    fit, again = (jaxem.fit(model, x, restarts=restarts) for _ in range(2))
    if not jax.tree.all(jax.tree.map(np.array_equal, fit.params, again.params)):
        raise AssertionError("the same seed gave another fit")
    return fit


def _groups(name: str) -> tuple[hard.Case, np.ndarray, list[np.ndarray]]:
    case = getattr(hard, name)()
    x = case.x.astype(np.float32)
    return case, x, [x[case.labels == j].astype(float) for j in range(case.k)]


def moments(name: str) -> float:
    """The worst error of a mean or a covariance, in the group's standard deviations."""
    case, x, groups = _groups(name)
    means, covariances = _fit("GaussianMixture", case.k, x).params.components
    errors = []
    for rows in (rows for rows in groups if len(rows) > 1):
        sd = rows.std(axis=0)
        distances = abs((means - rows.mean(axis=0)) / sd).max(axis=1)
        spread = covariances[distances.argmin()] - np.cov(rows.T, bias=True)
        errors += [distances.min(), abs(spread / np.outer(sd, sd)).max()]
    return float(np.max(errors))


def inertia(name: str) -> float:
    """The relative error against the sum of squares within the groups."""
    case, x, groups = _groups(name)
    within = sum(((rows - rows.mean(axis=0)) ** 2).sum() for rows in groups)
    return abs(_fit("KMeans", case.k, x).inertia / within - 1)


def plsa(name: str) -> float:
    """The relative error of the log-likelihood, against that of the true topics."""
    case = getattr(hard, name)()
    totals = np.array([case.x[case.labels == j].sum(axis=0) for j in range(case.k)])
    totals = totals[:, totals.any(axis=0)]
    shares = totals / totals.sum(axis=1, keepdims=True)
    best = (totals * np.log(np.where(totals > 0, shares, 1))).sum()
    return abs(_fit("PLSA", case.k, case.x).log_likelihood / best - 1)


def lda(name: str) -> float:
    """The share of the tokens that the topics lose."""
    case = getattr(hard, name)()
    counts = _fit("LDA", case.k, case.x, restarts=1).params.topic_word - 1 / case.k
    return abs(counts.sum() / case.x.sum() - 1)


def record(name: str) -> float:
    """The relative error against a published optimum."""
    import pandas as pd

    records = json.loads((reference_file("").parent / "references.json").read_text())
    (known,) = (one for one in records if one["id"] == name)
    x = pd.read_csv(reference_file(known["file"]))[known["columns"]].dropna()
    if known["model"] == "kmeans":
        return abs(_fit("KMeans", known["k"], x, 256).inertia / known["value"] - 1)
    fit = _fit("GaussianMixture", known["k"], x, 256, covariance=known["covariance_type"])
    return abs(fit.log_likelihood / known["value"] - 1)


def steps(name: str) -> float:
    """The relative error of the objective after ten steps on wide rows, against float64's."""
    import jaxem

    if name == "kmeans":
        x, centers = suite_kmeans.problem(suite_kmeans.Shape(WIDE_ROWS, 128, 64, ()))
        model, init = jaxem.KMeans(64), {"centers": centers}
    else:
        x, *start = suite_gaussian.problem(suite_gaussian.Shape(WIDE_ROWS, 32, 64, name, ()))
        model = jaxem.GaussianMixture(64, name)
        init = dict(zip(("weights", "means", "covariances"), start, strict=True))
    options = {"init": init, "algorithm": jaxem.EM(), "tol": 0, "max_iter": 10}
    fast, exact = (jaxem.fit(model, x, dtype=dtype, **options) for dtype in (None, "float64"))
    return abs(fast.objective / exact.objective - 1)


TOLERANCES = {moments: 1e-3, inertia: 1e-9, plsa: 1e-6, lda: 1e-9, record: 1e-6, steps: 1e-5}
# The inputs of a group share their compiled programs, and so a process.
SMALL_GROUPS = [
    (moments, ["three_blobs", "large_offset", "tiny_scale", "tight_real_cluster"]),
    (inertia, ["far_apart_pairs", "sentinel_row"]),
    (record, ["kmeans-wine-k3"]),
    (steps, ["diag"]),
]
GROUPS = [
    *SMALL_GROUPS,
    (moments, ["far_apart_clusters", "mixed_units"]),
    (moments, ["far_apart_pairs", "sentinel_row"]),
    (plsa, ["empty_documents"]),
    (lda, ["many_topics"]),
    (steps, ["full"]),
    (steps, ["kmeans"]),
    (record, ["gmm-faithful-full-k2"]),
    (record, ["gmm-iris-tied-k3"]),
]


def errors_of(check: Callable[[str], float], names: list[str]) -> Callable:
    """A contender whose one call gives the error on each input."""

    def call(_: None) -> list[float]:
        with every_precision():
            return [float(check(name)) for name in names]

    return call
