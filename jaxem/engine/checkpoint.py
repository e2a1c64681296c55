"""A file from which a killed fit resumes.

A fit is a fixed sequence of stages, each of which runs some pools of restarts. The file holds the
last saved state of every pool of every stage. The same call then goes through the same stages,
and each takes up its pools where they stood.
"""

import os
import threading
import time
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxem.core import archive, writing
from jaxem.core.numerics import tree_take
from jaxem.engine.loop import Outcome
from jaxem.engine.pool import Pool, Steps

KIND, VERSION = "checkpoint", 1
# The least time between two writes, and the largest share of the time that they may take.
INTERVAL_SECONDS, MAX_SHARE = 3.0, 0.02


class Snapshot(NamedTuple):
    """A pool, the outcomes of its restarts, and the steps that they have taken."""

    pool: Pool
    outcomes: Outcome
    steps: Steps


class Checkpoint:
    """The file for one call of `fit`, whose data and settings have the digests in `identity`."""

    def __init__(self, path: Any, identity: dict[str, str], writes: bool = True) -> None:
        if not isinstance(path, str | os.PathLike):
            raise ValueError(f"checkpoint must be the path of a file, not {path!r}.")
        self.path, self.identity, self.writes = Path(path), identity, writes
        self._stages: list[list[list[np.ndarray]]] = []
        self._stage, self._lock = -1, threading.Lock()
        self._interval, self._written = INTERVAL_SECONDS, time.monotonic()
        self._offered: dict[int, float] = {}
        if self.path.exists():
            self._read()
        else:
            self.write()  # A path that cannot be written should fail now, not in an hour.
        if writes:
            writing.remove_partials(self.path)

    def _read(self) -> None:
        way_out = "It was left as it is; delete it, or give another path."
        header, arrays = archive.read(self.path, KIND, VERSION, way_out)
        for what, digest in self.identity.items():
            if header["identity"].get(what) != digest:
                raise ValueError(f"The checkpoint {self.path} is from other {what}. {way_out}")
        self._stages = [[[arrays[i] for i in pool] for pool in stage] for stage in header["stages"]]

    @property
    def position(self) -> int:
        """A number that is the same for copies of one file, and grows as the fit goes on."""
        return sum(len(pool[-1]) + 1 for stage in self._stages for pool in stage)

    def next_stage(self, pools: list[Pool], outcomes: Outcome) -> list[Snapshot]:
        """Where the next stage stood, or its fresh `pools` if it had not begun."""
        fresh = [Snapshot(p, tree_take(outcomes, p.restarts), Steps.join([])) for p in pools]
        self._stage += 1
        self._offered = {}
        if self._stage == len(self._stages):
            self._stages.append([_copied(snapshot) for snapshot in fresh])
        structure: Any = jax.tree.structure(fresh[0])
        return [structure.unflatten(_copied(leaves)) for leaves in self._stages[self._stage]]

    def offer(self, number: int, pool: Pool, outcomes: Outcome, steps: list[Steps]) -> None:
        """Hear where a pool has got to, and write the file if it is time."""
        now = time.monotonic()
        if pool.finished:
            pool = pool._replace(occupant=pool.occupant[:0], state=tree_take(pool.state, slice(0)))
        elif now < self._offered.get(number, self._written) + self._interval / 2:
            return
        steps[:] = [Steps.join(steps)]
        leaves = _copied(Snapshot(pool, tree_take(outcomes, pool.restarts), steps[0]))
        with self._lock:
            self._stages[self._stage][number], self._offered[number] = leaves, now
            if now >= self._written + self._interval:
                self.write()
                self._interval = max(INTERVAL_SECONDS, (self._written - now) / MAX_SHARE)

    def write(self) -> None:
        """Replace the file."""
        arrays = [leaf for stage in self._stages for pool in stage for leaf in pool]
        numbers = iter(range(len(arrays)))
        stages = [[[next(numbers) for _ in pool] for pool in stage] for stage in self._stages]
        if self.writes:
            header = {"identity": self.identity, "stages": stages}
            archive.write(self.path, KIND, VERSION, header, arrays)
        self._written = time.monotonic()


def _copied(tree: Any) -> list[np.ndarray]:
    return [np.array(leaf) for leaf in jax.tree.leaves(tree)]
