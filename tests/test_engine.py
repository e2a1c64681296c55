"""Statuses, restarts, progress and the promises that `fit` makes whatever the model."""

import _thread
import re
import subprocess
import sys
import threading

import jax
import numpy as np
import optax
import pytest

import jaxem
from jaxem import EM, FitWarning, GaussianMixture, Status
from jaxem.core import products
from jaxem.engine import feed, pool, programs, stepper
from tests import hard_inputs as hard
from tests import textbook
from tests.cases.gaussian import GAPPY, X

pytestmark = pytest.mark.xdist_group("full")
MODEL = GaussianMixture(2)
LARGE = hard.many_components(n=40_000, k=5, d=8).x.astype("float32") / 3


class Shrinking(GaussianMixture):
    """An M step that divides the scatter by too much."""

    def m_step(self, stats, params):
        new = super().m_step(stats, params)
        covariances = new.components.covariances / 3
        return new._replace(components=new.components._replace(covariances=covariances))


class Poisoned(GaussianMixture):
    def m_step(self, stats, params):
        return params._replace(weights=params.weights * np.nan)


def test_a_wrong_m_step_is_marked_and_reported():
    with pytest.warns(FitWarning, match="M step does not maximise"):
        fit = jaxem.fit(Shrinking(2, "diag"), X, restarts=2)
    assert fit.status == "decreased"
    assert not fit.converged
    assert fit.trace[-1] < fit.trace[-2]


def test_a_non_finite_restart_keeps_its_last_finite_parameters():
    with pytest.warns(FitWarning, match="NaN or infinite"):
        fit = jaxem.fit(Poisoned(2, "diag"), X, restarts=2)
    assert (fit.status, fit.converged) == (Status.NON_FINITE, False)
    assert fit.log_likelihood == pytest.approx(textbook.log_prob(fit.params, X, "diag").sum())


def test_max_iter_is_not_convergence():
    with pytest.warns(FitWarning, match="Not converged after 1 step"):
        fit = jaxem.fit(MODEL, X, restarts=4, max_iter=1)
    assert list(fit.restarts.status) == ["max_iter"] * 4
    assert not fit.restarts.converged.any()


def test_every_restart_is_kept_and_is_a_fit():
    fit = jaxem.fit(MODEL, X, restarts=4, tol=0, max_iter=2)
    assert list(fit.restarts.start) == ["kmeans++", "whitened", "rows", "random"]
    assert fit.restarts.params.components.covariances.shape == (4, 2, 3, 3)
    assert fit.log_likelihood == fit.restarts.log_likelihood.max()
    for one in fit.restarts:
        assert one.log_likelihood == pytest.approx(textbook.log_prob(one.params, X).sum())
        assert one.params.weights.dtype == np.float64


def test_a_seed_is_an_int_or_the_same_key():
    def traces(seed):
        return jaxem.fit(MODEL, X, restarts=4, tol=0, max_iter=2, seed=seed).restarts.trace

    np.testing.assert_array_equal(traces(3), traces(jax.random.key(3)))
    np.testing.assert_array_equal(traces(3), traces(jax.random.PRNGKey(3)))
    assert not np.array_equal(traces(3), traces(4))


def test_restarts_resume_from_their_parameters():
    def run(steps, init=None):
        return jaxem.fit(MODEL, X, restarts=4, algorithm=EM(), tol=0, max_iter=steps, init=init)

    resumed = run(2, run(1).restarts.params).restarts
    np.testing.assert_allclose(resumed.log_likelihood, run(3).restarts.log_likelihood, rtol=1e-12)


def test_finished_restarts_leave_the_batch(monkeypatch):
    def segment(self, state, *arguments):
        sizes.append(len(state.fresh))
        return whole(self, state, *arguments)

    plain, sizes, whole = jaxem.fit(MODEL, X, restarts=4), [], stepper.Stepper.segment
    monkeypatch.setattr(stepper.Stepper, "segment", segment)
    monkeypatch.setattr(stepper, "LOOP_SECONDS", 0)
    monkeypatch.setattr(stepper, "VISIT_BYTES_PER_SECOND", np.inf)
    monkeypatch.setattr(pool, "SHRINK_SECONDS", 0)
    fit = jaxem.fit(MODEL, X, restarts=4)
    assert sizes[-1] < sizes[0]
    for ours, theirs in zip(fit.restarts.trace, plain.restarts.trace, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-10)


