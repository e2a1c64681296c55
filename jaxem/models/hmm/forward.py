"""The forward pass, in logarithms, which no zero and no outlier can upset.

There is no backward pass. The gradient by the emissions is the smoothed posterior, and that by
the transitions is their expected counts. With a maximum for the sum it is Viterbi's path.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxem.core.numerics import LOG_ZERO, log_sum_exp
from jaxem.core.tilts import Hardest, Tilt
from jaxem.models.hmm.steps import in_time

# Pieces cost k times the exponentials and the memory. That pays only where a turn is a launch.
MAX_PIECEWISE_STATES = 16

SumOut: TypeAlias = Callable[[Array, Any], Array]
"""Sums out the first axis, for the latent value at a position."""


class Eta(NamedTuple):
    """The natural parameters; or their gradient, the expected statistics."""

    initial: Float[Array, " k"]
    transitions: Float[Array, "k k"]
    components: Float[Array, "k f"]


def by_pieces(k: int, pieces: int) -> bool:
    """Whether to walk the pieces side by side, and not one after another."""
    return pieces > 1 and k <= MAX_PIECEWISE_STATES and jax.default_backend() != "cpu"


def _plain_sum(logits: Array, _position: Any) -> Array:
    return log_sum_exp(logits)


def _tilted_sum(tilt: Tilt, logits: Array, position: Any) -> Array:
    # A state that cannot be reached has only vast logits, whose multiples would not cancel.
    peak = jax.lax.stop_gradient(logits.max(axis=0))
    return tilt.sum_out(logits - peak, position) + peak


def _walk(step: Callable, alpha: Array, inputs: Any) -> tuple[Array, Array, Array]:
    """Scan `step`. Returns the last alpha, the total that was taken off it, and the earlier ones.

    Each alpha is kept near zero, so that precision does not fall as the log-likelihood grows.
    """

    def turn(alpha: Array, one: Any) -> tuple[Array, tuple[Array, Array]]:
        new = step(alpha, *one)
        peak = jax.lax.stop_gradient(new.max(axis=0))
        return new - peak, (peak, alpha)

    last, (peaks, earlier) = jax.lax.scan(jax.checkpoint(turn, prevent_cse=False), alpha, inputs)
    return last, peaks.sum(axis=0), earlier


def _advance(
    eta: Eta, lengths: Array, sum_out: SumOut, alpha: Array, logits: Array, t: Array
) -> Array:
    """alpha[j] = log p(steps up to t, state j at t), from that at t - 1."""
    rest = (...,) + (None,) * (alpha.ndim - 1)
    moved = sum_out(alpha[:, None] + eta.transitions[rest], t)
    return jnp.where(t < lengths, jnp.where(t == 0, eta.initial[rest], moved) + logits, alpha)


def join(
    pieces: Float[Array, "pieces k k n"], sum_out: SumOut = _plain_sum
) -> tuple[Float[Array, " n"], Float[Array, "pieces k n"]]:
    """The log-likelihood, and alpha before each piece, from log p(piece, last | state before)."""
    count, k, _, n = pieces.shape
    # Nothing comes before the first piece, so its rows are all alike.
    first = jnp.full((k, n), LOG_ZERO, pieces.dtype).at[0].set(0)
    last, total, before = _walk(
        lambda alpha, piece, p: sum_out(alpha[:, None] + piece, p),
        first,
        (pieces, jnp.arange(count)),
    )
    return total + sum_out(last, count), before


def log_likelihoods(
    eta: Eta,
    logits: Float[Array, "turns k pieces n"],
    lengths: Int[Array, " n"],
    tilt: Tilt | None = None,
) -> Float[Array, " n"]:
    """Sum the states out of each sequence, given log p(x | state) at each step."""
    turns, k, pieces, n = logits.shape
    sum_out = _plain_sum if tilt is None else functools.partial(_tilted_sum, tilt)
    steps = turns * pieces
    if not by_pieces(k, pieces):
        step = functools.partial(_advance, eta, lengths, sum_out)
        inputs = in_time(logits), jnp.arange(steps)
        last, total, _ = _walk(step, jnp.zeros((k, n), logits.dtype), inputs)
        return total + sum_out(last, steps)

    # All pieces at once, from every state that may come before: alpha is [k, before, pieces, n].
    each = jax.vmap(lambda logits, t: sum_out(logits, t[0]), (-2, 0), -2)
    step = functools.partial(_advance, eta, lengths, _plain_sum if tilt is None else each)
    stay = jnp.where(jnp.eye(k, dtype=bool), 0, LOG_ZERO).astype(logits.dtype)
    time = jnp.arange(turns)[:, None, None] + turns * jnp.arange(pieces)[:, None]
    first = jnp.broadcast_to(stay[..., None, None], (k, k, pieces, n))
    last, total, _ = _walk(step, first, (logits[:, :, None], time))
    return join((last + total).swapaxes(0, 2), lambda logits, p: sum_out(logits, steps + p))[0]


def likeliest_path(
    eta: Eta, logits: Float[Array, "turns k pieces n"], lengths: Array
) -> Int[Array, "steps n"]:
    """Viterbi's path. Walking back along it is several times faster than the gradient is."""
    turns, k, pieces, n = logits.shape
    if by_pieces(k, pieces):
        return in_time(state_shares(eta, logits, lengths, Hardest(False)).argmax(axis=1))
    step = functools.partial(_advance, eta, lengths, lambda logits, _: logits.max(axis=0))
    time = jnp.arange(turns * pieces)
    last, _, earlier = _walk(step, jnp.zeros((k, n), logits.dtype), (in_time(logits), time))

    def back(state: Array, one: tuple[Array, Array]) -> tuple[Array, Array]:
        alpha, t = one
        before = (alpha + eta.transitions[:, state]).argmax(axis=0)
        return jnp.where(t < lengths, before, state), state

    return jax.lax.scan(back, last.argmax(axis=0), (earlier, time), reverse=True)[1]


def state_shares(
    eta: Eta, logits: Float[Array, "turns k pieces n"], lengths: Array, tilt: Tilt | None = None
) -> Float[Array, "turns k pieces n"]:
    """The posterior of each step's state, or the path that the tilt picks. Padding has none."""
    shares = jax.grad(lambda logits: log_likelihoods(eta, logits, lengths, tilt).sum())(logits)
    return shares / jnp.maximum(shares.sum(axis=1, keepdims=True), 0.5)
