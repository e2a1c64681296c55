"""The forward pass against a sum over all paths, and the scaled pass against its gradient."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import logsumexp, softmax

import jaxem
from jaxem import HMM, HMMParams, Mixture, MixtureParams
from jaxem.core.chunks import Rows, rows_last
from jaxem.core.numerics import safe_log
from jaxem.core.tilts import Hardest, Sampled, Tempered
from jaxem.families import Gaussian, GaussianParams, Poisson, Product, StudentT
from jaxem.families.poisson import PoissonParams
from jaxem.families.student import StudentTParams
from jaxem.models.hmm import forward, steps

pytestmark = pytest.mark.usefixtures("x64")

rng = np.random.default_rng(0)
INITIAL = np.array([0.3, 0.7, 0])
TRANSITIONS = np.array([[0.6, 0.4, 0], [0.1, 0.6, 0.3], [0.2, 0, 0.8]])
NORMAL = GaussianParams(np.array([[0.0, 0], [2, 1], [1, 3]]), np.tile(np.eye(2) + 0.3, (3, 1, 1)))
# Two turns by three pieces, for sequences that end at the end, inside a piece and at once.
LOGITS, LENGTHS = rng.normal(size=(2, 3, 3, 3)), np.array([6, 3, 1])


def every_path(sequence, power=1.0):
    """Each path of one sequence, and its log-joint."""
    logits = steps.in_time(LOGITS)[: LENGTHS[sequence], :, sequence]
    paths = np.array(list(itertools.product(range(3), repeat=len(logits))))
    chances = INITIAL[paths[:, 0]] * TRANSITIONS[paths[:, :-1], paths[:, 1:]].prod(axis=1)
    paths, chances = paths[chances > 0], chances[chances > 0]
    return paths, power * (np.log(chances) + logits[np.arange(len(logits)), paths].sum(axis=1))


@pytest.fixture(params=["in order", "by pieces"])
def summed(request, monkeypatch):
    monkeypatch.setattr(forward, "by_pieces", lambda *_: request.param == "by pieces")

    def summed(tilt, logits=LOGITS, lengths=LENGTHS):
        eta = forward.Eta(safe_log(INITIAL), safe_log(TRANSITIONS), None)
        values, slope = jax.vjp(lambda a: forward.log_likelihoods(eta, a, lengths, tilt), logits)
        return values, steps.in_time(slope(jnp.ones_like(values))[0])

    return lambda *arguments: jax.device_get(jax.jit(summed)(*arguments))


@pytest.mark.parametrize("power", [1.0, 0.3])
def test_gradient_is_the_smoothed_posterior(summed, power):
    values, shares = summed(None if power == 1 else Tempered(True, np.array(power)))
    for i, length in enumerate(LENGTHS):
        paths, joints = every_path(i, power)
        assert values[i] == pytest.approx(logsumexp(joints) / power, rel=1e-12)
        expected = np.tensordot(softmax(joints), np.eye(3)[paths], 1)
        np.testing.assert_allclose(shares[:length, :, i], expected, atol=1e-12)
        assert not shares[length:, :, i].any()


def test_gradient_of_the_maximum_is_the_likeliest_path(summed):
    values, shares = summed(Hardest(False))
    for i, length in enumerate(LENGTHS):
        paths, joints = every_path(i)
        assert values[i] == pytest.approx(joints.max(), rel=1e-12)
        np.testing.assert_array_equal(shares[:length, :, i], np.eye(3)[paths[joints.argmax()]])


@pytest.mark.usefixtures("summed")
def test_viterbi_finds_the_likeliest_path():
    eta = forward.Eta(safe_log(INITIAL), safe_log(TRANSITIONS), None)
    found = jax.jit(lambda: forward.likeliest_path(eta, LOGITS, LENGTHS))()
    for i, length in enumerate(LENGTHS):
        paths, joints = every_path(i)
        np.testing.assert_array_equal(found[:length, i], paths[joints.argmax()])


def test_sampled_paths_follow_the_joint_posterior(summed):
    n = 20_000
    tilt = Sampled(True, jax.random.key(0)).for_chunk(0, np.ones(n))
    drawn = summed(tilt, LOGITS[..., :1].repeat(n, -1), np.full(n, 6))[1].argmax(axis=1).T
    paths, joints = every_path(0)
    codes = 3 ** np.arange(6)
    found = np.bincount(drawn @ codes, minlength=3**6)[paths @ codes] / n
    assert found.sum() == pytest.approx(1)
    assert abs(found - softmax(joints)).max() < 0.01


def both_passes(model, params, x, grid, dtype):
    runs = dataclasses.replace(model.read(x).x, grids=np.tile(grid, (len(x), 1)))
    [(_, chunk)] = model.split(runs)
    rows = rows_last(Rows(chunk, 1.0 + np.arange(len(x))))

    @jax.jit
    def both(rows):
        eta = model.natural(params)
        zeros, low = (jax.tree.map(f, eta) for f in (jnp.zeros_like, lambda a: a.astype(dtype)))
        exact = model.replace(in_logs=True).statistics(eta, rows, zeros)
        return model.statistics(low, rows, zeros), exact

    return jax.device_get(both(rows))


@pytest.mark.parametrize(
    ("grid", "dtype", "gaps"),
    [((40, 1), "float64", 0.2), ((5, 8), "float64", 0), ((5, 8), "float32", 0)],
)
def test_scaled_pass_is_the_gradient(grid, dtype, gaps):
    x = [2 * rng.normal(size=(n, 2)) for n in (40, 23, 5, 1)]
    x = [np.where(rng.random(one.shape) < gaps, np.nan, one) for one in x]
    params = HMMParams(INITIAL, TRANSITIONS, NORMAL)
    fast, exact = both_passes(HMM(Gaussian(), 3), params, x, grid, dtype)
    for a, b in zip(jax.tree.leaves(fast), jax.tree.leaves(exact), strict=True):
        np.testing.assert_allclose(a, b, rtol=2000 * np.finfo(dtype).eps)


def test_scaled_pass_gives_up_where_the_data_need_a_forbidden_move():
    x = [np.repeat([[0.0, 0], [200, 0]], 10, axis=0)]
    normal = NORMAL._replace(means=np.array([[0.0, 0], [100, 0], [200, 0]]))
    fast, exact = both_passes(
        HMM(Gaussian(), 3), HMMParams(INITIAL, TRANSITIONS, normal), x, (5, 4), "float64"
    )
    assert np.isnan(fast[0])
    # One step must go to the middle state, and either of the two at the jump may.
    np.testing.assert_allclose(exact[1].components[1, 0], 1)
    assert exact[1].transitions[0, 2] == 0


def test_long_sequences_score_as_in_logarithms_even_through_a_forbidden_move():
    model, means = HMM(Gaussian(), 3), np.array([[0.0, 0], [100, 0], [200, 0]])
    noise = rng.normal(size=(300, 2))
    usual, jump = noise + 1, noise + np.repeat(means[::2], 150, axis=0)
    for x, normal in (usual, NORMAL), (jump, NORMAL._replace(means=means)):
        params = HMMParams(INITIAL, TRANSITIONS, normal)
        [(_, chunk)] = model.split(model.read([x, x[:270]]).x)
        assert chunk.seen.shape[2] > 1
        rows = rows_last(Rows(chunk, np.ones(2)))
        fast, exact = (scores(model.replace(scoring=s), params, rows) for s in (True, False))
        np.testing.assert_allclose(fast[0], exact[0], rtol=1e-12)
        np.testing.assert_allclose(fast[1], exact[1], atol=1e-10)


@jax.jit
def scores(model, params, rows):
    eta = model.natural(params)
    return model.log_partition(eta, rows), model.posterior(eta, rows)


def test_chain_without_memory_is_a_mixture():
    family = Product(a=(StudentT(), [0, 1]), b=(Poisson(), 2))
    components = {
        "a": StudentTParams(*NORMAL, np.array([3.0, 5, 9])),
        "b": PoissonParams(np.array([[1.0], [4], [9]])),
    }
    x = np.column_stack([rng.normal(size=(30, 2)), rng.poisson(4, 30)])
    x[3], x[5, 0], x[8, 2] = np.nan, np.nan, np.nan
    weights = np.array([0.2, 0.5, 0.3])
    params = HMMParams(weights, np.tile(weights, (3, 1)), components)
    expected = jaxem.log_likelihood(Mixture(family, 3), MixtureParams(weights, components), x)
    found = jaxem.log_likelihood(HMM(family, 3), params, [x[:19], x[19:]])
    assert float(found) == pytest.approx(float(expected), rel=1e-12)


def test_pure_layer_traces_and_differentiates_twice():
    model, x = HMM(Poisson(), 3), [rng.poisson(3, n).astype(float) for n in (9, 4)]

    def score(rate, x):
        rates = PoissonParams(rate * jnp.array([[1.0], [2], [3]]))
        return jaxem.log_likelihood(model, HMMParams(INITIAL, TRANSITIONS, rates), x)

    curvature = jax.jit(jax.grad(jax.grad(score)))(1.5, x)
    low, middle, high = (float(score(1.5 + h, x)) for h in (-1e-3, 0, 1e-3))
    assert float(curvature) == pytest.approx((low - 2 * middle + high) / 1e-6, rel=1e-5)


def test_uneven_sequences_take_few_shapes_and_little_padding():
    lengths = np.append(np.ceil(rng.lognormal(4, 1, 5000)).astype(int), 300_000)
    grids = steps.choose_grids(lengths, 4)
    assert (grids.prod(axis=1) >= lengths).all()
    assert len(np.unique(grids, axis=0)) <= 5
    assert grids.prod(axis=1).sum() < 2.5 * lengths.sum()
