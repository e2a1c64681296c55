"""Annealed, stochastic and hard EM, against their definitions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from scipy.special import logsumexp, softmax

import jaxem
from jaxem import EM, AnnealedEM, HardEM, StochasticEM
from jaxem.algorithms.variants import KEPT_START
from jaxem.core.tilts import KEPT_POSTERIOR, Sampled
from jaxem.engine import feed

pytestmark = pytest.mark.xdist_group("variants")

rng = np.random.default_rng(0)
X = rng.poisson(rng.choice([3, 9], 400))
MODEL = jaxem.Mixture(jaxem.families.Poisson(), 2)
START = {"weights": [0.4, 0.6], "rates": [2.0, 6.0]}


def log_joint(weights, rates):
    return np.log(weights) + stats.poisson.logpmf(X[:, None], np.ravel(rates))


def table_of(fit):
    return log_joint(fit.params.weights, fit.params.components.rates)


def rates_for(q):
    return X @ q / q.sum(axis=0)


def steps(algorithm, count, **options):
    return jaxem.fit(MODEL, X, init=START, algorithm=algorithm, tol=0, max_iter=count, **options)


def is_a_maximum(fit):
    q = softmax(table_of(fit), axis=1)
    return np.allclose(fit.params.components.rates[:, 0], rates_for(q), rtol=1e-4)


def test_an_annealed_step_is_tempered_and_its_score_is_not():
    fit = steps(AnnealedEM(power=0.4, inner=EM()), 1)
    tempered = rates_for(softmax(0.4 * log_joint(**START), axis=1))
    expected = tempered + KEPT_START * 0.6 * (START["rates"] - tempered)
    np.testing.assert_allclose(fit.params.components.rates[:, 0], expected, rtol=1e-10)
    exact = logsumexp(table_of(fit), axis=1).sum()
    assert (fit.log_likelihood, fit.objective) == pytest.approx((exact, exact), rel=1e-12)


def test_components_that_annealing_draws_together_part_again():
    algorithm = AnnealedEM(steps=300, power=0.01, inner=EM())
    fit = jaxem.fit(MODEL, X, init=START, algorithm=algorithm)
    assert fit.converged
    assert is_a_maximum(fit)
    assert np.ptp(fit.params.components.rates) > 5
    assert fit.trace[:300].min() < fit.trace[0]
    assert np.diff(fit.trace[300:]).min() > -1e-9


def test_hard_em_climbs_the_classification_likelihood():
    fit = jaxem.fit(MODEL, X, init=START, algorithm=HardEM())
    table = table_of(fit)
    assert fit.converged
    assert np.diff(fit.trace).min() > -1e-9
    assert fit.objective == pytest.approx(table.max(axis=1).sum(), rel=1e-12)
    assert fit.log_likelihood == pytest.approx(logsumexp(table, axis=1).sum(), rel=1e-12)
    members = np.eye(2)[table.argmax(axis=1)]
    np.testing.assert_allclose(fit.params.components.rates[:, 0], rates_for(members), rtol=1e-10)


@pytest.mark.parametrize("weight", [1, 25])
def test_a_weighted_row_is_drawn_as_so_many_rows(weight):
    n, q = 40_000, np.array([0.2, 0.0, 0.5, 0.3])
    tilt = Sampled(True, jax.random.key(0)).for_chunk(0, jnp.full(n, weight))
    logits = jnp.log(jnp.tile(q[:, None], n))
    shares = np.asarray(jax.jit(jax.grad(lambda logits: tilt.sum_out(logits).sum()))(logits))
    assert not shares[1].any()
    np.testing.assert_allclose(shares.mean(axis=1), q, atol=0.01)
    covariance = (np.diag(q) - np.outer(q, q)) * (1 - KEPT_POSTERIOR) ** 2
    np.testing.assert_allclose(np.cov(shares) * weight, covariance, atol=0.01)


SEM = StochasticEM(steps=20, inner=EM())


def test_stochastic_em_follows_the_seed_and_ends_at_a_maximum():
    first, again, other = (
        jaxem.fit(MODEL, X, init=START, restarts=8, algorithm=SEM, seed=seed).restarts
        for seed in (0, 0, 1)
    )
    np.testing.assert_array_equal(first.trace[3], again.trace[3])
    assert len({fit.trace[1] for fit in [*first, *other]}) == 16
    for fit in first:
        assert fit.converged
        assert is_a_maximum(fit)
        assert np.diff(fit.trace[:20]).min() < 0


def test_sampled_steps_scatter_as_the_posterior_says_in_every_block(monkeypatch):
    # Blocks that drew alike would add up to a larger spread.
    monkeypatch.setattr(feed, "MAX_BLOCK_SECONDS", 1e-5)
    x = np.full(400, 4) + np.arange(400) % 2
    options = {"init": START, "restarts": 256, "algorithm": SEM, "tol": 0, "max_iter": 1}
    weights = jaxem.fit(MODEL, x, **options).restarts.params.weights[:, 0]
    table = np.log(START["weights"]) + stats.poisson.logpmf(x[:, None], START["rates"])
    q = softmax(table, axis=1)[:, 0]
    spread = np.sqrt((q * (1 - q)).sum()) / len(x)
    assert weights.mean() == pytest.approx(q.mean(), abs=spread / 4)
    assert weights.std() == pytest.approx(spread, rel=0.2)


def test_viterbi_training_counts_along_the_likeliest_path():
    x = X[np.argsort(np.arange(400) // 40 + (X > 5) / 2, stable=True)]
    fit = jaxem.fit(jaxem.HMM(jaxem.families.Poisson(), 2), x, restarts=1, algorithm=HardEM())
    path = fit.predict(x)
    moves = np.histogram2d(path[:-1], path[1:], 2)[0]
    assert fit.converged
    assert fit.objective < fit.log_likelihood
    np.testing.assert_allclose(fit.params.transitions, moves / moves.sum(axis=1)[:, None])


@pytest.mark.parametrize("algorithm", [AnnealedEM(), StochasticEM(), HardEM()])
@pytest.mark.parametrize("model", [jaxem.KMeans(2), jaxem.PLSA(2)], ids=["kmeans", "plsa"])
def test_a_model_without_such_a_posterior_is_refused(model, algorithm):
    with pytest.raises(ValueError, match=f"{algorithm.name} .* has no such posterior"):
        jaxem.fit(model, X.reshape(40, 10), algorithm=algorithm)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: AnnealedEM(power=2), "at most 1"),
        (lambda: AnnealedEM(power=0), "above 0"),
        (lambda: StochasticEM(steps=0), "steps must be a whole number"),
        (lambda: HardEM(inner=jaxem.Accelerated()), "takes inner=EM"),
        (lambda: jaxem.Accelerated(HardEM()), "Accelerated wraps"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
