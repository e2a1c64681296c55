"""k-means: one Lloyd step from the same start, whole fits, and the best known inertias."""

import json
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from benchmarks.harness import Timing, per_step, race, reference_file


class Shape(NamedTuple):
    n: int
    d: int
    k: int
    restarts: tuple[int, ...]

    @property
    def name(self) -> str:
        return f"{self.n}x{self.d} k={self.k}"


STEPS = [
    Shape(100_000, 128, 256, (1,)),
    Shape(200_000, 16, 32, (1, 16)),
    Shape(200_000, 2, 16, (1, 16)),
    Shape(90_001, 100, 300, (1,)),
    Shape(187_654, 17, 37, (19,)),
    Shape(212_345, 3, 13, (15,)),
]
WHOLE = [
    Shape(100_000, 128, 256, (1,)),
    Shape(200_000, 16, 32, (1, 10)),
    Shape(200_000, 2, 16, (10,)),
]
SMALL = [Shape(3_000, 3, 5, (2,))]
# Every contender is scored after this many steps, and must agree to this share of the inertia.
COMPARED_STEPS, AGREEMENT = 3, 1e-3
RECORD_SEEDS = 5


def problem(shape: Shape, restarts: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """Float32 groups that overlap, so that no contender converges early, and rows to start from."""
    n, d, k, _ = shape
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(k, d)) * 4 / math.sqrt(d)
    x = (centres[rng.integers(k, size=n)] + rng.normal(size=(n, d))).astype(np.float32)
    return x, x[: restarts * k].reshape(restarts, k, d).copy()


def jaxem_steps(shape: Shape, restarts: int) -> Callable:
    import jaxem

    x, starts = problem(shape, restarts)
    options = {"init": {"centers": starts}, "algorithm": jaxem.EM(), "tol": 0}

    def call(steps: int) -> float:
        return jaxem.fit(jaxem.KMeans(shape.k), x, max_iter=steps, **options).restarts[0].inertia

    return call


def sklearn_steps(shape: Shape) -> Callable:
    from sklearn.cluster import KMeans

    x, starts = problem(shape)

    def call(steps: int) -> float:
        model = KMeans(shape.k, init=starts[0], n_init=1, tol=0, max_iter=steps).fit(x)
        if model.n_iter_ < steps:
            raise RuntimeError(f"converged in {model.n_iter_} of {steps} steps")
        return model.inertia_

    return call


def faiss_steps(shape: Shape) -> Callable:
    import faiss

    x, starts = problem(shape)

    def call(steps: int) -> Callable:
        model = faiss.Kmeans(shape.d, shape.k, niter=steps, max_points_per_centroid=shape.n)
        model.train(x, init_centroids=starts[0])
        return lambda: float(model.assign(x)[0].sum(dtype=float))

    return call


def jaxem_whole(shape: Shape, restarts: int) -> Callable:
    import jaxem

    x, _ = problem(shape)
    return lambda seed: jaxem.fit(jaxem.KMeans(shape.k), x, restarts=restarts, seed=seed).inertia


def sklearn_whole(shape: Shape, restarts: int, tol: float) -> Callable:
    from sklearn.cluster import KMeans

    x, _ = problem(shape)
    options = {"n_init": restarts, "tol": tol, "max_iter": 10_000}
    return lambda seed: KMeans(shape.k, random_state=seed, **options).fit(x).inertia_


PEERS = {"scikit-learn": sklearn_steps, "faiss": faiss_steps}


def _step_row(shape: Shape, restarts: int, timings: dict[str, Timing]) -> dict[str, Any]:
    ours = timings[f"jaxem {restarts}"]
    step = per_step(ours) / restarts
    peers = {name: per_step(timings[name]) for name in PEERS}
    inertia = ours.values.get(COMPARED_STEPS, math.nan)
    scored = [timings[name].values for name in PEERS if not timings[name].error]
    gaps = [abs(values[COMPARED_STEPS] / inertia - 1) for values in scored]
    return {
        "case": f"step {shape.name}",
        "restarts": restarts,
        "jaxem ms": ours.error or 1e3 * step,
        **{f"{name} ms": timings[name].error or 1e3 * peers[name] for name in PEERS},
        "ratio": float(np.fmin.reduce(list(peers.values()))) / step,
        "compile s": ours.first_seconds - ours.seconds.get(COMPARED_STEPS, math.nan),
        "peak MB": ours.peak_bytes / 1e6,
        "inertia gap": max(gaps, default=math.nan),
        "ok": not ours.error and all(gap < AGREEMENT for gap in gaps),
    }


def _steps(shape: Shape, rounds: int) -> Iterator[dict[str, Any]]:
    many = 13 if shape.n * shape.k * shape.d > 1e9 or rounds == 1 else 33
    contenders = {
        **{f"jaxem {r}": (jaxem_steps, (shape, r), [COMPARED_STEPS, many]) for r in shape.restarts},
        **{name: (setup, (shape,), [COMPARED_STEPS, many]) for name, setup in PEERS.items()},
    }
    timings = race(contenders, rounds, budget=2.0)
    return (_step_row(shape, r, timings) for r in shape.restarts)


def _whole(shape: Shape, restarts: int) -> dict[str, Any]:
    """Checks, seeding and steps. jaxem runs to a fixed point, which for scikit-learn is tol=0."""
    contenders = {
        "jaxem": (jaxem_whole, (shape, restarts), [0]),
        "scikit-learn": (sklearn_whole, (shape, restarts, 0.0), [0]),
        "scikit-learn, default tol": (sklearn_whole, (shape, restarts, 1e-4), [0]),
    }
    timings = race(contenders, rounds=1)
    ms = {name: 1e3 * timing.seconds.get(0, math.nan) for name, timing in timings.items()}
    ours, peer = (timings[name].values.get(0, math.nan) for name in ("jaxem", "scikit-learn"))
    return {
        "case": f"whole {shape.name}",
        "restarts": restarts,
        **{f"{name} ms": timing.error or ms[name] for name, timing in timings.items()},
        "ratio": ms["scikit-learn"] / ms["jaxem"],
        "compile s": timings["jaxem"].first_seconds - ms["jaxem"] / 1e3,
        "peak MB": timings["jaxem"].peak_bytes / 1e6,
        "inertia gap": ours / peer - 1,
        "ok": not timings["jaxem"].error,
    }


def _records(only: str) -> Iterator[dict[str, Any]]:
    """How far default fits end above the best known inertia."""
    if (folder := reference_file("")) is None:
        return
    for record in json.loads((folder.parent / "references.json").read_text()):
        if record["model"] == "kmeans" and only in (case := f"record {record['id']}"):
            import pandas as pd

            import jaxem

            x, model = pd.read_csv(folder / record["file"]), jaxem.KMeans(record["k"])
            fits = (jaxem.fit(model, x[record["columns"]], seed=s) for s in range(RECORD_SEEDS))
            inertias = [fit.inertia for fit in fits]
            found = {
                "median": np.median(inertias),
                "worst": max(inertias),
                "scikit-learn median": record["default_sklearn_median"],
            }
            yield {"case": case} | {
                f"{name} % above": round(100 * float(value / record["value"] - 1), 3) + 0.0
                for name, value in found.items()
            }


def run(small: bool, only: str) -> Iterator[dict[str, Any]]:
    for shape in SMALL if small else STEPS:
        if only in f"step {shape.name}":
            yield from _steps(shape, rounds=1 if small else 3)
    for shape in SMALL if small else WHOLE:
        if only in f"whole {shape.name}":
            yield from (_whole(shape, restarts) for restarts in shape.restarts)
    if not small:
        yield from _records(only)
