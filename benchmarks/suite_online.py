"""`OnlineEM` against full-batch EM from the same start, and `Stream` against scikit-learn."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks.harness import race

# Rows, columns, components, the spread of the centres in standard deviations of a group, and
# whether the start is near the true centres, so that there is only one optimum to reach.
CASES = {
    "near start, mixture": ("GaussianMixture", 10_000_000, 8, 8, 1.0, True),
    "near start, k-means": ("KMeans", 10_000_000, 8, 16, 1.0, True),
    "drawn start, apart": ("GaussianMixture", 10_000_000, 8, 8, 3.0, False),
    "drawn start, overlapping": ("GaussianMixture", 10_000_000, 8, 8, 1.5, False),
}
WARM_UP, WHOLE = "warm-up", "whole"
BATCH_ROWS = 4096


def _rows(n: int, d: int, k: int, spread: float) -> np.ndarray:
    """Sorted by group, which is the worst order for minibatches."""
    rng = np.random.default_rng(0)
    centres = (spread * rng.normal(size=(k, d))).astype(np.float32)
    x = rng.standard_normal((n, d), np.float32)
    for part, centre in zip(np.array_split(x, k), centres, strict=True):
        part += centre
    return x


def fitter(
    algorithm: str, name: str, n: int, d: int, k: int, spread: float, near: bool
) -> Callable:
    import jaxem

    x, model = _rows(n, d, k, spread), getattr(jaxem, name)(k)
    online = jaxem.OnlineEM(None if n > 1e5 else 256)
    chosen = {"online": online, "full": None}[algorithm]
    centres = np.array([part[:4].mean(axis=0) for part in np.array_split(x, k)])
    init = {"centers" if name == "KMeans" else "means": centres} if near else None

    def call(what: str) -> Any:
        # Any tolerance compiles the same programs, and this one is met at once.
        tol = 1e30 if what == WARM_UP else None
        fit = jaxem.fit(model, x, restarts=1, init=init, algorithm=chosen, tol=tol)
        # For k-means, the log-likelihood of the Gaussian that has the pooled variance.
        nats = -d / 2 * np.log(fit.inertia) if name == "KMeans" else fit.log_likelihood / n
        return float(nats), fit.n_passes, fit.converged

    return call


def _against_full(case: str, small: bool) -> dict[str, Any]:
    name, n, *shape = CASES[case]
    n = 5_000 if small else n
    contenders = {a: (fitter, (a, name, n, *shape), [WARM_UP, WHOLE]) for a in ("online", "full")}
    online, full = race(contenders, rounds=1).values()
    row = {"case": f"{case}: {n}x{shape[0]} k={shape[1]}"}
    if error := online.error or full.error:
        return row | {"error": error, "ok": False}
    (nats, passes, converged), (best, full_passes, _) = online.values[WHOLE], full.values[WHOLE]
    return row | {
        "online s": online.seconds[WHOLE],
        "full s": full.seconds[WHOLE],
        "share of the time": online.seconds[WHOLE] / full.seconds[WHOLE],
        "passes": f"{passes} against {full_passes}",
        "nats a row behind": best - nats,
        "ok": converged and (small or not shape[-1] or best - nats < 1e-3),
    }


def streamer(library: str, n: int) -> Callable:
    x = np.random.default_rng(1).permutation(_rows(n, 8, 32, 1.0))

    def call(_: Any) -> Callable:
        if library == "jaxem":
            import jaxem

            learner = jaxem.Stream(jaxem.KMeans(32))
            learn, centres = learner.update, lambda: learner.fit.params.centers
        else:
            from sklearn.cluster import MiniBatchKMeans

            peer = MiniBatchKMeans(32, random_state=0)
            learn, centres = peer.partial_fit, lambda: peer.cluster_centers_
        for start in range(0, n, BATCH_ROWS):
            learn(x[start : start + BATCH_ROWS])
        return lambda: float(((x[:50_000, None] - centres()) ** 2).sum(axis=2).min(axis=1).mean())

    return call


def _streams(small: bool) -> Iterator[dict[str, Any]]:
    n = BATCH_ROWS * (2 if small else 200)
    timings = race({name: (streamer, (name, n), [0]) for name in ("jaxem", "scikit-learn")}, 1)
    for name, timing in timings.items():
        yield {
            "case": f"stream: k-means, {n}x8 k=32, {name}",
            "ms a batch": timing.error or 1e3 * timing.seconds[0] * BATCH_ROWS / n,
            "inertia a row": timing.values.get(0, ""),
            "ok": name != "jaxem" or not timing.error,
        }


def run(small: bool, only: str) -> Iterator[dict[str, Any]]:
    for case in list(CASES)[: 1 if small else None]:
        if only in case:
            yield _against_full(case, small)
    if only in "stream":
        yield from _streams(small)
