"""The default search: how often it reaches the best known optimum, and how soon on large tables."""

import json
import math
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks.harness import race, reference_file

SEEDS = 5
# jaxem's default tolerance, in nats a row, for a large table and for one of 300 rows.
LARGE_TOL, SMALL_TOL = 1e-8, 1e-5 / 300
PEER_STARTS, PEER_STEPS = 10, 30
# scikit-learn's one start on a large table is stopped after this many seconds.
PEER_SECONDS = 90


def groups(n: int, d: int, k: int, apart: float) -> np.ndarray:
    """Float32 groups of unequal size and shape, whose centres are about `apart` sd apart."""
    rng = np.random.default_rng(0)
    centres, shapes = rng.normal(size=(k, d)) * apart / (2 * d) ** 0.5, rng.normal(size=(k, d, d))
    sizes = rng.multinomial(n, rng.dirichlet(np.full(k, 3)))
    parts = [
        centre + rng.normal(size=(size, d)) @ (0.8 * np.eye(d) + 0.6 * shape / d**0.5)
        for centre, shape, size in zip(centres, shapes, sizes, strict=True)
    ]
    return rng.permutation(np.vstack(parts).astype(np.float32))


def with_jaxem(shape: tuple, model: str, restarts: int | None = None) -> Callable:
    import jaxem

    x, chosen = groups(*shape), getattr(jaxem, model)(shape[2])
    return lambda seed: jaxem.fit(chosen, x, restarts=restarts, seed=seed).log_likelihood


def with_kmeans(shape: tuple, library: str) -> Callable:
    from sklearn.cluster import KMeans

    x, k = groups(*shape), shape[2]

    def call(seed: int) -> Callable:
        if library == "bkmeans":
            from bkmeans import BKMeans

            model = BKMeans(n_clusters=k, random_state=seed).fit(x)
        else:
            model = KMeans(k, n_init=PEER_STARTS, random_state=seed).fit(x)
        centers = model.cluster_centers_.astype(float)
        return lambda: -((x - centers[model.predict(x)]) ** 2).sum() / 2

    return call


def with_mixture(shape: tuple, tol: float, starts: int) -> Callable:
    from sklearn.mixture import GaussianMixture

    x = groups(*shape).astype(float)  # Float32 cannot meet the tolerance.

    def call(seed: int) -> Callable:
        options = {"tol": tol, "max_iter": 10_000, "n_init": starts, "random_state": seed}
        model = GaussianMixture(shape[2], **options).fit(x)
        return lambda: model.score(x) * len(x)

    return call


def _from_peer_starts(shape: tuple) -> float:
    """The best end of scikit-learn's own starts. jaxem's `EM()` takes the same steps, sooner."""
    from sklearn.cluster import KMeans

    import jaxem

    x, k, starts = groups(*shape), shape[2], []
    for seed in range(PEER_STARTS):
        z = KMeans(k, n_init=1, random_state=seed).fit(x).labels_
        parts = [x[z == j] for j in range(k)]
        starts.append([(len(p) / len(x), p.mean(axis=0), np.cov(p.T, ddof=0)) for p in parts])
    names = "weights", "means", "covariances"
    init = {name: [[part[i] for part in start] for start in starts] for i, name in enumerate(names)}
    options = {"algorithm": jaxem.EM(), "max_iter": PEER_STEPS}
    return jaxem.fit(jaxem.GaussianMixture(k), x, init=init, **options).log_likelihood


def _kmeans(shape: tuple) -> dict[str, Any]:
    peers = {name: (with_kmeans, (shape, name), [0]) for name in ("scikit-learn", "bkmeans")}
    timings = race({"jaxem": (with_jaxem, (shape, "KMeans"), [0])} | peers, rounds=1, budget=1e-9)
    seconds = {name: t.seconds.get(0, math.nan) for name, t in timings.items()}
    ours = timings["jaxem"].values.get(0, math.nan)
    return (
        {f"{name} s": timing.error or seconds[name] for name, timing in timings.items()}
        | {"ratio": seconds["scikit-learn"] / seconds["jaxem"]}
        | {f"% above {p}": 100 * (ours / timings[p].values.get(0, math.nan) - 1) for p in peers}
        | {"first call s": timings["jaxem"].first_seconds, "ok": not timings["jaxem"].error}
    )


