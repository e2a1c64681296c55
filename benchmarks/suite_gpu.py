"""The GPU: right answers first, then steps beside whichever peers are installed, then 100M rows.

Each contender has the card to itself, in a process of its own. This process never opens it.
"""

import functools
import math
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from benchmarks import gpu_accuracy, gpu_peers, suite_gaussian, suite_kmeans
from benchmarks.harness import Timing, per_step, race, reference_file

Row = dict[str, Any]

COLUMNS = ("case", "contender", "ms a step", "ratio", "goal", "first call s", "error", "note")
# The seconds from the start by which each stage has ended, whatever is left undone.
DEADLINES = {"accuracy": 140, "gaussian": 290, "kmeans": 370, "large": 470}
CONTENDER_SECONDS = 60
# The small mode only shows that this runs, and must not fail on a slow machine.
SMALL_PATIENCE = 10


class Contest(NamedTuple):
    """Steps from one start, on which every contender is scored after `steps[0]` of them."""

    shapes: tuple[Any, Any]
    """The full one and the small one."""
    ours: Callable
    peers: dict[str, Callable]
    goals: dict[int, float]
    """For a number of restarts, how many times faster than the fastest peer each should be."""
    steps: tuple[int, int]
    agreement: float
    """The relative difference of objectives within which a peer counts as equally accurate."""


CONTESTS = {
    "gaussian": Contest(
        (suite_gaussian.Shape(1_000_000, 32, 64, "full", (1, 32)), *suite_gaussian.SMALL),
        suite_gaussian.with_jaxem,
        {
            "gmmx": suite_gaussian.with_gmmx,
            "scikit-learn on torch": gpu_peers.sklearn_on_torch,
            "torchgmm": gpu_peers.torchgmm,
            "gmmx, float32 products": gpu_peers.exact_gmmx,
        },
        goals={1: 2, 32: 10},
        steps=(4, 24),
        agreement=2e-5,
    ),
    "kmeans": Contest(
        (suite_kmeans.Shape(1_000_000, 128, 64, (32,)), *suite_kmeans.SMALL),
        suite_kmeans.jaxem_steps,
        {
            f"{name}, {dtype}": functools.partial(gpu_peers.flash, module, function, dtype)
            for name, module, function, dtype in (
                ("flashlib", "flashlib", "flash_kmeans", "float32"),
                ("flashlib", "flashlib", "flash_kmeans", "float16"),
                ("flash-kmeans", "flash_kmeans", "batch_kmeans_Euclid", "float32"),
            )
        },
        goals={32: 2},
        steps=(3, 103),
        agreement=suite_kmeans.AGREEMENT,
    ),
}
# The large table is this one, so many times over. It then has the same maximum.
LARGE, LARGE_COPIES = suite_gaussian.Shape(1_000_000, 16, 16, "full", (1,)), 100


def _alone(setup: Callable, arguments: tuple, calls: list, deadline: float) -> Timing:
    """One contender. A lone call is made once, and several are repeated to be timed."""
    if time.monotonic() > deadline:
        return Timing(error="no time left")
    rounds = 3 * (len(calls) > 1)
    return race({"": (setup, arguments, calls)}, rounds, budget=4.0, deadline=deadline)[""]


def jax_device() -> Callable:
    import jax

    return lambda _: (jax.default_backend(), jax.devices()[0].device_kind, jax.__version__)


def _accuracy(small: bool, deadline: float) -> Iterator[Row]:
    groups = gpu_accuracy.SMALL_GROUPS if small else gpu_accuracy.GROUPS
    if reference_file("") is None:
        groups = [group for group in groups if group[0] is not gpu_accuracy.record]
        yield {"case": "accuracy: published optima", "note": "JAXEM_REFERENCE is not set"}
    # The time goes in compiling, so processes share the card.
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        timings = pool.map(lambda g: _alone(gpu_accuracy.errors_of, g, [None], deadline), groups)
        for (check, names), timing in zip(groups, timings, strict=True):
            errors = timing.values.get(None, [math.nan] * len(names))
            for name, error in zip(names, errors, strict=True):
                yield {
                    "case": f"accuracy: {check.__name__}, {name}",
                    "error": error,
                    "ok": error < gpu_accuracy.TOLERANCES[check],
                    "note": timing.error or "",
                }


