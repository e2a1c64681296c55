"""Seeded inputs that EM implementations tend to get wrong.

Each function returns a `Case` and states the right outcome in its docstring.
Real-valued arrays are float64; cast them to test float32. "Group moments" are the
mean and the maximum-likelihood covariance of the rows that share a true label.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]


@dataclass(frozen=True)
class Case:
    """Training rows, the number of components, and whatever else the case needs."""

    x: Floats | Ints
    k: int
    labels: Ints | None = None
    weights: Floats | None = None
    x_new: Floats | Ints | None = None
    init_means: Floats | None = None


def _blobs(seed: int, means: ArrayLike, sizes: ArrayLike, sds: ArrayLike = 1.0) -> Case:
    rng = np.random.default_rng(seed)
    centres = np.asarray(means, dtype=np.float64)
    k, d = centres.shape
    labels = rng.permutation(np.repeat(np.arange(k), sizes))
    noise = rng.standard_normal((labels.size, d))
    return Case(centres[labels] + np.broadcast_to(sds, k)[labels, None] * noise, k, labels)


def _corpus(seed: int, n_docs: int, k: int, words_per_topic: int, length: int) -> Case:
    rng = np.random.default_rng(seed)
    topics = np.kron(np.eye(k), np.full(words_per_topic, 1 / words_per_topic))
    labels = np.arange(n_docs) % k
    return Case(rng.multinomial(length, topics[labels]), k, labels)


# Location and scale


def three_blobs(seed: int = 0) -> Case:
    """Control: the fit recovers the labels and the group moments."""
    return _blobs(seed, [[0, 0], [10, 0], [3, 10]], 200)


def large_offset(seed: int = 0, offset: float = 1e4) -> Case:
    """Same labels and covariances as `three_blobs`, with the means moved by `offset`."""
    case = three_blobs(seed)
    return replace(case, x=case.x + offset)


def tiny_scale(seed: int = 0, scale: float = 1e-5) -> Case:
    """Same labels as `three_blobs`; mean log-likelihood higher by -2 log(scale)."""
    case = three_blobs(seed)
    return replace(case, x=case.x * scale)


def mixed_units(seed: int = 0) -> Case:
    """A full or diagonal mixture finds the groups in the small-valued column,
    exactly as it does when both columns have unit noise."""
    case = _blobs(seed, [[0, 0], [10, 0]], 300)
    return replace(case, x=case.x * [0.1, 1e3])


def tight_real_cluster(seed: int = 0) -> Case:
    """The group with sd 1e-3 of the overall spread is kept, is not reported as
    collapsed, and has its group sd to within 1%."""
    return _blobs(seed, [[-7, -7], [7, 7], [6, -6]], [300, 300, 100], [1, 1, 6.5e-3])


def far_apart_clusters(seed: int = 0, gap: float = 1e5) -> Case:
    """Both groups have their group sd (about 1) to within 1%, despite the gap;
    the k-means inertia is the within-group sum of squares."""
    return _blobs(seed, [[0, 0], [gap, gap]], 300)


def far_apart_pairs(seed: int = 0, gap: float = 1e5) -> Case:
    """All four groups are recovered, although no single shift brings both pairs
    near the origin; every row is assigned to its nearest centre."""
    return _blobs(seed, [[0, 0], [12, 0], [gap, gap], [gap + 12, gap]], 150)


# Singular covariances and collapse


def constant_column(seed: int = 0) -> Case:
    """Same responsibilities as `three_blobs`: a constant column carries no information."""
    case = three_blobs(seed)
    return replace(case, x=np.column_stack([case.x, np.full(len(case.x), 2024.1)]))


def collinear_columns(seed: int = 0) -> Case:
    """Same labels as `three_blobs`: the third column is the sum of the other two."""
    case = three_blobs(seed)
    parts = 100 * case.x
    return replace(case, x=np.column_stack([parts, parts.sum(axis=1)]))


def more_columns_than_rows(seed: int = 0) -> Case:
    """A diagonal fit recovers the labels. A full fit is finite and warns
    that a component has too few rows for its covariance."""
    case = _blobs(seed, [np.zeros(50), np.full(50, 3.0)], 20)
    return replace(case, x=10 * case.x)


def repeated_rows(seed: int = 0) -> Case:
    """However many restarts are run, the two real groups win over a spike on the
    twelve identical rows (label -1)."""
    case = _blobs(seed, [[0, 0], [5, 0]], 100)
    x = np.vstack([case.x, np.tile([2.5, 4.0], (12, 1))])
    return Case(x, 2, np.append(case.labels, np.full(12, -1)))


def rounded_values(seed: int = 0) -> Case:
    """No component sits on one integer with near-zero variance unless the fit says so."""
    case = _blobs(seed, [[0], [5]], 300)
    return Case(np.round(case.x), 4)


def indicator_column(seed: int = 0) -> Case:
    """The labels are recovered although a 0/1 column is constant within each true group:
    a rule against collapse must not throw the right answer away."""
    case = three_blobs(seed)
    return replace(case, x=np.column_stack([case.x, case.labels == 0]))


def small_sample(seed: int = 0) -> Case:
    """With one component too many and many restarts, a fit with a singular component
    (three rows or fewer) never wins over a regular one. `x_new` is held-out data."""
    means = [[0, 0, 0], [4, 0, 0]]
    return Case(_blobs(seed, means, 30).x, 3, x_new=_blobs(seed + 10_000, means, 1000).x)


def sentinel_row(seed: int = 0) -> Case:
    """The three real groups keep their group moments; the component that holds only
    the sentinel row is reported as collapsed."""
    case = three_blobs(seed)
    return Case(np.vstack([case.x, [99_999_999.0, 0.0]]), 4, np.append(case.labels, 3))


def too_few_distinct_rows(seed: int = 0) -> Case:
    """A warning or error says that there are 3 distinct rows for 5 components;
    any result is finite, with zero k-means inertia."""
    case = _blobs(seed, [[1, 2], [4, 1], [3, 7]], 30, 0.0)
    return replace(case, k=5)


def stranded_start(seed: int = 0) -> Case:
    """The component that starts far from every row is re-seeded or reported as empty;
    it is neither NaN nor silently moved to the origin."""
    case = large_offset(seed, 50.0)
    return replace(case, init_means=np.array([[50.0, 50.0], [60.0, 50.0], [900.0, 900.0]]))


# Convergence and bookkeeping


def slow_overlap(seed: int = 0) -> Case:
    """A fit that claims convergence has weights within 0.02 of those reached by
    running on to the fixed point."""
    return _blobs(seed, [[0.0], [2.0]], [4000, 1000])


def structureless(seed: int = 0) -> Case:
    """The reported score and labels are those of the returned parameters, a seed
    reproduces the fit, and extra restarts never lower the ranking score."""
    return Case(np.random.default_rng(seed).random((400, 3)), 6)


def integer_weights(seed: int = 0) -> Case:
    """From the same start, the fit equals the fit to rows repeated `weights` times."""
    case = three_blobs(seed)
    weights = np.random.default_rng(seed + 1).integers(1, 5, len(case.x))
    return replace(case, weights=weights.astype(np.float64), init_means=case.x[:3])


def missing_value(seed: int = 0) -> Case:
    """A model that handles missing cells recovers the labels; any other names the cell
    in an error. With infinity in its place, every model names the cell."""
    case = three_blobs(seed)
    case.x[17, 1] = np.nan
    return case


def many_rows(seed: int = 0, n: int = 4_000_000) -> Case:
    """Means, variances and inertia match the group moments to 1e-4 in float32 too."""
    return _blobs(seed, [[100.0], [120.0]], n // 2)


def many_components(seed: int = 0, n: int = 10_000, k: int = 32, d: int = 32) -> Case:
    """Peak memory is of order n (k + d) + k d^2, not n k d, for any number of restarts."""
    means = 4 * np.random.default_rng(seed + 1).standard_normal((k, d))
    return _blobs(seed, means, n // k)


# Topic models


def empty_documents(seed: int = 0) -> Case:
    """Empty documents (label -1) keep their rows, get finite proportions that sum to 1,
    and leave the topics unchanged."""
    case = _corpus(seed, 90, 3, 10, 50)
    case.x[::10] = 0
    return replace(case, labels=np.where(case.x.any(axis=1), case.labels, -1))


def many_topics(seed: int = 0) -> Case:
    """With two-word documents and priors of 1/k, where exp(digamma) vanishes, the topics
    still take up every token: pseudo-counts minus the prior sum to `x.sum()`."""
    return replace(_corpus(seed, 300, 3, 100, 2), k=300)


def held_out_documents(seed: int = 0) -> Case:
    """Perplexity on `x_new` is near 100, the words per topic, whether its documents are
    scored together or one at a time."""
    return replace(_corpus(seed, 300, 3, 100, 100), x_new=_corpus(seed + 1, 6, 3, 100, 100).x)
