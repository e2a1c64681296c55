"""`fit` on minibatches comes within its tolerance of full EM, and reports scores on all rows."""

import functools

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxem
from jaxem.core.data import Dataset
from jaxem.engine import batches, checkpoint, plan, stepper
from jaxem.priors import Dirichlet
from tests.test_out_of_core import OnlySlices

pytestmark = pytest.mark.xdist_group("online")

rng = np.random.default_rng(0)
N, CENTRES = 100_000, np.array([[0.0, 0], [3, 0], [0, 4]])
Z = np.sort(rng.choice(3, N, p=[0.7, 0.299, 0.001]))
X = CENTRES[Z] * [1, 3] + rng.normal(size=(N, 2))
MODEL, ONLINE = jaxem.GaussianMixture(3), jaxem.OnlineEM(1024)
OPTIONS = {"init": {"means": CENTRES * [1, 3] + rng.normal(size=(2, 3, 2))}, "dtype": "float64"}


@functools.cache
def fitted(algorithm=ONLINE):
    return jaxem.fit(MODEL, X, algorithm=algorithm, **OPTIONS)


def assert_near(fit, full, rows=N):
    assert fit.converged
    assert -1e-9 < (full.objective - fit.objective) / rows < 5e-4


def test_sorted_rows_with_a_rare_group_take_a_few_passes():
    fit, full = fitted(), fitted(None)
    for own in fit.restarts:
        assert_near(own, full)
        assert own.n_passes <= 4
        assert np.isfinite(own.trace).all()
    assert fit.params.weights[2] == pytest.approx(full.params.weights[2], rel=0.2)
    assert fit.log_likelihood == pytest.approx(fit.log_prob(X).sum(), rel=1e-11)
    assert fit.trace[-1] == fit.objective
    assert "Online EM converged" in repr(fit)


def test_a_tight_tol_is_met_by_full_passes():
    fit = jaxem.fit(MODEL, X, algorithm=ONLINE, tol=1e-3, **OPTIONS)
    assert fit.objective == pytest.approx(fitted(None).objective, abs=2e-3)


@pytest.mark.thorough
def test_a_far_row_that_no_batch_draws_is_not_missed():
    x, draws = X.copy(), batches.Draws(Dataset(np.arange(N)), 1024, np.zeros(2, np.uint32))
    seen = np.concatenate([draws[t].x for t in range(80)])
    x[np.setdiff1d(np.arange(N), seen)[0]] = 3000
    with pytest.warns(jaxem.FitWarning, match="holds a single row"):
        fit, full = (jaxem.fit(MODEL, x, algorithm=a, **OPTIONS) for a in (ONLINE, None))
    assert_near(fit, full)


def test_exactly_max_iter_steps():
    fit = jaxem.fit(MODEL, X, algorithm=ONLINE, tol=0, max_iter=5, **OPTIONS)
    assert (fit.n_iter, len(fit.trace), fit.n_passes) == (5, 6, 2)
    assert fit.log_likelihood == pytest.approx(fit.log_prob(X).sum(), rel=1e-11)


def test_a_restart_does_not_depend_on_the_others(monkeypatch):
    monkeypatch.setattr(plan, "MAX_LANES", 1)
    alone = jaxem.fit(MODEL, X, algorithm=ONLINE, **OPTIONS).restarts
    np.testing.assert_array_equal(alone.n_iter, fitted().restarts.n_iter)
    np.testing.assert_allclose(alone.objective, fitted().restarts.objective, rtol=1e-10)


def test_rows_on_disk_give_the_same_fit(monkeypatch):
    monkeypatch.setattr(batches, "LOAD_CELLS", 50_000)
    monkeypatch.setattr(plan, "CACHED_FILE_BYTES", 0)
    fit = jaxem.fit(MODEL, OnlySlices(X), algorithm=ONLINE, **OPTIONS)
    np.testing.assert_allclose(fit.trace, fitted().trace, rtol=1e-10)


