"""Batched positive-definite matrices, in plain array operations.

LAPACK is avoided on the CPU, where jaxlib's batched LAPACK calls wait on the thread pool
that they run in, so a program with as many independent calls as cores can deadlock.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxem.core.numerics import in_any_batch

Matrices = Float[Array, "*batch d d"]

# Larger matrices are eliminated this many rows at a time, so that products do the work.
BLOCK = 16
# Each step widens an eigenvalue's distance from the floor 1.5 times, so this resolves 1e-7.
MAX_SIGN_STEPS = 40

# Named here because derivative rules are traced later, outside `exact_products`.
_matmul = partial(jnp.matmul, precision="highest")


def _eliminate(matrix: Matrices) -> tuple[Matrices, Matrices]:
    """Row-reduce [A | I] to [L' | inv(L)]."""
    *batch, d, _ = matrix.shape
    step = 1 if d <= BLOCK else BLOCK
    size = -(-d // step) * step
    eye = jnp.eye(size, dtype=matrix.dtype)
    padded = jnp.pad(matrix, [(0, 0)] * len(batch) + [(0, size - d)] * 2) + eye.at[:d].set(0)
    work = jnp.concatenate([padded, jnp.broadcast_to(eye, padded.shape)], axis=-1)

    # Each turn writes only its own rows, which is several times faster than updating the rest.
    def reduce(turn: Array, done: Array) -> Array:
        def part(array: Array, axis: int) -> Array:
            return jax.lax.dynamic_slice_in_dim(array, turn * step, step, axis)

        rows = part(work, -2) - _matmul(part(done, -1).mT, done)
        pivot = part(rows, -1)
        rows = rows / jnp.sqrt(pivot) if step == 1 else _matmul(_eliminate(pivot)[1], rows)
        return jax.lax.dynamic_update_slice_in_dim(done, rows, turn * step, axis=-2)

    done = jax.lax.fori_loop(0, size // step, reduce, jnp.zeros_like(work))
    return jnp.tril(done[..., :d, :d].mT), jnp.tril(done[..., :d, size : size + d])


def _by_library(matrix: Matrices) -> tuple[Matrices, Matrices]:
    """On an accelerator, where a loop of small steps would cost a launch for each."""
    lower = jax.lax.linalg.cholesky(matrix, symmetrize_input=False)
    eye = jnp.broadcast_to(jnp.eye(matrix.shape[-1], dtype=matrix.dtype), matrix.shape)
    return lower, jax.lax.linalg.triangular_solve(lower, eye, left_side=True, lower=True)


@jax.custom_jvp
def cholesky(matrix: Matrices) -> tuple[Matrices, Matrices]:
    """The lower factor L of A = L L', and inv(L). NaN where A is not positive definite."""
    return jax.lax.platform_dependent(matrix, cpu=_eliminate, default=_by_library)


@cholesky.defjvp
def _cholesky_jvp(primals: tuple[Matrices], tangents: tuple[Matrices]) -> tuple:
    lower, inverse = cholesky(*primals)
    change = _matmul(_matmul(inverse, (tangents[0] + tangents[0].mT) / 2), inverse.mT)
    change = jnp.tril(change) - change * jnp.eye(change.shape[-1], dtype=change.dtype) / 2
    return (lower, inverse), (_matmul(lower, change), -_matmul(change, inverse))


def diagonal(matrix: Matrices) -> Float[Array, "*batch d"]:
    """The diagonals, without a gather."""
    return (matrix * jnp.eye(matrix.shape[-1], dtype=matrix.dtype)).sum(axis=-1)


def invert(matrix: Matrices) -> tuple[Matrices, Float[Array, "*batch"]]:
    """The inverse and the log-determinant."""
    lower, inverse = cholesky(matrix)
    return _matmul(inverse.mT, inverse), 2 * jnp.log(diagonal(lower)).sum(axis=-1)


def _sign(matrix: Matrices) -> Matrices:
    """The matrix sign by Newton-Schulz steps, for eigenvalues in about [-1, 1]."""
    tolerance = jnp.sqrt(jnp.finfo(matrix.dtype).eps)

    def step(carry: tuple) -> tuple:
        sign, _, count = carry
        change = (sign - _matmul(_matmul(sign, sign), sign)) / 2
        return sign + change, jnp.abs(change).max() > tolerance, count + 1

    return jax.lax.while_loop(lambda c: c[1] & (c[2] < MAX_SIGN_STEPS), step, (matrix, True, 0))[0]


def at_least(matrix: Matrices, floor: Float[Array, "*batch d"]) -> Matrices:
    """Raise to 1 the eigenvalues that are below 1 in units of the diagonal matrix `floor`.

    For a scatter matrix this is the likeliest covariance not below the floor. A matrix that is
    well above the floor is returned bit for bit. Whitening by their sum, not by the floor, keeps
    the thin directions accurate however wide the others are.
    """
    scatter, floor = jax.lax.stop_gradient((matrix, floor))
    eye = jnp.eye(matrix.shape[-1], dtype=matrix.dtype)
    lower, inverse = cholesky(scatter + eye * floor[..., None])
    scaled = inverse * floor[..., None, :]
    binds = ~((scaled * inverse).sum(axis=(-2, -1), keepdims=True) < 0.5)

    def lift() -> Matrices:
        shortfall = jnp.where(binds, 2 * _matmul(scaled, inverse.mT) - eye, -eye)
        thin = _matmul(lower, (eye + _sign(shortfall)) / 2)
        lift = _matmul(_matmul(thin, shortfall), thin.mT)
        return (lift + lift.mT) / 2

    return matrix + jax.lax.cond(in_any_batch(binds.any()), lift, lambda: jnp.zeros_like(lower))
