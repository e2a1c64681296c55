"""Everything around the EM step, and awkward shapes, each beside scikit-learn where it can be."""

import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.harness import race
from benchmarks.suite_search import groups

PENGUINS = Path(__file__).parent.parent / "examples" / "penguins.csv"
COLD = """
import time
start = time.perf_counter()
import jaxem, numpy as np
model, fit, rng = jaxem.GaussianMixture(3), jaxem.fit, np.random.default_rng(0)
for n in 300, 283:
    print(time.perf_counter() - start)
    x, start = rng.normal(size=(n, 4)) + 4 * rng.integers(3, size=(n, 1)), time.perf_counter()
    fit(model, x)
print(time.perf_counter() - start)
"""
# n, d, k, covariance, restarts. Each is a whole call: checks, starts and this many steps.
STEPS = 10
FITS = [
    (100_000, 1, 4, "full", 1),
    (20_000, 300, 4, "full", 1),
    (200_000, 16, 1, "full", 1),
    (50_000, 8, 2000, "diag", 1),
    (100_000, 16, 16, "tied", 1),
    (100_000, 16, 16, "spherical", 1),
    (100_000, 8, 8, "full", 1),
    (1_000_000, 8, 8, "full", 1),
    (100_000, 8, 80, "full", 1),
    (100_000, 8, 8, "tied", 1),
    (100_000, 8, 80, "tied", 1),
    (100_000, 8, 8, "full", 10),
    (300, 2, 3, "full", 1000),
    (300, 2, 3, "full", 10_000),
]


def _mixture(library: str, x: np.ndarray, k: int, form: str, restarts: int, steps: int) -> Any:
    if library == "jaxem":
        import jaxem

        options = {"restarts": restarts, "algorithm": jaxem.EM(), "tol": 0, "max_iter": steps}
        return jaxem.fit(jaxem.GaussianMixture(k, form), x, **options)
    from sklearn.mixture import GaussianMixture

    options = {"covariance_type": form, "init_params": "k-means++", "random_state": 0}
    return GaussianMixture(k, tol=0, max_iter=steps, **options).fit(x.astype(float))


def with_fit(library: str, n: int, d: int, k: int, form: str, restarts: int) -> Callable:
    x = groups(n, d, min(k, 64), 6)
    return lambda steps: bool(_mixture(library, x, k, form, restarts, steps))


def with_use(library: str, n: int) -> Callable:
    """The uses of a fitted mixture, by name."""
    x = groups(n, 16, 16, 6)
    fit = _mixture(library, x[:20_000], 16, "full", 1, 3)
    posterior = fit.posterior if library == "jaxem" else fit.predict_proba
    uses = {
        "posterior": lambda: posterior(x),
        "posterior of one row": lambda: posterior(x[:1]),
        "predict": lambda: fit.predict(x),
        "sample": lambda: fit.sample(n),
    }
    if library == "jaxem":
        import jaxem

        gappy = np.where(np.random.default_rng(0).random(x.shape) < 0.1, np.nan, x)
        folder = tempfile.TemporaryDirectory()
        uses["impute a tenth of the cells"] = lambda: fit.impute(gappy)
        uses["save"] = lambda: fit.save(Path(folder.name, "fit"))
        uses["load"] = lambda: jaxem.load(Path(folder.name, "fit"))
    return lambda name: uses[name]() is None


def _row(case: str, ours: float, peer: float = math.nan, **more: Any) -> dict[str, Any]:
    times = {"jaxem ms": 1e3 * ours, "scikit-learn ms": 1e3 * peer, "ratio": peer / ours}
    return {"case": case, **times, **more, "ok": math.isfinite(ours)}


def _cold(_small: bool) -> Iterator[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as cache:
        plain = {name: value for name, value in os.environ.items() if "CACHE_DIR" not in name}

        def python(*arguments: Any) -> bytes:
            environment = plain | {"XDG_CACHE_HOME": cache}
            return subprocess.check_output([sys.executable, *arguments], env=environment)

        names = "import", "first default fit, 300 rows", "another table, 283 rows"
        for name, seconds in zip(names, python("-c", COLD).split(), strict=True):
            yield _row(f"cold: {name}", float(seconds))
        for name in "first", "second":
            start = time.perf_counter()
            python("-m", "jaxem", "fit", PENGUINS, "-k", "3")
            yield _row(f"cold: the command's {name} run", time.perf_counter() - start)


def _uses(small: bool) -> Iterator[dict[str, Any]]:
    n, both = 4000 if small else 400_000, ["posterior", "posterior of one row", "predict", "sample"]
    calls = {"jaxem": [*both, "impute a tenth of the cells", "save", "load"], "peer": both}
    ours, peer = race({who: (with_use, (who, n), calls[who]) for who in calls}, budget=20).values()
    for name in calls["jaxem"]:
        seconds = (timing.seconds.get(name, math.nan) for timing in (ours, peer))
        yield _row(f"use: {name}, {n}x16 k=16", *seconds)


def _many(small: bool) -> Iterator[dict[str, Any]]:
    import jaxem

    rng, count, resident = np.random.default_rng(0), 20 if small else 3000, []
    for _ in range(2):  # The first round compiles, and fills the allocator's pools.
        start = time.perf_counter()
        for n in rng.integers(260, 500, count):
            x = rng.normal(size=(n, 2)) + 5 * rng.integers(2, size=(n, 1))
            jaxem.fit(jaxem.GaussianMixture(2), x, restarts=4).predict(x)
        resident.append(psutil.Process().memory_info().rss / 1e6)
    seconds = (time.perf_counter() - start) / count
    yield _row(f"many: {count} more fits", seconds, **{"MB added": resident[1] - resident[0]})


def _fit(case: str, shape: tuple) -> dict[str, Any]:
    sides = {who: (with_fit, (who, *shape), [STEPS]) for who in ("jaxem", "peer")}
    ours, peer = race(sides, rounds=1).values()
    # scikit-learn runs its starts one after another, so one is timed.
    scaled = shape[-1] * peer.seconds.get(STEPS, math.nan)
    more = {"first call s": ours.first_seconds, "peak MB": ours.peak_bytes / 1e6}
    return _row(case, ours.seconds.get(STEPS, math.nan), scaled, **more)


def run(small: bool, only: str) -> Iterator[dict[str, Any]]:
    for name, rows in {"cold": _cold, "use": _uses, "many": _many}.items():
        if only in name:
            yield from rows(small)
    for shape in FITS[-2:-1] if small else FITS:
        if only in (case := "fit: {}x{} k={} {}, {} restarts".format(*shape)):
            yield _fit(case, shape)
