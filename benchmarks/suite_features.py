"""Each model's uses through each interface, on shapes that nothing was tuned to.

A group is a function from "jaxem" or "peer" to named calls. Where no library does the same job, the
peer is plain NumPy arithmetic of the same size, and the name says so.
"""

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
from scipy import sparse

from benchmarks.harness import race
from benchmarks.suite_search import groups

Calls = dict[str, Callable[[], Any]]
STEPS = 10
FOLDER = tempfile.TemporaryDirectory()


def _steps(model: Any, x: Any, steps: int = STEPS, init: str | None = None) -> Any:
    """So many textbook steps from one start, checks and seeding included."""
    import jaxem

    return jaxem.fit(model, x, restarts=1, algorithm=jaxem.EM(), tol=0, max_iter=steps, init=init)


def kmeans(ours: bool, size: float) -> Calls:
    from sklearn import cluster

    import jaxem

    def fit(n: int, d: int, k: int) -> Callable:
        x = groups(int(n * size), d, min(k, 64), 3)
        if ours:
            return lambda: _steps(jaxem.KMeans(k), x)
        return lambda: cluster.KMeans(k, n_init=1, tol=0, max_iter=STEPS, random_state=0).fit(x)

    shapes = [(700_000, 1, 7), (30_000, 300, 12), (300_000, 10, 1), (60_000, 12, int(2000 * size))]
    return {"{:,} x {}, k={:,}".format(*shape): fit(*shape) for shape in shapes}


def inputs(ours: bool, size: float) -> Calls:
    import pandas as pd
    from sklearn.mixture import GaussianMixture

    import jaxem

    x = groups(int(900_000 * size), 7, 3, 6).astype(float)
    tables = {
        "array": x,
        "data frame": pd.DataFrame(x, columns=list("abcdefg")),
        "integers": (100 * x).astype(np.int32),
        "lists, a tenth as many": x[::10].tolist(),
    }
    peer = GaussianMixture(3, max_iter=1, init_params="k-means++", random_state=0)
    fit = (lambda x: _steps(jaxem.GaussianMixture(3), x, 1)) if ours else peer.fit
    return {f"one step, 900,000 x 7 {name}": lambda x=x: fit(x) for name, x in tables.items()}


def families(ours: bool, size: float) -> Calls:
    import jaxem
    from jaxem import families

    n, k = int(150_000 * size), 6
    x, rng = groups(n, 11, k, 4).astype(float), np.random.default_rng(0)
    cases = {
        "Poisson": (families.Poisson(), rng.poisson(np.exp(2 + x / 2)), 12),
        "Bernoulli": (families.Bernoulli(), np.hstack([x > -1, x > 0, x > 1]), 34),
        "Categorical": (families.Categorical(), np.digitize(x, [-1, 0, 1, 2]), 56),
        "Multinomial": (families.Multinomial(), rng.poisson(np.exp(2 + x / 2)), 12),
        "StudentT": (families.StudentT(), x, 78),
        "Regression": (families.Regression(), (x[:, 1:], x[:, 0]), 78),
    }

    def fit(family: Any, data: Any, n_features: int) -> Callable:
        if ours:
            return lambda: _steps(jaxem.Mixture(family, k), data)
        features, eta = rng.random((n_features, n)), rng.random((k, n_features)) / n_features

        def step() -> np.ndarray:
            shares = np.exp(eta @ features)
            return (shares / shares.sum(axis=0)) @ features.T

        return lambda: [step() for _ in range(STEPS)]

    return {f"{name}, 150,000 rows, k=6 (NumPy)": fit(*case) for name, case in cases.items()}


def estimators(ours: bool, size: float) -> Calls:
    from sklearn import cluster, mixture

    from jaxem import estimators

    x = groups(int(70_000 * size), 6, 5, 6)
    gaussian = (estimators if ours else mixture).GaussianMixture
    kmeans = (estimators if ours else cluster).KMeans
    density, clusters = (kind(5, n_init=1, random_state=0).fit(x) for kind in (gaussian, kmeans))
    return {
        "GaussianMixture(5).fit, 70,000 x 6": lambda: gaussian(5, random_state=0).fit(x),
        "GaussianMixture(5, n_init=10).fit": lambda: gaussian(5, n_init=10, random_state=0).fit(x),
        "GaussianMixture.predict": lambda: density.predict(x),
        "GaussianMixture.score_samples": lambda: density.score_samples(x),
        "GaussianMixture.predict_proba, one row": lambda: density.predict_proba(x[:1]),
        "KMeans(5).fit": lambda: kmeans(5, random_state=0).fit(x),
        "KMeans(5, n_init=10).fit": lambda: kmeans(5, n_init=10, random_state=0).fit(x),
        "KMeans.predict": lambda: clusters.predict(x),
        "KMeans.predict, one row": lambda: clusters.predict(x[:1]),
        "KMeans.transform": lambda: clusters.transform(x),
    }


