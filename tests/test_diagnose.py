"""Kinds of point, rates of convergence and standard errors."""

import pickle

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxem
from jaxem.families import Bernoulli, Poisson, Regression
from jaxem.priors import Dirichlet
from jaxem.study import curvature, errors
from jaxem.study.chart import flatten
from tests import reference
from tests.study_cases import (
    DAYS,
    DEATHS,
    OVERLAPPING,
    PAIR,
    RESTARTS,
    SYMMETRIC,
    at,
    deaths,
    errors_by_differences,
    overlapping,
)


def test_linkage_has_dempster_laird_and_rubins_rate_and_louiss_error():
    def log_joint(params, cell, z):
        t = params["theta"]
        visible = jnp.array([t, 1 - t, 1 - t, t])[cell] / 4
        return jnp.where(z == 0, jnp.log(visible), jnp.where(cell == 0, jnp.log(0.5), -jnp.inf))

    model = jaxem.LogJoint(log_joint, 2, {"theta": jaxem.constraints.UnitInterval()})
    fit = jaxem.fit(model, np.arange(4), weights=[125, 18, 20, 34], init={"theta": 0.5})
    report = jaxem.diagnose(fit)
    assert report.kind == "maximum"
    assert report.rate == pytest.approx(0.13278, abs=1e-5)
    assert report.standard_errors["theta"] == pytest.approx(0.051467, abs=1e-6)


def test_hasselblad_has_rs_rate_and_errors():
    report = jaxem.diagnose(deaths())
    order, found = deaths().params.weights.argsort(), report.standard_errors
    assert report.kind == "maximum"
    assert report.rate == pytest.approx(0.99567, abs=1e-5)
    np.testing.assert_allclose(found.weights, 0.194684, rtol=1e-3)
    np.testing.assert_allclose(found.components.rates[order, 0], [0.350030, 0.250478], rtol=1e-3)
    np.testing.assert_allclose(report.covariance.diagonal(), flatten(found) ** 2)
    assert "0.99567" in repr(report)
    assert "0.1946" in repr(report)


def test_a_point_short_of_the_maximum_is_not_called_one():
    near = {"weights": [0.37, 0.63], "rates": [1.27, 2.69]}
    fit = at(deaths().model, DEATHS, near, weights=DAYS)
    report = jaxem.diagnose(fit)
    assert (report.kind, report.standard_errors) == ("inconclusive", None)
    assert report.remaining == pytest.approx(deaths().objective - fit.objective, rel=0.1)
    with pytest.raises(ValueError, match="Only a saddle"):
        report.escape()


# With no skew, the Hessian at the twins has no rising direction: the rise is of fourth order.
@pytest.mark.parametrize("x", [OVERLAPPING, SYMMETRIC], ids=["skewed", "symmetric"])
def test_twins_at_the_overall_moments_are_a_saddle_that_can_be_escaped(x):
    twins = {"weights": [0.5, 0.5], "means": [x.mean()] * 2, "covariances": [x.var()] * 2}
    report = jaxem.diagnose(at(PAIR, x, twins))
    assert (report.kind, report.standard_errors, report.covariance) == ("saddle", None, None)
    assert "only at a maximum" in report.withheld
    best = jaxem.fit(PAIR, x, restarts=RESTARTS)
    assert report.escape().objective == pytest.approx(best.objective, abs=1e-4)


def test_a_spike_is_collapsed():
    x = np.append(SYMMETRIC, 30.0)
    with pytest.warns(jaxem.FitWarning, match="Collapsed"):
        report = jaxem.diagnose(jaxem.fit(PAIR, x, restarts=RESTARTS, init={"means": [0, 30]}))
    assert (report.kind, report.standard_errors) == ("collapsed", None)
    assert "single row" in report.reason