def test_an_interrupted_fit_resumes_to_the_same_end(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "INTERVAL_SECONDS", 0)
    monkeypatch.setattr(checkpoint, "MAX_SHARE", np.inf)
    monkeypatch.setattr(stepper, "HOST_SECONDS", 1e-5)
    call = functools.partial(jaxem.fit, MODEL, X, checkpoint=tmp_path / "fit", **OPTIONS)
    draw, asked = batches.Draws.__getitem__, []

    def interrupt_once(self, t):
        asked.append(t)
        if asked.count(t) == 1 and t == 30:
            raise KeyboardInterrupt
        return draw(self, t)

    monkeypatch.setattr(batches.Draws, "__getitem__", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        call(algorithm=ONLINE)
    np.testing.assert_array_equal(call(algorithm=ONLINE).trace, fitted().trace)
    assert asked.count(1) == 1
    for other in (jaxem.OnlineEM(1024, decay=0.7), jaxem.OnlineEM(2048), None):
        with pytest.raises(ValueError, match="from other settings"):
            call(algorithm=other)


def test_weights_gaps_labels_a_prior_and_fixed_values():
    x = np.where(np.arange(N)[:, None] % [5, 7] == 1, np.nan, X)
    model = jaxem.GaussianMixture(3, "diag", prior=Dirichlet(3000))
    options = {
        "weights": np.where(Z == 1, 4.0, np.arange(N) % 3),
        "labels": np.where(np.arange(N) % 10 == 0, Z, -1),
        "fixed": {"means": {0: [0.0, 0.0]}},
        "restarts": 1,
        "dtype": "float64",
    }
    fit, full = (jaxem.fit(model, x, algorithm=a, **options) for a in (ONLINE, jaxem.EM()))
    assert_near(fit, full, options["weights"].sum())
    assert fit.n_passes < full.n_passes / 2
    assert (fit.params.components.means[0] == 0).all()


@pytest.mark.thorough
def test_adam():
    fit = fitted(jaxem.OnlineEM(1024, optimizer="adam"))
    assert_near(fit, fitted(None))
    assert fit.n_passes < fitted(None).n_passes
    still = jaxem.OnlineEM(1024, optimizer=optax.sgd(0.0))
    fit = jaxem.fit(MODEL, X, algorithm=still, tol=0, max_iter=3, **OPTIONS)
    np.testing.assert_allclose(fit.restarts.params.components.means, OPTIONS["init"]["means"])


@pytest.mark.thorough
def test_tight_groups_far_apart():
    x = X + 1e7 * CENTRES[Z]
    fit = jaxem.fit(MODEL, x, algorithm=ONLINE, init={"means": (1e7 + np.array([1, 3])) * CENTRES})
    for j in range(3):
        own = x[j == Z] - 1e7 * CENTRES[j]
        np.testing.assert_allclose(fit.params.components.covariances[j], np.cov(own.T), atol=0.15)


def test_kmeans():
    options = {"init": {"centers": X[[0, 1, -1]]}, "dtype": "float64"}
    fit, full = (jaxem.fit(jaxem.KMeans(3), X, algorithm=a, **options) for a in (ONLINE, None))
    assert fit.inertia == pytest.approx(full.inertia, rel=5e-4)
    assert fit.inertia == pytest.approx(((X - fit.params.centers[fit.predict(X)]) ** 2).sum())


@pytest.mark.thorough
def test_lda():
    topics = rng.dirichlet(np.full(30, 0.2), 3)
    counts = rng.multinomial(12, rng.dirichlet([0.2] * 3, 9000) @ topics)
    model = jaxem.LDA(3)
    fit, full = (jaxem.fit(model, counts, algorithm=a, restarts=1) for a in (ONLINE, None))
    assert fit.objective / counts.sum() == pytest.approx(full.objective / counts.sum(), abs=2e-3)
    assert fit.params.doc_topic.shape == (9000, 3)
    assert "Online EM" in repr(fit)


def test_small_data_are_fitted_whole():
    fit = jaxem.fit(MODEL, X[::10], algorithm=jaxem.OnlineEM(), **OPTIONS)
    assert "Accelerated EM converged" in repr(fit)


def test_every_batch_stands_for_sorted_rows_by_their_weights():
    weights = np.arange(1000.0)
    draws = batches.Draws(Dataset(np.arange(1000), weights=weights), 100, np.ones(2, np.uint32))
    drawn = np.stack([draws[t].x for t in range(1000)])
    np.testing.assert_allclose(drawn.mean(axis=1), np.average(weights, weights=weights), rtol=0.01)
    counts = np.bincount(drawn.ravel(), minlength=1000)
    np.testing.assert_allclose(counts, weights * drawn.size / weights.sum(), atol=5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jaxem.fit(jaxem.PLSA(2), np.ones((5, 5)), algorithm=ONLINE), "but not PLSA"),
        (lambda: jaxem.OnlineEM(0), "batch_size must be a whole number"),
        (lambda: jaxem.OnlineEM(decay=2), "between 0 and 1"),
        (lambda: jaxem.OnlineEM(optimizer="sgd"), "optimizer must be 'adam' or"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_log_joint_needs_an_optimizer_and_takes_adam():
    def log_joint(params, row, z):
        return jnp.log(params["w"][z]) - (row - params["mean"][z]) ** 2 / 2

    sets = {"w": jaxem.constraints.Simplex(2), "mean": jaxem.constraints.Real(2)}
    model, x = jaxem.LogJoint(log_joint, 2, sets), X[:, 0]
    call = functools.partial(jaxem.fit, model, x, init={"w": [0.5, 0.5], "mean": [-1.0, 2.0]})
    with pytest.raises(ValueError, match="give OnlineEM an optimizer"):
        call(algorithm=ONLINE)
    fit = call(algorithm=jaxem.OnlineEM(1024, optimizer="adam"), tol=0, max_iter=200)
    assert fit.params["mean"] == pytest.approx([0, 3], abs=0.03)
    assert fit.params["w"] == pytest.approx([0.7, 0.3], abs=0.01)
