"""The product that turns responsibilities into statistics, laid out as XLA runs it fastest."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Shares = Float[Array, "*batch k n"]
Features = Float[Array, "f n"]


@functools.cache
def _product(precision: str | None) -> Callable[[Shares, Features], Array]:
    """The precision is bound here, as the rules are traced after the caller's setting has ended."""

    def plain(left: Array, right: Array) -> Array:
        return jnp.matmul(left, right.mT, precision=precision)

    @jax.custom_batching.custom_vmap
    def folded(shares: Shares, features: Features) -> Array:
        # XLA repacks the right operand at every call, so that is the narrow one. The barrier keeps
        # it from swapping them back.
        sums = jax.lax.optimization_barrier(plain(features, shares.reshape(-1, shares.shape[-1])))
        return sums.T.reshape(*shares.shape[:-1], -1)

    @folded.def_vmap
    def fold_restarts(_size: int, batched: list[bool], *operands: Array) -> tuple[Array, bool]:
        if batched[1]:
            return jax.vmap(plain, (0 if batched[0] else None, 0))(*operands), True
        return folded(*operands), True

    product = jax.custom_jvp(lambda shares, features: folded(shares, features))
    product.defjvp(functools.partial(jax.jvp, plain))
    return product


def weighted_sums(shares: Shares, features: Features) -> Float[Array, "*batch k f"]:
    """`shares @ features.T`. Under vmap, all restarts fold into the width of one product."""
    return _product(jax.default_matmul_precision.value)(shares, features)
