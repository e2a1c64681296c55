"""The GPU's way of adding rows is as accurate as a sum of floats, and free of their order."""

import jax
import numpy as np
import pytest

from jaxem.core import scatter

pytestmark = pytest.mark.usefixtures("x64")

add = jax.jit(scatter._in_integers)
RNG = np.random.default_rng(0)
INDEX = (9 * RNG.random((500, 4)) ** 3).astype(np.int32)
# Columns differ by thirty orders of magnitude, and the last row of the table gets nothing.
ROWS = RNG.lognormal(0, 3, (500, 4, 3)) * [1e-15, -1, 1e15]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_sums_are_accurate_and_the_same_in_any_order(dtype):
    table, rows = np.zeros((10, 3), dtype), ROWS.astype(dtype)
    exact = np.zeros(table.shape, np.longdouble)
    np.add.at(exact, INDEX, rows)
    sums = add(table, INDEX, rows)
    np.testing.assert_allclose(sums, exact.astype(float), rtol=max(1e-14, 4 * np.finfo(dtype).eps))
    np.testing.assert_array_equal(sums, add(table, INDEX[::-1], rows[::-1]))
    floats = [jax.jit(scatter.add_rows)(table, INDEX[::way], rows[::way]) for way in (1, -1)]
    assert (floats[0] != floats[1]).any()


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_value_that_is_not_finite_spoils_its_own_entry_alone(bad):
    rows = ROWS.copy()
    rows[7, 0, 1] = bad
    spoilt = ~np.isfinite(add(np.ones((10, 3)), INDEX, rows))
    assert np.argwhere(spoilt).tolist() == [[INDEX[7, 0], 1]]


def test_the_gradient_is_that_of_a_sum():
    weights = np.arange(30.0).reshape(10, 3)
    gradient = jax.grad(lambda rows: (add(0 * weights, INDEX, rows) * weights).sum())(ROWS)
    np.testing.assert_array_equal(gradient, weights[INDEX])
