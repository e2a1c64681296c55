"""The outcomes that tests/hard_inputs.py asks of k-means."""

import functools

import numpy as np
import pytest

import jaxem
from jaxem import KMeans
from tests import hard_inputs
from tests.test_kmeans import assert_fixed_point, distances, same_partition, within_groups

SEEDS = range(4)
each_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64])

SEPARATED = {
    make.__name__: make
    for make in (
        hard_inputs.three_blobs,
        hard_inputs.large_offset,
        hard_inputs.tiny_scale,
        hard_inputs.far_apart_clusters,
        hard_inputs.far_apart_pairs,
        hard_inputs.constant_column,
        hard_inputs.indicator_column,
        hard_inputs.sentinel_row,
        hard_inputs.more_columns_than_rows,
    )
}


@each_dtype
@pytest.mark.parametrize("name", SEPARATED)
def test_groups_are_recovered_with_their_sum_of_squares(name, dtype):
    for seed in SEEDS:
        case = SEPARATED[name](seed)
        x = case.x.astype(dtype)
        fit = jaxem.fit(KMeans(case.k), x, seed=seed)
        assert same_partition(fit.predict(x), case.labels)
        assert fit.inertia == pytest.approx(within_groups(x, case.labels), rel=1e-9)
        assert_fixed_point(fit, x)


@pytest.mark.parametrize(("gap", "forced"), [(1e5, None), (1e12, None), (1e5, "float32")])
@pytest.mark.thorough
def test_far_pairs_in_a_table_large_enough_for_float32(gap, forced):
    pairs = [hard_inputs.far_apart_pairs(seed, gap) for seed in range(100)]
    x, labels = np.vstack([c.x for c in pairs]), np.hstack([c.labels for c in pairs])
    x = np.hstack([x, np.random.default_rng(0).normal(size=(len(x), 8))])
    fit = jaxem.fit(KMeans(4), x, restarts=4, dtype=forced)
    assert fit.restarts.converged.all()
    assert same_partition(fit.predict(x), labels)
    assert fit.inertia == pytest.approx(within_groups(x, labels), rel=1e-4)


@each_dtype
def test_too_few_distinct_rows(dtype):
    case = hard_inputs.too_few_distinct_rows()
    with pytest.raises(ValueError, match="3 distinct rows for 5"):
        jaxem.fit(KMeans(case.k), case.x.astype(dtype))
    fit = jaxem.fit(KMeans(3), (case.x / 10).astype(dtype))
    assert fit.restarts.converged.all()
    assert fit.inertia == 0


@each_dtype
def test_stranded_centre_is_reseeded(dtype):
    for seed in SEEDS:
        case = hard_inputs.stranded_start(seed)
        x = case.x.astype(dtype)
        fit = jaxem.fit(KMeans(case.k), x, init={"centers": case.init_means})
        assert same_partition(fit.predict(x), case.labels)
        assert np.diff(fit.trace).min() >= -1e-9


@each_dtype
def test_structureless(dtype):
    for seed in SEEDS:
        case = hard_inputs.structureless(seed)
        x = case.x.astype(dtype)
        run = functools.partial(jaxem.fit, KMeans(case.k), x, seed=seed)
        fit, again, more, cut = run(), run(), run(restarts=64), run(tol=0, max_iter=2)
        assert_fixed_point(fit, x)
        np.testing.assert_array_equal(again.params.centers, fit.params.centers)
        assert fit.inertia * (1 - 1e-12) <= more.inertia <= run(restarts=32).inertia * (1 + 1e-12)
        assert cut.inertia == pytest.approx(distances(x, cut.params.centers).min(axis=1).sum())


@each_dtype
def test_integer_weights_are_repeated_rows(dtype):
    for seed in SEEDS:
        case = hard_inputs.integer_weights(seed)
        x, init = case.x.astype(dtype), {"centers": case.init_means}
        weighted = jaxem.fit(KMeans(3), x, weights=case.weights, init=init)
        repeated = jaxem.fit(KMeans(3), np.repeat(x, case.weights.astype(int), axis=0), init=init)
        np.testing.assert_allclose(weighted.params.centers, repeated.params.centers, atol=1e-12)
        np.testing.assert_allclose(weighted.trace, repeated.trace, rtol=1e-12)


@each_dtype
def test_missing_value(dtype):
    for seed in SEEDS:
        case = hard_inputs.missing_value(seed)
        x = case.x.astype(dtype)
        fit = jaxem.fit(KMeans(3), x)
        assert_fixed_point(fit, x)
        assert same_partition(np.delete(fit.predict(x), 17), np.delete(case.labels, 17))
    with pytest.raises(ValueError, match="infinite value at row 17, column 1"):
        jaxem.fit(KMeans(3), np.where(np.isnan(x), np.inf, x))


@pytest.mark.thorough
def test_many_rows_in_float32():
    case = hard_inputs.many_rows()
    x = case.x.astype(np.float32)
    fit = jaxem.fit(KMeans(2), x, restarts=1, dtype="float32")
    means = [x[case.labels == j].mean(dtype=float) for j in range(2)]
    np.testing.assert_allclose(np.sort(fit.params.centers[:, 0]), means, atol=1e-4, rtol=0)
    assert fit.inertia == pytest.approx(within_groups(x, case.labels), rel=1e-6)
