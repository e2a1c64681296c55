"""Gibbs sampling for LDA: the time to the held-out perplexity that `lda` has after 200 sweeps.

Every contender's topics are scored by the same fold-in, off the clock.
"""

import logging
import math
import os
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from benchmarks.harness import Timing, race, reference_file

ALPHA, ETA = 0.1, 0.01
# A contender runs the first of these multiples of `lda`'s sweeps, then the next, until it is there.
LADDER = (0.25, 0.5, 1, 2, 4)
# Modes differ, but jaxem is wrong if it ends at more than this times the target.
AGREEMENT = 1.05


class Case(NamedTuple):
    k: int
    sweeps: int
    small: bool = False

    @property
    def name(self) -> str:
        corpus = "generated" if self.small or not reference_file("ap.npz") else "AP"
        return f"{corpus} k={self.k}"


def corpus(small: bool) -> tuple[sparse.csr_array, sparse.csr_array]:
    """Training documents, and every tenth one held out: AP, or a corpus of its size from LDA."""
    if not small and (path := reference_file("ap.npz")):
        counts = sparse.csr_array(sparse.load_npz(path)).astype(int)
    else:
        rng = np.random.default_rng(0)
        n_docs, n_words, k = (200, 300, 5) if small else (2246, 10473, 50)
        rates = rng.gamma(0.1, size=(k, n_words)) / np.arange(20, 20 + n_words)
        topics = rates / rates.sum(axis=1, keepdims=True)
        shares = rng.dirichlet(np.full(k, ALPHA), n_docs)
        counts = sparse.csr_array(rng.multinomial(rng.integers(20, 370, n_docs), shares @ topics))
    held = np.arange(counts.shape[0]) % 10 == 0
    return counts[~held], counts[held]


def _jaxem(counts: sparse.csr_array, k: int, ladder: list[int], averaged: bool) -> Iterator:
    import jaxem

    for sweeps in ladder:
        start = time.perf_counter()
        model, warmup = jaxem.LDA(k, alpha=ALPHA, eta=ETA), None if averaged else sweeps - 1
        result = jaxem.gibbs(model, counts, chains=1, sweeps=sweeps, warmup=warmup, progress=False)
        yield time.perf_counter() - start, result.params.topic_word


def _lda(counts: sparse.csr_array, k: int, ladder: list[int]) -> Iterator:
    import lda

    logging.disable(logging.WARNING)
    for sweeps in ladder:
        start = time.perf_counter()
        model = lda.LDA(k, n_iter=sweeps, alpha=ALPHA, eta=ETA, random_state=0, refresh=sweeps)
        model.fit(sparse.csr_matrix(counts))
        yield time.perf_counter() - start, model.nzw_ + ETA


def _tomotopy(counts: sparse.csr_array, k: int, ladder: list[int], workers: int) -> Iterator:
    """One chain, carried on from rung to rung. Turning counts into strings is off the clock."""
    import tomotopy

    model = tomotopy.LDAModel(k=k, alpha=ALPHA, eta=ETA, seed=0)
    model.optim_interval = 0
    for row in sparse.csr_matrix(counts):
        model.add_doc(np.repeat(row.indices, row.data).astype(str).tolist())
    seconds = 0.0
    for sweeps in ladder:
        start = time.perf_counter()
        model.train(sweeps - model.global_step, workers=workers)
        seconds += time.perf_counter() - start
        topic_word = np.full((k, counts.shape[1]), ETA)
        used = [int(word) for word in model.used_vocabs]
        topic_word[:, used] = [model.get_topic_word_dist(j, normalize=False) for j in range(k)]
        yield seconds, topic_word


def contender(case: Case, runs: Callable, ladder: tuple, target: float, *options: Any) -> Callable:
    """`call(False)` runs one sweep, to compile. `call(True)` climbs the ladder to the target.

    Either returns rows of sweeps, seconds and perplexity. `runs` yields, for each number of sweeps,
    its seconds and its topics as counts plus eta.
    """
    import jaxem
    from jaxem.engine.scoring import Scorer

    train, held = corpus(case.small)
    model = jaxem.LDA(case.k, alpha=ALPHA, eta=ETA)
    model, _ = model.bind(model.read(train))

    def perplexity(topic_word: np.ndarray) -> float:
        params = jaxem.LDAParams(topic_word, np.ones((train.shape[0], case.k)))
        scorer = Scorer(model, params, None)
        return math.exp(-scorer("log_prob", scorer.read(held)).sum() / held.sum())

    compiled = []

    def call(climb: bool) -> list[tuple[int, float, float]]:
        if not climb:
            compiled.append((1, next(runs(train, case.k, [1], *options))[0], math.nan))
            return compiled
        rungs, curve = [math.ceil(case.sweeps * share) for share in ladder], []
        for sweeps, (seconds, topics) in zip(
            rungs, runs(train, case.k, rungs, *options), strict=True
        ):
            curve.append((sweeps, seconds, perplexity(topics)))
            if curve[-1][2] <= target:
                break
        return curve

    return call


def _row(case: Case, name: str, timing: Timing, target: float, pace: float) -> dict[str, Any]:
    ours = name.startswith("jaxem")
    row = {"case": case.name, "sampler": name, "perplexity": target}
    if timing.error:
        return row | {"seconds": timing.error, "ok": not ours}
    curve = np.array(timing.values[True])
    reached = bool(curve[-1, 2] <= target)
    # Between the last two rungs, in logs. A first rung that is already there counts in full.
    logs = np.log(curve[:-3:-1])
    sweeps, seconds = (
        math.exp(np.interp(math.log(target), logs[:, 2], logs[:, j])) if reached else math.nan
        for j in (0, 1)
    )
    first, second, *_ = timing.values[False]
    return row | {
        "sweeps": sweeps,
        "seconds": seconds,
        "times sooner than lda": pace / seconds,
        "ms a sweep": float(1e3 * curve[-1, 1] / curve[-1, 0]),
        "compile s": first[1] - second[1] if ours else math.nan,
        "ok": not ours or bool(curve[-1, 2] < AGREEMENT * target),
    }


def run(small: bool, only: str) -> Iterator[dict[str, Any]]:
    cores = os.cpu_count() or 1
    for case in [Case(5, 50, True)] if small else [Case(20, 200), Case(100, 200)]:
        if only not in case.name:
            continue

        def timed(runs: Callable, *arguments: Any, case: Case = case) -> Timing:
            entry = contender, (case, runs, *arguments), [False, True]
            return race({"": entry}, rounds=1)[""]

        pacer = timed(_lda, (1,), math.inf)
        # Without `lda`, jaxem's last sweep sets the target.
        setter = timed(_jaxem, (1,), math.inf, False) if pacer.error else pacer
        _, pace, target = setter.values.get(True, [(0, math.nan, math.nan)])[0]
        pace = math.nan if pacer.error else pace
        yield _row(case, "lda", pacer, target, pace)
        others = {
            "jaxem": (_jaxem, True),
            "jaxem, last sweep only": (_jaxem, False),
            "tomotopy, 1 core": (_tomotopy, 1),
            f"tomotopy, {cores} cores": (_tomotopy, cores),
        }
        for name, (runs, option) in others.items():
            yield _row(case, name, timed(runs, LADDER, target, option), target, pace)
