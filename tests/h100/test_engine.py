"""What the engine does only on a card changes no result."""

import dataclasses
from unittest import mock

import jax
import numpy as np
import pytest

import jaxem
from jaxem.engine import feed, plan, pool, stepper
from tests import hard_inputs as hard
from tests.h100 import emulation

pytestmark = pytest.mark.xdist_group("engine")

X = hard.structureless().x
MODEL = jaxem.GaussianMixture(3, "diag")


@pytest.fixture(scope="module", autouse=True)
def card():
    with emulation.card():
        yield


def assert_same(fit, other):
    np.testing.assert_array_equal(fit.restarts.n_iter, other.restarts.n_iter)
    np.testing.assert_allclose(fit.trace, other.trace, rtol=1e-10)
    np.testing.assert_allclose(fit.restarts.objective, other.restarts.objective, rtol=1e-10)


def test_bursts_stop_each_restart_at_its_own_step(monkeypatch):
    options = {"restarts": 4, "algorithm": jaxem.EM()}
    in_bursts = jaxem.fit(MODEL, X, **options)
    assert (in_bursts.restarts.n_iter % plan.BURST).any()
    assert jaxem.fit(MODEL, X, tol=0, max_iter=6, **options).n_iter == 6
    monkeypatch.setattr(plan, "BURST", 1)
    assert_same(in_bursts, jaxem.fit(MODEL, X, **options))


def test_the_algorithms_state_stays_on_the_card_between_segments(monkeypatch, tmp_path):
    whole = jaxem.fit(MODEL, X, restarts=4)
    seen, segment = [], pool.Pool.segment

    def spy(*arguments):
        after, steps = segment(*arguments)
        seen.extend(jax.tree.leaves(after.state.algorithm))
        return after, steps

    monkeypatch.setattr(pool.Pool, "segment", spy)
    monkeypatch.setattr(stepper, "LOOP_SECONDS", 0)
    monkeypatch.setattr(stepper, "VISIT_BYTES_PER_SECOND", np.inf)
    assert_same(whole, jaxem.fit(MODEL, X, restarts=4, checkpoint=tmp_path / "fit"))
    assert all(isinstance(leaf, jax.Array) for leaf in seen)
    assert len(seen) > 100


def test_rows_are_cut_again_for_a_form_that_would_not_fit(monkeypatch):
    case = hard.far_apart_pairs(gap=1e7)
    case = dataclasses.replace(case, x=np.tile(case.x, (8, 1)), labels=np.tile(case.labels, 8))
    groups = [case.x[case.labels == j] for j in range(case.k)]
    small = plan.accelerator(2e7, True)
    monkeypatch.setattr(plan, "machine_for", lambda _: small)
    monkeypatch.setattr(plan, "MIN_EXPANDED_SECONDS", 0)
    with mock.patch.object(feed, "chunk", wraps=feed.chunk) as chunk:
        start = {"means": [g[0] for g in groups], "covariances": [np.eye(2)] * 4}
        fit = jaxem.fit(jaxem.GaussianMixture(4), case.x, init=start | {"weights": [0.25] * 4})
    first, last = (call.args[1] for call in chunk.call_args_list)
    assert last < first
    expected = [np.cov(group.T, bias=True) for group in groups]
    np.testing.assert_allclose(fit.params.components.covariances, expected, atol=1e-6)
