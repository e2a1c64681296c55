"""Each hard input gives a Gaussian mixture the outcome in its docstring, by default."""

import itertools
import warnings

import numpy as np
import pytest

import jaxem
from jaxem import FitWarning, GaussianMixture
from tests import hard_inputs as hard
from tests import textbook
from tests.textbook import same_partition

pytestmark = pytest.mark.xdist_group("hard")


@pytest.fixture(params=itertools.product([0, 1, 2], ["float64", "float32"]), ids=str)
def make(request):
    seed, dtype = request.param

    def build(function, **options):
        case = function(seed, **options)
        return hard.replace(case, x=case.x.astype(dtype))

    return build


def fit_to(case, form="full", **options):
    return jaxem.fit(GaussianMixture(case.k, form), case.x, **options)


def noted(case, pattern, form="full", **options):
    with pytest.warns(FitWarning) as caught:
        fit = fit_to(case, form, **options)
    assert any(pattern in str(note.message) for note in caught)
    return fit


def assert_group_moments(fit, case, tolerance=1e-3, groups=None):
    found = fit.predict(case.x)
    assert same_partition(found, case.labels)
    for group in range(groups or case.k):
        rows, j = case.x[case.labels == group].astype(float), found[case.labels == group][0]
        sd, covariance = rows.std(axis=0), np.atleast_2d(np.cov(rows.T, bias=True))
        assert abs((fit.params.components.means[j] - rows.mean(axis=0)) / sd).max() < tolerance
        error = fit.params.components.covariances[j] - covariance
        assert abs(error / np.outer(sd, sd)).max() < tolerance


@pytest.mark.parametrize(
    "function",
    [
        hard.three_blobs,
        hard.large_offset,
        hard.tiny_scale,
        hard.mixed_units,
        hard.tight_real_cluster,
        hard.far_apart_clusters,
        hard.far_apart_pairs,
    ],
)
def test_groups_are_recovered(make, function):
    case = make(function)
    fit = fit_to(case)
    assert fit.converged
    assert_group_moments(fit, case)


@pytest.mark.parametrize("gap", [1e7, 1e12])
def test_groups_further_apart_than_any_expansion_can_hold(gap):
    case = hard.far_apart_clusters(gap=gap)
    assert_group_moments(fit_to(case), case)


@pytest.mark.parametrize("function", [hard.tight_real_cluster, hard.far_apart_pairs])
@pytest.mark.parametrize("dtype", [None, "float32"])
@pytest.mark.thorough
def test_precision_holds_where_the_fast_form_is_used(function, dtype):
    case = function()
    case = hard.replace(
        case, x=np.tile(case.x.astype("float32"), (100, 1)), labels=np.tile(case.labels, 100)
    )
    start = [case.x[case.labels == group][0] for group in range(case.k)]
    fit = fit_to(case, init={"means": start}, dtype=dtype)
    assert fit.converged
    assert_group_moments(fit, case)
    assert fit.log_likelihood == pytest.approx(fit.log_prob(case.x).sum(), rel=1e-10)


def test_tiny_scale_moves_the_likelihood_by_its_jacobian(make):
    plain, tiny = fit_to(make(hard.three_blobs)), fit_to(make(hard.tiny_scale))
    gain = (tiny.log_likelihood - plain.log_likelihood) / 600
    assert gain == pytest.approx(-2 * np.log(1e-5), abs=1e-6)


@pytest.mark.thorough
def test_mixed_units_with_diagonal_covariances(make):
    case = make(hard.mixed_units)
    assert same_partition(fit_to(case, "diag").predict(case.x), case.labels)


@pytest.mark.parametrize("form", ["full", "diag"])
@pytest.mark.thorough
def test_constant_column(make, form):
    plain, case = make(hard.three_blobs), make(hard.constant_column)
    ours, theirs = noted(case, "Constant: column 2", form), fit_to(plain, form)
    a, b = ours.posterior(case.x), theirs.posterior(plain.x)
    np.testing.assert_allclose(a[:, (a.T @ b).argmax(axis=0)], b, atol=1e-6)
    assert ours.n_params == theirs.n_params


def test_collinear_columns(make):
    case = make(hard.collinear_columns)
    fit = noted(case, "linear function of earlier columns: column 2")
    assert same_partition(fit.predict(case.x), case.labels)
    assert not fit.collapsed


@pytest.mark.thorough
def test_more_columns_than_rows(make):
    case = make(hard.more_columns_than_rows)
    assert same_partition(fit_to(case, "diag").predict(case.x), case.labels)
    fit = noted(case, "too few rows")
    assert np.isfinite(fit.log_prob(case.x)).all()


