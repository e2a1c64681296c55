"""Steps for a batch of restarts: in one compiled loop, or with each pass made from the host."""

import functools
import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxem.algorithms import Algorithm
from jaxem.core import bound as bounds
from jaxem.core.chunks import Block
from jaxem.core.compiling import program
from jaxem.core.model import Model, Params
from jaxem.core.numerics import Precision, tree_where
from jaxem.engine.devices import Device, add_across, in_parallel
from jaxem.engine.feed import Feed
from jaxem.engine.loop import Limits, State, Status, advance, begin, next_tilt

# The most steps between two visits to the host: a whole number of bursts.
MAX_SEGMENT = 256
# The work in a segment. A compiled loop cannot hear Ctrl-C, whereas the host does at each block.
LOOP_SECONDS, HOST_SECONDS = 0.1, 1.0
# A visit to the host copies the state several times, which should stay a small part of the work.
VISIT_BYTES_PER_SECOND = 1e9
MAX_WORKERS = 1024

_program = functools.partial(program, static_argnames=["precision"])


class Log(NamedTuple):
    """`[steps, restarts]`: the iterate that each restart had reached, and its objective."""

    n_iter: Any
    objective: Any


def _admit(algorithm: Algorithm, state: State) -> State:
    """Start the algorithm afresh for a restart that has just joined the batch."""
    return tree_where(state.fresh, begin(algorithm, state.outcome, state.restart), state)


def _running(status: Any) -> Any:
    return (status == Status.RUNNING.code).sum()


def step(
    model: Model,
    algorithm: Algorithm,
    state: State,
    blocks: list[Block],
    limits: Limits,
    precision: Precision,
    with_stats: bool = True,
) -> State:
    """One E step and one step of the algorithm, for one restart."""
    model, params = algorithm.prepare(model), state.algorithm.proposal
    tilt = next_tilt(algorithm, state)
    bound = bounds.expect(model, params, blocks, precision, with_stats, tilt, keep_rows=False)
    return advance(algorithm, state, bound, bound.model.amplification(bound.params), limits)


@_program(static_argnames=["precision", "burst", "with_stats"])
def _segment(
    model: Model,
    algorithm: Algorithm,
    state: State,
    blocks: list[Block],
    limits: Limits,
    steps: Array,
    keep: Array,
    precision: Precision,
    burst: int,
    with_stats: bool,
) -> tuple[State, Log, Array]:
    def one(state: State) -> State:
        return step(model, algorithm, state, blocks, limits, precision, with_stats)

    def body(carry: tuple[State, Log, Array]) -> tuple[State, Log, Array]:
        state, log, i = carry
        state = jax.vmap(one)(state)
        entry = Log(state.outcome.n_iter, state.outcome.objective)
        return state, jax.tree.map(lambda rows, row: rows.at[i].set(row), log, entry), i + 1

    state = jax.vmap(functools.partial(_admit, algorithm))(state)
    shape = (MAX_SEGMENT, len(state.fresh))
    first = state, Log(jnp.zeros(shape, jnp.int32), jnp.zeros(shape)), jnp.zeros_like(steps)
    return jax.lax.while_loop(
        lambda c: (c[2] < steps) & (_running(c[0].outcome.status) > keep),
        body if burst == 1 else lambda c: jax.lax.fori_loop(0, burst, lambda _, c: body(c), c),
        first,
    )


class _Query(NamedTuple):
    """What a pass needs of each restart."""

    params: Params
    eta: Any
    rounded: Any
    amplification: Any
    tilt: Any


def _query(model: Model, algorithm: Algorithm, state: State, precision: Precision) -> _Query:
    params, tilt = state.algorithm.proposal, next_tilt(algorithm, state)
    local = bounds.in_form(model, params, precision)
    eta = local.natural(params)
    return _Query(params, eta, bounds.rounded(eta, precision), local.amplification(params), tilt)


