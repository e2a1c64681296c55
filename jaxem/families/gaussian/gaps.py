"""Missing cells under correlation: the Gaussian integral over them, for every row at once.

With the missing cells u of a row set to zero in z, log p(z + u) = z'Qz + b'u - u'Au / 2. The
integral over u needs only a system as large as the number of missing cells, and its gradient by
Q is the expected statistics, conditional covariances included.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxem.core.chunks import round_up

# Every group of rows costs a compile, which a table this small would not earn back.
MIN_ROWS_TO_GROUP = 2048
# Systems up to this size are solved by straight-line code.
MAX_UNROLLED = 4


class Gappy(NamedTuple):
    """Rows with missing cells."""

    values: Float[Array, "d n"]
    """NaN where missing."""
    slots: Int[Array, "s n"]
    """The columns of a row's missing cells, then -1. Empty if columns are independent."""


def find_slots(missing: Any, size: int) -> Any:
    """`Gappy.slots`, rows first, for a mask of missing cells. NumPy or JAX."""
    order = (~missing).argsort(axis=1, stable=True)[:, :size]
    return ((order + 1) * (np.arange(size) < missing.sum(axis=1, keepdims=True)) - 1).astype(
        "int32"
    )


def group_rows(x: np.ndarray, correlated: bool) -> Iterator[tuple[Any, Any]]:
    """Complete rows, which keep the fast path, then the others by how many cells they lack."""
    if not np.isnan(x.min()):
        yield slice(None), x
        return
    missing = np.isnan(x)
    counts = missing.sum(axis=1)
    sizes = np.array([0] + [min(round_up(c), x.shape[1]) for c in range(1, x.shape[1] + 1)])[counts]
    if not correlated or len(x) < MIN_ROWS_TO_GROUP:
        sizes = np.where(counts > 0, sizes.max(), 0)
    for size in np.unique(sizes):
        index = np.flatnonzero(sizes == size)
        slots = find_slots(missing[index], size * correlated)
        yield index, Gappy(x[index], slots) if size else x[index]  # type: ignore[arg-type]


def zero_filled(values: Array) -> Array:
    """Zero for NaN."""
    return jnp.where(jnp.isnan(values), 0, values)


def with_ones(x: Float[Array, "*k d n"]) -> Float[Array, "*k 1+d n"]:
    """z = [1, x]."""
    return jnp.concatenate([jnp.ones_like(x[..., :1, :]), x], axis=-2)


def _system(form: Float[Array, "k m m"], x: Gappy) -> tuple[Array, Array, Array, Array]:
    """z'Qz `[k, n]`, A `[s, s, k, n]`, b `[s, k, n]`, and the slots as one-hot `[s, m, n]`."""
    k, m, _ = form.shape
    form = (form + form.mT) / 2
    z = with_ones(zero_filled(x.values))
    pull = form @ z
    used, index = x.slots >= 0, x.slots + 1
    one_hot = ((index[:, None] == jnp.arange(m)[:, None]) & used[:, None]).astype(form.dtype)
    b = 2 * (one_hot[:, None] * pull).sum(axis=2)
    entries = form.reshape(k, -1).T.at[index[:, None] * m + index].get(mode="promise_in_bounds")
    # An unused slot is an independent cell whose integral is 1.
    spare = 2 * jnp.pi * jnp.eye(len(index), dtype=form.dtype)[..., None, None]
    a = jnp.where((used[:, None] & used)[:, :, None], -2 * entries.mT, spare)
    return (z * pull).sum(axis=1), a, b, one_hot


def _eliminate(a: Array, b: Array) -> tuple[Array, Array]:
    """The diagonal of L and inv(L) b, for A = L L'."""
    if len(b) <= MAX_UNROLLED:
        roots, solved = [], []
        for _ in range(len(b)):
            roots.append(jnp.sqrt(a[0, 0]))
            solved.append(b[0] / roots[-1])
            column = a[0, 1:] / roots[-1]
            a, b = a[1:, 1:] - column[:, None] * column, b[1:] - column * solved[-1]
        return jnp.stack(roots), jnp.stack(solved)

    def step(system: tuple[Array, Array], j: Array) -> tuple:
        a, b = system
        root = jnp.sqrt(a[j, j])
        column, solved = a[j] / root, b[j] / root
        return (a - column[:, None] * column, b - column * solved), (root, solved)

    return jax.lax.scan(step, (a, b), jnp.arange(len(b)))[1]


def marginal(form: Float[Array, "k m m"], x: Gappy) -> Float[Array, "k n"]:
    """The log-density of the observed cells."""
    known, a, b, _ = _system(form, x)
    roots, solved = _eliminate(a, b)
    return known + (solved**2 / 2 - jnp.log(roots / (2 * np.pi) ** 0.5)).sum(axis=0)


def fill(
    form: Float[Array, "k m m"], x: Gappy, noise: Float[Array, "d n"]
) -> Float[Array, "k d n"]:
    """inv(A) b + inv(L') noise in the missing cells: the gradient of a shifted square."""
    _, a, b, one_hot = _system(form, x)
    shift = noise[: len(b), None]
    cells = jax.grad(lambda b: ((_eliminate(a, b)[1] + shift) ** 2).sum() / 2)(b)
    return (cells[:, :, None] * one_hot[:, None, 1:]).sum(axis=0)
