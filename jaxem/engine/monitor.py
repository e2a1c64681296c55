"""What is kept and shown while restarts run: their traces, and a progress bar."""

import sys
import threading
import time
from typing import Any, NamedTuple

import numpy as np

from jaxem.engine.loop import Outcome, Status
from jaxem.engine.pool import Steps

# A fit is long, and gets a bar, after this many seconds.
BAR_DELAY = 3.0


class Traces(NamedTuple):
    """Every restart's objective at its start and after each step, end to end."""

    values: np.ndarray
    offsets: np.ndarray

    def of(self, restart: int) -> np.ndarray:
        """The trace of one restart."""
        return self.values[self.offsets[restart] : self.offsets[restart + 1]]


def bar_delay(progress: bool | None) -> float:
    """The seconds before a bar shows. With None, it does on long runs that someone can see."""
    if progress not in (None, True, False):
        raise ValueError(f"progress must be True, False or None, not {progress!r}.")
    if progress is not None:
        return 0 if progress else np.inf
    seen = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
    return BAR_DELAY if seen else np.inf


class Monitor:
    """A `Report` for the runner."""

    def __init__(self, progress: bool | None) -> None:
        self._entries: list[Steps] = []
        self._bar: Any = None
        self._lock = threading.Lock()
        self._show_from = time.monotonic() + bar_delay(progress)

    def __call__(self, steps: Steps, outcomes: Outcome) -> None:
        self._entries.append(steps)
        self.show(steps, outcomes)

    def show(self, _steps: Steps, outcomes: Outcome) -> None:
        """A `Report` for runs whose traces are not kept."""
        if time.monotonic() >= self._show_from:
            with self._lock:
                self._show(outcomes)

    def _show(self, outcomes: Outcome) -> None:
        if self._bar is None:
            from tqdm.auto import tqdm

            self._bar = tqdm(desc="jaxem", unit="restart", leave=False, miniters=0)
        stopped = ~np.isin(outcomes.status, [Status.RUNNING.code, Status.IMPRECISE.code])
        best = np.fmax.reduce(outcomes.objective)
        self._bar.total = len(stopped)
        self._bar.set_postfix_str(f"{outcomes.n_passes.sum():,} passes, best {best:.2f}", False)
        self._bar.update(stopped.sum() - self._bar.n)

    def close(self) -> None:
        """Take the bar down."""
        self._show_from = np.inf
        if self._bar is not None:
            self._bar.close()

    def traces(self, outcomes: Outcome) -> Traces:
        """The traces. Where an iterate was scored in two precisions, the later score stands."""
        offsets = np.concatenate([[0], np.cumsum(outcomes.n_iter + 1)])
        values = np.full(offsets[-1], np.nan)
        for steps in self._entries:
            values[offsets[steps.restart] + steps.n_iter] = steps.objective
        values[offsets[1:] - 1] = outcomes.objective
        return Traces(values, offsets)
