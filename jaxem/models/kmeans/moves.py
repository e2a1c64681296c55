"""New sets of centres from the best so far: add centres, then merge back down to k.

The added centres are another optimum's, which keeps the better of the two in each region (Fränti,
2000), or a few rows, which swaps the least useful centres for them. This runs on the host.
"""

import numpy as np

# The most rows that a move adds as centres.
MAX_ADDED = 5
# The share of moves that cross two optima.
CROSSED = 0.7
# The share that keep their added rows, as Ward's rule undervalues a centre that has yet to settle.
FORCED = 0.6
# An added row is drawn by its squared distance, times one of these powers of its cluster's inertia.
FOCUS = (0, 2, 6)


def _nearest(centers: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each point's nearest centre, and its squared distance less the point's squared norm."""
    # Rounding only blurs a choice that Lloyd's steps then make again.
    distances = points @ (-2 * centers.T)
    distances += (centers**2).sum(axis=1)
    labels = distances.argmin(axis=1)
    return labels, distances[np.arange(len(points)), labels]


def _merge(
    centers: np.ndarray, sizes: np.ndarray, apart: np.ndarray, kept: np.ndarray, k: int
) -> np.ndarray:
    """Ward's merges, for a batch `[b, m, d]`, down to k.

    Two that are `apart` never merge with each other, nor does one that is `kept` with any.
    """
    batch, m, _ = centers.shape
    each, alive = np.arange(batch), sizes >= 0
    inverse = 1 / np.maximum(sizes, 1e-12 * sizes.max())
    norms = (centers**2).sum(axis=2)
    squares = np.maximum(norms[..., None] + norms[:, None] - 2 * centers @ centers.mT, 0)
    costs = squares / (inverse[..., None] + inverse[:, None])
    costs[
        ~(alive[..., None] & alive[:, None]) | (apart[:, None] & apart) | np.eye(m, dtype=bool)
    ] = np.inf
    costs[kept[..., None] | kept[:, None]] = np.inf
    # A centre's least cost can only rise when others merge, so it is checked when it comes up.
    least = costs.min(axis=2)
    while len(each := each[alive[each].sum(axis=1) > k]):
        i = least[each].argmin(axis=1)
        row = costs[each, i]
        j, cost = row.argmin(axis=1), row.min(axis=1)
        due = cost <= least[each, i]
        least[each, i] = cost
        b, i, j = each[due], i[due], j[due]
        i, j = np.where(apart[j], j, np.where(apart[i], i, np.minimum(i, j))), i + j
        j -= i
        share = inverse[b, i] / (inverse[b, i] + inverse[b, j])
        centers[b, i] += (share * ~apart[i])[:, None] * (centers[b, j] - centers[b, i])
        inverse[b, i] = inverse[b, j] * share
        alive[b, j] = False
        new = ((centers[b] - centers[b, i, None]) ** 2).sum(axis=2)
        new /= inverse[b] + inverse[b, i, None]
        new[~alive[b] | np.isinf(costs[b, i])] = np.inf
        costs[b, i] = costs[b, :, i] = new
        costs[b, :, j] = least[b, j] = np.inf
        least[b, i] = new.min(axis=1)
    # A survivor of the first parent keeps its place, which labels and fixed values refer to.
    merged = centers[:, :k]
    merged[~alive[:, :k]] = centers[:, k:][alive[:, k:]]
    return merged


def breed(
    rng: np.random.Generator,
    points: np.ndarray,
    weights: np.ndarray,
    leaders: np.ndarray,
    held: np.ndarray | None,
    count: int,
) -> tuple[np.ndarray, np.ndarray]:
    """`count` sets of centres from the `leaders` `[l, k, d]`, and the better parent of each."""
    from scipy import sparse  # Slow to import, and no other fit of a table needs it.

    (n, d), k = points.shape, leaders.shape[1]
    weights, norms = weights / weights.max(), (points**2).sum(axis=1)
    pairs = np.sort(rng.integers(len(leaders), size=(count, 2)), axis=1)
    crossed = (rng.random(count) < CROSSED) & (pairs[:, 0] != pairs[:, 1])
    used = np.union1d(pairs[:, 0], pairs[crossed, 1])
    nearest = {i: _nearest(leaders[i], points) for i in used}
    m = 2 * k + MAX_ADDED
    centers, sizes = np.zeros((count, m, d)), np.full((count, m), -1.0)
    apart, kept = np.zeros(m, bool), np.zeros((count, m), bool)
    apart[:k] = False if held is None else held
    forced = (rng.random(count) < FORCED) & (k - apart.sum() > MAX_ADDED)
    for child, (first, second) in enumerate(pairs):
        labels, distances = nearest[first]
        added = rng.integers(2) if crossed[child] else rng.integers(1, MAX_ADDED + 1)
        errors = weights * np.maximum(distances + norms, 0)
        inertias = np.bincount(labels, errors)
        focus = (inertias / (inertias.max() or 1)) ** rng.choice(FOCUS)
        cumulative = np.cumsum(errors * focus[labels])
        rows = points[np.searchsorted(cumulative[:-1], rng.random(added) * cumulative[-1])]
        pool = [leaders[first]]
        for more in [leaders[second]] * bool(crossed[child]) + [rows] * bool(added):
            other, closer = _nearest(more, points) if more is rows else nearest[second]
            labels = np.where(closer < distances, other + sum(map(len, pool)), labels)
            distances = np.minimum(closer, distances)
            pool.append(more)
        pool_size = sum(map(len, pool))
        member = sparse.csc_array((weights, labels, np.arange(n + 1)), (pool_size, n))
        mass = sizes[child, :pool_size] = np.bincount(labels, weights, pool_size)
        centers[child, :pool_size] = np.vstack(pool)
        centers[child, np.flatnonzero(mass)] = (member @ points)[mass > 0] / mass[mass > 0, None]
        kept[child, pool_size - added : pool_size] = forced[child]
    return _merge(centers, sizes, apart, kept, k), pairs[:, 0]
