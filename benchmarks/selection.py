"""Time 36 mixtures from a cold start, imports included: `python -m benchmarks.selection`."""

import time

start = time.perf_counter()

import numpy as np  # noqa: E402

import jaxem  # noqa: E402

if __name__ == "__main__":
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 2)) + rng.choice([[0, 0], [5, 1], [2, 6]], 300)
    forms = ("full", "tied", "diag", "spherical")
    models = [jaxem.GaussianMixture(k, form) for form in forms for k in range(1, 10)]
    for state in ("cold", "warm"):
        best = jaxem.select(models, x).best
        print(f"{state}: {time.perf_counter() - start:.1f} s, {best.model.name}")
        start = time.perf_counter()