@_program(threaded=True)
def _open(
    model: Model, algorithm: Algorithm, state: State, precision: Precision
) -> tuple[State, _Query]:
    state = jax.vmap(functools.partial(_admit, algorithm))(state)
    return state, jax.vmap(lambda s: _query(model, algorithm, s, precision))(state)


# `eta` is kept so that the sums are made on its device, even for a worker that has no rows.
@functools.partial(jax.jit, static_argnames=["with_stats", "tilted"], keep_unused=True)
def _no_sums(eta: Any, with_stats: bool, tilted: bool) -> bounds.Sums:
    return jax.vmap(lambda eta: bounds.no_sums(eta, with_stats, tilted))(eta)


@_program(donate_argnames="sums")
def _sweep(
    model: Model,
    query: _Query,
    block: Block,
    sums: bounds.Sums,
    precision: Precision,
    number: Any = None,
) -> bounds.Sums:
    def one(query: _Query, sums: bounds.Sums) -> bounds.Sums:
        local = bounds.in_form(model, query.params, precision)
        tilt = query.tilt and query.tilt.for_block(number)
        return bounds.sweep(local, query.rounded, block, sums, precision, tilt)

    return jax.vmap(one)(query, sums)


@_program(threaded=True)
def _close(
    model: Model,
    algorithm: Algorithm,
    state: State,
    query: _Query,
    shares: list[bounds.Sums],
    limits: Limits,
    precision: Precision,
) -> tuple[State, _Query]:
    def one(state: State, query: _Query, shares: list[bounds.Sums]) -> tuple[State, _Query]:
        local = bounds.in_form(model, query.params, precision)
        sums = jax.tree.map(lambda first, *rest: sum(rest, first), *shares)
        bound = bounds.make_bound(local, query.params, query.eta, sums, precision, query.tilt)
        state = advance(algorithm, state, bound, query.amplification, limits)
        return state, _query(model, algorithm, state, precision)

    return jax.vmap(one)(state, query, shares)


class Stepper(NamedTuple):
    """Takes batches of restarts forward, in one precision."""

    model: Model
    algorithm: Algorithm
    feed: Feed
    precision: Precision
    limits: Limits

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
            *_segment(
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
                small or bool(self.limits.max_iter > 0),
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

    def _pass(self, models: dict[Device, Model], query: _Query) -> list[bounds.Sums]:
        """Sums that add up to those over all rows, on the first worker's device."""
        feed, homes = self.feed, self.feed.homes
        queries = {d: query if d == homes[0] else jax.device_put(query, d) for d in models}
        with_stats, tilted = bool(self.limits.max_iter > 0), query.tilt is not None
        shares = [_no_sums(queries[home].eta, with_stats, tilted) for home in homes]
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
                shares[worker] = _sweep(model, query, block, shares[worker], self.precision, number)
            if feed.machine.is_host:
                shares[worker].value.block_until_ready()

        for blocks in feed.rounds():
            in_parallel(functools.partial(work, blocks), len(blocks))
        return shares if len(feed.devices) == 1 else [add_across(shares, homes, feed.devices)]

    def _from_host(self, state: State, steps: int, keep: int) -> tuple[State, Log]:
        model = self.algorithm.prepare(self.model)
        models = {home: jax.device_put(model, home) for home in set(self.feed.homes)}
        model, algorithm, precision = models[self.feed.homes[0]], self.algorithm, self.precision
        state, limits = jax.device_put((state, self.limits), self.feed.homes[0])
        quick = self.model.light
        state, query = _open(model, algorithm, state, precision, quick=quick)
        entries: list[tuple[Array, Array]] = []
        while len(entries) < steps and _running(np.asarray(state.outcome.status)) > keep:
            shares = self._pass(models, query)
            state, query = _close(
                model, algorithm, state, query, shares, limits, precision, quick=quick
            )
            entries.append((state.outcome.n_iter, state.outcome.objective))
        state, entries = self._fetch(state, *entries)
        return state, Log(*map(np.stack, zip(*entries, strict=True)))
