"""LDA by Gibbs sampling and by variational EM: held-out perplexity against time.

    python examples/gibbs_against_em.py [counts.npz] [-k 10] [--plot curves.png]

The counts are a SciPy sparse matrix of documents by words. Without a file they are drawn from LDA.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from scipy import sparse

import jaxem

ALPHA, ETA = 0.1, 0.01


def generated(k: int, n_docs: int = 400, n_words: int = 1000) -> sparse.csr_array:
    rng = np.random.default_rng(0)
    topics = rng.dirichlet(np.full(n_words, 0.05), k)
    shares = rng.dirichlet(np.full(k, ALPHA), n_docs)
    return sparse.csr_array(rng.multinomial(60, shares @ topics))


def plot(curves: dict[str, list[tuple[float, float]]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="seconds", ylabel="held-out perplexity")
    for name, points in curves.items():
        axes.plot(*zip(*points, strict=True), "o-", label=name)
    axes.legend()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("counts", nargs="?", type=Path, help="a file from scipy.sparse.save_npz")
    parser.add_argument("-k", type=int, default=10, help="the number of topics")
    parser.add_argument("--plot", type=Path, help="draw the curves to this file, with matplotlib")
    options = parser.parse_args()

    counts = sparse.load_npz(options.counts).tocsr() if options.counts else generated(options.k)
    is_held = np.arange(counts.shape[0]) % 10 == 0
    train, held = counts[~is_held], counts[is_held]
    model = jaxem.LDA(options.k, alpha=ALPHA, eta=ETA)
    methods = {
        "Gibbs": lambda n: jaxem.gibbs(model, train, chains=1, sweeps=n),
        "variational EM": lambda n: jaxem.fit(model, train, restarts=1, tol=0, max_iter=n),
    }

    curves: dict[str, list[tuple[float, float]]] = {name: [] for name in methods}
    print(f"{'method':15} {'length':>6} {'seconds':>8} {'perplexity':>11}")
    for name, method in methods.items():
        method(10)  # Compile off the clock.
        # Sweeps or EM steps. EM's seconds also hold its start, which is annealed.
        for length in 10, 30, 100, 300:
            start = time.perf_counter()
            result = method(length)
            seconds = time.perf_counter() - start
            # Both give topics in one form, so the same fold-in scores them.
            perplexity = result.perplexity(held)
            curves[name].append((seconds, perplexity))
            print(f"{name:15} {length:6} {seconds:8.2f} {perplexity:11.1f}")
    if options.plot:
        plot(curves, options.plot)


if __name__ == "__main__":
    main()
