"""The gradient of the forward pass in plain probabilities: k exponentials a step, and not k^2.

Probabilities underflow, which loses paths that later steps may need. So every move is given a
tiny chance, `leak`, more than it has. Whatever then underflows is far less than what leaks in,
and the pass is exact for that chain. It is exact for the true chain too, if the expected number of
leaked moves is below rounding. If not, the value is NaN, and the engine moves the restart on to a
safer form.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxem.core.numerics import safe_log
from jaxem.core.products import weighted_sums
from jaxem.families import Family
from jaxem.models.hmm.forward import Eta, join
from jaxem.models.hmm.steps import Steps, abreast


def _times(matrix: Float[Array, "k k"], vectors: Float[Array, "k *rest"]) -> Array:
    return jnp.tensordot(matrix, vectors, 1)


def _filter(chain: Eta, emit: Callable, x: Steps, since: Array, left: Array, alpha: Array) -> tuple:
    """The last alpha with the log of all that it was divided by, and the alpha before each step."""
    rest = (...,) + (None,) * (alpha.ndim - 1)

    def turn(carry: tuple[Array, Array], one: tuple) -> tuple:
        (alpha, total), (cells, seen, t) = carry, one
        logits = jnp.where(seen.ravel(), emit(chain.components, cells), 0)
        peak = logits.max(axis=0)
        odds = jnp.exp(logits - peak).reshape(len(alpha), *[1] * (alpha.ndim - 2), -1)
        moved = _times(chain.transitions.T, alpha)
        new = jnp.where(since + t == 0, chain.initial[rest], moved) * odds
        mass = new.sum(axis=0)
        total += jnp.where(t < left, jnp.log(mass) + peak, 0)
        return (jnp.where(t < left, new * (1 / mass), alpha), total), alpha

    inputs = x.cells, x.seen, jnp.arange(len(x.seen), dtype=jnp.int32)
    return jax.lax.scan(turn, (alpha, jnp.zeros(alpha.shape[1:])), inputs)


def _boundaries(
    chain: Eta, emit: Callable, x: Steps, since: Array, left: Array, weights: Array
) -> tuple[Array, ...]:
    """The value, alpha before each piece, and the weighted posterior at the end of each."""
    k, (_, pieces, n), dtype = len(chain.initial), x.seen.shape, chain.initial.dtype
    stay = jnp.broadcast_to(jnp.eye(k, dtype=dtype)[..., None], (k, k, pieces * n))
    (last, total), _ = _filter(chain, emit, x, since, left, stay)

    def weighted(logs: Array) -> tuple[Array, Array]:
        values, before = join(logs)
        return values @ weights, before

    logs = (safe_log(last) + total).reshape(k, k, pieces, n).swapaxes(0, 2)
    (value, before), pairs = jax.value_and_grad(weighted, has_aux=True)(logs)
    ends = jax.nn.softmax(before, axis=1), pairs.sum(axis=1)
    return value, *(end.swapaxes(0, 1).reshape(k, -1).astype(dtype) for end in ends)


def statistics(family: Family, eta: Eta, x: Steps, weights: Array) -> tuple[Array, Eta]:
    """The weighted log-likelihood and its gradient by eta, or NaN if leaks may have moved them."""
    k, (turns, pieces, n), dtype = len(eta.initial), x.seen.shape, eta.initial.dtype
    limits = np.finfo(dtype)
    leak = float(np.sqrt(limits.tiny / limits.eps))
    initial, transitions = (jnp.exp(logs.astype(float)) for logs in eta[:2])
    chain = Eta((initial + leak).astype(dtype), (transitions + leak).astype(dtype), eta.components)
    since = jnp.repeat(turns * jnp.arange(pieces, dtype=jnp.int32), n)
    left = jnp.tile(x.lengths, pieces) - since
    # Relative, so that no scale of the weights underflows.
    unit = jnp.maximum(weights.max(), np.finfo(weights.dtype).tiny)
    weights = weights / unit

    def emit(components: Array, cells: Any) -> Array:
        return family.log_density(components, family.encode(abreast(cells)))

    if pieces == 1:
        (last, totals), before = _filter(chain, emit, x, since, left, jnp.ones((k, n), dtype))
        value, shares = totals @ weights, last * weights.astype(dtype)
    else:
        value, first, shares = _boundaries(chain, emit, x, since, left, weights)
        before = _filter(chain, emit, x, since, left, first)[1]

    def turn_back(carry: tuple[Array, Array, Array], one: tuple) -> tuple:
        (shares, pairs, sums), (alpha, cells, seen, t) = carry, one
        counted = jnp.where(seen.ravel(), shares, 0)
        features = family.shared_features(family.encode(abreast(cells)), dtype)
        if features is None:
            sums += jax.vjp(lambda eta: emit(eta, cells), eta.components)[1](counted)[0]
        else:
            sums += weighted_sums(counted, features)
        moves = (t < left) & (since + t > 0)
        ratios = jnp.where(moves, shares / _times(chain.transitions.T, alpha), 0)
        shares = jnp.where(moves, alpha * _times(chain.transitions, ratios), shares)
        return (shares, pairs + alpha @ ratios.T, sums), None

    inputs = before, x.cells, x.seen, jnp.arange(turns, dtype=jnp.int32)
    nothing = jnp.zeros((k, k)), jnp.zeros(eta.components.shape)
    (shares, pairs, sums), _ = jax.lax.scan(turn_back, (shares, *nothing), inputs, reverse=True)
    firsts = shares[:, :n].sum(axis=1, dtype=float) / chain.initial
    sound = leak * (firsts.sum() + pairs.sum()) <= limits.eps * (x.lengths @ weights)
    stats = Eta(unit * initial * firsts, unit * transitions * pairs, unit * sums)
    return jnp.where(sound, unit * value, jnp.nan), stats
