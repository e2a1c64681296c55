"""Steps for a batch of restarts: in one compiled loop, or with each pass made from the host."""

import functools
import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from jaxem.algorithms import Algorithm
from jaxem.core import bound as bounds
from jaxem.core.chunks import Block
from jaxem.core.model import Model
from jaxem.core.numerics import Precision
from jaxem.engine import programs
from jaxem.engine.devices import Device, add_across, in_parallel
from jaxem.engine.feed import Feed
from jaxem.engine.loop import Limits, State
from jaxem.engine.programs import EXPANDED, MAX_SEGMENT, Log

# The work in a segment. A compiled loop cannot hear Ctrl-C, whereas the host does at each block.
LOOP_SECONDS, HOST_SECONDS = 0.1, 1.0
# A visit to the host copies the state several times, which should stay a small part of the work.
VISIT_BYTES_PER_SECOND = 1e9
MAX_WORKERS = 1024


class Stepper(NamedTuple):
    """Takes batches of restarts forward, in one precision."""

    model: Model
    algorithm: Algorithm
    feed: Feed
    precision: Precision
    limits: Limits

    @property
    def _with_stats(self) -> bool:
        return bool(self.limits.max_iter > 0) or not self.model.value_is_cheaper

    def segment(self, state: State, step_seconds: float, keep: int) -> tuple[State, Log]:
        """Some steps, while more than `keep` restarts are running."""
        machine, small = self.feed.machine, self.feed.data.small
        moved = state if machine.is_host else state._replace(algorithm=None)
        copying = sum(leaf.nbytes for leaf in jax.tree.leaves(moved)) / VISIT_BYTES_PER_SECOND
        seconds = (
            np.clip(20 * copying, LOOP_SECONDS, 0.5) if self.feed.in_one_block else HOST_SECONDS
        )
        steps = int(np.clip(seconds / step_seconds, 1, MAX_SEGMENT))
        if not self.feed.in_one_block:
            return self._from_host(state, steps, keep)
        state, (log, taken) = self._fetch(
            *programs.segment(
                self.model,
                self.algorithm,
                # A state that is only partly on the device would be compiled for anew.
                state if machine.is_host else jax.device_put(state, self.feed.homes[0]),
                list(next(iter(self.feed.rounds()))[0]),
                self.limits,
                np.int32(steps),
                np.int32(keep),
                self.precision,
                machine.burst(step_seconds),
                # Small data have one precision, whose one program then serves for scores too.
                small or self._with_stats,
                quick=small,
            )
        )
        return state, Log(log.n_iter[:taken], log.objective[:taken])

    def _fetch(self, state: State, *others: Any) -> tuple[State, Any]:
        """Writable NumPy arrays. The algorithm's state, which is large, stays on a card."""
        if self.feed.machine.is_host:
            return jax.tree.map(np.array, state), jax.device_get(others)
        rest, others = jax.device_get((state._replace(algorithm=None), others))
        return jax.tree.map(np.array, rest)._replace(algorithm=state.algorithm), others

    def _pass(self, models: dict[Device, Model], query: programs.Query) -> list[bounds.Sums]:
        """Sums that add up to those over all rows, on the first worker's device."""
        feed, homes = self.feed, self.feed.homes
        queries = {d: query if d == homes[0] else jax.device_put(query, d) for d in models}
        with_stats, tilted = self._with_stats, query.tilt is not None
        shares = [programs.no_sums(queries[home].eta, with_stats, tilted) for home in homes]
        # No two blocks may have the same number, from which they draw, whichever host has them.
        first = jax.process_index() * MAX_WORKERS
        stride = jax.process_count() * MAX_WORKERS
        numbers = [itertools.count(first + worker, stride) for worker in range(len(homes))]

        def work(blocks: list[Iterable[Block]], worker: int) -> None:
            model, query = models[homes[worker]], queries[homes[worker]]
            for block in blocks[worker]:
                # One block runs while the next is made ready, and no more, so Ctrl-C is heard.
                shares[worker].value.block_until_ready()
                number = np.uint32(next(numbers[worker]) % 2**32) if tilted else None
                shares[worker] = programs.sweep(
                    model, query, block, shares[worker], self.precision, number
                )
            if feed.machine.is_host:
                shares[worker].value.block_until_ready()

        for blocks in feed.rounds():
            in_parallel(functools.partial(work, blocks), len(blocks))
        return shares if len(feed.devices) == 1 else [add_across(shares, homes, feed.devices)]

    def _from_host(self, state: State, steps: int, keep: int) -> tuple[State, Log]:
        model = self.algorithm.prepare(self.model)
        models = {home: jax.device_put(model, home) for home in set(self.feed.homes)}
        model, algorithm = models[self.feed.homes[0]], self.algorithm
        # A small eta can be left for each sweep to round, and then one program serves any dtype.
        quick = self.model.light
        precision = EXPANDED if quick and not self.precision.anchored else self.precision
        state, limits = jax.device_put((state, self.limits), self.feed.homes[0])
        state, query = programs.open_pass(model, algorithm, state, precision, quick=quick)
        entries: list[tuple[Array, Array]] = []
        while (
            len(entries) < steps and programs.count_running(np.asarray(state.outcome.status)) > keep
        ):
            shares = self._pass(models, query)
            state, query = programs.close_pass(
                model, algorithm, state, query, shares, limits, precision, quick=quick
            )
            entries.append((state.outcome.n_iter, state.outcome.objective))
        state, entries = self._fetch(state, *entries)
        return state, Log(*map(np.stack, zip(*entries, strict=True)))
