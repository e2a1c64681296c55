"""k-means against scikit-learn, NumPy and its own equivariances."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.cluster import KMeans as Lloyd

import jaxem
from jaxem import KMeans, KMeansParams
from jaxem.core import bound
from jaxem.core.chunks import Rows, chunk
from jaxem.core.numerics import Precision, double_precision
from jaxem.engine.workload import groups
from jaxem.models.kmeans import kernels
from tests import hard_inputs, reference

BLOBS = hard_inputs.three_blobs()
SQUARE = np.random.default_rng(0).random((600, 2))


def distances(x, centers):
    return np.nansum((np.asarray(x, float)[:, None] - centers) ** 2, axis=2)


def assert_fixed_point(fit, x, weights=None, rtol=1e-9):
    """The labels and the inertia are those of the centres, which are their clusters' means."""
    x, centers = np.asarray(x, float), fit.params.centers
    weights = np.ones(len(x)) if weights is None else weights
    labels, squares = fit.predict(x), distances(x, centers)
    assert fit.converged
    np.testing.assert_array_equal(labels, squares.argmin(axis=1))
    assert fit.inertia == pytest.approx(squares.min(axis=1) @ weights, rel=rtol)
    shares = (labels == np.arange(len(centers))[:, None]) * weights
    means = shares @ np.nan_to_num(x - centers[labels]) / (shares @ ~np.isnan(x))
    assert np.abs(means).max() <= 1e3 * rtol * np.sqrt(fit.inertia / weights.sum())


def same_partition(a, b):
    return len(set(zip(a, b, strict=True))) == len(set(a)) == len(set(b))


def within_groups(x, labels):
    x = np.asarray(x, float)
    return sum(
        np.nansum((x[labels == j] - np.nanmean(x[labels == j], 0)) ** 2) for j in set(labels)
    )


@pytest.mark.parametrize("steps", [1, 2, 5])
def test_steps_are_scikit_learns(steps):
    weights = np.random.default_rng(1).random(len(SQUARE)) + 0.1
    start = SQUARE[:3]
    fit = jaxem.fit(
        KMeans(3), SQUARE, init={"centers": start}, weights=weights, tol=0, max_iter=steps
    )
    peer = Lloyd(3, init=start, n_init=1, tol=0, max_iter=steps).fit(SQUARE, sample_weight=weights)
    np.testing.assert_allclose(fit.params.centers, peer.cluster_centers_, rtol=1e-12)
    np.testing.assert_array_equal(fit.predict(SQUARE), peer.labels_)
    assert fit.inertia == pytest.approx(peer.inertia_, rel=1e-12)
    assert fit.trace[-1] == pytest.approx(-fit.inertia / 2)


@pytest.mark.thorough
def test_large_table_follows_scikit_learn_on_the_fast_path():
    x = np.random.default_rng(0).normal(size=(30_000, 35)) + 1e3
    fit = jaxem.fit(KMeans(43), x, init={"centers": x[:43]}, tol=0, max_iter=3)
    peer = Lloyd(43, init=x[:43], n_init=1, tol=0, max_iter=3).fit(x)
    # In float32 a row or two within rounding of a boundary may go the other way.
    assert (fit.predict(x) == peer.labels_).mean() > 0.99
    assert fit.inertia == pytest.approx(peer.inertia_, rel=1e-5)
    assert fit.inertia == pytest.approx(-2 * fit.log_prob(x).sum(), rel=1e-10)


