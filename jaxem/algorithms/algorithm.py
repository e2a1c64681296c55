"""The protocol between an algorithm and the engine."""

import abc
from typing import Any, ClassVar, NamedTuple, Self

from jaxtyping import Array

from jaxem.core.bound import Bound
from jaxem.core.model import Model, Module, Params
from jaxem.core.tilts import Tilt


class Verdict(NamedTuple):
    """What an algorithm makes of the proposal that was just evaluated."""

    accepted: Array
    """Whether it is the new iterate."""
    remaining: Array
    """An estimate of how much more the objective can gain from it."""


class Algorithm(Module):
    """A pure `init` and `step`, whose state has a field `proposal`.

    The engine takes the E step at `state.proposal`, wherever the data are, and passes the bound
    to `step`. The first proposal is the start itself, and is always accepted.
    """

    monotone: ClassVar[bool] = True
    """Whether a fall in the objective between accepted iterates is a fault."""

    def check(self, model: Model) -> None:
        """Refuse a model that this algorithm cannot fit."""

    def seeded(self, words: Any) -> Self:
        """The algorithm with the two words of the fit's key, if it draws random numbers."""
        return self

    def prepare(self, model: Model) -> Model:
        """The model as this algorithm's passes use it."""
        return model

    def tilt(self, number: Array, restart: Array) -> Tilt | None:
        """How the E step at a restart's iterate `number` departs from the posterior, if at all."""
        return None

    @abc.abstractmethod
    def init(self, params: Params) -> Any:
        """The state that proposes `params`."""

    @abc.abstractmethod
    def step(self, state: Any, bound: Bound) -> tuple[Any, Verdict]:
        """The next state, given the E step at `state.proposal`."""

    @property
    def name(self) -> str:
        """The algorithm as a summary names it."""
        return type(self).__name__
