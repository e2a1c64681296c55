"""The checks see each fault that they are meant to rule out."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxem.core.numerics import FAST_PRODUCTS, FAST_PRODUCTS_EPS
from tests.h100 import emulation, hlo, target

pytestmark = pytest.mark.xdist_group("checks")

A, B = np.random.default_rng(0).random((2, 8, 256, 256), np.float32)


def compiled(function):
    return hlo.Module(jax.jit(function).lower(*target.on_card((A, B))).compile().as_text())


@pytest.mark.parametrize("precision", [None, "high"])
def test_default_precision_is_seen(precision):
    assert compiled(lambda a, b: jnp.matmul(a, b, precision=precision)).tf32_products


def test_a_product_for_each_restart_is_seen():
    assert compiled(jnp.matmul).widths(A.size) == [(256, 256)]
    assert sorted(*compiled(lambda a, b: a @ b[0]).widths(A.size)) == [256, 8 * 256]


def test_a_racing_scatter_is_seen():
    assert compiled(lambda a, b: a.at[b[:, 0, 0].astype(int)].add(b)).racing_scatters


def test_waits_are_counted():
    def three_branches(a):
        return jax.lax.fori_loop(0, 3, lambda _, a: jax.lax.cond(a.sum() > 0, *branches, a), a)

    branches = jnp.sort, lambda a: a @ a
    module = compiled(lambda a, b: jax.lax.while_loop(lambda a: a.max() < 9, three_branches, a + b))
    assert module.waits() == 4


@pytest.mark.parametrize(
    ("precision", "least", "most"),
    [("highest", 0, 2**-24), (FAST_PRODUCTS, 2**-20, FAST_PRODUCTS_EPS), (None, 2**-14, 2**-11)],
)
def test_the_emulated_rounding_is_as_planned_for(precision, least, most):
    a, b = A[0, :, :1], B[0, :1]
    with emulation.card():
        _, pull_back = jax.vjp(lambda w: jnp.matmul(w, b.T, precision=precision), B[1])
        products = jax.jit(lambda: jnp.matmul(a, b, precision=precision))(), pull_back(a)[0]
    for product in products:
        assert least < np.std(np.asarray(product) / (a.astype(float) * b)) < most