@pytest.mark.parametrize(
    ("d", "k", "anchored", "gaps"),
    [(3, 5, False, False), (35, 37, False, False), (15, 4, False, True), (12, 4, True, False)],
)
def test_tuned_statistics_are_the_gradient(d, k, anchored, gaps):
    rng = np.random.default_rng(0)
    x, params = rng.normal(size=(64, d)), KMeansParams(rng.normal(size=(k, d)))
    x[:, 1] = np.where(gaps & (rng.random(64) < 0.3), np.nan, x[:, 1])
    labels = np.where(rng.random(64) < 0.2, rng.integers(k, size=64), -1)
    *_, (_, rows) = groups(KMeans(k), Rows(x, rng.random(64), labels))
    precision = Precision("float64", anchored)

    @jax.jit
    def both(block):
        def expect(with_stats, eta=None):
            model = bound.in_form(KMeans(k), params, precision)
            eta = model.natural(params) if eta is None else eta
            return eta, bound.sweep(model, eta, block, bound.no_sums(eta, with_stats), precision)

        eta, tuned = expect(True)
        return (tuned.value, tuned.stats), jax.value_and_grad(lambda e: expect(False, e)[1].value)(
            eta
        )

    with double_precision():
        tuned, plain = map(jax.tree.leaves, both(chunk(rows, 32)))
    for a, b in zip(tuned, plain, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("k", [1, 7, 33, 300])
def test_first_max_is_argmax_with_ties(k):
    rng = np.random.default_rng(k)
    scores, offsets = rng.integers(40, size=(k, 200)), rng.integers(2, size=(k, 1))
    found = jax.jit(kernels.first_max)(scores.astype("f4"), offsets.astype("f4"))
    np.testing.assert_array_equal(found, (scores + offsets).argmax(axis=0))


def test_sums_by_product_and_by_scatter_agree():
    rng = np.random.default_rng(0)
    z, tables = rng.integers(5, size=50), [rng.random((50, w), "f4") for w in (31, 2, 31)]
    for way in (kernels._by_product, kernels._by_scatter):
        for found, table in zip(jax.jit(way, static_argnums=0)(5, z, tables), tables, strict=True):
            np.testing.assert_allclose(found, np.eye(5)[z].T @ table, rtol=1e-5)


def test_nearest_is_exact_where_a_product_is_not():
    rng = np.random.default_rng(0)
    near = rng.integers(3, size=(306, 12)).astype("f4")
    far = near + 1e5 * (np.arange(306) % 2)[:, None].astype("f4")
    for points in (near, far, rng.normal(size=near.shape).astype("f4")):
        centers, x = points[:6], points[6:]
        found = jax.jit(kernels.nearest)(centers, x.T)
        np.testing.assert_array_equal(found, distances(x, centers).argmin(axis=1))


def test_results_of_a_fit():
    fit = jaxem.fit(KMeans(3), BLOBS.x)
    assert_fixed_point(fit, BLOBS.x)
    np.testing.assert_array_equal(fit.posterior(BLOBS.x), np.eye(3)[fit.predict(BLOBS.x)])
    squares = distances(BLOBS.x, fit.params.centers).min(axis=1)
    np.testing.assert_allclose(fit.log_prob(BLOBS.x), -squares / 2, rtol=1e-9)
    assert fit.log_likelihood == fit.objective == -fit.inertia / 2
    assert f"inertia {fit.inertia:.10g}" in repr(fit)
    assert f"{fit.params.centers[2, 1]:.5g}" in repr(fit)
    assert pickle.loads(pickle.dumps(fit)).inertia == fit.inertia
    assert set(fit.restarts.start) == {"kmeans++", "move"}
    assert_fixed_point(jaxem.fit(KMeans(3), BLOBS.x, init="rows"), BLOBS.x)


@pytest.mark.parametrize("scale", [1e-300, 3e-140, 1e-7, 7e9, 1e140, 1e300])
def test_scale_changes_nothing_but_the_scale(scale):
    plain, scaled = (jaxem.fit(KMeans(3), SQUARE * s, restarts=64, tol=300) for s in (1, scale))
    tight = jaxem.fit(KMeans(3), SQUARE, restarts=64)
    assert plain.restarts.n_iter.sum() < tight.restarts.n_iter.sum()
    searched = (jaxem.fit(KMeans(3), SQUARE * s).predict(SQUARE * s) for s in (1, scale))
    assert same_partition(*searched)
    np.testing.assert_array_equal(scaled.restarts.n_iter, plain.restarts.n_iter)
    np.testing.assert_allclose(
        scaled.restarts.params.centers / scale, plain.restarts.params.centers, rtol=1e-12
    )
    assert same_partition(scaled.predict(SQUARE * scale), plain.predict(SQUARE))
    assert scaled.inertia == pytest.approx(plain.inertia * scale * scale, rel=1e-12, abs=0)
    assert repr(scaled.restarts) == repr(plain.restarts)


def test_a_huge_constant_column_beside_a_tiny_one():
    x = np.column_stack([np.full(600, 1e300), BLOBS.x[:, 0] * 1e-20])
    plain = jaxem.fit(KMeans(3), BLOBS.x * [1, 0])
    assert jaxem.fit(KMeans(3), x).inertia == pytest.approx(plain.inertia * 1e-40, abs=0, rel=1e-9)


def test_a_far_group_does_not_end_the_steps_early():
    x = np.vstack([SQUARE[:200], SQUARE[200:] + 1e9])
    fit = jaxem.fit(KMeans(3), x, init={"centers": x[[0, 200, 201]]})
    peer = Lloyd(2, init=SQUARE[200:202], n_init=1, tol=0).fit(SQUARE[200:])
    np.testing.assert_array_equal(fit.predict(x)[200:] - 1, peer.labels_)


@pytest.mark.parametrize("skew", [1, -1])
def test_equal_centres_are_all_put_to_use(skew):
    x = np.zeros((600, 2))
    x[:2] = [[skew, skew], [5 * skew, 0]]
    fit = jaxem.fit(KMeans(3), x, init={"centers": np.zeros((3, 2))})
    assert fit.converged
    assert fit.inertia < 1e-25
    assert np.diff(fit.trace).min() >= 0


def test_a_tie_goes_to_the_first_centre():
    x = np.tile([[0.0, 0], [1, 0], [2, 0], [9, 9]], (150, 1))
    fit = jaxem.fit(KMeans(3), x, init={"centers": x[[2, 0, 3]]}, tol=0, max_iter=1)
    np.testing.assert_array_equal(fit.params.centers, [[1.5, 0], [0, 0], [9, 9]])
    assert fit.predict([[0.75, 0]]) == 0


def test_fixed_centres_and_cells_are_held():
    fixed = np.array([[-1.0, 1.0], [np.nan, 2.0], [np.nan, np.nan]])
    fit = jaxem.fit(KMeans(3), BLOBS.x, fixed={"centers": fixed})
    labels = fit.predict(BLOBS.x)
    means = np.array([BLOBS.x[labels == j].mean(axis=0) for j in range(3)])
    np.testing.assert_allclose(fit.params.centers, np.where(np.isnan(fixed), means, fixed))
    np.testing.assert_array_equal(labels, BLOBS.labels)
    assert fit.n_params == 3


def test_labelled_rows_stay_in_their_cluster():
    labels = np.where(np.arange(600) < 40, BLOBS.labels, -1)
    labels[0] = (labels[0] + 1) % 3
    fit = jaxem.fit(KMeans(3), BLOBS.x, labels=labels)
    expected = np.where(labels >= 0, labels, BLOBS.labels)
    means = [BLOBS.x[expected == j].mean(axis=0) for j in range(3)]
    np.testing.assert_allclose(fit.params.centers, means)
    assert fit.inertia == pytest.approx(within_groups(BLOBS.x, expected))


def test_a_class_without_labels_starts_among_the_unlabelled_rows():
    labels = np.where(BLOBS.labels == 2, 0, BLOBS.labels)
    labels[np.flatnonzero(BLOBS.labels == 1)[:5]] = -1
    for fit in jaxem.fit(KMeans(3), BLOBS.x, labels=labels, restarts=32).restarts:
        assert 2 in fit.predict(BLOBS.x[labels < 0])


def test_a_cluster_that_no_row_may_join_is_reported():
    with pytest.warns(jaxem.FitWarning, match="no row has the label 2"):
        jaxem.fit(KMeans(3), BLOBS.x, labels=BLOBS.labels % 2)


def test_missing_cells_are_left_out_of_distances_and_means():
    x = np.where(np.random.default_rng(0).random((600, 2)) < 0.1, np.nan, BLOBS.x)
    fit = jaxem.fit(KMeans(3), x)
    assert_fixed_point(fit, x)
    assert fit.inertia <= within_groups(x, BLOBS.labels)
    filled = np.where(np.isnan(x), fit.params.centers[fit.predict(x)], x)
    np.testing.assert_allclose(fit.impute(x), filled)


@pytest.mark.thorough
def test_a_few_far_rows_among_many_get_their_own_centres():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60_000, 10))
    x[[7, 30_000, 50_001]] += 1e4 * np.eye(10)[:3]
    weights = np.where(np.arange(len(x)) < 5, 0.0, 1.0)
    starts = jaxem.fit(KMeans(4), x, restarts=4, weights=weights, max_iter=0, tol=0)
    for start in starts.restarts:
        assert distances(x[[7, 30_000, 50_001]], start.params.centers).min(axis=1).max() < 1e-9


