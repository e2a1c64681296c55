"""Weights, priors, labels and fixed values each reach the right constrained maximum."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from scipy.optimize import minimize
from scipy.special import logsumexp, softmax

import jaxem
from jaxem import GaussianMixture
from jaxem.priors import Dirichlet, NormalInverseWishart
from tests import textbook

pytestmark = pytest.mark.xdist_group("options")

rng = np.random.default_rng(0)
Z = rng.permutation(np.repeat([0, 1], [90, 60]))
X = rng.normal(size=(150, 2)) @ [[1, 0.6], [0, 1]] + Z[:, None] * [3, 0]
MODEL = GaussianMixture(2)
START = {"means": [[0, 0], [3, 0]]}
TRUTH = np.array([0, 0, 0, 3, 0, 1, 0.6, 1, 1, 0.6, 1])


def unpack(free):
    lower = np.zeros((2, 2, 2))
    lower[:, *np.tril_indices(2)] = free[5:].reshape(2, 3)
    return softmax([0, free[0]]), free[1:5].reshape(2, 2).copy(), lower @ lower.mT


def log_likelihood(weights, means, covariances, allowed=True):
    joint = textbook.log_joint_of(weights, means, covariances, X)
    return logsumexp(np.where(allowed, joint, -np.inf), axis=1).sum()


def direct_maximum(objective):
    return -minimize(lambda free: -objective(*unpack(free)), TRUTH, method="BFGS", tol=1e-4).fun


def test_rows_of_zero_weight_touch_nothing():
    plain = jaxem.fit(MODEL, X, restarts=4)
    junk = np.vstack([[[1e30, -1e30], [np.nan, 5], [7, 7]], X])
    fit = jaxem.fit(MODEL, junk, weights=np.arange(153) >= 3, restarts=4)
    np.testing.assert_array_equal(fit.restarts.n_iter, plain.restarts.n_iter)
    np.testing.assert_allclose(fit.trace, plain.trace, rtol=1e-12)
    assert fit.bic == pytest.approx(plain.bic, rel=1e-12)


@pytest.mark.parametrize("unit", [1e-9, 1 / 150, 1e6])
def test_the_unit_of_the_weights_leaves_the_parameters(unit):
    plain = jaxem.fit(MODEL, X, restarts=4)
    fit = jaxem.fit(MODEL, X, weights=np.full(150, unit), restarts=4)
    assert fit.log_likelihood / unit == pytest.approx(plain.log_likelihood, abs=1e-4)


def test_conjugate_priors_give_the_posterior_mode():
    mean, scale = np.array([1.0, -1.0]), np.array([[4, 1], [1, 2]])
    prior = [Dirichlet([9, 30]), NormalInverseWishart(mean, shrinkage=2, scale=scale, dof=7)]

    def objective(weights, means, covariances):
        total = log_likelihood(weights, means, covariances) + stats.dirichlet.logpdf(
            weights, [9, 30]
        )
        for m, c in zip(means, covariances, strict=True):
            total += stats.invwishart.logpdf(c, 7, scale)
            total += stats.multivariate_normal.logpdf(m, mean, c / 2)
        return total

    fit = jaxem.fit(GaussianMixture(2, prior=prior), X, init=START)
    assert fit.objective == pytest.approx(direct_maximum(objective), abs=1e-4)
    assert fit.objective == pytest.approx(objective(fit.params.weights, *fit.params.components))
    assert fit.log_likelihood == pytest.approx(textbook.log_prob(fit.params, X).sum())
    assert np.diff(fit.trace).min() > -1e-10


def test_a_default_prior_follows_the_units_of_the_data():
    model = GaussianMixture(2, prior=NormalInverseWishart())
    plain, moved = (jaxem.fit(model, x, restarts=4).restarts[0] for x in (X, X * [1e-6, 1e3] + 9))
    np.testing.assert_allclose(moved.params.weights, plain.params.weights, atol=1e-4)


def test_any_differentiable_prior_by_gradient_em():
    model = GaussianMixture(2, prior=lambda p: -5 * jnp.log1p(p.components.means**2).sum())
    fit = jaxem.fit(model, X, init=START)
    best = direct_maximum(lambda w, m, c: log_likelihood(w, m, c) - 5 * np.log1p(m**2).sum())
    assert fit.objective == pytest.approx(best, abs=1e-4)
    assert np.diff(fit.trace).min() > -1e-10
    with pytest.raises(ValueError, match="GradientEM"):
        jaxem.fit(model, X, algorithm=jaxem.EM())


def test_labels():
    labels = np.where(np.arange(150) < 20, Z, -1)
    fit = jaxem.fit(MODEL, X, labels=labels, restarts=4)
    allowed = (labels[:, None] < 0) | (labels[:, None] == [0, 1])
    best = direct_maximum(lambda *params: log_likelihood(*params, allowed))
    assert fit.log_likelihood == pytest.approx(best, abs=1e-4)

    known = jaxem.fit(MODEL, X, labels=Z, restarts=4).params
    np.testing.assert_allclose(known.weights, [0.6, 0.4])
    np.testing.assert_allclose(known.components.covariances[1], np.cov(X[Z == 1].T, bias=True))


@pytest.mark.parametrize(
    ("name", "value", "n_params"),
    [
        ("weights", [0.7, 0.3], 10),
        ("means", [[0.3, 0.3], [np.nan, np.nan]], 9),
        ("means", [[np.nan, 0.5], [2.5, np.nan]], 9),
        ("covariances", [np.full((2, 2), np.nan), [[1, 0.5], [0.5, 2]]], 8),
    ],
)
def test_fixed_values(name, value, n_params):
    def objective(*params):
        named = dict(zip(("weights", "means", "covariances"), params, strict=True))
        named[name] = np.where(np.isnan(value), named[name], value)
        return log_likelihood(**named)

    fit = jaxem.fit(MODEL, X, fixed={name: value}, init=START)
    assert fit.log_likelihood == pytest.approx(direct_maximum(objective), abs=1e-4)
    held = fit.params.weights if name == "weights" else getattr(fit.params.components, name)
    np.testing.assert_array_equal(np.where(np.isnan(value), np.nan, held), value)
    assert fit.bic == pytest.approx(-2 * fit.log_likelihood + n_params * np.log(150))


@pytest.mark.thorough
def test_a_component_is_held_by_its_number_also_in_gradient_em():
    by_nan = jaxem.fit(MODEL, X, fixed={"means": [[0.3, 0.3], [np.nan] * 2]}, restarts=4)
    fixed = {"means": {0: [0.3, 0.3]}}
    fit = jaxem.fit(MODEL, X, fixed=fixed, restarts=1, algorithm=jaxem.GradientEM())
    assert fit.log_likelihood == pytest.approx(by_nan.log_likelihood, abs=1e-4)


def test_a_component_of_zero_weight_is_masked():
    two = jaxem.fit(MODEL, X, restarts=4)
    masked = jaxem.fit(GaussianMixture(3), X, fixed={"weights": {1: 0}}, restarts=4)
    assert masked.log_likelihood == pytest.approx(two.log_likelihood, abs=1e-4)
    assert masked.bic == pytest.approx(two.bic, abs=1e-3)
    assert not masked.posterior(X)[:, 1].any()
