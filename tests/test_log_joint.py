"""Models that are given as a log-joint alone."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from jax.scipy import stats
from scipy import optimize
from scipy import stats as scipy_stats
from scipy.special import entr, logsumexp, softmax

import jaxem
from jaxem import LogJoint
from jaxem.constraints import Positive, Real, Simplex, UnitInterval
from jaxem.engine import plan
from jaxem.models.joint import maths
from jaxem.models.joint.density import call
from jaxem.models.joint.rows import layout, read_rows

pytestmark = pytest.mark.xdist_group("log-joint-alone")

rng = np.random.default_rng(0)
Z = (np.arange(300) % 3 == 0).astype(int)
X = rng.normal(4 * Z, 1 - Z / 2)
SETS = {"w": Simplex(2), "mean": Real(2), "sd": Positive(2)}
START = {"w": np.array([0.5, 0.5]), "mean": np.array([1.0, 2.0]), "sd": np.array([1.0, 1.5])}


def normals(p, x, z):
    return jnp.log(p["w"][z]) + stats.norm.logpdf(x, p["mean"][z], p["sd"][z])


NORMALS = LogJoint(normals, 2, SETS)


def table(p, x=X):
    return np.log(p["w"]) + scipy_stats.norm.logpdf(x[:, None], p["mean"], p["sd"])


def m_step(q, x=X, mean=None):
    n = q.sum(axis=0)
    mean = x @ q / n if mean is None else mean(x @ q / n)
    return {
        "w": n / n.sum(),
        "mean": mean,
        "sd": np.sqrt(((x[:, None] - mean) ** 2 * q).sum(0) / n),
    }


@functools.cache
def maximum():
    p = START
    for _ in range(300):
        p = m_step(softmax(table(p), axis=1))
    return logsumexp(table(p), axis=1).sum()


def fit_normals(x=X, **options):
    return jaxem.fit(NORMALS, x, **{"restarts": 8} | options)


def assert_close(params, expected, **tolerances):
    for name, value in expected.items():
        np.testing.assert_allclose(params[name], value, **tolerances)


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1, 1e6), (1e6, 0), (1e-6, 0), (1e-3, -1e6)])
@pytest.mark.thorough
def test_every_start_reaches_the_maximum_at_any_scale(scale, shift):
    fits = fit_normals(X * scale + shift).restarts
    assert fits.converged.all()
    expected = maximum() - len(X) * math.log(scale)
    np.testing.assert_allclose(fits.log_likelihood, expected, rtol=0, atol=2e-5)
    assert min(np.diff(trace).min() for trace in fits.trace) > -1e-9
    assert np.median(fits.n_passes) < 20


@pytest.mark.thorough
def test_results_belong_to_the_parameters():
    fit = fit_normals()
    np.testing.assert_allclose(fit.log_prob(X), logsumexp(table(fit.params), axis=1), rtol=1e-12)
    np.testing.assert_allclose(fit.posterior(X), softmax(table(fit.params), axis=1), atol=1e-12)
    assert fit.n_params == 5
    assert "LogJoint(normals, 2)" in str(fit)
    with pytest.raises(ValueError, match=r"A row of x is array\[2\], but .* like scalar"):
        fit.predict(X.reshape(-1, 2))


def test_a_weight_is_so_many_rows():
    weights = rng.integers(0, 3, len(X))
    weighted, repeated = fit_normals(weights=weights), fit_normals(X.repeat(weights))
    assert weighted.log_likelihood == pytest.approx(repeated.log_likelihood, abs=2e-5)


@pytest.mark.thorough
def test_labels_and_fixed_values_are_honoured():
    labels = np.where(np.arange(len(X)) < 30, 1 - Z, -1)
    fit = fit_normals(labels=labels, fixed={"mean": {0: 3.5}}, restarts=2)
    q = np.where(labels[:, None] < 0, softmax(table(fit.params), axis=1), np.eye(2)[labels])
    assert fit.params["mean"][0] == 3.5
    assert fit.n_params == 4
    assert_close(fit.params, m_step(q, mean=lambda free: [3.5, free[1]]), atol=1e-4)


def test_newton_steps_from_a_far_start_never_go_down():
    far = {"w": [0.5, 0.5], "mean": [-30, 40], "sd": [[100, 100], [3, 3]] * 4}
    fits = jaxem.fit(NORMALS, X, init=far).restarts
    assert fits.converged.all()
    assert min(np.diff(trace).min() for trace in fits.trace) > -1e-9


def test_a_collapsed_class_never_wins():
    x = np.r_[X[:-12], np.full(12, 2.0)]
    spike = START | {"mean": [[0, 4]] * 7 + [[1, 2]], "sd": [[1, 0.5]] * 7 + [[2, 1e-3]]}
    fit = jaxem.fit(NORMALS, x, init=spike)
    assert fit.restarts[7].log_likelihood > fit.log_likelihood + 100
    assert fit.restarts.collapsed.tolist() == [[False, False]] * 7 + [[False, True]]


def test_a_file_that_is_streamed_takes_the_same_steps(tmp_path, monkeypatch):
    np.save(tmp_path / "x.npy", X)
    held = fit_normals()
    monkeypatch.setattr(plan, "CACHED_FILE_BYTES", 0)
    streamed = fit_normals(np.load(tmp_path / "x.npy", mmap_mode="r"))
    np.testing.assert_allclose(streamed.restarts.trace[0][:4], held.restarts.trace[0][:4])
    assert streamed.log_likelihood == pytest.approx(maximum(), abs=2e-5)


def test_too_many_parameters_for_a_hessian(monkeypatch):
    monkeypatch.setattr(maths, "MAX_CURVED", 0)
    model = LogJoint(lambda p, x, z: normals(p, x, z), 2, SETS)
    fit = jaxem.fit(model, X * 1e3, init=START | {"mean": [1e3, 2e3], "sd": [1e3, 1e3]})
    assert fit.log_likelihood == pytest.approx(maximum() - len(X) * math.log(1e3), abs=2e-5)


@pytest.mark.usefixtures("x64")
def test_the_pure_bound_is_exact_and_its_m_step_is_whole():
    q, bound = softmax(table(START), axis=1), jaxem.e_step(NORMALS, START, X)
    best = m_step(q)
    assert_close(jaxem.m_step(NORMALS, START, bound), best, rtol=1e-7)
    expected = (q * table(best)).sum() + entr(q).sum()
    assert float(jaxem.elbo(NORMALS, best, bound, X)) == pytest.approx(expected, rel=1e-12)


CELLS, ANIMALS = np.arange(4), [125, 18, 20, 34]


def linkage(p, cell, z):
    """The first cell, of probability 1/2 + t/4, is split in two. The other cells have z = 0."""
    t = p["t"]
    return jnp.log(jnp.array([[t, 1 - t, 1 - t, t], [2, 0 * t, 0 * t, 0 * t]])[z, cell] / 4)


LINKAGE = LogJoint(linkage, 2, {"t": UnitInterval()})


def test_genetic_linkage():
    fit = jaxem.fit(LINKAGE, CELLS, weights=ANIMALS, restarts=2)
    assert fit.params["t"] == pytest.approx(0.6268215, abs=1e-7)


@pytest.mark.parametrize(
    "algorithm",
    [jaxem.GradientEM(optax.adam(0.1)), jaxem.StochasticEM(5, inner=jaxem.GradientEM())],
)
def test_genetic_linkage_by_other_algorithms(algorithm):
    fit = jaxem.fit(LINKAGE, CELLS, weights=ANIMALS, init={"t": 0.2}, algorithm=algorithm)
    assert fit.converged
    assert fit.params["t"] == pytest.approx(0.6268215, abs=1e-4)


@pytest.mark.usefixtures("x64")
def test_the_bounds_curvature_is_the_complete_information():
    q = jaxem.e_step(LINKAGE, {"t": 0.626821497870982}, CELLS, weights=ANIMALS)
    bend = jax.jit(jax.hessian(lambda t: jaxem.elbo(LINKAGE, {"t": t}, q)))(q.params["t"])
    assert -bend == pytest.approx(435.317853798966, rel=1e-10)


@pytest.mark.thorough
def test_regressions_of_large_counts_from_a_partial_init():
    def regressions(p, row, z):
        mean = jnp.exp(p["line"]["level"][z] + p["line"]["slope"][z] * row["x"])
        return jnp.log(p["w"][z]) + stats.poisson.logpmf(row["y"], mean)

    def loss(v):
        means = np.exp(v[:2] + v[2:4] * x[:, None])
        logits = scipy_stats.poisson.logpmf(y[:, None], means) + np.log([v[4], 1 - v[4]])
        return -logsumexp(logits, axis=1).sum()

    x = rng.uniform(-1, 1, 300)
    y = rng.poisson(1e4 * np.exp(x * (Z - 0.5) / 5)).astype(np.int32)
    sets = {"w": Simplex(2), "line": {"level": Real(2), "slope": Real(2)}}
    model = LogJoint(regressions, 2, sets, init=lambda key, x: {"w": [0.5, 0.5]})
    fit = jaxem.fit(model, {"x": pd.Series(x), "y": y}, restarts=4)
    truth = [math.log(1e4), math.log(1e4), -0.1, 0.1, 2 / 3]
    best = optimize.minimize(loss, truth, method="Nelder-Mead", tol=1e-8)
    assert fit.log_likelihood == pytest.approx(-best.fun, abs=1e-4)


@pytest.mark.usefixtures("x64")
def test_linear_algebra_is_the_same_without_lapack_which_would_deadlock():
    def algebra(a):
        density = stats.multivariate_normal.logpdf(a[0], a[1], a @ a.T)
        return density + jnp.linalg.slogdet(a)[1] + jnp.linalg.solve(a, a[2] ** 2).sum()

    a = rng.normal(size=(4, 4))
    plain = jax.jit(jax.value_and_grad(lambda a: call("function", algebra, a=a))).lower(a)
    assert "lapack" not in plain.as_text()
    expected = jax.jit(jax.value_and_grad(algebra))(a)
    for ours, theirs in zip(plain.compile()(a), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-9)


@pytest.mark.parametrize(
    ("x", "row"),
    [
        ([1, 2, 3], "scalar"),
        ([[1, 2], [3, None]], "array[2]"),
        (pd.DataFrame({"a": [1, 2], "b": [0.5, None]}), "array[2]"),
        ((np.zeros((5, 2, 3)), {"y": [0] * 5}), "(array[2, 3], {'y': scalar})"),
    ],
)
def test_rows_are_any_pytree(x, row):
    assert layout(read_rows(x).x) == row


def with_function(fn, k=2, **options):
    return LogJoint(fn, k, SETS, **options)


def hand_written(m_step):
    return with_function(normals, statistics=lambda p, x, z: 1.0, m_step=m_step)


@pytest.mark.parametrize(
    ("make", "x", "message"),
    [
        (lambda: with_function(lambda p, x, z: p["w"]), X, r"one float.* returned float64\[2\]"),
        (lambda: with_function(lambda p, x, z: None), X, "one float.*NoneType"),
        (lambda: with_function(lambda p, x: x), X, r"TypeError.* called as \(params, row, z\)"),
        (lambda: with_function(lambda p, x, z: p["mu"]), X, r"KeyError: 'mu'.*'mean': array\[2\]"),
        (lambda: with_function(lambda p, x, z: x if z else -x), X, "use jnp.where in place of"),
        (lambda: with_function(normals, 3), X, "past the end of an array at row 0 with z = 2"),
        (lambda: with_function(normals, prior=lambda p: p["sd"]), X, "prior must return one float"),
        (lambda: with_function(normals, init=lambda key, x: {"sd": [1, -1]}), X, "sd must be pos"),
        (lambda: with_function(normals, init=START), X, "init must be a function"),
        (lambda: with_function(normals, m_step=m_step), X, "give both or neither"),
        (lambda: hand_written(lambda n, p: {"w": n}), X, "m_step must return a dict of mean, sd"),
        (lambda: hand_written(lambda n, p: p | {"w": n[0]}), X, r"w with the shape \(\)"),
        (lambda: LogJoint(normals, 2, START), X, "params must be a dict of constraints"),
        (lambda: NORMALS, (X, X[1:]), r"x\[0\] has 300, x\[1\] has 299"),
        (lambda: NORMALS, {"x": X, "n": 10}, r"x\['n'\] is the single value 10"),
        (lambda: NORMALS, {"x": ["1", "a"]}, r"In x\['x'\]: x has '1' at row 0"),
        (lambda: NORMALS, np.r_[X[:7], np.nan, X[8:]], "log-joint is nan with z = 0 at row 7.*NaN"),
    ],
)
def test_mistakes_are_put_in_terms_of_the_function(make, x, message):
    with pytest.raises(ValueError, match=message):
        jaxem.fit(make(), x, restarts=8)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda p, x, z: jnp.where(x > 0, 0.0, -jnp.inf), "-inf for every z at row 1"),
        (lambda p, x, z: jnp.where(x > 9, jnp.sqrt(p["a"] * x), 0), "no finite slope by a"),
    ],
)
def test_a_start_that_is_not_finite_is_explained(fn, message):
    model = LogJoint(fn, 1, {"a": Positive()})
    with pytest.raises(ValueError, match=message):
        jaxem.fit(model, [1.0, -1.0], init={"a": 1.0}, algorithm=jaxem.GradientEM())
