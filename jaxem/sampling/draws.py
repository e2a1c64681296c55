"""Random draws, in forms that XLA turns into a few vector loops."""

import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

# Floats in the widest vector register.
VECTOR = 16
# Up to this many categories, one search is faster than two.
MOST_IN_ONE_SEARCH = 32


def grid(k: int) -> tuple[int, int]:
    """The rows and columns in which `categorical` lays out k categories, with padding."""
    if k <= MOST_IN_ONE_SEARCH:
        return 1, k + -k % (VECTOR // 2)
    columns = VECTOR * math.ceil(math.sqrt(k) / VECTOR)
    return math.ceil(k / columns), columns


def uniform_pairs(key: Array, shape: tuple[int, ...]) -> Float[Array, "*shape 2"]:
    """Pairs of uniform numbers in (0, 1], each pair for one call of the generator."""
    bits = lax.bitcast_convert_type(jax.random.bits(key, shape, jnp.uint64), jnp.uint32)
    return ((bits >> 8) + 1).astype(jnp.float32) * 2.0**-24


def stored(x: Array, always: Array) -> Array:
    """`x`, computed once, given a true flag that the compiler cannot see through.

    XLA's CPU back end drops optimisation barriers before it fuses, and then computes `x` anew,
    without vectors, in each consumer. It cannot fuse through a branch.
    """
    return lax.platform_dependent(
        x,
        cpu=lambda x: lax.cond(always, lambda x: x, jnp.zeros_like, x),
        default=lax.optimization_barrier,
    )


def _search(weights: list[Array], uniform: Array) -> Array:
    """Invert the cumulative sum. With `uniform` in (0, 1], a zero weight is never chosen."""
    *partial, total = itertools.accumulate(weights)
    target = uniform * total
    return sum(((s < target).astype(jnp.int32) for s in partial), jnp.zeros(len(total), jnp.int32))


def categorical(
    weights: Callable[[int, Array | None], Array],
    k: int,
    uniforms: Float[Array, "n 2"],
    always: Array,
) -> Int[Array, " n"]:
    """n draws from k categories in a `grid`: first a column by its sum, then a row within it.

    `weights(row, None)` is a row of each draw's grid, `[n, columns]`, and `weights(row, column)`
    is one cell of each, `[n]`. No array of n by k is stored, and the serial work is about sqrt k.
    """
    rows, columns = grid(k)
    sums = stored(sum((weights(i, None) for i in range(1, rows)), weights(0, None)), always)
    column = stored(_search([sums[:, j] for j in range(columns)], uniforms[:, 0]), always)
    if rows == 1:
        return column
    row = _search([weights(i, column) for i in range(rows)], uniforms[:, 1])
    return stored(row * columns + column, always)


def log_gamma_variates(key: Array, shapes: Array) -> Array:
    """Logs of Gamma(shape) draws, by Marsaglia and Tsang's method, on all elements at once.

    `jax.random.loggamma` loops over the elements on the CPU.
    """
    # Gamma(a) is Gamma(a + 1) * U ** (1 / a), and the method needs a shape of at least 1.
    d = shapes + 2 / 3

    def attempt(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        number, done, logs = state
        u = 1 - jax.random.uniform(jax.random.fold_in(key, number), (3, *d.shape), d.dtype)
        normal = math.sqrt(2) * lax.erf_inv(2 * u[0] - 1)
        root = 1 + normal / jnp.sqrt(9 * d)
        log_cube = 3 * jnp.log(jnp.where(root > 0, root, 1))
        good = (root > 0) & (jnp.log(u[1]) < normal**2 / 2 + d * (1 - root**3 + log_cube))
        drawn = jnp.log(d) + log_cube + jnp.log(u[2]) / shapes
        return number + 1, done | good, jnp.where(done, logs, drawn)

    start = jnp.uint32(0), jnp.zeros(d.shape, bool), jnp.zeros_like(d)
    return lax.while_loop(lambda state: ~state[1].all(), attempt, start)[2]
