"""E steps that use another distribution than the posterior: tempered, sampled or hard.

The expected statistics are the gradient of the sum over z. So a tilt is only another way to sum z
out, whose gradient is the distribution wanted. In a chain, the same sums at every step give the
tempered posterior, a path sampled backwards, and Viterbi's path.
"""

import abc
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxem.core.chunks import Rows
from jaxem.core.model import Module
from jaxem.core.numerics import log_sum_exp, safe_log

Logits = Float[Array, "k *rest n"]

# A sampled row keeps this share of its posterior, as a probability that reached zero would stay.
KEPT_POSTERIOR = 0.01


class Tilt(Module):
    """How one E step of one restart departs from the posterior."""

    exploring: Any
    """Whether the objective may fall by the step that follows."""

    own_objective: ClassVar[bool] = False
    """Whether the tilted sum is what is maximised, in place of the log-likelihood."""

    @abc.abstractmethod
    def sum_out(self, logits: Logits, position: Any = 0) -> Float[Array, "*rest n"]:
        """Sum out the first axis. `position` tells apart the latent values of one row."""

    def for_block(self, number: Any) -> Self:
        """The tilt for one of several blocks of rows."""
        return self

    def for_chunk(self, number: Any, weights: Float[Array, " n"]) -> Self:
        """The tilt for one chunk of a block."""
        return self


class Tempered(Tilt):
    """The posterior to the power `power`, normalised."""

    power: Array

    def sum_out(self, logits: Logits, position: Any = 0) -> Array:
        power = self.power.astype(logits.dtype)
        return log_sum_exp(power * logits) / power


def _reached(cumulative: Logits, level: Array) -> Logits:
    """One at the first class whose `cumulative` value reaches `level`, and zero at the others."""
    passed = (cumulative >= level).astype(cumulative.dtype)
    return passed - jnp.concatenate([jnp.zeros_like(passed[:1]), passed[:-1]])


def _weigh(shares: Logits, logits: Logits) -> Array:
    return (shares * jnp.where(shares > 0, logits, 0)).sum(axis=0)


class Hardest(Tilt):
    """All weight on the likeliest value; the first, in a tie."""

    own_objective: ClassVar[bool] = True

    def sum_out(self, logits: Logits, position: Any = 0) -> Array:
        records = jax.lax.cummax(jax.lax.stop_gradient(logits), axis=0)
        # Adding zero times the peak lets a NaN show.
        return _weigh(_reached(records, records[-1]), logits) + 0 * records[-1]


class Sampled(Tilt):
    """A draw from the posterior while exploring, and the posterior itself afterwards."""

    key: PRNGKeyArray
    numbers: Any = None
    weights: Any = None

    def for_block(self, number: Any) -> Self:
        return self.replace(key=jax.random.fold_in(self.key, number))

    def for_chunk(self, number: Any, weights: Float[Array, " n"]) -> Self:
        # A row's draw depends on its number, and so not on the size of chunks.
        numbers = number * len(weights) + jnp.arange(len(weights))
        return self.replace(numbers=numbers, weights=weights)

    def sum_out(self, logits: Logits, position: Any = 0) -> Array:
        keys = jax.vmap(jax.random.fold_in, (None, 0))(
            jax.random.fold_in(self.key, position), self.numbers
        )
        uniform = ((jax.random.key_data(keys)[:, 0] + 1.0) / 2.0**32).astype(logits.dtype)
        total, slope = jax.vjp(log_sum_exp, jax.lax.stop_gradient(logits))
        posterior = slope(jnp.ones_like(total))[0]
        cumulative = jnp.cumsum(posterior, axis=0)
        drawn = _reached(cumulative, uniform * cumulative[-1])
        # One draw, shrunk so that its mean and covariance are those of a draw for each unit of
        # the row's weight.
        noise = self.exploring * (1 - KEPT_POSTERIOR) / jnp.sqrt(jnp.maximum(self.weights, 1))
        expected = _weigh(posterior + noise.astype(logits.dtype) * (drawn - posterior), logits)
        return total + (expected - jax.lax.stop_gradient(expected))


def allowed(logits: Float[Array, "k n"], rows: Rows) -> Float[Array, "k n"]:
    """The log-joints, with -inf for the classes that a row's label rules out."""
    if rows.labels is None:
        return logits
    fits = (rows.labels < 0) | (rows.labels == jnp.arange(len(logits))[:, None])
    return jnp.where(fits, logits, -jnp.inf)


def sum_out(logits: Float[Array, "k n"], rows: Rows) -> Float[Array, " n"]:
    """Sum out each row's class: under its posterior, its responsibilities or the tilt."""
    if rows.responsibilities is not None:
        q = rows.responsibilities.astype(logits.dtype)
        return _weigh(q, logits - safe_log(q))
    return log_sum_exp(logits) if rows.tilt is None else rows.tilt.sum_out(logits)
