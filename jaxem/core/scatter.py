"""Adding rows into a table, with the same bits every time on a GPU too."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

# The caller has checked the indices against the table.
TRUSTED: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
# An entry's addends are counted in steps, of which they have at most this many in all.
MOST_STEPS = 2.0**62


def _in_floats(table: Array, index: Array, rows: Array) -> Array:
    return table.at[index].add(rows, **TRUSTED)


@jax.custom_jvp
def _in_integers(table: Array, index: Array, rows: Array) -> Array:
    """A GPU adds in any order, which changes a sum of floats but not one of integers.

    Each entry has a unit of its own, from its largest addend, so small sums are as exact as large.
    """
    # Sizes have the order of their bits, with infinity and NaN on top, so those are passed on.
    bits = jax.lax.bitcast_convert_type(jnp.abs(rows), f"int{8 * rows.itemsize}")
    peak = jnp.zeros(table.shape, bits.dtype).at[index].max(bits, **TRUSTED)
    peak = jnp.maximum(jax.lax.bitcast_convert_type(peak, rows.dtype), jnp.finfo(rows.dtype).tiny)
    count = jnp.zeros((len(table),) + (1,) * (table.ndim - 1), jnp.int32)
    room = MOST_STEPS / jnp.maximum(count.at[index].add(1, **TRUSTED), 1).astype(rows.dtype)
    steps = jnp.round(rows / peak.at[index].get(**TRUSTED) * room.at[index].get(**TRUSTED))
    total = jnp.zeros(table.shape, jnp.int64).at[index].add(steps.astype(jnp.int64), **TRUSTED)
    return table + total.astype(rows.dtype) / room * peak


@_in_integers.defjvp
def _linear(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    return _in_integers(*primals), _in_floats(tangents[0], primals[1], tangents[2])


def add_rows(table: Float[Array, "m *k"], index: Int[Array, "..."], rows: Array) -> Array:
    """`table.at[index].add(rows)`. Repeatable on a GPU wherever 64-bit types are enabled."""
    repeatable = _in_integers if jax.enable_x64.value else _in_floats
    rows = rows.astype(table.dtype)
    return jax.lax.platform_dependent(table, index, rows, cpu=_in_floats, default=repeatable)
