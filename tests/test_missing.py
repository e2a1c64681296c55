"""Missing cells, against the observed-data likelihood written out plainly."""

import functools

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import logsumexp, softmax

import jaxem
from jaxem import GaussianMixture
from tests import reference, textbook
from tests.cases.gaussian import GAPPY

pytestmark = pytest.mark.xdist_group("full-gaps")


@functools.cache
def fitted(form="full"):
    return jaxem.fit(GaussianMixture(2, form), GAPPY, restarts=4)


@pytest.mark.parametrize(
    "record", reference.records(model="gaussian_missing", quantity="total_loglik")
)
def test_reference_estimates(record):
    fit = jaxem.fit(GaussianMixture(1), reference.table(record))
    assert fit.log_likelihood == pytest.approx(record["value"], abs=1e-5)
    np.testing.assert_allclose(fit.params.components.means[0], record["mean"], rtol=1e-5)
    np.testing.assert_allclose(fit.params.components.covariances[0], record["covariance"], 1e-3)


@pytest.mark.parametrize("form", textbook.FORMS)
def test_fit_is_the_direct_maximum_of_the_observed_likelihood(form):
    shape = {"full": (2, 6), "tied": (1, 6), "diag": (2, 3), "spherical": (2, 1)}[form]

    def loss(free):
        roots, lower = free[7:].reshape(shape), np.zeros((2, 3, 3))
        lower[:, *(np.tril_indices(3) if shape[1] == 6 else np.diag_indices(3))] = roots
        weights, means = softmax([0, free[0]]), free[1:7].reshape(2, 3)
        joint = textbook.log_joint_of(weights, means, lower @ lower.mT, GAPPY)
        return -logsumexp(joint, axis=1).sum()

    roots = np.broadcast_to([1, 0, 1, 0, 0, 1] if shape[1] == 6 else 1, shape)
    direct = minimize(loss, np.r_[0, 0, 0, 0, 4, 0, 4, roots.ravel()], method="SLSQP", tol=1e-7)
    fit = fitted(form)
    assert fit.log_likelihood == pytest.approx(-direct.fun, abs=1e-4)
    means = fit.params.components.means
    np.testing.assert_allclose(means[means[:, 0].argsort()].ravel(), direct.x[1:7], atol=2e-3)


@pytest.mark.parametrize("form", ["full", "diag"])
def test_scores_and_imputations_are_the_conditional_normals(form):
    fit, x = fitted(form), np.vstack([GAPPY, np.full(3, np.nan)])
    joint = textbook.log_joint(fit.params, x, form)
    posterior = softmax(joint, axis=1)
    np.testing.assert_allclose(fit.log_prob(x), logsumexp(joint, axis=1), atol=1e-10)
    np.testing.assert_allclose(fit.posterior(x), posterior, atol=1e-10)
    np.testing.assert_array_equal(fit.predict(x), joint.argmax(axis=1))

    covariances = textbook.full_covariances(fit.params, form)
    expected = np.nan_to_num(x)
    for row, seen, shares in zip(expected, ~np.isnan(x), posterior, strict=True):
        for share, mean, cov in zip(shares, fit.params.components.means, covariances, strict=True):
            pull = np.linalg.solve(cov[seen][:, seen], (row - mean)[seen])
            row[~seen] += share * (mean[~seen] + cov[~seen][:, seen] @ pull)
    filled = fit.impute(x)
    np.testing.assert_allclose(filled, expected, atol=1e-9)
    np.testing.assert_array_equal(filled[~np.isnan(x)], x[~np.isnan(x)])


def test_draws_have_the_conditional_distribution():
    fit = fitted()
    x = fit.sample(40_000, seed=1)
    redrawn = fit.impute(x * [1, np.nan, np.nan], seed=2)
    np.testing.assert_allclose(redrawn.mean(axis=0), x.mean(axis=0), atol=0.03)
    np.testing.assert_allclose(np.cov(redrawn.T), np.cov(x.T), atol=0.08)


def test_empty_rows_change_nothing():
    fit = jaxem.fit(GaussianMixture(2), np.insert(GAPPY, [0, 9, 9], np.nan, axis=0), restarts=4)
    assert (fit.log_likelihood, fit.bic) == (fitted().log_likelihood, fitted().bic)


@pytest.mark.thorough
def test_a_large_table_with_every_number_of_gaps():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(30_000, 7)) @ (np.eye(7) + 0.3) + 5 * rng.integers(2, size=(30_000, 1))
    x[rng.random(x.shape) < rng.choice([0, 0.1, 0.6], (len(x), 1))] = np.nan
    fit = jaxem.fit(GaussianMixture(2), x, restarts=1)
    assert fit.converged
    assert fit.log_likelihood == pytest.approx(textbook.log_prob(fit.params, x).sum(), abs=1e-6)
    for covariance in fit.params.components.covariances:
        np.testing.assert_allclose(covariance, (np.eye(7) + 0.3) @ (np.eye(7) + 0.3), atol=0.12)
