"""The laws in `jaxem.testing`, and two of the engine's, for every model in tests/cases."""

import functools

import jax
import numpy as np
import pytest

import jaxem
from jaxem.algorithms import plain_algorithm
from jaxem.core.numerics import tree_take
from jaxem.engine import plan
from jaxem.testing import LAWS, check_model
from tests.cases import all_cases

CASES = all_cases()
SLOW_TO_COMPILE = {"student-gaps", "tied-prior", "spherical-prior", "diag-gaps"}
pytestmark = [
    pytest.mark.usefixtures("x64"),
    pytest.mark.filterwarnings("ignore::jaxem.FitWarning"),
]


def marks(name):
    return [pytest.mark.xdist_group(name)] + [pytest.mark.thorough] * (name in SLOW_TO_COMPILE)


def cases(test, wanted=lambda case: True):
    names = [name for name, case in CASES.items() if wanted(case) and test not in case.exempt]
    return pytest.mark.parametrize("name", [pytest.param(n, marks=marks(n)) for n in names])


def restarts(name, count, algorithm=None):
    model, x = CASES[name].model, CASES[name].x
    algorithm = algorithm or plain_algorithm(model)
    return jaxem.fit(model, x, restarts=count, algorithm=algorithm).restarts


@functools.cache
def fitted(name):
    return restarts(name, 4)


@cases("test_laws_hold")
def test_laws_hold(name):
    case = CASES[name]
    exempt = {law for law in LAWS if f"test_{law}" in case.exempt}
    report = check_model(case.model, case.x, skip=exempt)
    assert report.skipped.keys() == exempt
    for fit in fitted(name):
        assert fit.converged
        assert len(fit.trace) == fit.n_iter + 1
        assert fit.trace[-1] == fit.objective


@cases("test_restart_is_the_same_whatever_the_batch")
@pytest.mark.thorough
def test_restart_is_the_same_whatever_the_batch(name, monkeypatch):
    together = fitted(name)
    monkeypatch.setattr(plan, "MAX_LANES", 1)
    alone = restarts(name, 3)
    np.testing.assert_array_equal(alone.n_iter, together.n_iter[:3])
    first = tree_take(together.params, slice(3))
    for a, b in zip(jax.tree.leaves(alone.params), jax.tree.leaves(first), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-7, atol=1e-9)


@cases("test_gradient_em_reaches_the_closed_forms_optimum", lambda case: case.gradient_em)
@pytest.mark.thorough
def test_gradient_em_reaches_the_closed_forms_optimum(name):
    fit = restarts(name, 4, jaxem.GradientEM())[0]
    assert fit.converged
    assert fit.objective == pytest.approx(fitted(name)[0].objective, abs=1e-3)
    assert np.diff(fit.trace).min(initial=0) >= -1e-11 * abs(fit.objective)
