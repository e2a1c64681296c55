"""The pure layer: functions of arrays, safe under the caller's own jit, vmap and grad.

They work in the data's own units and in JAX's default float, on the anchored form of the model,
which does not cancel.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxem.algorithms import Algorithm, plain_algorithm
from jaxem.core import bound as bounds
from jaxem.core.bound import Bound, widest
from jaxem.core.chunks import Block, Rows, chunk, n_rows
from jaxem.core.model import Model, Params
from jaxem.core.numerics import exact_products, in_any_batch
from jaxem.engine import loop, plan
from jaxem.engine.programs import step
from jaxem.engine.starts import seed_words
from jaxem.engine.workload import groups

# The caller may vmap, so chunks leave room for this many restarts.
ASSUMED_LANES = 4


def _floats(params: Params) -> Params:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, float), params)


def _block(model: Model, rows: Rows) -> Block:
    n, machine = n_rows(rows), plan.machine_for(jax.local_devices()[0])
    size = machine.chunk_size(model.cost(rows.x, True), ASSUMED_LANES, n)
    return chunk(rows, -(-n // -(-n // size)))


@functools.partial(jax.jit, static_argnums=0)
def _on_device(function: Callable, model: Model, rows: Rows, arguments: tuple) -> Any:
    """Traced rows cannot be sorted by their gaps, so the program branches on whether any exist."""

    def apply(x: Any) -> Any:
        return function(model, [_block(model, rows._replace(x=x))], *arguments)

    if model.with_gaps(rows.x) is None:
        return apply(rows.x)
    flags = [jnp.isnan(leaf).any() for leaf in jax.tree.leaves(rows.x)]
    gappy = in_any_batch(jnp.stack(flags).any())
    return jax.lax.cond(gappy, lambda: apply(model.with_gaps(rows.x)), lambda: apply(rows.x))


def _over_rows(function: Callable, model: Model, x: Any, extras: Rows, *arguments: Any) -> Any:
    """`function(model, blocks, *arguments)` for rows that are on the host or on the device."""
    data = model.read(x)
    on_device = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(data.x))
    model, n = model.shaped(data.x), len(data)
    shapes = {"weights": (n,), "labels": (n,), "responsibilities": (n, model.k)}
    given = {name: getattr(extras, name) for name in shapes if getattr(extras, name) is not None}
    for name, value in given.items():
        if name != "weights" and not model.takes_labels:
            raise ValueError(f"{model.name} has no class for each row, so it cannot take {name}.")
        if np.shape(value) != shapes[name]:
            raise ValueError(f"{name} has shape {np.shape(value)}; expected {shapes[name]}.")
    rows = Rows(data.x, jnp.ones(n))._replace(**{k: jnp.asarray(v) for k, v in given.items()})
    rows = rows._replace(weights=rows.weights.astype(float))
    with exact_products():
        if on_device:
            return _on_device(function, model, rows, arguments)
        model.check(data)
        rows = rows._replace(x=data.take(slice(None)).x)
        return function(
            model, [_block(model, group) for _, group in groups(model, rows)], *arguments
        )


@jax.jit
def _expect(model: Model, blocks: list[Block], params: Params) -> Bound:
    return bounds.expect(model, params, blocks, widest())


@jax.jit
def _log_likelihood(model: Model, blocks: list[Block], params: Params) -> Array:
    return bounds.expect(model, params, blocks, widest(), with_stats=False).value


def e_step(
    model: Model,
    params: Params,
    x: Any,
    *,
    weights: Any = None,
    labels: Any = None,
    responsibilities: Any = None,
) -> Bound:
    """The posterior at `params`, as the bound that it gives and its expected statistics.

    With `responsibilities` `[n, k]`, those stand in for the posterior over components.
    """
    extras = Rows(None, weights, labels, responsibilities)
    return _over_rows(_expect, model, x, extras, _floats(params))


def _rebased(model: Model, q: Bound) -> Bound:
    """The same q under `model`, whose prior may differ from that of the E step."""
    if q.blocks is not None:
        model = model.shaped(jax.tree.map(lambda leaf: leaf[0, ..., 0][None], q.blocks[0].rows.x))
    return q.replace(model=bounds.in_form(model, q.params, widest()))


@jax.jit
def _maximize(model: Model, algorithm: Any, q: Bound) -> Params:
    return algorithm.maximize(_rebased(model, q))


def m_step(model: Model, params: Params, q: Bound) -> Params:
    """The parameters that maximise the ELBO for `q`: in closed form, or else by its gradient.

    The statistics are relative to the parameters of the E step, which `q` holds, so `params` only
    have to be of the same kind.
    """
    structure: Any = jax.tree.structure(params)
    if structure != jax.tree.structure(q.params):
        raise ValueError("params and q are of different models; call m_step(model, params, q).")
    with exact_products():
        return _maximize(model, plain_algorithm(model), q)


@jax.jit
def _elbo(model: Model, params: Params, q: Bound) -> Array:
    return _rebased(model, q)(params)


def elbo(model: Model, params: Params, q: Any, x: Any = None) -> Array:
    """E_q[log p(x, z | params)] + H(q) + log_prior(params).

    `q` is the result of `e_step`, which holds all that is needed of the data, or responsibilities
    `[n, k]` for the rows `x`.
    """
    if not isinstance(q, Bound):
        q = e_step(model, jax.lax.stop_gradient(_floats(params)), x, responsibilities=q)
    with exact_products():
        return _elbo(model, _floats(params), q)


def log_likelihood(
    model: Model, params: Params, x: Any, *, weights: Any = None, labels: Any = None
) -> Array:
    """The total log-likelihood, without any prior."""
    return _over_rows(_log_likelihood, model, x, Rows(None, weights, labels), _floats(params))


class Run(NamedTuple):
    """The result of `run`."""

    params: Params
    objective: Array
    log_likelihood: Array
    status: Array
    """The `code` of a `Status`."""
    n_iter: Array
    n_passes: Array
    trace: Array
    """`[max_iter + 1]`: the objective at the start and after each step, then NaN."""

    @property
    def converged(self) -> Array:
        """Whether at most `tol` is left to gain, or less than this precision can show."""
        return self.status == loop.Status.CONVERGED.code


@jax.jit
def _run(
    model: Model, blocks: list[Block], algorithm: Algorithm, params: Params, tol: Any, trace: Array
) -> Run:
    precision = widest()
    if tol is None:
        weight = sum(block.rows.weights.sum() for block in blocks)
        count = sum((block.rows.weights > 0).sum() for block in blocks)
        tol = loop.default_tol(weight, jnp.minimum(1, weight / count))
    limits = loop.Limits(tol, len(trace) - 1, precision.eps)

    def body(carry: tuple[loop.State, Array]) -> tuple[loop.State, Array]:
        state = step(model, algorithm, carry[0], blocks, limits, precision)
        return state, carry[1].at[state.outcome.n_iter].set(state.outcome.objective)

    zero = jnp.zeros((), jnp.int32)
    first = loop.begin(algorithm, loop.Outcome(params, trace[0], trace[0], zero, zero, zero))
    state, trace = jax.lax.while_loop(
        lambda carry: carry[0].outcome.status == loop.Status.RUNNING.code, body, (first, trace)
    )
    return Run(*state.outcome, trace)


def _words(seed: Any) -> Any:
    """As `seed_words`, for a seed that may be traced."""
    if not isinstance(seed, jax.core.Tracer):
        return seed_words(seed)
    is_number = seed.ndim == 0 and jnp.issubdtype(seed.dtype, jnp.integer)
    return jax.random.key_data(jax.random.key(seed) if is_number else seed)[-2:]


def run(
    model: Model,
    params: Params,
    x: Any,
    *,
    algorithm: Algorithm | None = None,
    tol: Any = None,
    max_iter: int | None = None,
    weights: Any = None,
    labels: Any = None,
    seed: Any = 0,
) -> Run:
    """The whole loop from `params`, as one function that vmaps over starts and data sets.

    The options are those of `fit`. A failure is a status, never an exception.
    """
    algorithm = loop.choose_algorithm(model, algorithm, params).seeded(_words(seed))
    trace = jnp.full(loop.check_max_iter(max_iter) + 1, jnp.nan, float)
    extras = Rows(None, weights, labels)
    return _over_rows(_run, model, x, extras, algorithm, _floats(params), tol, trace)
