"""Factor analysis against the plain Gaussian formulas, closed forms and R's factanal."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize

import jaxem
from jaxem import FactorAnalysis, FactorParams
from jaxem.core.data import annotate
from tests import reference
from tests.cases.factors import D, K, N, table

pytestmark = pytest.mark.xdist_group("factors")
MODEL = FactorAnalysis(K)
with_and_without_gaps = pytest.mark.parametrize("gaps", [0, 0.25])


def fit_of(x, model=MODEL, **options):
    return jaxem.fit(model, x, restarts=8, **options)


def precisions(x, params):
    """The inverse covariance of each row's cells, its log-determinant, and the residuals."""
    seen = ~np.isnan(x)
    pairs = seen[:, :, None] & seen[:, None]
    covariance = params.loadings @ params.loadings.T + params.noise * np.eye(D)
    padded = np.where(pairs, covariance, np.eye(D))
    log_dets = np.linalg.slogdet(padded)[1] + seen.sum(axis=1) * np.log(2 * np.pi)
    return np.linalg.inv(padded) * pairs, log_dets, np.nan_to_num(x - params.mean)


def textbook(x, params):
    """The log-density of each row, and the gradient of their sum."""
    inverses, log_dets, residuals = precisions(x, params)
    pulls = np.einsum("nij,nj->ni", inverses, residuals)
    slope = pulls.T @ pulls - inverses.sum(axis=0)
    gradient = FactorParams(pulls.sum(axis=0), slope @ params.loadings, np.diag(slope) / 2)
    return -((pulls * residuals).sum(axis=1) + log_dets) / 2, gradient


def left_to_gain(x, fit, free=True):
    """What a bounded optimiser still gains on the plain formula, with noise down to almost zero."""

    def loss(v):
        values, slope = textbook(x, FactorParams(v[:D], v[D:-D].reshape(D, K), v[-D:]))
        return -values.sum(), -np.hstack([slope.mean, (slope.loadings * free).ravel(), slope.noise])

    start, bounds = np.hstack([a.ravel() for a in fit.params]), [(None, None)] * (D + D * K)
    found = optimize.minimize(
        loss,
        start,
        jac=True,
        bounds=bounds + [(1e-9, None)] * D,
        tol=1e-14,
        options={"maxiter": 40},
    )
    assert -loss(start)[0] == pytest.approx(fit.log_likelihood, abs=1e-6)
    return -found.fun - fit.log_likelihood


@pytest.fixture(scope="module")
def gappy():
    x = table(gaps=0.25)
    return x, fit_of(x)


@with_and_without_gaps
@pytest.mark.parametrize(("factors", "sd"), [(K, 1.0), ([1, 0.1, 0.01], 1e-3)])
def test_fit_is_a_maximum_however_small_the_noise(factors, sd, gaps):
    x = table(0, factors, sd, gaps)
    fit = fit_of(x)
    assert left_to_gain(x, fit) < 1e-4
    assert fit.restarts.hits == 8
    assert fit.restarts.n_passes.max() < 80


@with_and_without_gaps
@pytest.mark.parametrize("seed", [1, 2])
def test_heywood_case_is_reached_and_reported(seed, gaps):
    x = table(seed, factors=1, gaps=gaps)
    with pytest.warns(jaxem.FitWarning, match="Heywood") as caught:
        fit = fit_of(x)
    assert f"column {fit.uniquenesses.argmin()}" in str(caught[0].message)
    assert fit.uniquenesses.min() < 1e-5
    assert left_to_gain(x, fit) < 1e-4
    assert fit.restarts.converged.all()
    assert fit.restarts.n_passes.max() < 300


