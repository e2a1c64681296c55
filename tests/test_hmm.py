"""Hidden Markov models through `fit`."""

import functools

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import logsumexp

import jaxem
from jaxem import HMM
from jaxem.families import Categorical, Gaussian, Poisson, Regression
from jaxem.priors import Dirichlet
from tests import reference
from tests.cases import hmm as case


def regimes(n, k=2, stay=0.95):
    rng = np.random.default_rng(0)
    z = np.cumsum(rng.random(n) > stay) % k
    return 8.0 * z + rng.standard_normal(n), z


def textbook(params, x):
    """The log-likelihood and the posterior of one sequence, for diagonal Gaussians."""
    means, variances = params.components
    cells = stats.norm.logpdf(x[:, None], means, np.sqrt(variances))
    logits = np.nansum(cells, axis=2)
    with np.errstate(divide="ignore"):
        alpha, moves = [np.log(params.initial) + logits[0]], np.log(params.transitions)
    beta = [np.zeros(len(moves))]
    for ahead, behind in zip(logits[1:], logits[:0:-1], strict=True):
        alpha.append(logsumexp(alpha[-1][:, None] + moves, axis=0) + ahead)
        beta.append(logsumexp(moves + behind + beta[-1], axis=1))
    total = logsumexp(alpha[-1])
    return total, np.exp(np.add(alpha, beta[::-1]) - total)


@functools.cache
def gappy():
    return jaxem.fit(case.MODEL, case.X, restarts=4, algorithm=jaxem.EM())


def test_scores_and_posteriors_are_the_textbooks():
    fit = gappy()
    assert any(np.isnan(x).all(axis=1).any() for x in case.X), "an empty step must keep its place"
    totals, posteriors = zip(*(textbook(fit.params, x) for x in case.X), strict=True)
    np.testing.assert_allclose(fit.log_prob(case.X), totals, rtol=1e-10)
    assert fit.log_likelihood == pytest.approx(sum(totals), rel=1e-10)
    for found, expected in zip(fit.posterior(case.X), posteriors, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-10)


def test_bic_counts_observed_steps():
    fit, steps = gappy(), np.concatenate(case.X)
    observed = (~np.isnan(steps)).any(axis=1).sum()
    assert fit.bic == pytest.approx(-2 * fit.log_likelihood + (1 + 2 + 8) * np.log(observed))
    assert f"8 sequences, {len(steps)} steps" in str(fit)


def test_impute_averages_the_means_by_the_smoothed_posterior():
    fit = gappy()
    for x, filled in zip(case.X, fit.impute(case.X), strict=True):
        means = textbook(fit.params, x)[1] @ fit.params.components.means
        np.testing.assert_allclose(filled, np.where(np.isnan(x), means, x), atol=1e-9)


def test_impute_with_a_seed_draws_whole_paths():
    fit = gappy()
    x = np.full((3000, 2, 2), np.nan)
    drawn = np.array(fit.impute(x, seed=0))[..., 0]
    initial, transitions, (means, variances) = fit.params
    pairs, m = initial[:, None] * transitions, means[:, 0]
    assert (drawn[:, 0] * drawn[:, 1]).mean() == pytest.approx(m @ pairs @ m, abs=0.35)
    assert (drawn[:, 0] ** 2).mean() == pytest.approx(initial @ (m**2 + variances[:, 0]), abs=0.35)


def test_sample_follows_the_chain():
    fit = gappy()
    x, z = fit.sample(50_000, seed=1, return_labels=True)
    counts = np.bincount(2 * z[:-1] + z[1:]).reshape(2, 2)
    np.testing.assert_allclose(counts.T / counts.sum(axis=1), fit.params.transitions.T, atol=0.01)
    np.testing.assert_allclose(x[z == 1].mean(axis=0), fit.params.components.means[1], atol=0.03)


def test_weight_of_two_is_the_sequence_twice():
    options = {"restarts": 4, "algorithm": jaxem.EM(), "init": gappy().params}
    weights = [2, 1, 0, 2, 1, 0, 1, 1]
    weighted = jaxem.fit(case.MODEL, case.X, weights=weights, **options)
    repeated = [x for x, w in zip(case.X, weights, strict=True) for _ in range(w)]
    expected = jaxem.fit(case.MODEL, repeated, **options)
    assert weighted.bic == pytest.approx(expected.bic, rel=1e-10)
    np.testing.assert_allclose(weighted.params.transitions, expected.params.transitions, rtol=1e-8)


def test_state_seen_only_last():
    x, z = regimes(300)
    x = np.append(x, 200.0)
    with pytest.warns(jaxem.FitWarning, match="it holds a single row"):
        fit = jaxem.fit(HMM(Gaussian(), 3), x, restarts=32)
    assert fit.restarts.converged.all()
    np.testing.assert_allclose(fit.params.transitions.sum(axis=1), 1, rtol=1e-12)
    assert fit.log_prob(x) == pytest.approx(fit.log_likelihood, rel=1e-9)
    ranks = fit.params.components.means[:, 0].argsort().argsort()
    np.testing.assert_array_equal(ranks[fit.predict(x)], [*z, 2])
    # Or a fit that starts from this one would take them for forbidden.
    assert (fit.restarts.params.initial > 0).all()
    assert (fit.restarts.params.transitions > 0).all()


