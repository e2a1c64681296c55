"""The Gaussian integral over each row's factors: many small systems, with rows on the last axis."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Matrices = Float[Array, "k k n"]
Vectors = Float[Array, "k n"]


def times(matrices: Matrices, vectors: Vectors) -> Vectors:
    """Each row's matrix, or one for all, times its vector."""
    if matrices.shape[-1] == 1:
        return jnp.matmul(matrices[..., 0], vectors, precision="highest")
    return (matrices * vectors).sum(axis=1)


@jax.custom_jvp
def _invert(matrices: Matrices) -> tuple[Matrices, Float[Array, " n"]]:
    """Inverses and log-determinants, by sweeping out one pivot at a time."""
    k = len(matrices)

    def sweep(swept: Matrices, j: Array) -> tuple[Matrices, Array]:
        own, pivot = (jnp.arange(k) == j)[:, None], swept[j, j]
        column = jnp.where(own, -1, swept[j])
        return jnp.where(own | own[:, None], 0, swept) - column[:, None] * (column / pivot), pivot

    swept, pivots = jax.lax.scan(sweep, matrices, jnp.arange(k))
    return -swept, jnp.log(pivots).sum(axis=0)


@_invert.defjvp
def _invert_jvp(primals: tuple[Matrices], tangents: tuple[Matrices]) -> tuple:
    inverse, log_det = _invert(*primals)
    change = jnp.einsum("abn,bcn,cdn->adn", inverse, *tangents, inverse, precision="highest")
    return (inverse, log_det), (-change, (inverse * tangents[0]).sum(axis=(0, 1)))


@jax.custom_jvp
def solve(precision: Matrices, pull: Vectors) -> tuple[Vectors, Float[Array, " n"]]:
    """The peak of pull'w - w'(precision)w / 2, and the log-determinant.

    With its own derivative, the gradient needs no second elimination and no product of matrices.
    """
    inverse, log_det = _invert(precision)
    return times(inverse, pull), log_det


@solve.defjvp
def _solve_jvp(primals: tuple[Matrices, Vectors], tangents: tuple[Matrices, Vectors]) -> tuple:
    inverse, log_det = _invert(primals[0])
    peak = times(inverse, primals[1])
    move = times(inverse, tangents[1] - times(tangents[0], peak))
    return (peak, log_det), (move, (inverse * tangents[0]).sum(axis=(0, 1)))