def test_pure_functions_under_jit_vmap_and_grad():
    model, x = KMeans(3), jnp.asarray(BLOBS.x + 1e3, jnp.float32)
    keys = jax.random.split(jax.random.key(0), 4)
    runs = jax.jit(jax.vmap(lambda key: jaxem.run(model, model.init(key, x), x, max_iter=50)))(keys)
    assert runs.converged.all()
    best = within_groups(x, BLOBS.labels)
    assert -2 * runs.log_likelihood.max() == pytest.approx(best, rel=1e-5)
    start = KMeansParams(x[:3])
    slope = jax.grad(lambda p: jaxem.log_likelihood(model, p, x))(start).centers
    member = np.eye(3)[distances(x, np.asarray(x[:3])).argmin(axis=1)].T
    expected = member @ np.asarray(x, float) - member.sum(axis=1)[:, None] * np.asarray(
        x[:3], float
    )
    np.testing.assert_allclose(slope, expected, rtol=1e-4, atol=1e-2)


@pytest.mark.usefixtures("x64")
def test_bound_for_any_responsibilities_is_their_expected_cost():
    q = np.random.default_rng(0).dirichlet(np.ones(3), 600)
    found = jaxem.elbo(KMeans(3), KMeansParams(SQUARE[:3]), q, SQUARE)
    assert found == pytest.approx(-(q * distances(SQUARE, SQUARE[:3])).sum() / 2, rel=1e-12)


@pytest.mark.parametrize("record", reference.records(model="kmeans"))
def test_default_fit_reaches_the_best_known_inertia(record):
    x = reference.table(record)
    fit = jaxem.fit(KMeans(record["k"]), x)
    assert_fixed_point(fit, x)
    assert fit.inertia <= record["value"] * (1.001 if record["k"] <= 50 else 1.01)
