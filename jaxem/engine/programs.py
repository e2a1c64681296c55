"""What is compiled for a batch of restarts: a loop of whole steps, or the parts of one step.

A step whose pass is made from the host is `open_pass`, a `sweep` of each block, and `close_pass`.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxem.algorithms import Algorithm
from jaxem.core import bound as bounds
from jaxem.core.chunks import Block
from jaxem.core.compiling import program
from jaxem.core.model import Model, Params
from jaxem.core.numerics import Precision, tree_where
from jaxem.engine.loop import Limits, State, Status, advance, begin, next_tilt

# The most steps between two visits to the host: a whole number of bursts.
MAX_SEGMENT = 256
EXPANDED = Precision("float64", anchored=False)
_program = functools.partial(program, static_argnames=["precision"])


class Log(NamedTuple):
    """`[steps, restarts]`: the iterate that each restart had reached, and its objective."""

    n_iter: Any
    objective: Any


def admit(algorithm: Algorithm, state: State) -> State:
    """Start the algorithm afresh for a restart that has just joined the batch."""
    return tree_where(state.fresh, begin(algorithm, state.outcome, state.restart), state)


def count_running(status: Any) -> Any:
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
def segment(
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

    state = jax.vmap(functools.partial(admit, algorithm))(state)
    shape = (MAX_SEGMENT, len(state.fresh))
    first = state, Log(jnp.zeros(shape, jnp.int32), jnp.zeros(shape)), jnp.zeros_like(steps)
    return jax.lax.while_loop(
        lambda c: (c[2] < steps) & (count_running(c[0].outcome.status) > keep),
        body if burst == 1 else lambda c: jax.lax.fori_loop(0, burst, lambda _, c: body(c), c),
        first,
    )


class Query(NamedTuple):
    """What a pass needs of each restart."""

    params: Params
    eta: Any
    rounded: Any
    amplification: Any
    tilt: Any


def _query(model: Model, algorithm: Algorithm, state: State, precision: Precision) -> Query:
    params, tilt = state.algorithm.proposal, next_tilt(algorithm, state)
    local = bounds.in_form(model, params, precision)
    eta = local.natural(params)
    return Query(params, eta, bounds.rounded(eta, precision), local.amplification(params), tilt)


@_program(threaded=True)
def open_pass(
    model: Model, algorithm: Algorithm, state: State, precision: Precision
) -> tuple[State, Query]:
    state = jax.vmap(functools.partial(admit, algorithm))(state)
    return state, jax.vmap(lambda s: _query(model, algorithm, s, precision))(state)


# `eta` is kept so that the sums are made on its device, even for a worker that has no rows.
@functools.partial(jax.jit, static_argnames=["with_stats", "tilted"], keep_unused=True)
def no_sums(eta: Any, with_stats: bool, tilted: bool) -> bounds.Sums:
    return jax.vmap(lambda eta: bounds.no_sums(eta, with_stats, tilted))(eta)


@_program(donate_argnames="sums")
def sweep(
    model: Model,
    query: Query,
    block: Block,
    sums: bounds.Sums,
    precision: Precision,
    number: Any = None,
) -> bounds.Sums:
    def one(query: Query, sums: bounds.Sums) -> bounds.Sums:
        local = bounds.in_form(model, query.params, precision)
        tilt = query.tilt and query.tilt.for_block(number)
        return bounds.sweep(local, query.rounded, block, sums, precision, tilt)

    return jax.vmap(one)(query, sums)


@_program(threaded=True)
def close_pass(
    model: Model,
    algorithm: Algorithm,
    state: State,
    query: Query,
    shares: list[bounds.Sums],
    limits: Limits,
    precision: Precision,
) -> tuple[State, Query]:
    single = limits.eps > EXPANDED.eps

    def one(state: State, query: Query, shares: list[bounds.Sums]) -> tuple[State, Query]:
        local = bounds.in_form(model, query.params, precision)
        sums = jax.tree.map(lambda first, *rest: sum(rest, first), *shares)
        bound = bounds.make_bound(local, query.params, query.eta, sums, single, query.tilt)
        state = advance(algorithm, state, bound, query.amplification, limits)
        return state, _query(model, algorithm, state, precision)

    return jax.vmap(one)(state, query, shares)
