"""The arithmetic that jaxem's own code runs under, and small guards against NaN."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

# Stands in for log 0: finite in float32, so that 0 * log 0 is 0, and below any real log-density.
LOG_ZERO = -1e30
# Float32 products as three of bfloat16, on tensor cores. TF32 is too coarse for any log-density.
FAST_PRODUCTS, FAST_PRODUCTS_EPS = "BF16_BF16_F32_X3", 2.0**-17


class Precision(NamedTuple):
    """How a pass over the data is computed. Parameters and sums always use the widest float."""

    dtype: str
    anchored: bool
    """Whether statistics are taken about the current parameters: slower, but nothing cancels."""
    products: str = "highest"
    """JAX's name for the precision of the products with the rows."""

    @property
    def eps(self) -> float:
        """The unit roundoff."""
        if self.products == FAST_PRODUCTS:
            return FAST_PRODUCTS_EPS
        return float(np.finfo(self.dtype).eps) / 2


@contextmanager
def exact_products() -> Iterator[None]:
    """Name the precision of every product traced inside, where a GPU would pick TF32.

    Models can then write `a @ b` and broadcast as NumPy does, whatever the caller has set.
    """
    with (
        jax.default_matmul_precision("highest"),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        yield


@contextmanager
def double_precision() -> Iterator[None]:
    """`exact_products` with float64 enabled, for this thread and this block alone."""
    with jax.enable_x64(True), exact_products():
        yield


def safe_log(p: Array) -> Array:
    """log p, with `LOG_ZERO` and a zero gradient at p = 0."""
    zero = p == 0
    return jnp.where(zero, LOG_ZERO, jnp.log(jnp.where(zero, 1, p)))


def safe_divide(a: Array, b: Array, otherwise: Array | float = 0.0) -> Array:
    """a / b, or `otherwise` with a finite gradient where b = 0."""
    zero = b == 0
    return jnp.where(zero, otherwise, a / jnp.where(zero, 1, b))


def between(old: Array, new: Array, share: Array) -> Array:
    """The point `share` of the way to `new`. `share` is one number, or one for each first index."""
    return old + (share * (new - old).T).T


def log_sum_exp(logits: Array) -> Array:
    """Sum out the first axis. The gradient is normalised by division, so it always sums to 1."""
    peak = jax.lax.stop_gradient(logits.max(axis=0))
    return jnp.log(jnp.exp(logits - peak).sum(axis=0)) + peak


def tree_dot(a: PyTree, b: PyTree) -> Array:
    """The inner product of two trees of arrays."""
    return sum(jax.tree.leaves(jax.tree.map(lambda u, v: (u * v).sum(), a, b)), jnp.zeros(()))


def tree_where(condition: Array, a: PyTree, b: PyTree) -> PyTree:
    """Tree `a` if the scalar `condition` holds, else `b`. Under vmap a `cond` would copy data."""
    return jax.tree.map(lambda u, v: jnp.where(condition, u, v), a, b)


@jax.custom_batching.custom_vmap
def in_any_batch(flag: Array) -> Array:
    """`flag`, or under vmap whether it holds anywhere, so that a `cond` on it stays a branch."""
    return flag


@in_any_batch.def_vmap
def _reduce_batch(_size: int, _batched: list[bool], flag: Array) -> tuple[Array, bool]:
    return in_any_batch(flag.any()), False


def tree_take(tree: PyTree, index: Any) -> PyTree:
    """Index the first axis of every leaf."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def namespace(*trees: PyTree) -> Any:
    """`jax.numpy` if any leaf is a JAX array, else `numpy`, which needs no compile."""
    return jnp if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(trees)) else np
