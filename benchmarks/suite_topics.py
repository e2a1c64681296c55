"""Topic models: the time of a pLSA step, how it scales, and LDA's time to scikit-learn's bound."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy import sparse

from benchmarks.harness import Timing, per_step, race, reference_file

# Every pLSA contender is scored after this many steps from one start, in nats for each token.
COMPARED_STEPS, AGREEMENT = 3, 1e-3
RESTARTS = (1, 8)
LDA_PRIOR = 0.1
# scikit-learn's default, and as many as its bound takes to level off.
SKLEARN_PASSES = (10, 30)


def corpus(small: bool, copies: int = 1) -> sparse.csr_array:
    """The Associated Press stories, or without the reference data a drawn corpus of their size."""
    rng = np.random.default_rng(0)
    if not small and (path := reference_file("ap.npz")):
        counts = sparse.load_npz(path)
    else:
        n_docs, n_words, length = (100, 200, 50) if small else (2246, 10473, 194)
        zipf = 1 / (np.arange(n_words) + 30)
        topics = rng.dirichlet(0.2 * n_words * zipf / zipf.sum(), 20)
        shares = rng.dirichlet(np.full(20, 0.1), n_docs)
        counts = sparse.vstack(
            [sparse.csr_array(rng.multinomial(length, one @ topics)[None]) for one in shares]
        )
    return sparse.csr_array(sparse.vstack([counts] * copies), dtype=np.float32)


def corpus_name(small: bool) -> str:
    return "AP" if not small and reference_file("ap.npz") else "drawn"


def start(counts: sparse.csr_array, k: int, restarts: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """Topics and shares, with a restart axis. The first is the same for any number of restarts."""
    sizes = (k, counts.shape[1]), (counts.shape[0], k)
    draws = [np.random.default_rng(i).uniform(1, 2, (restarts, *s)) for i, s in enumerate(sizes)]
    return tuple(draw / draw.sum(axis=-1, keepdims=True) for draw in draws)


def mean_log_likelihood(counts: sparse.csr_array, doc: np.ndarray, word: np.ndarray) -> float:
    cells = counts.tocoo()
    p = np.einsum("nk,nk->n", doc[cells.row], word.T[cells.col]) / (doc @ word.sum(1))[cells.row]
    return float(np.average(np.log(p.astype(float)), weights=cells.data))


def with_jaxem(small: bool, k: int, restarts: int, copies: int = 1) -> Callable:
    import jaxem

    counts = corpus(small, copies)
    options = {"init": jaxem.PLSAParams(*start(counts, k, restarts)), "algorithm": jaxem.EM()}

    def call(steps: int) -> float:
        fit = jaxem.fit(jaxem.PLSA(k), counts, tol=0, max_iter=steps, **options)
        return fit.restarts.log_likelihood[0] / counts.data.sum(dtype=float)

    return call


def with_enstop(small: bool, k: int) -> Callable:
    from enstop.plsa import plsa_fit

    counts = sparse.csr_matrix(corpus(small))
    word, doc = (leaf[0].astype(np.float32) for leaf in start(counts, k))
    weights = np.ones(len(doc), np.float32)

    def call(steps: int) -> Callable:
        init = doc.copy(), word.copy()
        found = plsa_fit(counts, k, weights, init, steps, n_iter_per_test=10**6, tolerance=0.0)
        return lambda: mean_log_likelihood(counts, *found)

    return call


def with_nmf(small: bool, k: int) -> Callable:
    from sklearn.decomposition import NMF

    counts = corpus(small)
    word, doc = (leaf[0].astype(np.float32) for leaf in start(counts, k))

    def call(steps: int) -> None:
        # It updates one factor and then the other, so its steps are not EM's and are not compared.
        model = NMF(k, init="custom", solver="mu", beta_loss=1, tol=0, max_iter=steps)
        model.fit(counts, W=doc.copy(), H=word.copy())

    return call


def sklearn_lda(k: int, passes: int) -> Any:
    from sklearn.decomposition import LatentDirichletAllocation

    priors = {"doc_topic_prior": LDA_PRIOR, "topic_word_prior": LDA_PRIOR}
    return LatentDirichletAllocation(k, max_iter=passes, random_state=0, **priors)


def with_sklearn_lda(small: bool, k: int) -> Callable:
    counts = corpus(small).astype(float)

    def call(passes: int) -> float:
        # `fit` ends by scoring the corpus, which is also what jaxem's does.
        return -math.log(sklearn_lda(k, passes).fit(counts).bound_) * counts.sum()

    return call


def with_jaxem_lda(small: bool, k: int) -> Callable:
    import jaxem

    counts, model = corpus(small), jaxem.LDA(k, alpha=LDA_PRIOR, eta=LDA_PRIOR)

    def call(steps: int | None) -> float:
        options = {} if steps is None else {"restarts": 1, "tol": 0, "max_iter": steps}
        return jaxem.fit(model, counts, **options).objective

    return call


def _steps(small: bool) -> Iterator[tuple[str, Callable[[], list[dict[str, Any]]]]]:
    def rows(k: int) -> list[dict[str, Any]]:
        ours = {r: [COMPARED_STEPS, COMPARED_STEPS + max(25, 2000 // k // r)] for r in RESTARTS}
        theirs = [COMPARED_STEPS, COMPARED_STEPS + min(20, 800 // k)]
        timings = race(
            {f"jaxem {r}": (with_jaxem, (small, k, r), calls) for r, calls in ours.items()}
            | {"enstop": (with_enstop, (small, k), theirs), "NMF": (with_nmf, (small, k), theirs)}
        )
        peers = {name: per_step(timings[name]) for name in ("enstop", "NMF")}
        fastest = np.fmin.reduce(list(peers.values()))
        result = []
        for restarts in RESTARTS:
            timing = timings[f"jaxem {restarts}"]
            step = per_step(timing) / restarts
            scores = [t.values.get(COMPARED_STEPS, math.nan) for t in (timing, timings["enstop"])]
            result.append(
                {"restarts": restarts, "jaxem ms": 1e3 * step}
                | {f"{name} ms": timings[name].error or 1e3 * s for name, s in peers.items()}
                | {"speed-up": float(fastest / step), "first call s": timing.first_seconds}
                | {"ok": not (timing.error or abs(scores[0] - scores[1]) > AGREEMENT)}
            )
        return result

    for k in (5,) if small else (20, 100):
        yield f"pLSA step, {corpus_name(small)}, k={k}", lambda k=k: rows(k)


def _scaling(small: bool) -> list[dict[str, Any]]:
    timings = race({n: (with_jaxem, (small, 20, 1, n), [3, 3 + 200 // n]) for n in (1, 10)})
    return [
        {
            "non-zeros": f"{corpus(small).nnz * copies:,}",
            "jaxem ms": 1e3 * per_step(timing),
            "peak MB": timing.peak_bytes / 1e6,
            "ok": not timing.error,
        }
        for copies, timing in timings.items()
    ]


def _lda(small: bool) -> list[dict[str, Any]]:
    k, steps = 10, [1, 10, 100]
    timings = race(
        {
            "jaxem": (with_jaxem_lda, (small, k), [*steps, None]),
            "scikit-learn": (with_sklearn_lda, (small, k), [1, *SKLEARN_PASSES]),
        },
        rounds=2,
    )
    ours, theirs = timings.values()

    def reached(timing: Timing, bound: float) -> float:
        times = [timing.seconds[n] for n in steps if timing.values.get(n, -math.inf) >= bound]
        return min(times, default=math.nan)

    rows: list[dict[str, Any]] = []
    for passes in () if theirs.error else SKLEARN_PASSES:
        seconds, bound = theirs.seconds[passes], float(theirs.values[passes])
        rows.append(
            {"target": f"scikit-learn, {passes} passes", "bound": bound, "scikit-learn s": seconds}
            | {"jaxem s": reached(ours, bound), "speed-up": seconds / reached(ours, bound)}
            | {"first call s": ours.first_seconds}
        )
    default = {
        "bound": ours.values.get(None, math.nan),
        "jaxem s": ours.seconds.get(None, math.nan),
    }
    return [*rows, {"target": "jaxem's default fit", **default, "ok": not ours.error}]


def run(small: bool, only: str) -> Iterator[dict[str, Any]]:
    cases = dict(_steps(small)) | {
        f"pLSA scaling, {corpus_name(small)}, k=20": lambda: _scaling(small),
        f"LDA, {corpus_name(small)}, k=10": lambda: _lda(small),
    }
    for name, rows in cases.items():
        if only in name:
            yield from ({"case": name} | row for row in rows())
