"""The product that turns responsibilities into statistics, laid out as XLA runs it fastest."""

import jax
from jaxtyping import Array, Float

Shares = Float[Array, "*batch k n"]
Features = Float[Array, "f n"]


def _plain(shares: Shares, features: Features) -> Array:
    return jax.numpy.matmul(shares, features.mT, precision="highest")


@jax.custom_batching.custom_vmap
def _folded(shares: Shares, features: Features) -> Array:
    # XLA repacks the right operand at every call, so that is the narrow one. The barrier keeps it
    # from swapping them back.
    sums = jax.lax.optimization_barrier(_plain(features, shares.reshape(-1, shares.shape[-1])))
    return sums.T.reshape(*shares.shape[:-1], -1)


@_folded.def_vmap
def _fold_restarts(_size: int, batched: list[bool], *operands: Array) -> tuple[Array, bool]:
    if batched[1]:
        return jax.vmap(_plain, (0 if batched[0] else None, 0))(*operands), True
    return _folded(*operands), True


@jax.custom_jvp
def weighted_sums(shares: Shares, features: Features) -> Float[Array, "*batch k f"]:
    """`shares @ features.T`. Under vmap, all restarts fold into the width of one product."""
    return _folded(shares, features)


@weighted_sums.defjvp
def _weighted_sums_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    return jax.jvp(_plain, primals, tangents)
