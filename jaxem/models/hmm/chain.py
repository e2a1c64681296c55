"""The Markov chain's probabilities: their M step, their zeros, and paths through them."""

import bisect
import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxem.core import constraints
from jaxem.core.numerics import safe_divide
from jaxem.core.priors import Dirichlet


class HMMParams(NamedTuple):
    """`transitions[i, j]` is p(next state j | state i). `components` has the state axis first."""

    initial: Float[Array, " k"]
    transitions: Float[Array, "k k"]
    components: Any


def _off_zero(p: Array, allowed: Array) -> Array:
    """An exact zero is for ever and means "forbidden", so mere underflow must not make one."""
    return jnp.where(allowed, jnp.maximum(p, float(np.cbrt(jnp.finfo(p.dtype).tiny))), 0)


class Allowed(constraints.Simplex):
    """Probabilities that are zero outside `allowed`."""

    allowed: Any = True

    def constrain(self, free: Array) -> Array:
        logits = jnp.concatenate([jnp.zeros((*free.shape[:-1], 1), free.dtype), free], axis=-1)
        return _off_zero(jax.nn.softmax(jnp.where(self.allowed, logits, -jnp.inf)), self.allowed)


def best_probabilities(counts: Array, last: Array, prior: Dirichlet | None) -> Array:
    """The M step along the last axis. Zeros stay, and so does a row without counts."""
    if prior is not None:
        counts += (prior.concentration - 1) * (last > 0)
    return _off_zero(safe_divide(counts, counts.sum(axis=-1, keepdims=True), last), last > 0)


def occupancy(params: HMMParams, horizon: float) -> Any:
    """`[..., k]`: the share of about `horizon` steps that the chain spends in each state."""
    shares, leap = params.initial[..., None, :], params.transitions
    for _ in range(int(np.ceil(np.log2(max(horizon, 1))))):
        shares, leap = (shares + shares @ leap) / 2, leap @ leap
        leap /= leap.sum(axis=-1, keepdims=True)
    return shares[..., 0, :]


def draw_paths(rng: np.random.Generator, params: HMMParams, lengths: Iterable[int]) -> np.ndarray:
    """The states of sequences of these lengths, one after another."""
    cumulative = np.vstack([params.transitions, params.initial]).cumsum(axis=1)
    rows = (cumulative / cumulative[:, -1:]).tolist()

    def draw(n: int) -> np.ndarray:
        path = itertools.accumulate(
            rng.random(n).tolist(), lambda state, u: bisect.bisect(rows[state], u), initial=-1
        )
        return np.fromiter(path, int, n + 1)[1:]

    return np.concatenate(list(map(draw, lengths)))
