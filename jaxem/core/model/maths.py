"""The part of the model protocol that runs on the device."""

import abc
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from jaxem.core import constraints
from jaxem.core.chunks import Rows
from jaxem.core.model.module import Module, Params


class Maths(Module):
    """A model's density, steps, precision and units."""

    k: int = eqx.field(static=True)
    fixed: Params = eqx.field(default=None, kw_only=True, repr=False)
    """Values to hold, shaped like the parameters, with NaN wherever a value is free."""

    strategies: ClassVar[tuple[str, ...]] = ("random",)
    """The names of the ways to start. Restart i takes strategy i modulo their number."""
    default_strategies: ClassVar[int | None] = None
    """How many of the first strategies are used unless `init` names one; all if None."""
    batch_starts: ClassVar[bool] = True
    """Whether `start` gains from being vmapped."""
    wide_vectors: ClassVar[bool] = True
    """Whether a pass gains from 512-bit vectors, as loops over rows do and short loops do not."""
    value_is_cheaper: ClassVar[bool] = True
    """Whether `log_partition` alone takes less time than `statistics`, which gives it too."""
    accelerates: ClassVar[bool] = True
    """Whether `Accelerated()` suits it, and so is the default."""
    takes_labels: ClassVar[bool] = False
    """Whether `log_partition` honours `rows.labels` and `rows.responsibilities`."""
    takes_tilt: ClassVar[bool] = False
    """Whether `log_partition` honours `rows.tilt`, which annealed, stochastic and hard EM need."""
    linear: ClassVar[bool] = True
    """Whether log p(x, z) is linear in eta. If not, eta is an `Expansion`, from core/newton.py."""
    default_dtype: ClassVar[str | None] = None
    """The dtype of every pass, where `amplification` cannot tell when float32 is safe."""

    @property
    def name(self) -> str:
        """The model as a summary names it."""
        return f"{type(self).__name__}({self.k})"

    # The maths. It is traced for one restart and one chunk, with rows on the last axis.

    @abc.abstractmethod
    def natural(self, params: Params) -> PyTree:
        """The parameters in which log p(x, z) is linear."""

    @abc.abstractmethod
    def log_partition(self, eta: PyTree, rows: Rows) -> Float[Array, " n"]:
        """log p(x) of each row, less `log_base`, computed in the dtype of `eta`."""

    def log_base(self, rows: Rows) -> Array | float:
        """The part of each row's log-density that no parameter touches."""
        return 0.0

    def observations(self, rows: Rows) -> Array | float:
        """How many observations each row holds, as the data's `total_weight` counts them."""
        return 1.0

    def log_prior(self, params: Params) -> Array | float:
        """What the objective adds to the log-likelihood."""
        return 0.0

    @property
    def closed_form(self) -> bool:
        """Whether `m_step` maximises the bound."""
        return type(self).m_step is not Maths.m_step

    def m_step(self, stats: PyTree, params: Params) -> Params:
        """The parameters that maximise <stats, natural> + log_prior. `params` are the last ones."""
        raise NotImplementedError(f"{self.name} has no closed-form M step; use GradientEM().")

    def shortcut(self, stats: PyTree, params: Params, plain: Params) -> Params | None:
        """A better guess at Newton's step than the M step's `plain`, which `Accelerated` tries."""
        return None

    def for_gradient_steps(self) -> Self:
        """The model as `GradientEM` uses it, where that needs other statistics than `m_step`."""
        return self

    @abc.abstractmethod
    def constraints(self, params: Params) -> PyTree:
        """A tree of constraints like `params`, whose coordinates may be scaled to suit them."""

    @abc.abstractmethod
    def start(self, key: PRNGKeyArray, rows: Rows, strategy: Array, given: Params) -> Params:
        """Parameters to start from, that suit the values in `given` (None, or like `fixed`)."""

    def prepare(self, eta: PyTree) -> PyTree:
        """What `statistics` is given in place of eta. It is made once for many chunks."""
        return eta

    def open_tally(self, prepared: PyTree, totals: PyTree) -> PyTree:
        """What `statistics` adds to in place of `totals`, over the chunks of one block."""
        return totals

    def close_tally(self, prepared: PyTree, tally: PyTree) -> PyTree:
        """The totals again, after the block."""
        return tally

    def statistics(self, eta: PyTree, rows: Rows, totals: PyTree) -> tuple[Array, PyTree]:
        """One chunk's weighted `log_partition`, and `totals` plus its gradient.

        This is the E step. Override it only to reach the same numbers by a faster layout.
        """
        value, stats = jax.value_and_grad(
            lambda eta: (self.log_partition(eta, rows) * rows.weights).sum()
        )(eta)
        return value, jax.tree.map(jnp.add, totals, stats)

    def hold(self, params: Params, fixed: Params = None) -> Params:
        """`params` with the fixed values put in."""
        fixed = self.fixed if fixed is None else fixed
        if fixed is None:
            return params
        return constraints.each(lambda c, *v: c.hold(*v), self.constraints(params), params, fixed)

    def implied(self, given: Params) -> Params:
        """`fixed`, with whatever EM can never change in the starts `given`, a batch on the host."""
        return self.fixed

    # Precision.

    def around(self, params: Params, dtype: str) -> Self:
        """The model in a form that does not cancel near `params`, for passes in `dtype`."""
        return self

    def amplification(self, params: Params) -> Array | float:
        """By how many times cancellation magnifies the roundoff in a row's log-density."""
        return 1.0

    # Units. Parameters may be NumPy or JAX arrays, with any leading axes.

    def encode(self, x: PyTree) -> PyTree:
        """A chunk in the units that the maths works in."""
        return x

    def to_data_units(self, params: Params) -> Params:
        """Working parameters as the user sees them."""
        return params

    def to_working_units(self, params: Params) -> Params:
        """The inverse of `to_data_units`."""
        return params

    def to_data_score(self, value: Any) -> Any:
        """An objective as the user sees it, where it depends on the working units."""
        return value

    def nat(self, value: Any, weight: Any) -> Any:
        """How much of the objective counts as one nat, where rows of this weight total `value`."""
        return 1.0
