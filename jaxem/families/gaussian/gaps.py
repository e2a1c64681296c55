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

from jaxem.core import linalg
from jaxem.core.chunks import round_up

# Every group of rows costs a compile, which a table this small would not earn back.
MIN_ROWS_TO_GROUP = 2048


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
    sizes = np.array([0] + [min(round_up(c, 2), x.shape[1]) for c in range(1, x.shape[1] + 1)])[
        counts
    ]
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


def _system(form: Float[Array, "k m m"], x: Gappy) -> tuple[Array, Array]:
    """A `[s, s, n, k]` and b `[s, n, k]`. Gathers are fast with components last."""
    (k, m, _), z = form.shape, with_ones(zero_filled(x.values))
    pull = (z.T @ form.T.reshape(m, -1)).reshape(-1, m, k) if z.ndim == 2 else (form @ z).T
    used, index, n = x.slots >= 0, x.slots + 1, len(pull)

    def take(table: Array, positions: Array) -> Array:
        return table.reshape(-1, k).at[positions].get(mode="promise_in_bounds")

    def by_gathers() -> tuple[Array, Array]:
        return take(form.T, index[:, None] * m + index), take(pull, index + m * jnp.arange(n))

    def by_products() -> tuple[Array, Array]:
        """A gather's gradient is a scatter, which does not give the same bits twice on a GPU."""
        pick = jax.nn.one_hot(index, m, dtype=form.dtype)
        rows = jnp.einsum("sni,kij->snkj", pick, form)
        return jnp.einsum("snkj,tnj->stnk", rows, pick), jnp.einsum("sni,nik->snk", pick, pull)

    a, b = jax.lax.platform_dependent(cpu=by_gathers, default=by_products)
    # An unused slot is an independent cell whose integral is 1.
    spare = 2 * jnp.pi * jnp.eye(len(index), dtype=form.dtype)[..., None, None]
    a = jnp.where((used[:, None] & used)[..., None], -2 * a, spare)
    return a, jnp.where(used[..., None], 2 * b, 0)


def _sweep(a: Float[Array, "s s p"], b: Float[Array, "s p"]) -> tuple[Array, Array, Array]:
    """The log of the integral of exp(b'u - u'Au / 2), and the mean and covariance of u."""
    edge = jnp.concatenate([jnp.zeros_like(b[:1]), b])
    matrix = jnp.concatenate([edge[None], jnp.concatenate([b[:, None], a], axis=1)])
    eye = jnp.eye(len(edge), dtype=a.dtype)[..., None]

    def pivot(matrix: Array, j: Any) -> tuple[Array, ...]:
        others, size = 1 - eye[j], matrix[j, j]
        row = matrix[j] * others - eye[j]
        return row, row / size, others[:, None] * others, jnp.log(size / (2 * np.pi))

    # The next pivot is carried, as XLA does not vectorise a loop that also slices it out.
    def step(j: Array, carry: tuple) -> tuple:
        matrix, (row, scaled, others, log_size), log_det = carry
        matrix = matrix * others - scaled[:, None] * row
        return matrix, pivot(matrix, jnp.minimum(j + 1, len(b))), log_det + log_size

    matrix, _, log_det = jax.lax.fori_loop(1, len(edge), step, (matrix, pivot(matrix, 1), edge[0]))
    return -(matrix[0, 0] + log_det) / 2, matrix[0, 1:], -matrix[1:, 1:]


@jax.custom_jvp
def _log_integral(a: Float[Array, "s s p"], b: Float[Array, "s p"]) -> Float[Array, " p"]:
    return _sweep(a, b)[0]


@_log_integral.defjvp
def _by_moments(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """The gradient is the moments, which spares keeping every step of the sweep."""
    value, mean, covariance = _sweep(*primals)
    squares = covariance + mean[:, None] * mean
    return value, (mean * tangents[1]).sum(axis=0) - (squares * tangents[0]).sum(axis=(0, 1)) / 2


def integral(form: Float[Array, "k m m"], x: Gappy) -> Float[Array, "k n"]:
    """What integrating the missing cells out adds to z'Qz."""
    a, b = _system(form, x)
    flat = _log_integral(a.reshape(len(b), len(b), -1), b.reshape(len(b), -1))
    return flat.reshape(b.shape[1:]).T


def fill(
    form: Float[Array, "k m m"], x: Gappy, noise: Float[Array, "d n"]
) -> Float[Array, "k d n"]:
    """inv(A) b + inv(L') noise in the missing cells, where A = L L'."""
    a, b = _system(form, x)
    inverse = linalg.cholesky(a.T)[1]
    whitened = (inverse * b.T[..., None, :]).sum(axis=-1) + noise[: len(b)].T
    cells = (inverse * whitened[..., None]).sum(axis=-2)
    return jnp.einsum("kns,snd->kdn", cells, jax.nn.one_hot(x.slots, len(noise), dtype=cells.dtype))
