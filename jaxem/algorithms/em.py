"""Textbook EM, and the stopping rule of every algorithm that maximises one bound after another."""

import abc
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from jaxem.algorithms.algorithm import Algorithm, Verdict
from jaxem.core.bound import Bound
from jaxem.core.model import Model, Params
from jaxem.core.numerics import safe_divide

# The rate is never taken to be lower than this, as a slow direction can hide behind a fast one.
MIN_RATE = 0.99
# Gains that do not shrink mean a plateau, unless they are a million times under the tolerance.
MAX_RATE = 1 - 1e-6


def remaining_gain(gain: Array, rate: Array) -> Array:
    """The sum of gains that shrink by `rate`. The objective gains up to twice what a bound does."""
    return 2 * jnp.abs(gain) / (1 - jnp.clip(rate, MIN_RATE, MAX_RATE))


class AscentState(NamedTuple):
    """The next parameters, and what the bound gained by moving to them."""

    proposal: Params
    gain: Array


class Ascent(Algorithm):
    """Alternate the E step with a step that raises the bound."""

    @abc.abstractmethod
    def maximize(self, bound: Bound) -> Params:
        """Parameters at which the bound is no lower than at `bound.params`."""

    def init(self, params: Params) -> AscentState:
        return AscentState(params, jnp.zeros(()))

    def step(self, state: AscentState, bound: Bound) -> tuple[AscentState, Verdict]:
        proposal = self.maximize(bound)
        # The bound's gain, unlike a difference of objectives, is well above float32's noise.
        gain = bound.gain(proposal)
        remaining = remaining_gain(gain, safe_divide(gain, state.gain, 1.0))
        return AscentState(proposal, gain), Verdict(jnp.array(True), remaining)


class EM(Ascent):
    """Textbook EM: the model's closed-form M step."""

    def check(self, model: Model) -> None:
        if not model.closed_form:
            raise ValueError(f"{model.name} has no closed-form M step here; use GradientEM().")

    def maximize(self, bound: Bound) -> Params:
        return bound.maximize()
