"""Equivariance and monotonicity, on drawn inputs."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxem
from jaxem import GaussianMixture
from tests.cases.gaussian import GAPPY, X
from tests.textbook import FORMS

pytestmark = pytest.mark.filterwarnings("ignore::jaxem.FitWarning")
quick = settings(max_examples=20, derandomize=True, deadline=None, database=None)
by_form = pytest.mark.parametrize(
    "form", [pytest.param(form, marks=pytest.mark.xdist_group(form)) for form in FORMS]
)


def three(values):
    return st.tuples(values, values, values).map(np.array)


def steps(form, x, **options):
    model = GaussianMixture(2, form)
    return jaxem.fit(model, x, restarts=4, algorithm=jaxem.EM(), tol=0, max_iter=6, **options)


@by_form
@quick
@given(power=three(st.floats(-290, 290)), shift=three(st.floats(-1e6, 1e6)), gaps=st.booleans())
def test_units_change_every_restart_by_those_units_alone(form, power, shift, gaps):
    x = GAPPY if gaps and form in ("full", "diag") else X
    scale = 10 ** (np.full(3, power[0]) if form == "spherical" else power)
    plain, moved = steps(form, x).restarts, steps(form, (x + shift) * scale).restarts
    jacobian = (~np.isnan(x) * np.log(scale)).sum()
    np.testing.assert_allclose(moved.log_likelihood + jacobian, plain.log_likelihood, atol=1e-5)
    means = moved.params.components.means / scale - shift
    np.testing.assert_allclose(means, plain.params.components.means, atol=1e-6)
    posterior = moved[0].posterior((x + shift) * scale)
    np.testing.assert_allclose(posterior, plain[0].posterior(x), atol=1e-6)


@by_form
@quick
@given(seed=st.integers(0, 2**32))
def test_order_of_rows_and_splitting_of_weights_do_not_matter(form, seed):
    rng = np.random.default_rng(seed)
    weights = rng.integers(0, 3, len(X))
    init = {"means": X[rng.choice(len(X), 2, replace=False)]}
    repeated = steps(form, rng.permutation(X.repeat(weights, axis=0)), init=init)
    weighted = steps(form, X, weights=weights, init=init)
    np.testing.assert_allclose(weighted.restarts.trace[0], repeated.restarts.trace[0], rtol=1e-10)


@by_form
@quick
@given(seed=st.integers(0, 2**32), n=st.integers(4, 60), digits=st.integers(-1, 2))
def test_the_objective_never_falls_even_while_collapsing(form, seed, n, digits):
    rng = np.random.default_rng(seed)
    x = np.round(5 * rng.standard_t(2, (n, 3)), digits) + 10 * np.eye(n, 3)
    weights = rng.exponential(size=n)
    for fit in jaxem.fit(GaussianMixture(2, form), x, weights=weights, restarts=4).restarts:
        assert fit.status == "converged"
        assert np.diff(fit.trace).min(initial=0) > -1e-5
