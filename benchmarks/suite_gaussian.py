"""Gaussian mixtures: the time of one EM step for one restart, from the same start."""

import math
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from benchmarks.harness import Timing, per_step, race


class Shape(NamedTuple):
    n: int
    d: int
    k: int
    form: str
    restarts: tuple[int, ...]

    @property
    def name(self) -> str:
        return f"{self.n}x{self.d} k={self.k} {self.form}"

    @property
    def flops(self) -> float:
        """Of the two matrix products in a step."""
        features = (self.d + 1) * (self.d + 2) / 2 if self.form == "full" else 2 * self.d + 1
        return 4 * self.n * self.k * features


SHAPES = [
    Shape(100_000, 16, 16, "full", (1, 16)),
    Shape(100_000, 2, 8, "full", (64,)),
    Shape(50_000, 64, 16, "full", (1, 8)),
    Shape(100_000, 64, 64, "diag", (1, 8)),
    Shape(87_654, 17, 13, "full", (1, 19)),
    Shape(123_457, 3, 7, "full", (50,)),
    Shape(41_113, 57, 19, "full", (1, 7)),
    Shape(90_001, 71, 50, "diag", (1, 9)),
]
SMALL = [Shape(3_000, 3, 3, "full", (2,))]
# Every contender is scored after this many steps, and must agree to this many nats a row.
COMPARED_STEPS, AGREEMENT = 4, 1e-3


def problem(shape: Shape, restarts: int = 1) -> tuple[np.ndarray, ...]:
    """Overlapping float32 groups; and the weights, means `[restarts, ...]` and covariances."""
    n, d, k, form, _ = shape
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(k, d)) * 4 / math.sqrt(d)
    x = (centres[rng.integers(k, size=n)] + rng.normal(size=(n, d))).astype(np.float32)
    means = (centres + 0.5 * rng.normal(size=(restarts, k, d))).astype(np.float32)
    unit = np.tile(np.eye(d), (k, 1, 1)) if form == "full" else np.ones((k, d))
    return x, np.full(k, 1 / k), means, unit.astype(np.float32)


def with_jaxem(shape: Shape, restarts: int) -> Callable:
    import jaxem

    x, weights, means, unit = problem(shape, restarts)
    model = jaxem.GaussianMixture(shape.k, shape.form)
    init = {"weights": weights, "means": means, "covariances": unit}

    def call(steps: int) -> float:
        fit = jaxem.fit(model, x, init=init, algorithm=jaxem.EM(), tol=0, max_iter=steps)
        return fit.restarts.log_likelihood[0] / shape.n

    return call


def with_sklearn(shape: Shape) -> Callable:
    from sklearn.mixture import GaussianMixture

    x, weights, means, unit = problem(shape)
    start = {"weights_init": weights, "means_init": means[0], "precisions_init": unit}
    options = {"covariance_type": shape.form, "init_params": "random_from_data", "tol": 0}

    def call(steps: int) -> Callable:
        model = GaussianMixture(shape.k, max_iter=steps, **start, **options).fit(x)
        return lambda: float(model.score(x))

    return call


def with_gmmx(shape: Shape) -> Callable:
    # With a pool of two threads its batched LAPACK calls deadlock.
    os.environ.setdefault("PJRT_NPROC", str(max(4, os.cpu_count() or 1)))
    import gmmx
    import jax

    x, weights, means, unit = problem(shape)
    x = jax.numpy.asarray(x)
    start = gmmx.GaussianMixtureModelJax.from_squeezed(
        means=means[0], covariances=unit, weights=weights, covariance_type=shape.form
    )

    def call(steps: int) -> Callable:
        model = jax.block_until_ready(gmmx.EMFitter(tol=0, max_iter=steps).fit(x, start).gmm)
        return lambda: float(model.score(x))

    return call


def with_pomegranate(shape: Shape) -> Callable:
    import torch
    from pomegranate.distributions import Normal
    from pomegranate.gmm import GeneralMixtureModel

    x, _, means, unit = problem(shape)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    rows = torch.from_numpy(x).to(device)

    def call(steps: int) -> Callable:
        parts = [
            Normal(mean.copy(), cov.copy(), shape.form, check_data=False)
            for mean, cov in zip(means[0], unit, strict=True)
        ]
        model = GeneralMixtureModel(parts, max_iter=steps, tol=-math.inf, check_data=False)
        model.to(device).fit(rows).priors.cpu()
        return lambda: float(model.log_probability(rows).double().mean())

    return call


def with_product(size: int) -> Callable:
    """A large float32 product, by the faster of XLA and, on the CPU, NumPy's BLAS."""
    import jax

    host = np.ones((size, size), np.float32)
    device = jax.numpy.asarray(host)

    def call(library: str) -> None:
        if library == "numpy":
            np.matmul(host, host)
        else:
            jax.numpy.matmul(device, device, precision="highest").block_until_ready()

    return call


PEERS = {"scikit-learn": with_sklearn, "gmmx": with_gmmx, "pomegranate": with_pomegranate}


def _row(shape: Shape, restarts: int, timings: dict[str, Timing], peak: float) -> dict[str, Any]:
    ours = timings[f"jaxem {restarts}"]
    step = per_step(ours) / restarts
    peers = {name: per_step(timings[name]) for name in PEERS}
    score = ours.values.get(COMPARED_STEPS, math.nan)
    gaps = [abs(timings[p].values[COMPARED_STEPS] - score) for p in PEERS if not timings[p].error]
    longest = max(ours.seconds, default=math.nan)
    return {
        "case": shape.name,
        "restarts": restarts,
        "jaxem ms": ours.error or 1e3 * step,
        **{f"{name} ms": timings[name].error or 1e3 * peers[name] for name in PEERS},
        "ratio": float(np.fmin.reduce(list(peers.values()))) / step,
        "% of peak": 100 * shape.flops / step / peak,
        "whole fit, ms a step": 1e3 * ours.seconds.get(longest, math.nan) / longest / restarts,
        "compile s": ours.first_seconds - ours.seconds.get(COMPARED_STEPS, math.nan),
        "peak MB": ours.peak_bytes / 1e6,
        "objective gap": max(gaps, default=math.nan),
        "ok": not ours.error and all(gap < AGREEMENT for gap in gaps),
    }


def run(small: bool, only: str) -> Iterator[dict[str, Any]]:
    size = 256 if small else 4096
    product = race({"product": (with_product, (size,), ["jax", "numpy"])})["product"]
    peak = 2 * size**3 / min(product.seconds.values())
    yield {"case": f"matrix peak: {peak / 1e9:.0f} GFLOP/s"}
    for shape in SMALL if small else SHAPES:
        if only in shape.name:
            contenders = {
                f"jaxem {r}": (with_jaxem, (shape, r), [COMPARED_STEPS, 44 if r == 1 else 14])
                for r in shape.restarts
            } | {name: (setup, (shape,), [1, COMPARED_STEPS]) for name, setup in PEERS.items()}
            timings = race(contenders, rounds=1 if small else 3, budget=6.0)
            yield from (_row(shape, r, timings, peak) for r in shape.restarts)
