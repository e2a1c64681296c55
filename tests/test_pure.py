"""The pure layer, under the caller's own transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import entr, softmax

import jaxem
from tests import textbook
from tests.cases.gaussian import GAPPY, X

pytestmark = pytest.mark.xdist_group("full")
MODEL = jaxem.GaussianMixture(2)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("form", ["full", "spherical"])
def test_elbo_is_the_textbooks_for_any_q(form):
    model = jaxem.GaussianMixture(2, form)
    params, other = (model.init(jax.random.key(seed), X[seed::2]) for seed in (0, 1))
    q = np.random.default_rng(0).dirichlet([0.5, 0.5], len(X))
    q[:10] = [1, 0]
    joint = textbook.log_joint(params, X, form)
    expected = (q * joint).sum() + entr(q).sum()
    assert float(jaxem.elbo(model, params, q, X)) == pytest.approx(expected, rel=1e-11)

    bound = jaxem.e_step(model, other, X, responsibilities=q)
    assert float(jaxem.elbo(model, params, bound, X)) == pytest.approx(expected, rel=1e-11)
    means = jaxem.m_step(model, other, bound).components.means
    np.testing.assert_allclose(means, q.T @ X / q.sum(axis=0)[:, None], atol=1e-10)

    q = softmax(textbook.log_joint(other, X, form), axis=1)
    bound = float(jaxem.elbo(model, params, jaxem.e_step(model, other, X), X))
    assert bound == pytest.approx((q * joint).sum() + entr(q).sum(), rel=1e-11)


def test_a_hand_written_loop_under_jit_and_vmap_equals_run():
    @jax.jit
    @jax.vmap
    def both(key, x):
        def step(params, _):
            q = jaxem.e_step(MODEL, params, x)
            return jaxem.m_step(MODEL, params, q), jaxem.elbo(MODEL, params, q, x)

        start = MODEL.init(key, x)
        run = jaxem.run(MODEL, start, x, algorithm=jaxem.EM(), tol=0, max_iter=4)
        return jax.lax.scan(step, start, length=5)[1], run

    tables = np.stack([X, 3 * X + 1000, GAPPY]).astype("float32")
    trace, run = both(jax.random.split(jax.random.key(0), 3), tables)
    assert trace.dtype == jnp.float32
    np.testing.assert_allclose(run.trace, trace, rtol=1e-5)
    for i, x in enumerate(tables):
        params = jax.tree.map(lambda leaf, i=i: np.asarray(leaf[i], float), run.params)
        expected = textbook.log_prob(params, x.astype(float)).sum()
        assert float(run.log_likelihood[i]) == pytest.approx(expected, rel=1e-5)


@pytest.mark.usefixtures("x64")
def test_gradients_of_likelihood_and_bound_agree_with_differences():
    params = jax.tree.map(np.asarray, MODEL.init(jax.random.key(0), X))
    rng = np.random.default_rng(0)
    change = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape), params)
    means, covariances = change.components
    change = change._replace(
        components=type(params.components)(means, covariances + covariances.mT)
    )

    def along(t):
        return jax.tree.map(lambda p, c: p + t * c, params, change)

    up, down = (textbook.log_prob(along(t), X).sum() for t in (1e-6, -1e-6))
    q = jaxem.e_step(MODEL, params, X)
    for function in (
        lambda t: jaxem.log_likelihood(MODEL, along(t), X),
        lambda t: jaxem.elbo(MODEL, along(t), q, X),
    ):
        slope = float(jax.jit(jax.grad(function))(0.0))
        assert slope == pytest.approx((up - down) / 2e-6, rel=1e-6)


@pytest.mark.usefixtures("x64")
def test_an_em_step_can_be_differentiated_by_the_data():
    params = MODEL.init(jax.random.key(0), X)

    def overall_mean(x):
        new = jaxem.m_step(MODEL, params, jaxem.e_step(MODEL, params, x))
        return (new.weights @ new.components.means).sum()

    np.testing.assert_allclose(jax.jit(jax.grad(overall_mean))(X), 1 / len(X), rtol=1e-8)
