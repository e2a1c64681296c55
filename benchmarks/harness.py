"""Contenders run in processes of their own, take turns, and cannot end the run by failing."""

import contextlib
import math
import multiprocessing
import os
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

# The longest wait for one call, after which a contender is recorded as hung.
TIMEOUT_SECONDS = 300


def reference_file(name: str) -> Path | None:
    """A file of the reference data, if JAXEM_REFERENCE names their folder."""
    folder = os.environ.get("JAXEM_REFERENCE")
    return Path(folder, "data", name) if folder else None


@dataclass
class Timing:
    """One contender's results."""

    first_seconds: float = math.nan
    """The first call, with any compile."""
    seconds: dict[Any, float] = field(default_factory=dict)
    """The fastest later call with each argument."""
    values: dict[Any, Any] = field(default_factory=dict)
    peak_bytes: float = math.nan
    """The most resident memory beyond what the process had once it was set up."""
    error: str | None = None


@contextlib.contextmanager
def peak_memory() -> Iterator[list[int]]:
    """A one-item list that holds the peak resident bytes so far, less those of mapped files."""
    process, done = psutil.Process(), threading.Event()

    def resident() -> int:
        memory = process.memory_info()
        return memory.rss - getattr(memory, "shared", 0)

    peak = [resident()]

    def watch() -> None:
        while not done.wait(0.02):
            peak[0] = max(peak[0], resident())

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield peak
    finally:
        done.set()


def _serve(pipe: Any, setup: Callable, arguments: tuple) -> None:
    warnings.simplefilter("ignore")
    # Several JAX processes share the card.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    try:
        call = setup(*arguments)
        with peak_memory() as peak:
            base = peak[0]
            while True:
                argument = pipe.recv()
                start = time.perf_counter()
                value = call(argument)
                seconds = time.perf_counter() - start
                pipe.send((seconds, value() if callable(value) else value, peak[0] - base))
    except ImportError:
        pipe.send("not installed")
    except Exception as error:
        pipe.send(f"{type(error).__name__}: {error}"[:120])


def race(
    contenders: dict[str, tuple[Callable, tuple, list]],
    rounds: int = 3,
    budget: float = 8.0,
    deadline: float = math.inf,
) -> dict[str, Timing]:
    """Time contenders in turns, so that a busy spell of the machine falls on all alike.

    A contender is `(setup, setup's arguments, arguments of the calls)`, where `setup` is a
    module-level function that imports, builds the data and returns `call(argument)`. A call
    returns its result, or a function that computes the result off the clock. After the first
    round, only contenders that have used under `budget` seconds go on. No call outlasts
    `deadline`, which is a reading of `time.monotonic`.
    """
    context = multiprocessing.get_context("spawn")
    timings = {name: Timing() for name in contenders}
    spent = dict.fromkeys(contenders, 0.0)
    workers: dict[str, tuple] = {}

    def call(name: str, argument: Any) -> float:
        timing, pipe = timings[name], workers[name][1]
        with contextlib.suppress(OSError):
            pipe.send(argument)
        wait = min(TIMEOUT_SECONDS, max(0, deadline - time.monotonic()))
        try:
            reply = pipe.recv() if pipe.poll(wait) else "timed out"
        except (EOFError, OSError):
            reply = "died"
        if isinstance(reply, str):
            timing.error = timing.error or reply
            return math.nan
        seconds, timing.values[argument], timing.peak_bytes = reply
        return seconds

    try:
        for name, (setup, arguments, calls) in contenders.items():
            ours, theirs = context.Pipe()
            workers[name] = context.Process(target=_serve, args=(theirs, setup, arguments)), ours
            workers[name][0].start()
            theirs.close()
            timings[name].first_seconds = call(name, calls[0])
        for _ in range(rounds):
            for name, (_, _, calls) in contenders.items():
                timing = timings[name]
                # The first call of a turn finds the caches cold, so it is made again at the end.
                for argument in [*calls, calls[0]] if spent[name] < budget else ():
                    if timing.error is None:
                        seconds = call(name, argument)
                        spent[name] += seconds
                        timing.seconds[argument] = min(
                            seconds, timing.seconds.get(argument, seconds)
                        )
    finally:
        for process, _ in workers.values():
            process.kill()
    return timings


def per_step(timing: Timing) -> float:
    """Seconds for one more step, from calls whose argument is the number of steps."""
    if timing.error:
        return math.nan
    few, many = min(timing.seconds), max(timing.seconds)
    return (timing.seconds[many] - timing.seconds[few]) / (many - few)


def markdown(rows: list[dict[str, Any]]) -> str:
    """Rows as a table, with floats to three figures."""
    header = list(dict.fromkeys(key for row in rows for key in row))

    def cell(value: Any) -> str:
        if not isinstance(value, float):
            return str(value)
        return (
            "-" if math.isnan(value) else f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
        )

    lines = [
        header,
        ["---"] * len(header),
        *([cell(row.get(k, "")) for k in header] for row in rows),
    ]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)
