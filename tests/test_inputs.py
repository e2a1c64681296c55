"""Every container gives the float64 answer, and bad input an error that names its place."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse

import jaxem
from jaxem import GaussianMixture
from jaxem.core.data import Dataset
from jaxem.core.units import describe_columns
from jaxem.priors import Dirichlet, NormalInverseWishart
from tests import hard_inputs as hard

pytestmark = pytest.mark.xdist_group("hard")

X = np.round(hard.three_blobs().x * 8)
FRAME = pd.DataFrame(X, columns=["a", "b"])
MODEL = GaussianMixture(3)

CONTAINERS = {
    "int8": lambda x: x.astype("int8"),
    "int64": lambda x: x.astype("int64"),
    "float16": lambda x: x.astype("float16"),
    "bfloat16": lambda x: jnp.asarray(x.astype(jnp.bfloat16)),
    "big-endian": lambda x: x.astype(">f8"),
    "objects": lambda x: x.astype(object),
    "list": lambda x: x.tolist(),
    "strided": lambda x: np.repeat(x, 2, axis=1)[:, ::2],
    "fortran": np.asfortranarray,
    "pandas": pd.DataFrame,
    "nullable": lambda x: pd.DataFrame(x).astype("Int64"),
    "polars": pl.DataFrame,
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_containers_give_the_float64_answer(container):
    x = CONTAINERS[container](X)
    fit, plain = jaxem.fit(MODEL, x), jaxem.fit(MODEL, X)
    assert fit.log_likelihood == pytest.approx(plain.log_likelihood, rel=1e-12)
    np.testing.assert_allclose(fit.log_prob(x), plain.log_prob(X), rtol=1e-9)


@pytest.mark.parametrize("form", ["full", "diag"])
def test_one_component_gives_the_sample_moments_of_coded_columns(form):
    rng = np.random.default_rng(0)
    bits = rng.random((500, 2)) < [0.5, 0.004]
    for x in (bits, bits + rng.integers(1, 5, (500, 2)) * [1, 0]):
        means, covariances = jaxem.fit(GaussianMixture(1, form), x).params.components
        expected = np.cov(x.T, bias=True)
        np.testing.assert_allclose(means[0], x.mean(axis=0), rtol=1e-10)
        np.testing.assert_allclose(covariances[0], expected if form == "full" else x.var(0), 1e-9)


def test_missing_cells_of_frames_and_masked_arrays():
    gappy = np.where(X == 3, np.nan, X)
    plain = jaxem.fit(MODEL, gappy).log_likelihood
    for x in (
        pd.DataFrame(gappy).astype("Int64"),
        pl.DataFrame(gappy).fill_nan(None),
        np.ma.masked_equal(X, 3),
    ):
        assert jaxem.fit(MODEL, x).log_likelihood == pytest.approx(plain, rel=1e-12)


def test_scoring_checks_names_and_width():
    fit = jaxem.fit(MODEL, FRAME)
    np.testing.assert_array_equal(fit.predict(pl.DataFrame(X, ["a", "b"])), fit.predict(X))
    with pytest.raises(ValueError, match=r"\['b', 'a'\], but the model was fitted to \['a', 'b'\]"):
        fit.predict(FRAME[["b", "a"]])
    with pytest.raises(ValueError, match="1 columns, but the model has 2"):
        fit.predict(X[0])
    with pytest.raises(ValueError, match="infinite value at row 0, column 1"):
        fit.log_prob([[0, np.inf]])


def test_posteriors_sum_to_one_however_far_the_query():
    far = [[10.0**power * sign, 1.0] for power in (3, 9, 30, 150, 300) for sign in (1, -1)]
    np.testing.assert_allclose(jaxem.fit(MODEL, X).posterior(far).sum(axis=1), 1, rtol=1e-12)


@pytest.fixture
def no_compile():
    compiles = []

    def listen(event, *_, **__):
        compiles.extend([event] * event.endswith("jaxpr_to_mlir_module_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield
    jax.monitoring.unregister_event_duration_listener(listen)
    assert not compiles


@pytest.mark.usefixtures("no_compile")
@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (FRAME.assign(b=np.r_[1, -np.inf, X[2:, 1]]), {}, "infinite value at row 1, column 'b'"),
        (FRAME.assign(name="Adelie"), {}, "'Adelie' at row 0, column 'name'"),
        (FRAME.assign(day=pd.Timestamp(0)), {}, "at row 0, column 'day'"),
        ([[1, 2], [3, "x"]], {}, "'x' at row 1, column 1"),
        (X * 1j, {}, "not a real number"),
        ([[1, 2], [3]], {}, "rows of different lengths"),
        (X[None], {}, r"shape \(1, 600, 2\)"),
        (X[:0], {}, "no rows"),
        (X[:, :0], {}, "no columns"),
        (X[:2], {}, "2 distinct rows for 3 components"),
        (X * [1, np.nan], {}, "no value at all in column 1"),
        (sparse.csr_array(X), {}, "sparse"),
        (np.eye(4, 50_000), {}, 'GB of memory.*covariance="diag"'),
        (X, {"weights": np.r_[1, -2, np.ones(598)]}, "weights has -2 at row 1"),
        (X, {"weights": np.full(600, np.nan)}, "weights has nan at row 0"),
        (X, {"weights": np.zeros(600)}, "all zero"),
        (X, {"weights": np.ones(5)}, r"weights has shape \(5,\)"),
        (X, {"labels": np.full(600, 3)}, "labels has 3 at row 0"),
        (X, {"init": "best"}, "init must be one of 'kmeans"),
        (X, {"init": {"mean": X[:3]}}, "'mean' is not a parameter"),
        (X, {"init": {"means": X[:4]}}, r"shape \(4, 2\)"),
        (X, {"fixed": {"weights": [0.5, 0.6, 0.1]}}, "sum to 1"),
        (X, {"fixed": {"covariances": {0: [[1, 2], [2, 1]]}}}, "positive definite"),
        (X, {"restarts": 0}, "restarts must be"),
        (X, {"restarts": 10**12}, "GB of memory"),
        (X, {"tol": -1}, "tol must be"),
        (X, {"max_iter": 2.5}, "max_iter must be"),
        (X, {"dtype": "float16"}, "dtype must be"),
        (X, {"algorithm": "em"}, "algorithm must be"),
        (X, {"seed": "a"}, "seed must be"),
        (X, {"devices": "fast"}, "devices must be"),
        (X, {"progress": "no"}, "progress must be"),
    ],
)
def test_bad_input_is_named_before_any_compile(x, options, message):
    with pytest.raises(ValueError, match=message):
        jaxem.fit(MODEL, x, **options)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: GaussianMixture(0), "k must be"),
        (lambda: GaussianMixture(2, "diagonal"), "covariance must be one of"),
        (lambda: GaussianMixture(2, prior=Dirichlet(0.5)), "at least 1"),
        (lambda: GaussianMixture(2, prior=Dirichlet([1, 2, 3])), r"shape \(3,\)"),
        (lambda: jaxem.fit(GaussianMixture(2, prior=NormalInverseWishart(dof=0.5)), X), "dof"),
        (lambda: jaxem.fit(X, MODEL), "model comes first"),
    ],
)
def test_bad_settings_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize("weights", [None, np.array([3.0, 1, 1, 2, 1, 1])])
def test_columns_are_described_by_their_observed_cells(weights):
    x = np.array([[0, 7, 1.5], [0, 7, np.nan], [2, 7, 0.5], [2, 7, 9], [6, 7, 4], [0, 7, np.nan]])
    data = Dataset(x, weights=weights)
    centre, spread, _, step = describe_columns(data, data.sample(6))
    assert (centre.tolist(), spread.tolist()) == ([0, 7, 1.5], [2, 0, 2.5])
    assert step.tolist() == [2, 0, 0]