def test_weights_labels_priors_gaps_and_fixed_values_all_count():
    rng = np.random.default_rng(0)
    z = np.arange(120) % 2
    x = rng.normal(size=(120, 2)) + 2.0 * z[:, None]
    x[::7, 1] = np.nan
    weights, labels = rng.integers(1, 4, 120), np.where(np.arange(120) < 15, z, -1)
    model = jaxem.GaussianMixture(2, "diag", prior=Dirichlet([9.0, 3.0]))
    fixed = {"means": [[np.nan, 0.0], [np.nan, np.nan]]}
    # A constant column has nothing to estimate, and must not hide the maximum.
    with pytest.warns(jaxem.FitWarning, match="Constant"):
        fit = jaxem.fit(
            model,
            np.c_[x, np.ones(120)],
            weights=weights,
            labels=labels,
            fixed={"means": np.c_[fixed["means"], [np.nan] * 2]},
            restarts=1,
        )

    def objective(v):
        shares, means = np.array([v[0], 1 - v[0]]), np.insert(v[1:4], 1, 0).reshape(2, 1, 2)
        cells = stats.norm.logpdf(x, means, np.sqrt(v[4:]).reshape(2, 1, 2))
        joint = shares[:, None] * np.exp(np.nansum(cells, axis=2))
        allowed = (labels < 0) | (labels == np.arange(2)[:, None])
        return weights @ np.log((joint * allowed).sum(axis=0)) + [8, 2] @ np.log(shares)

    def free(p):
        means, variances = (leaf[:, :2].ravel() for leaf in p.components)
        return np.r_[p.weights[0], np.delete(means, 1), variances]

    found = jaxem.diagnose(fit).standard_errors
    expected = errors_by_differences(objective, free(fit.params))
    np.testing.assert_allclose(free(found), expected, rtol=1e-3)
    assert found.components.means[0, 1] == 0


def test_a_boundary_withholds_errors_but_leaves_conditional_ones():
    model = deaths().model
    days = np.array([500, 30, 70, 100, 100, 80, 50, 30, 15, 5])
    fit = jaxem.fit(model, DEATHS, weights=days, restarts=RESTARTS)
    report, low = jaxem.diagnose(fit), fit.params.components.rates.argmin()
    assert (report.kind, report.standard_errors) == ("maximum", None)
    assert report.boundary == (f"components.rates[{low}, 0]",)
    assert report.boundary[0] in report.withheld

    def zero_inflated(v):
        return days @ np.log(v[0] * (DEATHS == 0) + (1 - v[0]) * stats.poisson.pmf(DEATHS, v[1]))

    def free(p):
        return np.array([p.weights[low], p.components.rates[1 - low, 0]])

    expected = errors_by_differences(zero_inflated, free(fit.params))
    np.testing.assert_allclose(free(report.conditional_errors), expected, rtol=1e-3)
    assert np.isnan(report.conditional_errors.components.rates[low, 0])


def test_a_zero_that_would_grow_is_a_saddle():
    """EM can never leave it, and says that it has converged."""
    start = {"weights": [0.1, 0.9], "rates": [0.0, 2.0]}
    fit = jaxem.fit(deaths().model, DEATHS, weights=DAYS, init=start, restarts=RESTARTS)
    report = jaxem.diagnose(fit)
    assert (fit.converged, report.kind) == (True, "saddle")
    assert fit.params.components.rates[0, 0] < 1e-100
    assert report.escape().objective == pytest.approx(deaths().objective, abs=1e-4)


def test_parameters_that_the_data_do_not_determine_are_one_inconclusive_ridge():
    """Two classes on two bits have five parameters for three degrees of freedom."""
    bits, counts = np.array([[0, 0], [0, 1], [1, 0], [1, 1]]), [40, 15, 10, 35]
    fit = jaxem.fit(jaxem.Mixture(Bernoulli(), 2), bits, weights=counts, restarts=8)
    (ridge,) = jaxem.optima(fit)
    assert (ridge.kind, ridge.hits) == ("inconclusive", 8)
    assert "flat" in ridge.report.reason
    assert jaxem.diagnose(fit).kind == "inconclusive"


def test_matrix_free_search_agrees_with_the_matrices(monkeypatch):
    rng = np.random.default_rng(0)
    probs = 0.5 + rng.uniform(-0.12, 0.12, (2, 40))
    x = rng.binomial(1, probs[np.arange(400) % 2])
    fit = jaxem.fit(jaxem.Mixture(Bernoulli(), 2), x, restarts=2)
    twins = {"weights": [0.5, 0.5], "probs": [x.mean(axis=0)] * 2}
    fits = fit, jaxem.fit(fit.model, x, restarts=2, init=twins, tol=0, max_iter=0)
    dense = list(map(jaxem.diagnose, fits))
    monkeypatch.setattr(curvature, "MAX_DENSE_SMALL", 0)
    free = list(map(jaxem.diagnose, fits))
    assert [report.kind for report in free + dense] == ["maximum", "saddle"] * 2
    np.testing.assert_allclose([r.rate for r in free], [r.rate for r in dense], atol=1e-4)
    assert "on first use" in repr(free[0])
    np.testing.assert_allclose(*(flatten(r[0].standard_errors) for r in (free, dense)), rtol=1e-8)
    monkeypatch.setattr(errors, "MAX_PARAMETERS", 80)
    assert "81 parameters" in jaxem.diagnose(fit).withheld