def test_forbidden_transitions():
    x = np.repeat([0.0, 120.0], 50) + np.random.default_rng(0).normal(size=100)
    start = np.array([[0.9, 0.1, 0], [0, 0.9, 0.1], [0, 0, 1]])
    fit = jaxem.fit(
        HMM(Gaussian("diag"), 3, prior=Dirichlet(1.5)),
        x,
        init={"transitions": start, "means": [0, 60, 120]},
        fixed={"covariances": np.ones(3)},
    )
    np.testing.assert_array_equal(fit.params.transitions == 0, start == 0)
    assert fit.n_params == 2 + 2 + 3
    total, posterior = textbook(fit.params, x[:, None])
    assert fit.log_likelihood == pytest.approx(total, rel=1e-10)
    np.testing.assert_allclose(fit.posterior(x), posterior, atol=1e-9)


@pytest.mark.thorough
def test_million_steps():
    x, z = regimes(1_000_000)
    fit = jaxem.fit(HMM(Gaussian("diag"), 2), x.astype(np.float32), restarts=1)
    assert fit.converged
    np.testing.assert_allclose(fit.params.transitions.diagonal(), 0.95, atol=0.001)
    posterior = fit.posterior(x)
    np.testing.assert_allclose(posterior.sum(axis=1), 1, atol=1e-12)
    assert (posterior[:, fit.params.components.means.argmax()].round() == z).mean() > 0.9999


def test_labels_and_pairs_are_read_by_their_families():
    model, words = HMM(Categorical(), 2), [list("aab"), ["c", None, "a", "b"]]
    bound, data = model.bind(model.read(words))
    assert (bound.family.levels, data.total_weight) == ((("a", "b", "c"),), 6)
    pair = np.arange(10.0).reshape(5, 2), np.ones(5)
    assert HMM(Regression(), 2).read(pair).x.lengths.tolist() == [5]
    assert HMM(Regression(), 2).read([pair, pair]).x.lengths.tolist() == [5, 5]


GOOD = np.arange(12.0).reshape(6, 2)


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        ([GOOD, np.where(GOOD == 5, np.inf, GOOD)], {}, "row 2 of sequence 1, column 1"),
        ([GOOD, GOOD[:, 0]], {}, "In sequence 1: x has 1 column, but the first sequence has 2"),
        ([GOOD, GOOD[:0]], {}, "In sequence 1: x has no rows"),
        ([pd.DataFrame(GOOD, columns=list(c)) for c in ("ab", "ba")], {}, "in one order"),
        (GOOD.tolist(), {}, "may be steps or sequences"),
        ([], {}, "no rows"),
        (GOOD, {"weights": np.ones(6)}, "give one per sequence"),
        (GOOD, {"labels": np.zeros(6)}, "cannot take labels"),
        (GOOD, {"init": {"transitions": np.ones((2, 2))}}, "transitions must .* sum to 1"),
        (GOOD, {"fixed": {"transitions": [[1, 0], [0.5, 0.6]]}}, "transitions must .* sum to 1"),
    ],
)
def test_bad_input_is_named(x, options, message):
    with pytest.raises(ValueError, match=message):
        jaxem.fit(HMM(Gaussian(), 2), x, **options)


@pytest.mark.parametrize("record", reference.records(model="poisson_hmm", quantity="total_loglik"))
def test_default_fit_reaches_the_record(record):
    x = reference.table(record)
    fit = jaxem.fit(HMM(Poisson(), record["k"]), x)
    assert fit.log_likelihood == pytest.approx(record["value"], abs=1e-3)
    order = fit.params.components.rates[:, 0].argsort()
    np.testing.assert_allclose(fit.params.components.rates[order, 0], record["means"], atol=0.01)
    moves = fit.params.transitions[np.ix_(order, order)]
    np.testing.assert_allclose(moves, record["transitions"], atol=1e-3)
    np.testing.assert_array_equal(order.argsort()[fit.predict(x)], record["viterbi"])


@pytest.mark.parametrize(
    "record", reference.records(model="poisson_hmm", quantity="total_loglik_after_iterations")
)
def test_steps_are_baum_welch(record):
    init = {name: record[f"start_{name}"] for name in ("initial", "transitions")}
    fit = jaxem.fit(
        HMM(Poisson(), record["k"]),
        reference.table(record),
        init=init | {"rates": record["start_means"]},
        algorithm=jaxem.EM(),
        tol=0,
        max_iter=30,
    )
    np.testing.assert_allclose(fit.trace[record["iterations"]], record["hmmlearn_value"], atol=1e-8)


def test_the_last_score_of_a_long_sequence_takes_the_scaled_pass(monkeypatch):
    def refuse(*_):
        raise AssertionError("The pass in logarithms is several times slower.")

    monkeypatch.setattr("jaxem.models.hmm.forward.log_likelihoods", refuse)
    x = np.random.default_rng(0).normal(size=(70_001, 1)) + np.arange(70_001)[:, None] // 50 % 2
    init = {"initial": [0.5, 0.5], "transitions": [[0.9, 0.1], [0.1, 0.9]], "means": [[0], [1]]}
    model = jaxem.HMM(jaxem.families.Gaussian(), 2)
    fit = jaxem.fit(model, x, init=init, dtype="float32", tol=0, max_iter=2)
    monkeypatch.undo()
    assert fit.log_likelihood == pytest.approx(np.sum(fit.log_prob(x)), abs=1e-6)
