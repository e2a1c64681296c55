"""What the studies cost, and the bootstrap against a loop of scikit-learn fits."""

import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks.harness import race

# Rows, columns, components, restarts and replicates.
CASES = [(300, 2, 4, 1000, 1000), (50_000, 8, 6, 16, 100)]
SMALL = [(200, 1, 2, 4, 8)]
# scikit-learn refits this many replicates, and its time is scaled up to all of them.
PEER_REPLICATES = 10


def _rows(n: int, d: int, k: int) -> np.ndarray:
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(k, d)) * 4 / d**0.5
    return centres[rng.integers(k, size=n)] + rng.normal(size=(n, d))


def studies(n: int, d: int, k: int, restarts: int, replicates: int) -> Callable:
    import jaxem

    x, done, first = _rows(n, d, k), {}, {}

    def study(what: str) -> str:
        if what == "fit":
            done["fit"] = jaxem.fit(jaxem.GaussianMixture(k), x, restarts=restarts)
            return f"{done['fit'].n_params} parameters"
        if what == "diagnose":
            return str(jaxem.diagnose(done["fit"]).kind)
        if what == "standard errors":
            return jaxem.diagnose(done["fit"]).withheld or "given"
        if what == "optima":
            return f"{len(jaxem.optima(done['fit']))} optima"
        return f"{jaxem.bootstrap(done['fit'], replicates).n_moved} of {replicates} moved"

    def call(what: str) -> tuple[str, float]:
        start = time.perf_counter()
        return study(what), first.setdefault(what, time.perf_counter() - start)

    return call


def peer_bootstrap(n: int, d: int, k: int, restarts: int) -> Callable:
    from sklearn.mixture import GaussianMixture

    import jaxem

    x = _rows(n, d, k)
    weights, (means, covariances) = jaxem.fit(jaxem.GaussianMixture(k), x, restarts=restarts).params
    start = {"weights_init": weights, "means_init": means}
    start["precisions_init"] = np.linalg.inv(covariances)
    # jaxem's tolerance of 1e-8 a row is on all the gain that is left, so this is the looser.
    options = {"tol": 1e-8, "max_iter": 10_000, "init_params": "random_from_data"}

    def call(replicates: int) -> None:
        rng = np.random.default_rng(0)
        for _ in range(replicates):
            GaussianMixture(k, **start, **options).fit(x[rng.integers(n, size=n)])

    return call


def run(small: bool, only: str) -> Iterator[dict[str, Any]]:
    steps = ["fit", "diagnose", "standard errors", "optima", "bootstrap"]
    for n, d, k, restarts, replicates in SMALL if small else CASES:
        case = f"{n}x{d} k={k}, {restarts} restarts"
        if only not in case:
            continue
        some = min(replicates, PEER_REPLICATES if n < 10_000 else 2)
        contenders = {
            "jaxem": (studies, (n, d, k, restarts, replicates), steps),
            "peer": (peer_bootstrap, (n, d, k, restarts), [some]),
        }
        ours, peer = race(contenders, rounds=2, budget=math.inf).values()
        if ours.error:
            yield {"case": case, "result": ours.error, "ok": False}
            continue
        for step in steps:
            result, first = ours.values[step]
            row = {"case": case, "study": step, "first call": first, "seconds": ours.seconds[step]}
            if step == "bootstrap":
                loop = peer.seconds.get(some, math.nan) * replicates / some
                row |= {"scikit-learn": loop, "times faster": loop / ours.seconds[step]}
            yield row | {"result": result}