def topics(ours: bool, size: float) -> Calls:
    from sklearn import decomposition

    import jaxem
    from jaxem import estimators

    rng, n, words = np.random.default_rng(0), int(3000 * size), int(40_000 * size)
    shares, rates = rng.dirichlet(np.full(7, 0.3), n), rng.dirichlet(np.full(900, 0.1), 7)
    counts = sparse.csr_array(rng.poisson(80 * shares @ rates).astype(float))
    short = sparse.random_array((300, words), density=0.002, rng=rng).ceil()
    uneven = sparse.vstack([short, sparse.csr_array(1.0 + rng.poisson(5, (1, words)))], "csr")
    kind = (estimators if ours else decomposition).LatentDirichletAllocation
    lda = kind(7, random_state=0).fit(counts)
    nmf = decomposition.NMF(7, init="random", beta_loss=1, solver="mu", tol=0, max_iter=STEPS)
    return {
        "LDA(7).fit, 3,000 documents": lambda: kind(7, random_state=0).fit(counts),
        "LDA.transform": lambda: lda.transform(counts),
        "pLSA, one document of 40,000 words among 300": lambda: (
            _steps(jaxem.PLSA(7), uneven, init="random") if ours else nmf.fit(uneven)
        ),
    }


def sequences(ours: bool, size: float) -> Calls:
    import jaxem

    n = int(400_000 * size)
    x = np.random.default_rng(0).normal(size=(n, 3)) + np.arange(n)[:, None] // 50 % 5
    if ours:
        fit = _steps(jaxem.HMM(jaxem.families.Gaussian(), 5), x[:5000], 3)
        posterior, score = fit.posterior, fit.log_prob
    else:
        from hmmlearn.hmm import GaussianHMM

        fit = GaussianHMM(5, "full", n_iter=3, implementation="scaling").fit(x[:5000])
        posterior, score = fit.predict_proba, fit.score
    return {
        "HMM posterior, 400,000 steps, k=5": lambda: posterior(x),
        "HMM likelihood": lambda: score(x),
        "HMM Viterbi path": lambda: fit.predict(x),
        "HMM sample of 20,000": lambda: fit.sample(n // 20),
    }


def choosing(ours: bool, size: float) -> Calls:
    from sklearn.mixture import GaussianMixture

    import jaxem

    x, ks = groups(int(9000 * size), 5, 4, 6).astype(float), range(1, 7)
    name = "select k=1..6, 9,000 x 5 (ten starts each)"
    if ours:
        return {name: lambda: jaxem.select([jaxem.GaussianMixture(k) for k in ks], x)}
    return {name: lambda: [GaussianMixture(k, n_init=10).fit(x).bic(x) for k in ks]}


PEER_SCRIPT = """
import pickle, sys, pandas, sklearn.mixture
table, job, saved, out = pandas.read_csv(sys.argv[1]), *sys.argv[2:]
if job == "fit":
    pickle.dump(sklearn.mixture.GaussianMixture(4).fit(table), open(saved, "wb"))
else:
    shares = pickle.load(open(saved, "rb")).predict_proba(table)
    table.assign(label=shares.argmax(axis=1)).join(pandas.DataFrame(shares)).to_csv(out)
"""


def command(ours: bool, size: float) -> Calls:
    import pandas as pd

    table, saved, out = (Path(FOLDER.name, name) for name in ("x.csv", "fit.npz", "out.csv"))
    frame = pd.DataFrame(groups(int(400_000 * size), 6, 4, 6).astype(float).round(4))
    frame.add_prefix("x").to_csv(table, index=False)
    environment = {name: value for name, value in os.environ.items() if "CACHE_DIR" not in name}

    def run(job: str, *options: Any) -> None:
        line = (
            ["-m", "jaxem", job, *options] if ours else ["-c", PEER_SCRIPT, table, job, saved, out]
        )
        own = environment | {"XDG_CACHE_HOME": FOLDER.name}
        subprocess.run([sys.executable, *line], env=own, check=True, capture_output=True)

    return {
        "jaxem fit, CSV of 400,000 x 6": lambda: run("fit", table, "-k", "4", "--save", saved),
        "jaxem predict": lambda: run("predict", saved, table, "-o", out),
    }


GROUPS = [kmeans, inputs, families, estimators, topics, sequences, choosing, command]


def with_group(group: Callable, ours: bool, size: float) -> Callable:
    """A call that makes each of the group's calls, and returns their times."""
    calls = group(ours, size)

    def timed(call: Callable) -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    def call(_: Any) -> dict[str, float]:
        for name, one in calls.items():
            times.setdefault(name, []).append(timed(one))
        return times

    times: dict[str, Any] = {}
    return call


def run(small: bool, only: str) -> Iterator[dict[str, Any]]:
    for group in GROUPS:
        if only not in group.__name__:
            continue
        sides = {
            who: (with_group, (group, who, 0.02 if small else 1), [0]) for who in (True, False)
        }
        ours, peer = race(sides, rounds=1).values()  # type: ignore[arg-type]
        if ours.error:
            yield {"case": f"{group.__name__}: {ours.error}", "ok": False}
        for name, times in ours.values.get(0, {}).items():
            theirs = min(peer.values[0][name]) if peer.values else math.nan
            yield {
                "case": f"{group.__name__}: {name}",
                "first call s": times[0],
                "jaxem ms": 1e3 * min(times),
                "peer ms": peer.error or 1e3 * theirs,
                "ratio": theirs / min(times),
            }
