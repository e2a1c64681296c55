"""Replicates against refits one by one, and the studies of models that are not mixtures."""

import functools

import jax
import numpy as np
import pytest
from scipy import stats

import jaxem
from jaxem.core.numerics import tree_take
from jaxem.families import Poisson
from jaxem.study import replicates
from jaxem.study.alignment import Aligner
from jaxem.study.chart import flatten
from tests.study_cases import (
    MIRRORED,
    OVERLAPPING,
    PAIR,
    RESTARTS,
    errors_by_differences,
    mirrored,
    overlapping,
)

N = 192


@functools.cache
def replicated():
    return jaxem.bootstrap(overlapping(), N, seed=3)


def test_a_replicate_is_the_fit_to_its_resampled_rows():
    for i in 0, N - 1:
        rows = np.random.default_rng([0, 3, i]).choice(OVERLAPPING, len(OVERLAPPING))
        alone = jaxem.fit(PAIR, rows, init=overlapping().params, restarts=RESTARTS).params
        np.testing.assert_allclose(flatten(tree_take(replicated().params, i)), flatten(alone), 2e-3)


def test_errors_agree_with_the_curvatures():
    result, wald = replicated(), flatten(jaxem.diagnose(overlapping()).standard_errors)
    np.testing.assert_allclose(flatten(result.standard_errors), wald, rtol=0.25)
    low, high = map(flatten, result.interval(0.9))
    np.testing.assert_allclose(high - low, 2 * 1.645 * wald, rtol=0.25)
    assert (len(result), result.n_moved, result.converged.all()) == (N, 0, True)
    assert "0 moved to another optimum" in repr(result)


def test_swapped_labels_are_put_back(monkeypatch):
    expected, run = replicated(), replicates.Replicator.run

    def swapping(self, params, *arguments):
        monkeypatch.undo()
        swapped = jax.tree.map(lambda a: np.concatenate([a[:50, ::-1], a[50:]]), params)
        return run(self, swapped, *arguments)

    monkeypatch.setattr(replicates.Replicator, "run", swapping)
    result = jaxem.bootstrap(overlapping(), N, seed=3)
    np.testing.assert_allclose(flatten(result.params), flatten(expected.params), atol=1e-4)


def test_replicates_that_end_at_the_mirror_image_have_moved():
    fit = mirrored()
    assert jaxem.bootstrap(fit, N).n_moved == 0
    # Near the divide between the two basins, the resampling decides where a replicate goes.
    between = {"weights": [0.5, 0.5], "means": [-6.0, 6.01], "covariances": [60.0, 60.0]}
    near = jaxem.fit(PAIR, MIRRORED, init=between, tol=0, max_iter=0, restarts=RESTARTS)
    result = jaxem.bootstrap(near, N)
    assert 0.2 * N < result.n_moved < 0.9 * N
    assert "short of the optimum" in result.notes[0]


def test_bad_options_are_refused():
    for n in 1, 2.5, OVERLAPPING:
        with pytest.raises(ValueError, match="n must be a whole number"):
            jaxem.bootstrap(overlapping(), n)
    with pytest.raises(ValueError, match="level must be between 0 and 1"):
        replicated().interval(95)


@pytest.mark.thorough
def test_a_chain_has_the_errors_of_its_forward_algorithm_and_is_drawn_anew():
    rng = np.random.default_rng(0)
    x = rng.poisson(np.array([3, 8])[(rng.random(400) < 0.15).cumsum() % 2]).astype(float)
    x[5::40] = np.nan
    fit = jaxem.fit(jaxem.HMM(Poisson(), 2), x, restarts=8)
    census = jaxem.optima(fit)
    report = census[0].report
    first = report.fit.params.initial.round()

    def forward(v):
        moves, message, total = np.array([[v[0], 1 - v[0]], [1 - v[1], v[1]]]), first, 0.0
        for seen in np.nan_to_num(stats.poisson.pmf(x[:, None], v[2:]), nan=1):
            total += np.log(message @ seen)
            message = (message * seen / (message @ seen)) @ moves
        return total

    def free(p):
        return np.r_[p.transitions.diagonal(), p.components.rates[:, 0]]

    assert (report.kind, report.boundary) == ("maximum", (f"initial[{first.argmin()}]",))
    expected = errors_by_differences(forward, free(report.fit.params))
    np.testing.assert_allclose(free(report.conditional_errors), expected, rtol=1e-3)
    assert len({round(one.objective, 4) for one in census}) == len(census)

    result = jaxem.bootstrap(report.fit, 128)
    assert result.parametric
    np.testing.assert_allclose(free(result.standard_errors), expected, rtol=0.25)

    aligner, params = Aligner(fit.restarts.bound_model), fit.working_params
    swapped = aligner.permute(params, np.array([1, 0]))
    assert swapped.transitions[0, 1] == params.transitions[1, 0]
    np.testing.assert_array_equal(flatten(aligner(swapped, params)), flatten(params))


@pytest.mark.thorough
def test_rotations_of_factors_are_one_maximum_with_errors():
    rng = np.random.default_rng(0)
    loadings = np.kron(np.eye(2), np.ones((3, 1))) + 0.2 * rng.normal(size=(6, 2))
    x = rng.normal(size=(500, 2)) @ loadings.T + 0.7 * rng.normal(size=(500, 6))
    census = jaxem.optima(jaxem.fit(jaxem.FactorAnalysis(2), x, restarts=4))
    best, found = census[0].fit, census[0].report.standard_errors
    assert (census[0].kind, census[0].hits) == ("maximum", 4)
    assert census[0].report.rate < 0.999
    scatter = np.cov(x.T, bias=True)

    def likelihood(v):
        w = np.insert(v[6:], 1, 0).reshape(6, 2)
        covariance = w @ w.T + np.diag(v[:6])
        misfit = np.linalg.slogdet(covariance)[1] + np.linalg.solve(covariance, scatter).trace()
        return -len(x) * misfit / 2

    triangular = np.linalg.qr(best.params.loadings.T, mode="r").T
    point = np.r_[best.params.noise, np.delete(triangular, 1)]
    np.testing.assert_allclose(found.noise, errors_by_differences(likelihood, point)[:6], rtol=1e-3)
    resampled = jaxem.bootstrap(best, 256)
    np.testing.assert_allclose(resampled.standard_errors.loadings, found.loadings, rtol=0.3)
    assert resampled.n_moved == 0
