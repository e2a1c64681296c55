"""The only E step and the only ELBO.

With A(eta) the weighted sum of `log_partition` over rows, and eta0 = natural(params0):

    E step:  A0, stats = value_and_grad(A)(eta0)
    ELBO:    A0 + <stats, natural(params) - eta0> + log_prior(params)

That is E_q[log p(x, z)] + H(q) for the posterior q at params0, as H(q) = A0 - <stats, eta0>.

Where log p(x, z) is not linear in any eta, no statistics can stand for the rows. The bound then
keeps them, with q. In a fit it keeps only its own first two derivatives, for a Newton step.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxem.core.chunks import Block, Rows
from jaxem.core.model import Model, Module, Params
from jaxem.core.numerics import Precision, tree_dot, tree_take


class Sums(NamedTuple):
    """What a pass adds up. Sums over different rows add."""

    value: Array
    weight: Array
    stats: PyTree
    """The gradient of `value` by eta, or None in a pass for the value alone."""
    likelihood: Array | None = None
    """In a tilted pass, what `value` would be without the tilt."""


class Bound(Module):
    """The result of an E step: a lower bound on the objective, to be called with parameters."""

    model: Model
    params: Params
    """The parameters at which the E step was taken."""
    eta: PyTree
    stats: PyTree
    """The expected sufficient statistics, shaped like `eta`."""
    value: Array
    """The bound at `params` without the prior: the log-likelihood, after an exact E step."""
    weight: Array
    """The total weight of the observations."""
    tilt: Any = None
    """How the E step departed from the posterior, if it did."""
    likelihood: Array | None = None
    """After a tilted E step, the log-likelihood."""
    blocks: list[Block] | None = None
    """The rows with their responsibilities, where the model is not linear."""

    @property
    def objective(self) -> Array:
        """The bound at `params`."""
        return self.value + self.model.log_prior(self.params)

    def gain(self, params: Params) -> Array:
        """The bound at `params` less `objective`, free of the rounding error of a large total."""
        prior = self.model.log_prior(params) - self.model.log_prior(self.params)
        if self.blocks is not None:
            there = expect(self.model, params, self.blocks, widest(), with_stats=False)
            return there.value - self.value + prior
        change = jax.tree.map(jnp.subtract, self.model.natural(params), self.eta)
        gain = tree_dot(self.stats, change) + prior
        return gain if self.model.linear else gain + self.stats.bend(change.params)

    def __call__(self, params: Params) -> Array:
        return self.objective + self.gain(params)

    def maximize(self) -> Params:
        """The closed-form M step."""
        return self.model.hold(self.model.m_step(self.stats, self.params))


def widest() -> Precision:
    """JAX's default float, in the form that does not cancel."""
    return Precision(jnp.result_type(float).name, anchored=True)


def in_form(model: Model, params: Params, precision: Precision) -> Model:
    """The model as a pass in `precision` uses it at `params`."""
    return model.around(params, precision.dtype) if precision.anchored else model


def rounded(eta: PyTree, precision: Precision) -> PyTree:
    """Natural parameters in the dtype of the pass."""
    return jax.tree.map(lambda leaf: leaf.astype(precision.dtype), eta)


def no_sums(eta: PyTree, with_stats: bool = True, tilted: bool = False) -> Sums:
    """The sums over no rows, in the widest float, so that error does not grow with their number."""
    stats = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape), eta) if with_stats else None
    return Sums(jnp.zeros(()), jnp.zeros(()), stats, jnp.zeros(()) if tilted else None)


def _encoded(model: Model, rows: Rows) -> Rows:
    return rows._replace(x=model.encode(rows.x))


def sweep(
    model: Model, eta: PyTree, block: Block, sums: Sums, precision: Precision, tilt: Any = None
) -> Sums:
    """Add a block's rows to `sums`. The gradient is taken chunk by chunk, so nothing is stored."""
    eta = rounded(eta, precision)
    prepared = model.prepare(eta)

    def add_chunk(i: Array, sums: Sums) -> Sums:
        rows = _encoded(model, tree_take(block.rows, i))
        likelihood = sums.likelihood
        with jax.default_matmul_precision(precision.products):
            if tilt is not None:
                untilted = model.log_partition(eta, rows) + model.log_base(rows)
                likelihood += (untilted * rows.weights).sum()
                rows = rows._replace(tilt=tilt.for_chunk(i, rows.weights))
            if sums.stats is None:
                value, stats = (model.log_partition(eta, rows) * rows.weights).sum(), None
            else:
                value, stats = model.statistics(prepared, rows, sums.stats)
        value += (model.log_base(rows) * rows.weights).sum()
        weight = (model.observations(rows) * rows.weights).sum()
        return Sums(sums.value + value, sums.weight + weight, stats, likelihood)

    def add_all(sums: Sums) -> Sums:
        if block.used is not None:
            return jax.lax.fori_loop(0, block.used, add_chunk, sums)
        # A loop of known length, which the caller may differentiate without keeping every chunk.
        return jax.lax.fori_loop(0, len(block.rows.weights), jax.checkpoint(add_chunk), sums)

    if sums.stats is None:
        return add_all(sums)
    sums = add_all(sums._replace(stats=model.open_tally(prepared, sums.stats)))
    return sums._replace(stats=model.close_tally(prepared, sums.stats))


def make_bound(
    model: Model, params: Params, eta: PyTree, sums: Sums, single: Any, tilt: Any = None
) -> Bound:
    """The bound from the sums of a pass. `single`, which may be traced, says it was in float32."""
    value = sums.value if tilt is None or tilt.own_objective else sums.likelihood
    assert value is not None
    if sums.stats is not None:
        # Rounding eta shifts every row alike, which would dominate the error: undo it.
        lost = jax.tree.map(lambda a: jnp.where(single, a - a.astype("float32"), 0), eta)
        value += tree_dot(sums.stats, jax.lax.stop_gradient(lost))
    return Bound(model, params, eta, sums.stats, value, sums.weight, tilt, sums.likelihood)


def expect(
    model: Model,
    params: Params,
    blocks: Iterable[Block],
    precision: Precision,
    with_stats: bool = True,
    tilt: Any = None,
    keep_rows: bool = True,
) -> Bound:
    """The E step over blocks that are on the device.

    Without `keep_rows`, the bound of a model that is not linear holds only near `params`.
    """
    model = in_form(model, params, precision)
    eta = model.natural(params)
    blocks, sums = list(blocks), no_sums(eta, with_stats, tilt is not None)
    for number, block in enumerate(blocks):
        own = tilt and tilt.for_block(number)
        sums = sweep(model, eta, block, sums, precision, own)
    bound = make_bound(model, params, eta, sums, precision.dtype == "float32", tilt)
    if model.linear or not (with_stats and keep_rows):
        return bound
    return bound.replace(blocks=[_with_posterior(model, eta, block) for block in blocks])


def _with_posterior(model: Model, eta: PyTree, block: Block) -> Block:
    q = block.rows.responsibilities
    if q is None:
        q = map_chunks(model, lambda rows, _: model.posterior(eta, rows), block)
    return Block(block.rows._replace(responsibilities=q))


def map_chunks(model: Model, function: Callable[[Rows, Array], Array], block: Block) -> Array:
    """Per-row results of `function(rows, chunk number)`, as `[chunks, ..., rows]`."""
    numbers = jnp.arange(len(block.rows.weights))
    return jax.lax.map(lambda c: function(_encoded(model, c[0]), c[1]), (block.rows, numbers))
