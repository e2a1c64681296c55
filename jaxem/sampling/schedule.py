"""Which tokens are resampled together.

A sweep is a fixed number of steps, and each token belongs to one of them. Two tokens of one step
share no collapsed document and no collapsed word, so neither changes a count that the other reads.
That is an edge colouring of the graph of documents and words. A document or word with too many
tokens to be spread over the steps is left uncollapsed, and its tokens may then share a step.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

# Fewer steps would make them so wide that the correction for the topic totals starts to reject.
MIN_STEPS = 256
# The share of places left empty, so that the last tokens find one quickly.
SLACK = 0.02
# Rounds that place next to nothing before every step is given one more lane.
PATIENCE = 8


class Side(NamedTuple):
    """How tokens address the table of documents, or that of words.

    The table has a row of topic counts for each of the n documents or words, then a row that
    absorbs the padding, then a row of drawn probabilities for each one in `uncollapsed`.
    """

    counted: Any
    """`[steps, lanes]`: the row in which a token is counted."""
    read: Any
    """`[steps, lanes]`: the row that gives its weights; the same row if it is collapsed."""
    uncollapsed: Any


class Schedule(NamedTuple):
    """Every token's place in a sweep."""

    documents: Side
    words: Side


def default_steps(n_tokens: int, platform: str) -> int:
    """More steps collapse more. The CPU wants each to fit its cache; a GPU wants few, wide ones."""
    wanted = math.isqrt(2 * n_tokens) if platform == "cpu" else math.isqrt(n_tokens // 32)
    return max(wanted, MIN_STEPS)


def most_collapsed(steps: int) -> int:
    """The most tokens of a collapsed document or word. Both ends of a token leave a step free."""
    return max(steps // 2, 1)


def _claims(owners: np.ndarray, sizes: np.ndarray, steps: int) -> tuple[np.ndarray, int]:
    """For each token the group that may enter a step only once, or -1; and the number of groups.

    Small owners share a group, so that a table of groups by steps is linear in the tokens.
    """
    collapsed = sizes <= most_collapsed(steps)
    sizes = sizes * collapsed
    small = 8 * sizes <= steps
    shared = np.cumsum(sizes * small) // max(steps // 8, 1)
    groups = np.where(small, shared, shared[-1] + np.cumsum(~small))
    return np.where(collapsed, groups, -1)[owners], int(groups.max()) + 1


def _places(claims: list[tuple[np.ndarray, int]], steps: int) -> np.ndarray:
    """Each token's `lane * steps + step`. Tokens try random free places until none clashes."""
    n = len(claims[0][0])
    rng = np.random.default_rng(0)
    lanes = math.ceil(n * (1 + SLACK) / steps)
    waiting, free, places = np.arange(n), np.arange(lanes * steps), np.empty(n, np.int64)
    # The last row of each table, which group -1 addresses, is never consulted.
    holders = [np.full((count + 1) * steps, -1, np.int32) for _, count in claims]
    stalled = 0
    while len(waiting):
        rng.shuffle(free)
        tried = free[: len(waiting)]
        step = tried % steps
        groups = [group[waiting] for group, _ in claims]
        cells = [group * steps + step for group in groups]
        fits = np.ones(len(waiting), bool)
        for holder, group, cell in zip(holders, groups, cells, strict=True):
            fits &= (holder[cell] < 0) | (group < 0)
        winners = np.flatnonzero(fits)
        for holder, group, cell in zip(holders, groups, cells, strict=True):
            holder[cell[winners]] = winners
            winners = winners[(holder[cell[winners]] == winners) | (group[winners] < 0)]
        for holder, cell in zip(holders, cells, strict=True):
            holder[cell[fits]] = -1
            holder[cell[winners]] = 0
        places[waiting[winners]] = tried[winners]
        stalled += 16 * len(winners) < len(waiting)
        waiting, free = np.delete(waiting, winners), np.delete(free, winners)
        if stalled == PATIENCE:
            free = np.concatenate([free, lanes * steps + np.arange(steps)])
            lanes, stalled = lanes + 1, 0
    return places


def _side(owners: np.ndarray, sizes: np.ndarray, tokens: np.ndarray) -> Side:
    n = len(sizes)
    uncollapsed = np.flatnonzero(sizes > most_collapsed(len(tokens))).astype(np.int32)
    counted = np.concatenate([owners, [n]], dtype=np.int32)[tokens]
    # Padding reads any row but its own, so it passes for uncollapsed and enters no total.
    read = np.arange(n + 1, dtype=np.int32) % n
    read[uncollapsed] = n + 1 + np.arange(len(uncollapsed))
    return Side(counted, read[counted], uncollapsed)


def schedule(counts: sparse.csr_array, steps: int) -> Schedule:
    """Deal the tokens of whole-number `counts` into steps. It depends on no seed."""
    cells = counts.tocoo()
    owners = [np.repeat(axis, cells.data.astype(np.int64)) for axis in cells.coords]
    sizes = [np.bincount(o, minlength=n) for o, n in zip(owners, counts.shape, strict=True)]
    places = _places([_claims(o, s, steps) for o, s in zip(owners, sizes, strict=True)], steps)
    tokens = np.full((places.max() // steps + 1) * steps, len(places))
    tokens[places] = np.arange(len(places))
    tokens = np.ascontiguousarray(tokens.reshape(-1, steps).T)
    return Schedule(*(_side(o, s, tokens) for o, s in zip(owners, sizes, strict=True)))
