"""The two halves of a hard E step: choosing each row's cluster, and summing rows by cluster."""

import functools
from collections.abc import Callable
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxem.core.chunks import round_up
from jaxem.core.numerics import in_any_batch
from jaxem.families.gaussian.gaps import zero_filled

# The most scores that meet in one knockout; more are first settled in groups.
MAX_KNOCKOUT, GROUP = 32, 8
# A CPU's scatter is several times faster on rows that fill whole vectors of this many floats.
VECTOR = 16
# Up to this many columns, direct differences cost less than a product that has to be checked.
MAX_DIRECT = 8
# From this many columns, turning a chunk into rows for the sums costs more than the sums do.
MIN_ROW_MAJOR = 32
# Up to this many clusters, a product sums narrower rows sooner than a CPU's scatter does.
MAX_BY_PRODUCT = 12


def _stored(compute: Callable[[], Array], source: Array) -> Array:
    """`compute()` as an array in memory, which XLA would rather compute anew for each use.

    Its CPU back end drops an `optimization_barrier`, but fuses nothing across a branch. The other
    branch is for a `source` with NaN in it, which spoils the objective whatever is returned.
    """
    like = jax.eval_shape(compute)
    sound = in_any_batch(~jnp.isnan(source[0, 0]))
    return jax.lax.cond(sound, compute, lambda: jnp.zeros(like.shape, like.dtype))


def _knockout(players: list[tuple[Array, Array]]) -> tuple[Array, Array]:
    """The highest score and its index, from (score, index) pairs. The earlier wins a tie."""
    if len(players) == 1:
        return players[0]
    half = len(players) // 2
    (a, i), (b, j) = _knockout(players[:half]), _knockout(players[half:])
    return jnp.maximum(a, b), jnp.where(a >= b, i, j)


def _by_knockouts(scores: Array, offsets: Array | None, indices: Array) -> Int[Array, " n"]:
    """XLA vectorises this on a CPU, in one pass over the scores, as it does not `argmax`."""
    k, n = scores.shape

    def player(pick: Callable[[Array], Array]) -> tuple[Array, Array]:
        # Adding to each slice, not to the whole, keeps XLA from storing the sums.
        return pick(scores) if offsets is None else pick(scores) + pick(offsets), pick(indices)

    if k <= MAX_KNOCKOUT:
        return jnp.broadcast_to(_knockout([player(itemgetter(j)) for j in range(k)])[1], n)
    whole = k - k % GROUP

    def member(a: Array, j: int) -> Array:
        return jax.lax.slice_in_dim(a, j, whole, GROUP)

    best, index = _knockout([player(functools.partial(member, j=j)) for j in range(GROUP)])
    rest, rest_index = player(lambda a: a[whole:])
    rest_index = jnp.broadcast_to(rest_index, rest.shape)
    return _by_knockouts(jnp.vstack([best, rest]), None, jnp.vstack([index, rest_index]))


def first_max(scores: Float[Array, "k n"], offsets: Array | None = None) -> Int[Array, " n"]:
    """`(scores + offsets).argmax(axis=0)`, for offsets `[k, 1]`."""
    indices = jnp.arange(len(scores), dtype=jnp.int32)[:, None]
    scores, offsets = jax.lax.stop_gradient((scores, offsets))
    return jax.lax.platform_dependent(
        cpu=lambda: _stored(lambda: _by_knockouts(scores, offsets, indices), scores),
        default=lambda: jax.lax.argmax(scores + (0 if offsets is None else offsets), 0, jnp.int32),
    )


def _by_differences(centers: Float[Array, "k d"], x: Float[Array, "d n"]) -> Int[Array, " n"]:
    def add(total: Array, column: tuple[Array, Array]) -> tuple[Array, None]:
        return total - zero_filled(column[0][:, None] - column[1]) ** 2, None

    none = jnp.zeros((len(centers), x.shape[1]), x.dtype)
    return first_max(jax.lax.scan(add, none, (centers.T, x), unroll=MAX_DIRECT)[0])


def nearest(centers: Float[Array, "k d"], x: Float[Array, "d n"]) -> Int[Array, " n"]:
    """The nearest centre by direct differences, which never cancel, over the cells not NaN.

    A product stands in for the differences, unless its error bound leaves some row in doubt.
    """
    centers, x = jax.lax.stop_gradient((centers, x))
    if len(x) <= MAX_DIRECT:
        return _by_differences(centers, x)
    c, r = centers - centers[0], x - centers[0][:, None]
    halves = (c**2).sum(axis=1, keepdims=True) / 2
    scores = c @ r - halves
    error = 2 * (len(x) + 4) * jnp.finfo(x.dtype).eps * (halves + (r**2).sum(axis=0) / 2)
    beaten = scores + error < (scores - error).max(axis=0)
    return jax.lax.cond(
        in_any_batch(beaten.sum(dtype=jnp.int32) != beaten.size - x.shape[1]),
        lambda: _by_differences(centers, x),
        lambda: first_max(scores),
    )


def _filled(width: int) -> int:
    return min(round_up(width), -(-width // VECTOR) * VECTOR)


def _by_scatter(k: int, z: Array, tables: list[Array]) -> list[Array]:
    widths = [table.shape[1] for table in tables]
    total = sum(widths)
    if len(tables) > 1 and _filled(total) > max(_filled(max(widths)), VECTOR):
        return _by_scatter(k, z, tables[:1]) + _by_scatter(k, z, tables[1:])
    spare = jnp.zeros((len(z), _filled(total) - total), tables[0].dtype)
    join = functools.partial(jnp.concatenate, [*tables, spare], axis=1)
    rows = tables[0] if widths[0] == _filled(total) >= MIN_ROW_MAJOR else _stored(join, tables[0])
    sums = jnp.zeros((k, rows.shape[1]), rows.dtype).at[z].add(rows, mode="promise_in_bounds")
    return jnp.split(sums, np.cumsum(widths), axis=1)[:-1]


def _by_product(k: int, z: Array, tables: list[Array]) -> list[Array]:
    """Unlike a scatter, this gives the same bits every time on a GPU."""
    member = jax.nn.one_hot(z, k, axis=0, dtype=tables[0].dtype)
    sums = jnp.einsum("kn,fn->kf", member, jnp.concatenate([table.T for table in tables]))
    return jnp.split(sums, np.cumsum([table.shape[1] for table in tables]), axis=1)[:-1]


def tally(k: int, z: Int[Array, " n"], tables: list[Float[Array, "n _"]]) -> list[Array]:
    """For each table, widest first, the sum of its rows in each of the k clusters `z`."""
    if k <= MAX_BY_PRODUCT and tables[0].shape[1] < MIN_ROW_MAJOR:
        return _by_product(k, z, tables)
    return jax.lax.platform_dependent(
        z,
        tables,
        cpu=functools.partial(_by_scatter, k),
        default=functools.partial(_by_product, k),
    )
