"""EM with another E step: tempered, sampled or hard."""

from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxem.algorithms.accelerated import Accelerated, plain_algorithm
from jaxem.algorithms.algorithm import Algorithm, Verdict
from jaxem.algorithms.em import EM, Ascent, AscentState
from jaxem.core import checks
from jaxem.core.bound import Bound
from jaxem.core.model import Model, Params
from jaxem.core.numerics import tree_where
from jaxem.core.tilts import Hardest, Sampled, Tempered

# Tempering draws components together by about 1 - power a step, and twins never part again. So
# a step keeps this many times that share of the start.
KEPT_START = 0.1


class Tilted(Algorithm):
    """An algorithm that leaves the M step to `inner`."""

    inner: Any = eqx.field(default=None, kw_only=True)

    inner_kinds: ClassVar[tuple[type, ...]] = (Ascent,)

    def __check_init__(self) -> None:
        if not isinstance(self.inner, (*self.inner_kinds, type(None))):
            raise ValueError(f"{self.name} takes inner=EM() or GradientEM(), not {self.inner!r}.")

    def check(self, model: Model) -> None:
        if not model.takes_tilt:
            raise ValueError(
                f"{self.name} changes the posterior over a few classes or states, and {model.name} "
                "has no such posterior; leave algorithm out, or use EM()."
            )
        if self.inner is not None:
            self.inner.check(model)

    def prepare(self, model: Model) -> Model:
        return model if self.inner is None else self.inner.prepare(model)


class HardEM(Tilted):
    """Each row belongs wholly to its likeliest class: classification EM, or Viterbi training.

    The objective is the log-joint of the rows and those classes, plus any prior.

    Args:
        inner: `EM()` or `GradientEM(...)`; by default the first, if the model has it.
    """

    def tilt(self, number: Array, restart: Array) -> Hardest:
        return Hardest(jnp.array(False))

    def init(self, params: Params) -> AscentState:
        return EM().init(params)

    def step(self, state: AscentState, bound: Bound) -> tuple[AscentState, Verdict]:
        return (self.inner or plain_algorithm(bound.model)).step(state, bound)


class ExploringState(NamedTuple):
    """The proposal, the start, and the state of the algorithm that finishes."""

    proposal: Params
    start: Params
    inner: Any


class Exploring(Tilted):
    """Some tilted steps, by which the objective may fall, and then `inner` to a maximum."""

    steps: int

    monotone: ClassVar[bool] = False
    inner_kinds: ClassVar[tuple[type, ...]] = (Ascent, Accelerated)

    def __check_init__(self) -> None:
        checks.whole_number("steps", self.steps)

    def adjust(self, proposal: Params, start: Params, bound: Bound) -> Params:
        """The next parameters while exploring, given those of the M step."""
        return proposal

    def init(self, params: Params) -> ExploringState:
        return ExploringState(params, params, (self.inner or Accelerated()).init(params))

    def step(self, state: ExploringState, bound: Bound) -> tuple[ExploringState, Verdict]:
        finisher = self.inner or Accelerated()
        inner, verdict = finisher.step(state.inner, bound)
        # An algorithm's first step is a plain one, so it starts afresh until it is to finish.
        afresh = finisher.init(self.adjust(inner.proposal, state.start, bound))
        inner = tree_where(bound.tilt.exploring, afresh, inner)
        return ExploringState(inner.proposal, state.start, inner), verdict


class AnnealedEM(Exploring):
    """Deterministic annealing: E steps use the posterior to a power that rises to 1.

    Args:
        steps: how many steps are tempered.
        power: that of the first step, from which it rises geometrically.
        inner: what takes the M steps, and then finishes; `Accelerated()` by default.
    """

    steps: int = 50
    power: float = 0.7

    def __check_init__(self) -> None:
        if checks.real_number("power", self.power, above=True) > 1:
            raise ValueError(f"power is an inverse temperature, at most 1, not {self.power!r}.")

    def tilt(self, number: Array, restart: Array) -> Tempered:
        left = jnp.maximum(1 - number.astype(float) / self.steps, 0)
        return Tempered(number < self.steps, self.power**left)

    def adjust(self, proposal: Params, start: Params, bound: Bound) -> Params:
        kept = KEPT_START * (1 - bound.tilt.power)
        return jax.tree.map(lambda new, old: new + kept * (old - new), proposal, start)


class StochasticEM(Exploring):
    """E steps draw the latent values from their posterior, by the `seed` of the fit.

    Args:
        steps: how many steps draw.
        inner: what takes the M steps, and then finishes; `Accelerated()` by default.
    """

    steps: int = 100
    words: Any = eqx.field(default=(0, 0), kw_only=True, repr=False)

    def seeded(self, words: Any) -> Self:
        return self.replace(words=words)

    def tilt(self, number: Array, restart: Array) -> Sampled:
        key = jax.random.wrap_key_data(jnp.asarray(self.words, "uint32"), impl="threefry2x32")
        # Inverted, as the restart's own number gives the key of its start.
        key = jax.random.fold_in(key, ~restart)
        return Sampled(number < self.steps, jax.random.fold_in(key, number))