@pytest.mark.parametrize("restarts", [None, 512])
def test_repeated_rows(make, restarts):
    case = make(hard.repeated_rows)
    fit = fit_to(case, restarts=restarts)
    assert fit.params.weights.min() > 0.3
    np.testing.assert_allclose(np.sort(fit.params.components.means[:, 0]), [0, 5], atol=0.7)


@pytest.mark.thorough
def test_rounded_values(make):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FitWarning)
        fit = fit_to(make(hard.rounded_values))
    spikes = np.flatnonzero(fit.params.components.covariances.ravel() < 0.01)
    assert set(spikes) <= set(fit.collapsed)
    assert fit.params.weights[spikes].sum() < 0.02


@pytest.mark.filterwarnings("ignore::jaxem.FitWarning")
@pytest.mark.parametrize("form", ["full", "diag"])
def test_indicator_column(make, form):
    case = make(hard.indicator_column)
    assert same_partition(fit_to(case, form).predict(case.x), case.labels)


@pytest.mark.thorough
def test_small_sample(make):
    case = make(hard.small_sample)
    fit = fit_to(case, restarts=512)
    assert fit.params.weights.min() * 60 > 3.5
    assert fit.restarts.log_likelihood.max() > fit.log_likelihood
    assert fit.log_prob(case.x_new).mean() > -6.5


def test_sentinel_row(make):
    case = make(hard.sentinel_row)
    fit = noted(case, "a single row")
    assert_group_moments(fit, case, groups=3)
    assert list(fit.collapsed) == [fit.predict(case.x)[-1]]


def test_too_few_distinct_rows(make):
    with pytest.raises(ValueError, match="3 distinct rows for 5 components"):
        fit_to(make(hard.too_few_distinct_rows))


def test_stranded_start(make):
    case = make(hard.stranded_start)
    fit = noted(case, "Component 2 is empty", init={"means": case.init_means})
    np.testing.assert_allclose(fit.params.components.means[2], 900)
    assert np.isfinite(fit.posterior(case.x)).all()


@pytest.mark.thorough
def test_slow_overlap(make):
    case = make(hard.slow_overlap)
    fit = fit_to(case, restarts=2)
    end = fit_to(case, init=fit.params, tol=0, max_iter=3000)
    assert fit.converged
    np.testing.assert_allclose(fit.params.weights, end.params.weights, atol=2e-3)
    assert end.log_likelihood - fit.log_likelihood < 1e-4


@pytest.mark.thorough
def test_structureless(make):
    case = make(hard.structureless)
    fit, again, more = (fit_to(case, restarts=r, seed=5) for r in (8, 8, 16))
    joint = textbook.log_joint(fit.params, case.x.astype(float))
    assert fit.log_likelihood == pytest.approx(np.logaddexp.reduce(joint, axis=1).sum(), abs=1e-8)
    np.testing.assert_array_equal(fit.predict(case.x), joint.argmax(axis=1))
    np.testing.assert_array_equal(fit.params.components.means, again.params.components.means)
    assert more.score >= fit.score - 1e-9


def test_integer_weights(make):
    case = make(hard.integer_weights)
    options = {"init": {"means": case.init_means}, "tol": 0, "max_iter": 5}
    weighted = fit_to(case, weights=case.weights, **options)
    repeated = fit_to(hard.replace(case, x=case.x.repeat(case.weights.astype(int), 0)), **options)
    np.testing.assert_allclose(weighted.trace, repeated.trace, rtol=1e-10)
    for a, b in zip(weighted.params.components, repeated.params.components, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-8)
    assert weighted.bic == pytest.approx(repeated.bic)


def test_missing_value(make):
    case = make(hard.missing_value)
    others = np.arange(600) != 17
    assert same_partition(fit_to(case).predict(case.x)[others], case.labels[others])
    case.x[17, 1] = np.inf
    with pytest.raises(ValueError, match="infinite value at row 17, column 1"):
        fit_to(case)


@pytest.mark.parametrize(("seed", "dtype"), [(0, "float32"), (1, "float64")])
@pytest.mark.thorough
def test_many_rows(seed, dtype):
    case = hard.many_rows(seed, n=10_000_000 if dtype == "float32" else 4_000_000)
    x = case.x.astype(dtype)[:, 0]
    fit = jaxem.fit(GaussianMixture(2), x, restarts=2)
    groups = [x[case.labels == group].astype(float) for group in (0, 1)]
    order = fit.params.components.means.ravel().argsort()
    means, variances = (leaf.ravel()[order] for leaf in fit.params.components)
    np.testing.assert_allclose(means, [g.mean() for g in groups], rtol=0, atol=1e-8)
    np.testing.assert_allclose(variances, [g.var() for g in groups], rtol=1e-8)
    exact = sum(-len(g) / 2 * (np.log(8 * np.pi * g.var()) + 1) for g in groups)
    assert fit.log_likelihood == pytest.approx(exact, abs=1e-3)
