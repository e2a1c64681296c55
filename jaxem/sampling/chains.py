"""Chains in vmapped batches, run a few sweeps at a time, and the means of their counts."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array
from scipy.optimize import linear_sum_assignment

from jaxem.core.compiling import program
from jaxem.core.numerics import double_precision, tree_take
from jaxem.engine.devices import in_parallel
from jaxem.engine.plan import machine_for
from jaxem.engine.starts import key_for
from jaxem.sampling import kernel, posterior
from jaxem.sampling.posterior import Chain, Posterior

# Between segments of at most this many sweeps, topics are matched up and Ctrl-C is heard.
MOST_SWEEPS = 25
# Tokens times topics in a segment: about half a second of one core.
MOST_WORK = 1.2e9
# On the CPU, chains share a batch until a step has about this many tokens.
CPU_LANES = 512
# The share of the warm-up over which smoothed priors shrink to the model's.
SMOOTHED_SHARE = 0.8


class _Span(NamedTuple):
    """Which sweeps to run."""

    first: Any
    length: Any
    warmup: Any


class Counts(NamedTuple):
    """Tokens in each topic, by document and by word. Topics are on the last axis."""

    documents: Any
    words: Any


class Record(NamedTuple):
    """What is kept of the chains. Every array has a leading axis of chains."""

    log_joint: np.ndarray
    acceptance: np.ndarray
    counts: Counts


def _segment(post: Posterior, chain: Chain, key: Array, span: _Span) -> tuple:
    """Run some sweeps. Returns the chain, and a `Record` of them whose counts are sums."""

    def one(i: Array, state: tuple[Chain, Any, Counts]) -> tuple[Chain, Any, Counts]:
        chain, log, sums = state
        number = span.first + i
        amount = 1 - (number + 1) / jnp.maximum(SMOOTHED_SHARE * span.warmup, 1)
        target = post.smoothed(jnp.maximum(amount, 0))
        chain, accepted = kernel.sweep(target, chain, jax.random.fold_in(key, number))
        log = log.at[:, i].set(jnp.stack([posterior.log_joint(post, chain), accepted]))
        return chain, log, Counts(sums.documents + chain.documents, sums.words + chain.words)

    sums = Counts(jnp.zeros_like(chain.documents), jnp.zeros_like(chain.words))
    state = chain, jnp.zeros((2, MOST_SWEEPS)), sums
    chain, log, sums = lax.fori_loop(0, span.length, one, state)
    return chain, Record(log[0], log[1], sums)


@program(donate_argnames="chains")
def _batch(post: Posterior, chains: Chain, seed: Array, numbers: Array, span: _Span) -> tuple:
    def one(chain: Chain, number: Array) -> tuple:
        return _segment(post, chain, key_for(seed, number), span)

    if len(numbers) > 1:
        return jax.vmap(one)(chains, numbers)
    # Under vmap every gather and scatter would build an index with one more column.
    return tree_take(one(*tree_take((chains, numbers), 0)), None)


def matched(counts: Counts, target: Counts, alpha: np.ndarray) -> Counts:
    """`counts` with its topics renumbered to be most like those of `target`.

    The posterior does not change when topics of equal alpha trade numbers, so chains number
    them differently, and on a small corpus one chain does so from time to time.
    """
    overlap = np.sqrt(target.words, dtype=np.float32).T @ np.sqrt(counts.words, dtype=np.float32)
    _, order = linear_sum_assignment(np.where(alpha[:, None] == alpha, -overlap, np.inf))
    if (order == np.arange(len(order))).all():
        return counts
    return Counts(counts.documents[:, order], counts.words[:, order])


def _segments(post: Posterior, warmup: int, sweeps: int) -> Iterator[range]:
    size = int(np.clip(MOST_WORK / (post.lengths.sum() * post.k), 1, MOST_SWEEPS))
    for begin, end in (0, warmup), (warmup, sweeps):
        yield from (range(first, min(first + size, end)) for first in range(begin, end, size))


def _batches(post: Posterior, chains: int, device: Any) -> np.ndarray:
    """The chains' numbers, in batches of one size. Numbers from `chains` on are padding."""
    machine = machine_for(device)
    steps, lanes = post.schedule.words.counted.shape
    if device.platform == "cpu":
        most = min(CPU_LANES // lanes, -(-chains // machine.workers))
    else:
        most = int(machine.max_chunk_bytes // (16 * steps * lanes + 12 * post.k * post.n_rows))
    count = -(-chains // max(most, 1))
    return np.arange(count * -(-chains // count), dtype=np.uint32).reshape(count, -1)


def run(
    post: Posterior,
    seed: np.ndarray,
    chains: int,
    warmup: int,
    sweeps: int,
    device: Any,
    report: Callable[[np.ndarray], None],
) -> Record:
    """Run the chains, and average their counts over the sweeps after `warmup`.

    Chain i depends on the seed and on i alone. `report` is given the log-joints so far.
    """
    batches = _batches(post, chains, device)
    workers = min(machine_for(device).workers, len(batches))
    sizes = len(post.lengths), post.n_words
    totals = Counts(*(np.zeros((chains, n, post.k)) for n in sizes))
    log_joint, acceptance = np.empty((2, batches.size, sweeps))

    def begin(numbers: np.ndarray) -> Chain:
        starts = [posterior.start(post, np.random.default_rng([*seed, i])) for i in numbers]
        return jax.device_put(jax.tree.map(lambda *leaves: np.stack(leaves), *starts), device)

    def advance(b: int, segment: range) -> None:
        numbers, count = batches[b], len(segment)
        span = _Span(*np.array([segment.start, count, warmup], np.int32))
        states[b], found = _batch(on_device, states[b], seed, numbers, span)
        log_joint[numbers, segment.start : segment.stop] = np.asarray(found.log_joint)[:, :count]
        acceptance[numbers, segment.start : segment.stop] = np.asarray(found.acceptance)[:, :count]
        if segment.start >= warmup:
            sums = [
                np.asarray(x)[:, :n, : post.k] for x, n in zip(found.counts, sizes, strict=True)
            ]
            for j, i in enumerate(numbers[numbers < chains]):
                new, total = Counts(*(x[j] for x in sums)), Counts(*(x[i] for x in totals))
                if segment.start > warmup:
                    new = matched(new, total, np.asarray(post.alpha))
                for x, more in zip(total, new, strict=True):
                    x += more

    def work(segment: range, worker: int) -> None:
        for b in range(worker, len(batches), workers):
            advance(b, segment)

    with double_precision():
        on_device, states = jax.device_put(post, device), list(map(begin, batches))
        for segment in _segments(post, warmup, sweeps):
            in_parallel(functools.partial(work, segment), workers)
            report(log_joint[:chains, : segment.stop])
    means = Counts(*(x / (sweeps - warmup) for x in totals))
    return Record(log_joint[:chains], acceptance[:chains], means)
