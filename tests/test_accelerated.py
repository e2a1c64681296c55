"""Acceleration reaches plain EM's optima in far fewer passes, and never goes down."""

import numpy as np
import pytest

import jaxem
from jaxem import EM, Accelerated, GaussianMixture
from tests import hard_inputs as hard
from tests import reference

pytestmark = pytest.mark.xdist_group("accelerated")

POISSONS = jaxem.Mixture(jaxem.families.Poisson(), 2)
# Days with 0 to 9 death notices of women over 80 in The Times, 1910-12 (Hasselblad, 1969).
DEATHS, DAYS = np.arange(10), [162, 267, 271, 185, 111, 61, 27, 8, 3, 1]
MAXIMUM = -1989.94585988296


def test_hasselblads_counts():
    fast, plain = (
        jaxem.fit(POISSONS, DEATHS, weights=DAYS, restarts=32, algorithm=algorithm).restarts
        for algorithm in (None, EM())
    )
    for restarts in (fast, plain):
        assert restarts.converged.all()
        np.testing.assert_allclose(restarts.log_likelihood, MAXIMUM, rtol=0, atol=2e-5)
    assert np.median(fast.n_passes) < 30 < 500 < np.median(plain.n_passes)
    assert (fast.n_passes > fast.n_iter + 1).any()
    assert min(np.diff(trace).min() for trace in fast.trace) > -1e-10


@pytest.mark.parametrize("record", reference.records(id="squarem-hasselblad-100-starts"))
def test_half_the_passes_of_squarem_from_its_starts_to_its_accuracy(record):
    starts = np.array(record["start_list"])
    init = {"weights": np.c_[starts[:, 0], 1 - starts[:, 0]], "rates": starts[:, 1:, None]}
    fits = jaxem.fit(POISSONS, DEATHS, weights=DAYS, init=init, tol=1e-12).restarts
    moved = jaxem.fit(POISSONS, DEATHS, weights=DAYS, init=fits.params, tol=0, max_iter=1).restarts
    steps = moved.params.components.rates - fits.params.components.rates
    assert np.linalg.norm(steps[..., 0], axis=1).max() < 1e-8
    np.testing.assert_allclose(fits.log_likelihood, MAXIMUM, rtol=0, atol=1e-9)
    assert np.median(fits.n_passes) <= 38


def test_gradient_steps_are_accelerated_too():
    algorithm = Accelerated(jaxem.GradientEM())
    fits = jaxem.fit(POISSONS, DEATHS, weights=DAYS, restarts=8, algorithm=algorithm).restarts
    np.testing.assert_allclose(fits.log_likelihood, MAXIMUM, rtol=0, atol=2e-5)
    assert np.median(fits.n_passes) < 40


@pytest.mark.filterwarnings("ignore::jaxem.FitWarning")
@pytest.mark.thorough
def test_converged_means_that_plain_em_gains_no_more():
    x, model = hard.structureless().x, GaussianMixture(6)
    fits = jaxem.fit(model, x, restarts=32).restarts
    after = jaxem.fit(model, x, init=fits.params, algorithm=EM(), tol=0, max_iter=300).restarts
    assert fits.converged.all()
    assert (after.log_likelihood - fits.log_likelihood).max() < 1e-4


def test_an_easy_problem_takes_no_more_passes():
    fast, plain = (
        jaxem.fit(
            GaussianMixture(3),
            hard.three_blobs().x,
            init="kmeans++",
            restarts=32,
            algorithm=algorithm,
        )
        for algorithm in (None, EM())
    )
    assert fast.restarts.n_passes.sum() <= 1.1 * plain.restarts.n_passes.sum()
