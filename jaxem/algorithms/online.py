"""The settings of EM on minibatches."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from jaxem.algorithms.minibatch import Descent, Minibatch, Scales, Stepwise
from jaxem.core import checks, constraints
from jaxem.core.chunks import round_up
from jaxem.core.model import Model

ADAM, ADAM_RATE = "adam", 0.05
# By default a batch has this many times the rows that a rough M step needs.
BATCH_ESTIMATES = 4


@functools.cache
def _adam() -> Any:
    """Built once, as equal optax optimisers do not share compiled programs."""
    import optax  # Slow to import, and stepwise EM never needs it.

    return optax.adam(ADAM_RATE)


@dataclasses.dataclass(frozen=True)
class OnlineEM:
    """EM on minibatches that all restarts share: an `algorithm` for `fit` and for `Stream`.

    `fit` ends with a pass over all rows, which gives the scores and checks the result. A restart
    that fails the check goes on by full-batch EM. The default `tol` is 5e-4 nats a row.

    Args:
        batch_size: the rows in a step. The default grows with the model.
        decay: late steps shrink as t ** -decay, from 0 to 1.
        window: forget whatever is more than about this many rows old, to follow data that drift.
        optimizer: "adam", or an optax optimiser, for one gradient step on each batch in place of
            stepwise EM.
    """

    batch_size: int | None = None
    _: dataclasses.KW_ONLY
    decay: float = 0.6
    window: int | None = None
    optimizer: Any = None

    def __post_init__(self) -> None:
        for name in ("batch_size", "window"):
            if getattr(self, name) is not None:
                checks.whole_number(name, getattr(self, name))
        if checks.real_number("decay", self.decay) > 1:
            raise ValueError(f"decay must lie between 0 and 1, not {self.decay!r}.")
        if self.optimizer not in (None, ADAM) and not hasattr(self.optimizer, "update"):
            raise ValueError(
                f"optimizer must be {ADAM!r} or such as optax.adam(0.05), not {self.optimizer!r}."
            )

    @property
    def name(self) -> str:
        """The algorithm as a summary names it."""
        return "Online EM" if self.optimizer is None else "Online gradient EM"

    def check(self, model: Model) -> None:
        """Refuse a model that minibatches cannot fit."""
        if not model.takes_batches:
            raise ValueError(
                f"OnlineEM fits mixtures, KMeans, LDA and LogJoint, but not {model.name}; "
                "use `fit` with the default algorithm."
            )
        if not model.linear and self.optimizer is None:
            raise ValueError(
                f"{model.name} has no statistics to average; give OnlineEM an optimizer, such as "
                "optax.adam(0.05), with a learning rate that suits the parameters' units."
            )

    def batch_rows(self, model: Model, least: int) -> int:
        """The rows in a batch, where a step on under `least` would be mostly overhead."""
        usual = round_up(int(max(least, BATCH_ESTIMATES * model.k * model.component_rows)))
        return self.batch_size or usual

    def steps(self, model: Model, anchored: bool, total: float) -> Minibatch:
        """The algorithm for endless rows of weight 1, where a batch stands for `total` of them."""
        sizes = model.component_rows, np.inf, self.window or np.inf, model.count_params()
        scales = Scales(*map(np.float64, (1, total, *sizes)))

        def kept(params: Any) -> Any:
            if self.optimizer is not None:
                return constraints.unconstrain(model.constraints(params), params)
            return (model.around(params, "float64") if anchored else model).natural(params)

        leaves, structure = jax.tree.flatten(jax.eval_shape(kept, model.blank()))
        settings = scales, np.float64(self.decay), anchored, (tuple(leaves), structure)
        if self.optimizer is None:
            return Stepwise(*settings, model.k)
        return Descent(*settings, _adam() if self.optimizer == ADAM else self.optimizer)
