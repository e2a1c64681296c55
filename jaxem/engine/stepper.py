"""Steps for a batch of restarts: in one compiled loop, or with each pass made from the host."""

import functools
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
from jaxem.engine.loop import Limits, State, Status, advance, begin

# The most steps between two visits to the host.
MAX_SEGMENT = 256
# The work in a segment. A compiled loop cannot hear Ctrl-C, whereas the host does at each block.
LOOP_SECONDS, HOST_SECONDS = 0.1, 1.0
# A visit to the host copies the state several times, which should stay a small part of the work.
VISIT_BYTES_PER_SECOND = 1e9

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
) -> State:
    """One E step and one step of the algorithm, for one restart."""
    bound = bounds.expect(model, state.algorithm.proposal, blocks, precision)
    return advance(algorithm, state, bound, bound.model.amplification(bound.params), limits)


@_program()
def _segment(
    model: Model,
    algorithm: Algorithm,
    state: State,
    blocks: list[Block],
    limits: Limits,
    steps: Array,
    keep: Array,
    precision: Precision,
) -> tuple[State, Log, Array]:
    def body(carry: tuple[State, Log, Array]) -> tuple[State, Log, Array]:
        state, log, i = carry
        state = jax.vmap(lambda s: step(model, algorithm, s, blocks, limits, precision))(state)
        entry = Log(state.outcome.n_iter, state.outcome.objective)
        return state, jax.tree.map(lambda rows, row: rows.at[i].set(row), log, entry), i + 1

    state = jax.vmap(functools.partial(_admit, algorithm))(state)
    shape = (MAX_SEGMENT, len(state.fresh))
    first = state, Log(jnp.zeros(shape, jnp.int32), jnp.zeros(shape)), jnp.zeros_like(steps)
    return jax.lax.while_loop(
        lambda c: (c[2] < steps) & (_running(c[0].outcome.status) > keep), body, first
    )


class _Query(NamedTuple):
    """What a pass needs of each restart."""

    params: Params
    eta: Any
    rounded: Any
    amplification: Any


def _query(model: Model, params: Params, precision: Precision) -> _Query:
    local = bounds.in_form(model, params, precision)
    eta = local.natural(params)
    return _Query(params, eta, bounds.rounded(eta, precision), local.amplification(params))


@_program(threaded=True)
def _open(
    model: Model, algorithm: Algorithm, state: State, precision: Precision
) -> tuple[State, _Query]:
    state = jax.vmap(functools.partial(_admit, algorithm))(state)
    return state, jax.vmap(lambda p: _query(model, p, precision))(state.algorithm.proposal)


@functools.partial(jax.jit, static_argnames="with_stats")
def _no_sums(eta: Any, with_stats: bool) -> bounds.Sums:
    return jax.vmap(lambda eta: bounds.no_sums(eta, with_stats))(eta)


@_program(donate_argnames="sums")
def _sweep(
    model: Model, query: _Query, block: Block, sums: bounds.Sums, precision: Precision
) -> bounds.Sums:
    def one(query: _Query, sums: bounds.Sums) -> bounds.Sums:
        local = bounds.in_form(model, query.params, precision)
        return bounds.sweep(local, query.rounded, block, sums, precision)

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
        bound = bounds.make_bound(local, query.params, query.eta, sums, precision)
        state = advance(algorithm, state, bound, query.amplification, limits)
        return state, _query(model, state.algorithm.proposal, precision)

    return jax.vmap(one)(state, query, shares)


class Stepper(NamedTuple):
    """Takes batches of restarts forward, in one precision."""

    model: Model
    algorithm: Algorithm
    feed: Feed
    precision: Precision
    limits: Limits

    def segment(self, state: State, step_seconds: float, keep: int) -> tuple[State, Log]:
        """Some steps, while more than `keep` restarts are running. NumPy in and out."""
        copying = sum(leaf.nbytes for leaf in jax.tree.leaves(state)) / VISIT_BYTES_PER_SECOND
        seconds = (
            np.clip(20 * copying, LOOP_SECONDS, 0.5) if self.feed.in_one_block else HOST_SECONDS
        )
        steps = int(np.clip(seconds / step_seconds, 1, MAX_SEGMENT))
        if not self.feed.in_one_block:
            return self._from_host(state, steps, keep)
        state, log, taken = jax.device_get(
            _segment(
                self.model,
                self.algorithm,
                state,
                list(next(iter(self.feed.rounds()))[0]),
                self.limits,
                np.int32(steps),
                np.int32(keep),
                self.precision,
                small=self.feed.data.small,
            )
        )
        return state, Log(log.n_iter[:taken], log.objective[:taken])

    def _pass(self, models: dict[Device, Model], query: _Query) -> list[bounds.Sums]:
        """Sums that add up to those over all rows, on the first worker's device."""
        feed, homes = self.feed, self.feed.homes
        queries = {d: query if d == homes[0] else jax.device_put(query, d) for d in models}
        shares = [_no_sums(queries[home].eta, bool(self.limits.max_iter > 0)) for home in homes]

        def work(blocks: list[Iterable[Block]], worker: int) -> None:
            model, query = models[homes[worker]], queries[homes[worker]]
            for block in blocks[worker]:
                # One block runs while the next is made ready, and no more, so Ctrl-C is heard.
                shares[worker].value.block_until_ready()
                shares[worker] = _sweep(model, query, block, shares[worker], self.precision)
            if feed.machine.is_host:
                shares[worker].value.block_until_ready()

        for blocks in feed.rounds():
            in_parallel(functools.partial(work, blocks), len(blocks))
        return shares if len(feed.devices) == 1 else [add_across(shares, homes, feed.devices)]

    def _from_host(self, state: State, steps: int, keep: int) -> tuple[State, Log]:
        models = {home: jax.device_put(self.model, home) for home in set(self.feed.homes)}
        model, algorithm, precision = models[self.feed.homes[0]], self.algorithm, self.precision
        state, limits = jax.device_put((state, self.limits), self.feed.homes[0])
        state, query = _open(model, algorithm, state, precision)
        entries: list[tuple[Array, Array]] = []
        while len(entries) < steps and _running(np.asarray(state.outcome.status)) > keep:
            shares = self._pass(models, query)
            state, query = _close(model, algorithm, state, query, shares, limits, precision)
            entries.append((state.outcome.n_iter, state.outcome.objective))
        state, entries = jax.device_get((state, entries))
        return state, Log(*map(np.stack, zip(*entries, strict=True)))