@pytest.mark.parametrize("unit", [1e-100, 1e100])
def test_errors_are_in_the_datas_units(unit):
    plain = jaxem.diagnose(overlapping())
    scaled = jaxem.diagnose(jaxem.fit(PAIR, unit * (OVERLAPPING + 1e6), restarts=RESTARTS))
    assert scaled.rate == pytest.approx(plain.rate, abs=1e-4)
    pairs = zip(scaled.standard_errors.components, plain.standard_errors.components, strict=True)
    for power, (a, b) in enumerate(pairs, 1):
        np.testing.assert_allclose(np.sort(a, None) / unit**power, np.sort(b, None), rtol=1e-3)


def test_a_fit_without_its_data_takes_them_as_an_argument(tmp_path):
    fit = overlapping()
    fit.save(tmp_path / "fit.npz")
    expected = jaxem.diagnose(fit)
    for bare in pickle.loads(pickle.dumps(fit)), jaxem.load(tmp_path / "fit.npz"):
        for study in jaxem.diagnose, jaxem.optima, jaxem.bootstrap:
            with pytest.raises(ValueError, match="Pass the training data as x"):
                study(bare)
        found = jaxem.diagnose(bare, OVERLAPPING).standard_errors
        np.testing.assert_allclose(flatten(found), flatten(expected.standard_errors), rtol=1e-8)
        for other in OVERLAPPING[1:], OVERLAPPING + 0.1, np.c_[OVERLAPPING, OVERLAPPING**2]:
            with pytest.raises(ValueError, match="not what this fit was fitted to"):
                jaxem.diagnose(bare, other)
    kept = pickle.dumps(expected)
    assert OVERLAPPING[:4].tobytes() not in kept
    assert repr(pickle.loads(kept)) == repr(expected)
    with pytest.raises(ValueError, match="go with x"):
        jaxem.diagnose(fit, weights=np.ones(len(OVERLAPPING)))
    with pytest.raises(ValueError, match=r"result of jaxem\.fit"):
        jaxem.diagnose(fit.params)


@pytest.mark.parametrize("record", reference.records(id="poisson-hasselblad-k2"))
def test_hasselblad_matches_r_at_its_parameters(record):
    table, given = pd.read_csv(reference.path(record)), {n: record[n] for n in ("weights", "rates")}
    report = jaxem.diagnose(
        at(jaxem.Mixture(Poisson(), 2), table.deaths, given, weights=table.days)
    )
    assert report.rate == pytest.approx(record["em_rate"], abs=1e-6)
    found = flatten(report.standard_errors)[1:]
    np.testing.assert_allclose(found, record["se_weight1_rate1_rate2"], rtol=1e-3)


@pytest.mark.parametrize("record", reference.records(model="regression_mixture"))
def test_regression_errors_match_r_at_its_parameters(record):
    tied, sigmas = "shared variance" in record["options"], np.squeeze(record["sigmas"])
    given = {name: record[name] for name in ("weights", "coefficients")} | {"variances": sigmas**2}
    x, y = reference.table(record).to_numpy().T
    fit = at(jaxem.Mixture(Regression(tied=tied), 2), (x, y), given)
    shares, (coefficients, variances) = jaxem.diagnose(fit).standard_errors
    found = np.r_[shares[0], coefficients.ravel(), variances / (2 * sigmas)]
    np.testing.assert_allclose(found, record["se_weight1_coefficients_sigmas"], rtol=0.01)


@pytest.mark.parametrize("record", reference.records(quantity="standard_errors_of_mean"))
def test_errors_under_missing_cells_match_lavaan(record):
    fit = jaxem.fit(jaxem.GaussianMixture(1), reference.table(record), restarts=1)
    found = jaxem.diagnose(fit).standard_errors.components.means[0]
    np.testing.assert_allclose(found, record["value"], rtol=1e-4)
