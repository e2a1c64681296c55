"""The default search, its samples and its moves."""

import numpy as np
import pytest
from scipy.cluster import hierarchy
from sklearn import datasets

import jaxem
from jaxem import FitWarning, GaussianMixture, KMeans, Search
from jaxem.core.data import Dataset, annotate
from jaxem.core.samples import table_sample
from jaxem.core.tables import read_table
from jaxem.models.kmeans import moves
from tests import reference, textbook

rng = np.random.default_rng(0)
PAIR = rng.normal(size=(300, 2)) + np.repeat([[0, 0], [7, 0]], 150, axis=0)
CELLS = np.stack(np.meshgrid(range(6), range(6)), axis=-1).reshape(-1, 2) * 20.0
GRID = np.repeat(CELLS, 12, axis=0) + rng.normal(size=(432, 2))


def test_a_rare_optimum_is_reached_at_every_seed():
    """R's mclust reaches this maximum from 8 starts in 120."""
    for seed in range(3):
        fit = jaxem.fit(GaussianMixture(2, "tied"), datasets.load_wine().data, seed=seed)
        assert fit.converged
        assert fit.log_likelihood == pytest.approx(-3245.456, abs=0.01)


def test_the_search_leaves_a_saddle():
    twins = {
        "weights": [0.5, 0.5],
        "means": [PAIR.mean(axis=0)] * 2,
        "covariances": [np.cov(PAIR.T, ddof=0)] * 2,
    }
    stuck = jaxem.fit(GaussianMixture(2), PAIR, init=twins, restarts=8)
    fit = jaxem.fit(GaussianMixture(2), PAIR, init=twins, restarts=Search())
    assert fit.log_likelihood > stuck.log_likelihood + 100
    assert fit.restarts.start[fit.index] == "move"


def test_every_run_is_kept_with_its_own_score_and_the_search_repeats():
    fit = jaxem.fit(GaussianMixture(2), PAIR)
    runs, search = fit.restarts, fit.restarts.search
    assert len(runs) == search.starts + search.moves
    assert set(runs.status) == {"converged", "dropped"}
    for run in runs[0], runs[len(runs) - 1], runs[int((runs.status == "dropped").argmax())]:
        assert run.log_likelihood == pytest.approx(
            textbook.log_prob(run.params, PAIR, "full").sum()
        )
        assert len(run.trace) == run.n_iter + 1
    assert 1 < runs.hits <= search.starts
    assert f"found from {runs.hits} starts" in repr(fit)
    again = jaxem.fit(GaussianMixture(2), PAIR).restarts
    np.testing.assert_array_equal(again.log_likelihood, runs.log_likelihood)


def test_limits_on_steps_are_not_got_round_by_moves():
    with pytest.warns(FitWarning, match="Not converged"):
        assert jaxem.fit(GaussianMixture(2), PAIR, max_iter=1).restarts.search.moves == 0
    assert set(jaxem.fit(GaussianMixture(2), PAIR, tol=0, max_iter=20).restarts.n_iter) == {20}


def test_effort_scales_the_search():
    less, more = (jaxem.fit(GaussianMixture(2), PAIR, restarts=Search(e)) for e in (0.5, 2))
    assert more.restarts.search.starts == 4 * less.restarts.search.starts
    assert more.restarts.search.moves > less.restarts.search.moves
    with pytest.raises(ValueError, match="effort must be a finite number above 0"):
        Search(0)


def test_moves_find_every_cell_where_restarts_do_not():
    truth = ((GRID.reshape(36, 12, 2) - GRID.reshape(36, 12, 2).mean(1, keepdims=True)) ** 2).sum()
    assert jaxem.fit(KMeans(36), GRID, init="rows", restarts=64).inertia > 1.5 * truth
    fit = jaxem.fit(KMeans(36), GRID, init="rows")
    assert fit.inertia <= truth * (1 + 1e-9)


def test_moves_work_around_fixed_centres():
    fit = jaxem.fit(KMeans(36), GRID, init="rows", fixed={"centers": {5: CELLS[0], 9: CELLS[20]}})
    assert (fit.restarts.params.centers[:, [5, 9]] == CELLS[[0, 20]]).all()
    assert len(set(fit.predict(CELLS))) == 36


@pytest.mark.thorough
def test_a_search_on_a_sample_finds_a_rare_group_and_scores_all_rows():
    x = rng.normal(size=(60_000, 2)) + rng.integers(2, size=(60_000, 1)) * [6, 0]
    x[1000:1012] += [0, 40]
    fit = jaxem.fit(GaussianMixture(3, "diag"), x)
    assert fit.converged
    assert "on 8,192 of the rows" in repr(fit)
    assert np.sort(fit.params.weights) * len(x) == pytest.approx([12, 30_000, 30_000], rel=0.02)
    for run in fit.restarts:
        assert run.log_likelihood == pytest.approx(textbook.log_prob(run.params, x, "diag").sum())


def test_a_sample_keeps_sums_far_rows_and_every_label():
    x, weights = rng.normal(size=(400_000, 2)), rng.exponential(size=400_000)
    x[::40_000] += 1e4
    labels = np.where(np.arange(len(x)) == 77, 1, -1)
    rows = table_sample(annotate(read_table(x), weights, labels, 2), 4096)
    far = rows.x[:, 0] > 100
    assert (far.sum(), (rows.labels == 1).sum()) == (10, 1)
    assert rows.weights.sum() == pytest.approx(weights.sum())
    assert rows.weights[far].sum() == pytest.approx(weights[::40_000].sum(), rel=0.05)
    assert np.average(rows.x[~far, 0] ** 2, weights=rows.weights[~far]) == pytest.approx(1, abs=0.1)


def test_centres_merge_as_in_wards_method():
    points = rng.normal(size=(3, 30, 2))
    merged = moves._merge(
        points.copy(), np.ones((3, 30)), np.zeros(30, bool), np.zeros((3, 30), bool), 7
    )
    for ours, some in zip(merged, points, strict=True):
        z = hierarchy.fcluster(hierarchy.ward(some), 7, "maxclust")
        theirs = np.array([some[z == j].mean(axis=0) for j in range(1, 8)])
        np.testing.assert_allclose(np.sort(ours, axis=0), np.sort(theirs, axis=0))


@pytest.mark.parametrize("record", reference.records(id="gmm-galaxies-full-k4"))
def test_no_spike_wins_on_the_galaxies(record):
    for seed in range(5):
        fit = jaxem.fit(GaussianMixture(4), reference.table(record), seed=seed)
        assert fit.log_likelihood == pytest.approx(-197.71, abs=0.01)


@pytest.mark.parametrize("offset", [0, 1e6])
def test_a_sample_keeps_a_few_rows_beside_a_far_group(offset):
    x = np.random.default_rng(0).normal(size=(300_000, 2))
    x[:90_000, 0] += offset
    x[:10, 1] += 60
    assert (table_sample(Dataset(x), 8192).x[:, 1] > 30).sum() == 10
