"""Gaussian mixtures against outside answers."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from sklearn import datasets, mixture

import jaxem
from jaxem import GaussianMixture
from jaxem.families.gaussian import density
from tests import reference, textbook
from tests.textbook import FORMS

IRIS = datasets.load_iris().data
PENGUINS = pd.read_csv("examples/penguins.csv").drop(columns="species")
# The best of hundreds of starts of R's mclust 6.0.0, with k = 3.
IRIS_MAXIMA = {"full": -180.1855, "tied": -256.3540, "diag": -306.8605, "spherical": -384.3141}

by_form = pytest.mark.parametrize(
    "form", [pytest.param(form, marks=pytest.mark.xdist_group(f"iris-{form}")) for form in FORMS]
)


@by_form
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_steps_equal_scikit_learns(form):
    start = {"weights": [0.2, 0.3, 0.5], "means": IRIS[[0, 60, 120]]}
    unit = {"full": [np.eye(4)] * 3, "tied": np.eye(4), "diag": np.ones((3, 4))}.get(form, [1] * 3)
    for steps in (1, 7, 30):
        theirs = mixture.GaussianMixture(
            3,
            covariance_type=form,
            reg_covar=0,
            tol=0,
            max_iter=steps,
            weights_init=start["weights"],
            means_init=start["means"],
            precisions_init=np.array(unit, float),
        ).fit(IRIS)
        init = start | {"covariances": unit}
        fit = jaxem.fit(
            GaussianMixture(3, form), IRIS, init=init, algorithm=jaxem.EM(), tol=0, max_iter=steps
        )
        assert (fit.n_iter, len(fit.restarts), fit.converged) == (steps, 1, False)
        ours = fit.params.weights, *fit.params.components
        expected = theirs.weights_, theirs.means_, theirs.covariances_
        for a, b in zip(ours, expected, strict=True):
            np.testing.assert_allclose(a, b, rtol=0, atol=1e-8, strict=True)
        assert fit.log_likelihood == pytest.approx(theirs.score(IRIS) * 150, abs=1e-8)
        assert (fit.bic, fit.aic) == pytest.approx((theirs.bic(IRIS), theirs.aic(IRIS)), abs=1e-7)


@by_form
def test_iris_matches_mclust_and_scores_as_the_textbook_does(form):
    fit = jaxem.fit(GaussianMixture(3, form), IRIS)
    assert fit.converged
    assert fit.log_likelihood == pytest.approx(IRIS_MAXIMA[form], abs=1e-3)
    joint = textbook.log_joint(fit.params, IRIS, form)
    np.testing.assert_allclose(fit.log_prob(IRIS), textbook.log_prob(fit.params, IRIS, form))
    np.testing.assert_allclose(fit.posterior(IRIS), softmax(joint, axis=1), atol=1e-10)
    np.testing.assert_array_equal(fit.predict(IRIS), joint.argmax(axis=1))

    x, z = fit.sample(60_000, seed=1, return_labels=True)
    np.testing.assert_array_equal(x, fit.sample(60_000, seed=1))
    np.testing.assert_allclose(np.bincount(z) / len(z), fit.params.weights, atol=0.01)
    for j, covariance in enumerate(textbook.full_covariances(fit.params, form)):
        np.testing.assert_allclose(x[z == j].mean(0), fit.params.components.means[j], atol=0.02)
        np.testing.assert_allclose(np.cov(x[z == j].T), covariance, atol=0.02)


@pytest.mark.xdist_group("iris-full")
@pytest.mark.thorough
def test_no_sliver_wins_among_5000_restarts_on_iris():
    fit = jaxem.fit(GaussianMixture(3), IRIS, restarts=5000)
    assert fit.log_likelihood == pytest.approx(-180.185, abs=1e-3)
    assert fit.restarts.log_likelihood.max() > -179.8


@pytest.mark.xdist_group("iris-full")
def test_penguins_match_mclust_and_the_summary_says_so():
    fit = jaxem.fit(GaussianMixture(3), PENGUINS)
    assert fit.columns == tuple(PENGUINS)
    for part in ("log-likelihood -5150.688", "BIC 10558.11", "342 rows", "converged", "body_mass"):
        assert part in repr(fit)


@pytest.mark.xdist_group("iris-full")
def test_a_pickle_scores_alike_and_holds_no_rows():
    fit = jaxem.fit(GaussianMixture(3), IRIS)
    saved = pickle.dumps(fit)
    assert IRIS[:2].tobytes() not in saved
    np.testing.assert_array_equal(pickle.loads(saved).log_prob(IRIS), fit.log_prob(IRIS))
    assert repr(pickle.loads(saved)) == repr(fit)


@pytest.mark.parametrize(
    "record",
    reference.records(model="gaussian_mixture", status="firm")
    + reference.records(model="gaussian_mixture", status="closed_form"),
)
def test_reference_optimum_is_reached(record):
    model = GaussianMixture(record["k"], record["covariance_type"])
    fit = jaxem.fit(model, reference.table(record))
    assert fit.converged
    assert fit.log_likelihood == pytest.approx(record["value"], abs=0.01)
    assert fit.bic == pytest.approx(record["bic"], abs=0.02)


@pytest.mark.parametrize("record", reference.records(id="gmm-penguins-full-k3"))
@pytest.mark.filterwarnings("ignore::jaxem.FitWarning")
@pytest.mark.parametrize("form", ["full", "diag"])
def test_penguins_split_by_species_and_not_by_year(record, form):
    table = pd.read_csv(reference.path(record)).dropna(subset=record["columns"])
    x = table[[*record["columns"], "year"]]
    found = jaxem.fit(GaussianMixture(3, form), x, restarts=1024).predict(x)
    assert pd.crosstab(found, table["year"].to_numpy()).to_numpy().min() > 10
    if form == "full":
        assert pd.crosstab(found, table["species"].to_numpy()).max(axis=1).sum() > 330


def test_a_table_wide_enough_for_bands_takes_the_textbook_step():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(900, 140)) @ (np.eye(140) + 0.02 * rng.normal(size=(140, 140)))
    components = jaxem.families.GaussianParams(x[:2] / 9, np.tile(np.cov(x.T), (2, 1, 1)))
    params, model = jaxem.MixtureParams(np.array([0.4, 0.6]), components), GaussianMixture(2)
    with jax.enable_x64(True):
        bound = jaxem.e_step(model, params, x)
        value, stepped = jax.device_get((bound.value, jaxem.m_step(model, params, bound)))
    assert value == pytest.approx(textbook.log_prob(params, x).sum(), rel=1e-12)
    shares = softmax(textbook.log_joint(params, x), axis=1)
    expected = [np.cov(x.T, aweights=own, bias=True) for own in shares.T]
    np.testing.assert_allclose(stepped.components.covariances, expected, atol=1e-10)


@pytest.mark.thorough
def test_a_collapsed_restart_of_a_large_fit_ends_exactly():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(80_000, 3)) + 2.5 * rng.integers(2, size=(80_000, 1))
    x[:40] = 9.0
    model, start = GaussianMixture(3, "diag"), {"means": [[-1, 0, 1], [3, 1, 2], [9, 9, 9]]}
    with pytest.warns(jaxem.FitWarning, match="40 rows are identical"):
        usual, safest = (jaxem.fit(model, x, init=start, dtype=d) for d in (None, "float64"))
    assert usual.converged
    assert usual.log_likelihood == pytest.approx(safest.log_likelihood, abs=2e-3)
    exact = textbook.log_prob(usual.params, x, "diag").sum()
    assert usual.log_likelihood == pytest.approx(exact, abs=1e-6)


@pytest.mark.thorough
def test_steps_from_the_maximum_stay_there_when_large_groups_are_far_apart():
    groups = np.random.default_rng(0).normal(size=(2, 60_000, 2)) + np.array([[[0]], [[3e6]]])
    covariances = [np.cov(group.T, bias=True) for group in groups]
    start = {"weights": [0.5, 0.5], "means": groups.mean(axis=1), "covariances": covariances}
    options = {"init": start, "algorithm": jaxem.EM(), "tol": 0, "max_iter": 3}
    fit = jaxem.fit(GaussianMixture(2), np.vstack(groups), **options)
    np.testing.assert_allclose(fit.params.components.covariances, covariances, atol=1e-7)


@pytest.mark.parametrize(("form", "gaps"), [("diag", 0), ("full", 0), ("full", 0.1)])
def test_many_components_are_scored_in_groups_to_the_same_numbers(form, gaps, x64):
    k, d, n = 131, 5, 512
    assert k * d * n > density.MAX_RESIDUALS
    rng, family = np.random.default_rng(0), jaxem.families.Gaussian(form)
    x = np.where(rng.random((n, d)) < gaps, np.nan, rng.normal(size=(n, d)))
    x = jax.tree.map(np.transpose, family.with_gaps(x) if gaps else x)
    variances, shares = 1 + rng.random((k, d)), rng.random((k, n))
    spread = variances if form == "diag" else variances[..., None] * np.eye(d) + 0.3
    params = density.GaussianParams(rng.normal(size=(k, d)), spread)

    @jax.jit
    def with_gradient(family):
        values, pull = jax.vjp(lambda p: family.log_density(family.natural(p), x), params)
        return values, *pull(shares)[0]

    anchored, expanded = map(with_gradient, (family.around(params, "float64"), family))
    for ours, expected in zip(anchored, expanded, strict=True):
        np.testing.assert_allclose(ours, expected, rtol=1e-9, atol=1e-9)