@with_and_without_gaps
def test_units_change_nothing(gaps):
    x, scales = table(gaps=gaps), 10 ** np.linspace(-100, 100, D)
    plain, moved = fit_of(x), fit_of((x + 1e7) * scales)
    jacobian = (~np.isnan(x) * np.log(scales)).sum()
    assert moved.log_likelihood + jacobian == pytest.approx(plain.log_likelihood, abs=1e-4)
    np.testing.assert_allclose(moved.params.mean / scales - 1e7, plain.params.mean, atol=1e-4)
    loadings = moved.params.loadings / scales[:, None]
    np.testing.assert_allclose(loadings, plain.params.loadings, atol=1e-3)
    np.testing.assert_allclose(moved.params.noise / scales**2, plain.params.noise, rtol=1e-3)


def test_every_restart_has_the_same_rotation_and_signs(gappy):
    _, fit = gappy
    _, loadings, noise = fit.params
    gram = loadings.T @ (loadings / noise[:, None])
    np.testing.assert_allclose(gram, np.diag(np.diag(gram)), atol=1e-10)
    np.testing.assert_allclose(fit.restarts.params.loadings - loadings, 0, atol=2e-3)
    assert fit.n_params == 2 * D + D * K - K * (K - 1) // 2


def test_rotations_are_flat_and_can_be_undone(gappy):
    x, fit = gappy
    model, params = fit.restarts.bound_model, fit.params._replace(mean=np.zeros(D))
    turns = model.flat_directions(params).loadings
    assert np.linalg.matrix_rank(turns.reshape(len(turns), -1)) == K * (K - 1) // 2
    np.testing.assert_allclose(np.tensordot(turns, textbook(x, params)[1].loadings), 0, atol=1e-8)
    turn = np.linalg.qr(np.random.default_rng(0).normal(size=(K, K)))[0]
    back = model.align(params._replace(loadings=params.loadings @ turn), params)
    np.testing.assert_allclose(back.loadings, params.loadings, atol=1e-10)


def test_scores_and_imputations_are_the_gaussians(gappy):
    _, fit = gappy
    x = np.vstack([table(5, gaps=0.5)[:60], np.full(D, np.nan)])
    inverses, _, residuals = precisions(x, fit.params)
    pulls = np.einsum("nij,nj->ni", inverses, residuals)
    np.testing.assert_allclose(fit.log_prob(x), textbook(x, fit.params)[0], atol=1e-9)
    np.testing.assert_allclose(fit.posterior(x), pulls @ fit.params.loadings, atol=1e-9)
    np.testing.assert_allclose(fit.impute(x), fit.params.mean + pulls @ fit.covariance, atol=1e-9)