def _timed(case: str, name: str, timing: Timing, restarts: int = 1) -> Row:
    return {
        "case": case,
        "contender": name,
        "ms a step": 1e3 * per_step(timing) / restarts,
        "first call s": timing.first_seconds,
        "note": timing.error or "",
    }


def _contest(stage: str, small: bool, deadline: float) -> Iterator[Row]:
    contest = CONTESTS[stage]
    shape, (few, many) = contest.shapes[small], contest.steps
    case, patience = f"{stage} {shape.name}", CONTENDER_SECONDS * (SMALL_PATIENCE if small else 1)

    def alone(setup: Callable, arguments: tuple, most: int) -> Timing:
        return _alone(setup, arguments, [few, most], min(deadline, time.monotonic() + patience))

    # One start takes more steps, so that they stand out from the checks and the transfer.
    ours = {
        r: alone(contest.ours, (shape, r), many * (10 if r == 1 else 1)) for r in shape.restarts
    }
    score = ours[shape.restarts[0]].values.get(few, math.nan)
    rivals = []
    for name, setup in contest.peers.items():
        timing = alone(setup, (shape,), many)
        row = _timed(case, name, timing) | {
            "error": abs(timing.values.get(few, math.nan) / score - 1)
        }
        if not timing.error and row["error"] < contest.agreement:
            rivals.append(row["ms a step"])
        elif not timing.error:
            row["note"] = "not counted: it reaches another objective"
        yield row
    for restarts, timing in ours.items():
        row = _timed(case, f"jaxem, each of {restarts}", timing, restarts)
        ratio = min(rivals, default=math.nan) / row["ms a step"]
        yield row | {
            "ratio": ratio,
            "goal": contest.goals.get(restarts, ""),
            "ok": not timing.error,
        }


def many_rows(shape: suite_gaussian.Shape, copies: int) -> Callable:
    import jax

    import jaxem

    x, _, means, _ = suite_gaussian.problem(shape)
    large, device = np.tile(x, (copies, 1)), jax.devices()[0]
    model = jaxem.GaussianMixture(shape.k)
    run = functools.partial(jaxem.fit, model, init={"means": means[0]}, devices=device)

    def call(_: None) -> Callable:
        fit = run(large)
        peak = (device.memory_stats() or {}).get("peak_bytes_in_use", 0)
        note = f"{fit.status} after {fit.n_passes} passes" + f", in {peak / 1e9:.1f} GB" * (
            peak > 0
        )
        return lambda: (fit.log_likelihood / copies / run(x, dtype="float64").log_likelihood, note)

    return call


def _large(small: bool, deadline: float) -> Iterator[Row]:
    shape, copies = (suite_gaussian.SMALL[0], 3) if small else (LARGE, LARGE_COPIES)
    timing = _alone(many_rows, (shape, copies), [None], deadline)
    ratio, note = timing.values.get(None, (math.nan, timing.error))
    yield {
        "case": f"large {shape._replace(n=shape.n * copies).name}",
        "contender": "jaxem, whole fit",
        "first call s": timing.first_seconds,
        "error": abs(ratio - 1),
        "ok": bool(abs(ratio - 1) < 1e-7),
        "note": note,
    }


def _stages(small: bool, only: str) -> Iterator[Row]:
    start = time.monotonic()
    with ThreadPoolExecutor() as pool:
        probes = jax_device, gpu_peers.torch_device
        ours, torch = pool.map(lambda setup: _alone(setup, (), [None], math.inf), probes)
    if ours.error:
        yield {"case": "device", "ok": False, "note": ours.error}
        return
    platform, kind, version = ours.values[None]
    found = f"jax {version} on {kind}; torch: {torch.error or torch.values[None]}"
    if platform == "cpu" and not small:
        yield {"case": "device", "note": f"{found}. JAX finds no GPU, so nothing was run."}
        return
    yield {"case": "device", "note": found}
    contests = {stage: functools.partial(_contest, stage) for stage in CONTESTS}
    for stage, rows in {"accuracy": _accuracy, **contests, "large": _large}.items():
        if only in stage:
            yield from rows(small, start + DEADLINES[stage] * (SMALL_PATIENCE if small else 1))


def run(small: bool, only: str) -> Iterator[Row]:
    return (dict.fromkeys(COLUMNS, "") | row for row in _stages(small, only))
