"""What missing cells, many restarts and a file on disk cost, each against the plain case."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import per_step, race

D = 16


def _rows(n: int, k: int, d: int = D, seed: int = 0) -> np.ndarray:
    rng = np.random.default_rng(seed)
    centres = np.random.default_rng(0).normal(size=(k, d)).astype(np.float32)
    return centres[rng.integers(k, size=n)] + rng.standard_normal((n, d), np.float32)


def _steps(x: Any, k: int, **options: Any) -> Callable:
    import jaxem

    def call(steps: int) -> float:
        model, algorithm = jaxem.GaussianMixture(k), jaxem.EM()
        return jaxem.fit(model, x, algorithm=algorithm, tol=0, max_iter=steps, **options).objective

    return call


def with_gaps(n: int, share: float) -> Callable:
    x = _rows(n, 8)
    x[np.random.default_rng(1).random(x.shape) < share] = np.nan
    return _steps(x, 8, restarts=1)


def with_restarts(n: int, d: int, k: int, restarts: int) -> Callable:
    return _steps(_rows(n, k, d), k, restarts=restarts)


def with_file(path: Path, first: int | None) -> Callable:
    """The whole file as a memmap, or its first rows in memory."""
    x = np.load(path, mmap_mode="r")
    if first is not None:
        return _steps(np.array(x[:first]), 16, restarts=1)
    # No steps stands for one on a part, which compiles the same programs sooner.
    whole, part = (_steps(rows, 16, restarts=1) for rows in (x, x[: len(x) // 10]))
    return lambda steps: whole(steps) if steps else part(1)


def _gaps(small: bool) -> Iterator[dict[str, Any]]:
    n, shares = (3_000, (0, 0.1)) if small else (100_000, (0, 0.0005, 0.1))
    timings = race({str(share): (with_gaps, (n, share), [2, 42]) for share in shares})
    for share, timing in timings.items():
        yield {
            "case": f"gaps: {n}x{D} k=8, {float(share):.2%} of cells",
            "ms a step": timing.error or 1e3 * per_step(timing),
            "times the plain case": per_step(timing) / per_step(timings["0"]),
            "ok": not timing.error,
        }


def _memory(small: bool) -> Iterator[dict[str, Any]]:
    for n, d, k, restarts in (
        [(3_000, 2, 2, 2)] if small else [(2_000_000, D, 32, 64), (10_000, 32, 32, 256)]
    ):
        timing = race({"": (with_restarts, (n, d, k, restarts), [1])}, rounds=0)[""]
        yield {
            "case": f"memory: {n}x{d} k={k}, {restarts} restarts",
            "MB beyond the data": timing.error or timing.peak_bytes / 1e6,
            "ok": not timing.error,
        }


def _disk(small: bool) -> Iterator[dict[str, Any]]:
    parts, size = (2, 2_000) if small else (47, 1_000_000)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "x.npy")
        x = np.lib.format.open_memmap(path, "w+", np.float32, (parts * size, D))
        rows = _rows(size, 16)
        for part in range(parts):
            x[part * size : (part + 1) * size] = np.roll(rows, part, axis=0)
        x.flush()
        # A table as large as the file is streamed from memory too. A part of it stays laid out for
        # the passes, which is the speed to beat.
        part = len(x) // 12
        timings = race(
            {
                "memory": (with_file, (path, part), [1, 9]),
                "file": (with_file, (path, None), [0, 1, 4]),
            },
            rounds=1,
        )
    plain, file = timings.values()
    file.seconds.pop(0, None)
    yield {
        "case": f"disk: {x.nbytes / 1e9:.1f} GB memmap, k=16",
        "ms a step": file.error or 1e3 * per_step(file),
        "times the plain case": per_step(file) / len(x) / (per_step(plain) / part),
        "MB beyond the data": file.peak_bytes / 1e6,
        "ok": not (plain.error or file.error) and file.peak_bytes < 1e9,
    }


def run(small: bool, only: str) -> Iterator[dict[str, Any]]:
    for name, cases in {"gaps": _gaps, "memory": _memory, "disk": _disk}.items():
        if only in name:
            yield from cases(small)