def _mixture(shape: tuple) -> dict[str, Any]:
    ours = race({"": (with_jaxem, (shape, "GaussianMixture"), [0])}, rounds=1)[""]
    deadline = time.monotonic() + PEER_SECONDS
    peer = race({"": (with_mixture, (shape, LARGE_TOL, 1), [0])}, 0, deadline=deadline)[""]
    value = ours.values.get(0, math.nan)
    return {
        "jaxem s": ours.error or ours.seconds[0],
        "scikit-learn s": peer.error or peer.first_seconds,
        "ratio": peer.first_seconds / ours.seconds.get(0, math.nan),
        "nats above one start": value - peer.values.get(0, math.nan),
        "nats above ten starts": value - _from_peer_starts(shape),
        "first call s": ours.first_seconds,
        "ok": not ours.error,
    }


def _many(shape: tuple, restarts: int) -> dict[str, Any]:
    """scikit-learn runs a tenth of the starts, and its time is counted ten times."""
    ours, peer = race(
        {
            "jaxem": (with_jaxem, (shape, "GaussianMixture", restarts), [0]),
            "scikit-learn": (with_mixture, (shape, SMALL_TOL, restarts // 10), [0]),
        },
        rounds=1,
    ).values()
    seconds = ours.seconds.get(0, math.nan), 10 * peer.seconds.get(0, math.nan)
    return {
        "jaxem s": ours.error or seconds[0],
        "scikit-learn s": peer.error or seconds[1],
        "ratio": seconds[1] / seconds[0],
        "first call s": ours.first_seconds,
        "ok": not ours.error,
    }


def _records(only: str) -> Iterator[dict[str, Any]]:
    """Default fits of the Gaussian mixtures whose best known maximum many starts have reached."""
    if (folder := reference_file("")) is None:
        return
    import pandas as pd

    import jaxem

    for record in json.loads((folder.parent / "references.json").read_text()):
        wanted = (record["model"], record.get("status")) == ("gaussian_mixture", "firm")
        if wanted and only in (case := f"record {record['id']}"):
            x = pd.read_csv(folder / record["file"])[record["columns"]]
            model = jaxem.GaussianMixture(record["k"], record["covariance_type"])
            gaps, seconds = [], []
            for seed in range(SEEDS):
                start = time.perf_counter()
                gaps.append(jaxem.fit(model, x, seed=seed).log_likelihood - record["value"])
                seconds.append(time.perf_counter() - start)
            reached = sum(abs(gap) <= 0.01 for gap in gaps)
            yield {
                "case": case,
                "jaxem s": float(np.median(seconds)),
                "seeds that reach it": reached,
            }


def run(small: bool, only: str) -> Iterator[dict[str, Any]]:
    warnings.simplefilter("ignore")
    scale = 100 if small else 1
    cases: list[tuple[str, tuple, Callable]] = [
        ("k-means", (200_000 // scale, 16, 32, 6), _kmeans),
        ("k-means", (200_000 // scale, 2, 100, 40), _kmeans),
        ("mixture", (1_000_000 // scale, 16, 16, 8), _mixture),
        ("restarts", (300, 2, 3, 4), lambda shape: _many(shape, 1000 // scale)),
        ("restarts", (300, 4, 4, 4), lambda shape: _many(shape, 1000 // scale)),
    ]
    for kind, shape, measure in cases:
        if only in (case := "{} {}x{} k={}".format(kind, *shape)):
            yield {"case": case} | measure(shape)
    if not small:
        yield from _records(only)
