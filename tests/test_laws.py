"""What must hold for every model. The cases are in tests/cases."""

import functools

import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import jaxem
from jaxem.core import constraints
from jaxem.core.numerics import tree_take
from jaxem.engine import plan
from tests.cases import all_cases

CASES = all_cases()
pytestmark = [
    pytest.mark.usefixtures("x64"),
    pytest.mark.filterwarnings("ignore::jaxem.FitWarning"),
]


@pytest.fixture(params=[pytest.param(n, marks=pytest.mark.xdist_group(n)) for n in CASES])
def name(request):
    if reason := CASES[request.param].exempt.get(request.node.originalname):
        pytest.skip(reason)
    return request.param


@functools.cache
def at_start(name):
    case = CASES[name]
    params = case.model.init(jax.random.key(0), case.x)
    return case.model, case.x, params, jaxem.e_step(case.model, params, case.x)


@functools.cache
def fitted(name):
    return jaxem.fit(CASES[name].model, CASES[name].x, restarts=4, algorithm=jaxem.EM())


def objective(model, params, x):
    prior = jax.jit(type(model).log_prior)(model, params)
    return float(jaxem.log_likelihood(model, params, x) + prior)


@jax.jit
def coordinates(model, params):
    return constraints.unconstrain(model.constraints(params), params)


@jax.jit
def moved(model, params, free):
    return constraints.constrain(model.constraints(params), free)


def test_bound_is_tight_after_e_step(name):
    model, x, params, q = at_start(name)
    bound = float(jaxem.elbo(model, params, q, x))
    assert bound == pytest.approx(objective(model, params, x), rel=1e-10)


def test_bound_is_below_objective_elsewhere(name):
    model, x, params, q = at_start(name)
    rng = np.random.default_rng(1)
    for scale in (0.03, 0.3, 1.0):
        free = jax.tree.map(
            lambda u, scale=scale: np.asarray(u) + scale * rng.normal(size=u.shape),
            coordinates(model, params),
        )
        other = moved(model, params, free)
        exact = objective(model, other, x)
        assert jaxem.elbo(model, other, q, x) <= exact + 1e-10 * abs(exact)


def test_gradient_of_bound_is_zero_after_m_step(name):
    model, x, params, q = at_start(name)

    @jax.jit
    def slope(params):
        grad = jax.grad(lambda free: jaxem.elbo(model, moved(model, params, free), q, x))
        return abs(ravel_pytree(grad(coordinates(model, params)))[0]).max()

    assert slope(jaxem.m_step(model, params, q)) < 1e-7 * CASES[name].n


def test_statistics_add_over_chunks(name):
    model, x, params, q = at_start(name)
    half = CASES[name].n // 2
    a, b = (jaxem.e_step(model, params, x[part]) for part in (slice(half), slice(half, None)))
    assert float(a.value + b.value) == pytest.approx(float(q.value), rel=1e-11)
    for u, v, total in zip(*(jax.tree.leaves(part.stats) for part in (a, b, q)), strict=True):
        np.testing.assert_allclose(u + v, total, rtol=1e-9, atol=1e-9)


def test_objective_never_falls(name):
    for fit in fitted(name).restarts:
        assert fit.converged
        assert len(fit.trace) == fit.n_iter + 1
        assert np.diff(fit.trace).min(initial=0) >= -1e-11 * abs(fit.objective)


def test_scores_belong_to_the_returned_parameters(name):
    case, fit = CASES[name], fitted(name)
    assert float(jaxem.log_likelihood(case.model, fit.params, case.x)) == pytest.approx(
        fit.log_likelihood, rel=1e-9
    )
    assert objective(case.model, fit.params, case.x) == pytest.approx(fit.objective, rel=1e-9)
    assert fit.trace[-1] == fit.objective


def test_restart_is_the_same_whatever_the_batch(name, monkeypatch):
    case, together = CASES[name], fitted(name).restarts
    monkeypatch.setattr(plan, "MAX_LANES", 1)
    alone = jaxem.fit(case.model, case.x, restarts=3, algorithm=jaxem.EM()).restarts
    np.testing.assert_array_equal(alone.n_iter, together.n_iter[:3])
    first = tree_take(together.params, slice(3))
    for a, b in zip(jax.tree.leaves(alone.params), jax.tree.leaves(first), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=pytest.mark.xdist_group(n)) for n, c in CASES.items() if c.gradient_em],
)
def test_gradient_em_reaches_the_closed_forms_optimum(name):
    case = CASES[name]
    fit = jaxem.fit(case.model, case.x, restarts=4, algorithm=jaxem.GradientEM()).restarts[0]
    assert fit.converged
    assert fit.objective == pytest.approx(fitted(name).restarts[0].objective, abs=1e-3)
    assert np.diff(fit.trace).min(initial=0) >= -1e-11 * abs(fit.objective)