def test_gradient_em_takes_any_optax_optimiser():
    best = jaxem.fit(MODEL, X, restarts=4, init="rows").restarts[0]
    adam = jaxem.GradientEM(optax.adam(0.05))
    fit = jaxem.fit(MODEL, X, restarts=1, init="rows", algorithm=adam)
    assert fit.converged
    assert fit.log_likelihood == pytest.approx(best.log_likelihood, abs=1e-3)


@pytest.mark.thorough
def test_large_data_give_the_same_fit_in_blocks_and_threads(monkeypatch):
    def run():
        return jaxem.fit(GaussianMixture(5), LARGE, restarts=3, algorithm=EM())

    monkeypatch.setattr(feed, "MIN_SHARED_SECONDS", np.inf)
    whole = run()
    monkeypatch.undo()
    monkeypatch.setattr(feed, "MAX_BLOCK_SECONDS", 2e-3)
    parts = run()
    assert parts.restarts.converged.all()
    np.testing.assert_allclose(parts.restarts.objective, whole.restarts.objective, atol=1e-3)
    exact = textbook.log_prob(parts.params, LARGE.astype(float)).sum()
    assert parts.log_likelihood == pytest.approx(exact, abs=1e-6)
    # Early steps are scored in float32, to about 1e-7 nats a row.
    assert np.diff(parts.trace).min() > -1e-6 * len(LARGE)


def test_folded_product_equals_the_plain_one_under_vmap_and_grad():
    rng = np.random.default_rng(0)
    shares, features = rng.random((2, 3, 4, 16)), rng.random((2, 5, 16))

    @jax.jit
    def everything(shares, features):
        def results(product):
            shared = jax.vmap(product, (0, None))
            slope = jax.grad(lambda s: (shared(s, features[0]) ** 2).sum())(shares[0])
            return jax.vmap(shared)(shares, features), shared(shares[0], features[0]), slope

        return results(products.weighted_sums), results(lambda s, f: s @ f.T)

    for ours, plain in zip(*everything(shares, features), strict=True):
        np.testing.assert_allclose(ours, plain, rtol=1e-3)


@pytest.mark.parametrize("x", [GAPPY, LARGE], ids=["gaps", "large"])
def test_every_product_names_its_precision(x, monkeypatch):
    class Lowered(Exception):
        pass

    def lower(*arguments, quick):
        raise Lowered(segment.jitted(quick, arguments).lower(*arguments).as_text())

    segment = programs.segment
    monkeypatch.setattr(programs, "segment", lower)
    monkeypatch.setattr(feed, "MIN_SHARED_SECONDS", np.inf)
    with pytest.raises(Lowered) as caught, jax.default_matmul_precision("bfloat16"):
        jaxem.fit(GaussianMixture(5), x, restarts=3, algorithm=jaxem.GradientEM())
    dots = re.findall(r"dot_general.*", str(caught.value))
    assert len(dots) > 4
    assert all("[HIGHEST, HIGHEST]" in dot for dot in dots)


def test_progress_shows_when_asked_and_not_in_a_pipe(capsys):
    jaxem.fit(MODEL, X, restarts=4)
    assert capsys.readouterr().err == ""
    jaxem.fit(MODEL, X, restarts=4, progress=True)
    assert "restart" in capsys.readouterr().err


@pytest.mark.parametrize("restarts", [4, 512])
def test_ctrl_c_ends_an_endless_fit(restarts):
    jaxem.fit(MODEL, X, restarts=restarts, max_iter=1, tol=0)
    threading.Timer(0.5, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        jaxem.fit(MODEL, X, restarts=restarts, max_iter=10**9, tol=0)
    assert jaxem.fit(MODEL, X, restarts=restarts).converged


def test_import_changes_no_setting_and_starts_no_back_end():
    script = """
import jax
from jax._src import xla_bridge
before = dict(jax.config.values)
from jaxem import *
assert all(jax.config.values[name] == value for name, value in before.items())
assert not xla_bridge.backends_are_initialized()
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_the_callers_strict_settings_neither_matter_nor_change():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert jaxem.fit(MODEL, X, restarts=4).posterior(X).dtype == np.float64
    assert not jax.config.jax_enable_x64