def test_draws_have_the_right_moments(gappy):
    _, fit = gappy
    x, z = fit.sample(40_000, return_labels=True)
    np.testing.assert_allclose(np.cov(x.T, z.T)[:D, D:], fit.params.loadings, atol=0.06)
    hidden = np.where(np.arange(D) < D // 2, x, np.nan)
    sds = np.sqrt(np.diag(fit.covariance))
    for drawn in (x, fit.impute(hidden, seed=1)):
        np.testing.assert_allclose(
            (np.cov(drawn.T) - fit.covariance) / np.outer(sds, sds), 0, atol=0.03
        )
        np.testing.assert_allclose((drawn.mean(axis=0) - fit.params.mean) / sds, 0, atol=0.03)


def test_a_weight_is_a_repeated_row():
    x, weights = table(), np.random.default_rng(0).integers(0, 4, N)
    weighted, repeated = fit_of(x, weights=weights), fit_of(np.repeat(x, weights, axis=0))
    assert weighted.bic == pytest.approx(repeated.bic, abs=1e-3)
    assert weighted.log_likelihood == pytest.approx(weights @ textbook(x, weighted.params)[0])


def test_complete_rows_are_condensed_without_loss(gappy):
    x, params = table(3, gaps=0.02), gappy[1].params
    x[:, 2] = np.where(np.isnan(x[:, 2]), np.nan, 7.0)
    weights = np.random.default_rng(0).random(N)
    model, data = MODEL.bind(annotate(MODEL.read(x), weights, None, K))
    few = model.condense(data)
    assert len(few) == D + np.isnan(x).any(axis=1).sum()
    total = weights @ textbook(x, params)[0]
    assert few.weights @ textbook(few.x, params)[0] == pytest.approx(total, rel=1e-12)


@pytest.mark.parametrize("scale", [1, 1e6])
def test_isotropic_noise_gives_principal_components(scale):
    x = table() * np.geomspace(scale, 1, D)
    fit = jaxem.fit(FactorAnalysis(K, isotropic=True), x)
    _, singular, axes = np.linalg.svd((x - x.mean(axis=0)) / N**0.5, full_matrices=False)
    noise = (singular[K:] ** 2).mean()
    assert fit.params.noise == pytest.approx(noise, rel=1e-4)
    lengths = np.sqrt(singular[:K] ** 2 - noise)
    np.testing.assert_allclose(abs(axes[:K] @ fit.params.loadings / lengths), np.eye(K), atol=1e-3)
    assert fit.n_params == D + D * K - K * (K - 1) // 2 + 1


def test_held_loadings_give_a_confirmatory_model():
    pattern = np.where((np.arange(D)[:, None] % K == np.arange(K)), np.nan, 0)
    pattern[6:] = np.nan
    rng, free = np.random.default_rng(0), np.isnan(pattern)
    x = rng.normal(size=(N, K)) @ (free * rng.normal(size=(D, K))).T + rng.normal(size=(N, D)) / 2
    fit = fit_of(x, fixed={"loadings": pattern})
    assert not fit.params.loadings[~free].any()
    assert left_to_gain(x, fit, free) < 1e-4
    assert fit.n_params == 2 * D + free.sum()


@pytest.mark.filterwarnings("ignore:A Heywood")
def test_constant_and_repeated_columns_are_named():
    x = table()
    x[:, 1] = 7.1
    with pytest.warns(jaxem.FitWarning, match="Constant: column 1"):
        fit = fit_of(x)
    np.testing.assert_allclose([fit.params.mean[1] - 7.1, *fit.params.loadings[1]], 0, atol=1e-12)
    assert fit.n_params == (2 + K) * (D - 1) - K * (K - 1) // 2
    x[:, 1] = 2 * x[:, 0]
    with pytest.warns(jaxem.FitWarning, match="fit column 0, column 1 exactly"):
        assert fit_of(x).converged


def test_too_many_factors_count_as_a_full_covariance():
    model, data = FactorAnalysis(6).bind(MODEL.read(table()))
    assert model.count_params() == D + D * (D + 1) // 2
    assert "use fewer factors" in model.data_notes(data)[0]


def test_a_saved_fit_scores_as_before(gappy, tmp_path):
    x, fit = gappy
    fit.save(tmp_path / "factors")
    loaded = jaxem.load(tmp_path / "factors")
    np.testing.assert_allclose(loaded.posterior(x[:60]), fit.posterior(x[:60]), atol=1e-10)
    assert repr(loaded) == repr(fit)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: FactorAnalysis(0), "k must be a whole number"),
        (lambda: FactorAnalysis(2, isotropic="yes"), "True or False"),
        (lambda: jaxem.fit(FactorAnalysis(D), table()), "less than the number of columns"),
        (lambda: jaxem.fit(MODEL, table()[:4]), "needs at least k \\+ 2"),
        (lambda: jaxem.fit(MODEL, pd.DataFrame(table()).assign(e=np.inf)), "row 0, column 'e'"),
        (lambda: jaxem.fit(MODEL, table(), labels=np.zeros(N)), "cannot take labels"),
        (lambda: jaxem.fit(MODEL, table(), fixed={"noise": -np.ones(D)}), "must be positive"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("record", reference.records(model="factor_analysis"))
def test_factors_match_factanal(record):
    fit = jaxem.fit(FactorAnalysis(record["k"]), reference.table(record).dropna())
    assert fit.log_likelihood == pytest.approx(record["value"], abs=0.01)
    np.testing.assert_allclose(fit.params.noise, record["noise_variances"], rtol=2e-3)
    correlations = fit.params.loadings / np.sqrt(np.diag(fit.covariance))[:, None]
    np.testing.assert_allclose(correlations, record["loadings_standardised"], atol=1e-3)
