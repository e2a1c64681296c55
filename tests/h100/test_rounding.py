"""The hard inputs, started in the fastest precision with a card's rounding, end as they must."""

import numpy as np
import pytest

import jaxem
from benchmarks import gpu_accuracy, suite_gaussian
from jaxem.core.numerics import FAST_PRODUCTS
from jaxem.engine.runner import Runner
from tests import hard_inputs as hard
from tests import test_hard_inputs as gaussian
from tests import test_kmeans_hard as kmeans
from tests.h100 import emulation

group = pytest.mark.xdist_group


def make(function):
    """For the tests of the CPU, which ask for the outcomes."""
    case = function()
    return hard.replace(case, x=case.x.astype(np.float32))


@pytest.fixture(scope="module", autouse=True)
def card():
    with emulation.card(), gpu_accuracy.every_precision():
        yield


@pytest.fixture(autouse=True)
def visited(monkeypatch):
    """The precisions that restarts were run in, which must begin with the card's fastest."""
    precisions, run_rung = [], Runner._run_rung

    def spy(runner, rung, *arguments):
        precisions.append(rung.precision)
        run_rung(runner, rung, *arguments)

    monkeypatch.setattr(Runner, "_run_rung", spy)
    in_tf32 = emulation.lowered["_tf32"]
    yield precisions
    assert precisions[0].products == FAST_PRODUCTS
    assert emulation.lowered["_three_bf16"] > 0
    assert emulation.lowered["_tf32"] == in_tf32


@group("blobs")
@pytest.mark.parametrize(
    "function", [hard.three_blobs, hard.large_offset, hard.tiny_scale, hard.tight_real_cluster]
)
def test_three_groups_are_recovered(function):
    gaussian.test_groups_are_recovered(make, function)


@group("blobs")
def test_stranded_start():
    gaussian.test_stranded_start(make)


@group("pairs")
@pytest.mark.parametrize("function", [hard.mixed_units, hard.far_apart_clusters])
def test_two_groups_are_recovered(function):
    gaussian.test_groups_are_recovered(make, function)


def test_far_pairs_and_a_sentinel_row():
    gaussian.test_groups_are_recovered(make, hard.far_apart_pairs)
    gaussian.test_sentinel_row(make)


def test_collinear_columns():
    gaussian.test_collinear_columns(make)


def test_repeated_rows():
    gaussian.test_repeated_rows(make, restarts=None)


def test_slow_overlap():
    gaussian.test_slow_overlap(make)


def test_precision_rises_only_as_far_as_it_must(visited):
    def rises(gap):
        case = hard.far_apart_clusters(gap=gap)
        visited.clear()
        start = {"means": [[0, 0], [gap, gap]], "covariances": [np.eye(2)] * 2}
        fit = jaxem.fit(jaxem.GaussianMixture(2), case.x, init=start | {"weights": [0.5] * 2})
        gaussian.assert_group_moments(fit, case)
        return visited[-1].anchored

    assert [rises(gap) for gap in (12, 1e3, 1e7)] == [False, False, True]


def test_wide_rows_stay_on_tensor_cores_and_follow_float64(visited):
    x, weights, means, unit = suite_gaussian.problem(suite_gaussian.Shape(8000, 32, 8, "full", ()))
    start = {"weights": weights, "means": means, "covariances": unit}
    options = {"init": start, "algorithm": jaxem.EM(), "tol": 0, "max_iter": 10}
    fast = jaxem.fit(jaxem.GaussianMixture(8), x, **options)
    # Float64 only scores the result.
    assert [precision.dtype for precision in visited] == ["float32", "float64"]
    exact = jaxem.fit(jaxem.GaussianMixture(8), x, dtype="float64", **options)
    assert 0 < abs(fast.log_likelihood - exact.log_likelihood) / len(x) < 1e-5
    np.testing.assert_allclose(fast.params.components.means, exact.params.components.means, 0, 1e-3)


@group("kmeans")
@pytest.mark.parametrize(
    "name", ["three_blobs", "large_offset", "tiny_scale", "far_apart_pairs", "sentinel_row"]
)
def test_kmeans_recovers_groups(name):
    kmeans.test_groups_are_recovered_with_their_sum_of_squares(name, np.float32)


@group("kmeans")
def test_kmeans_reseeds_a_stranded_centre():
    kmeans.test_stranded_centre_is_reseeded(np.float32)


@pytest.mark.filterwarnings("ignore::jaxem.FitWarning")
@pytest.mark.parametrize(
    ("check", "name"), [(gpu_accuracy.plsa, "empty_documents"), (gpu_accuracy.lda, "many_topics")]
)
def test_topics(check, name):
    assert check(name) < gpu_accuracy.TOLERANCES[check]
