"""One restart's step, and the rules that end it. Every driver is a loop around `advance`."""

import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxem.algorithms import Accelerated, Algorithm, Verdict, plain_algorithm
from jaxem.core import checks, newton
from jaxem.core.bound import Bound
from jaxem.core.model import Model, Params
from jaxem.core.numerics import tree_dot, tree_where
from jaxem.core.tilts import Tilt


class Status(enum.StrEnum):
    """Why a restart stopped."""

    RUNNING = "running"
    CONVERGED = "converged"
    MAX_ITER = "max_iter"
    DECREASED = "decreased"
    """The objective fell by more than rounding: the M step does not maximise the bound."""
    NON_FINITE = "non_finite"
    IMPRECISE = "imprecise"
    """It needs a safer precision, to which `fit` moves it. No result has this status."""
    DROPPED = "dropped"
    """It fell behind in a `Search`, and was not taken to its end."""

    @property
    def code(self) -> int:
        """The number that stands for it in arrays."""
        return list(Status).index(self)


# The remaining gain must be within the tolerance at this many steps in a row.
CALM_STEPS = 2
# Steps without a new best objective, plus a quarter of those taken, after which only noise is left.
PATIENCE = 10
# A fall counts when it is this many times the worst that rounding can do.
FALL_MARGIN = 16
# What is kept of a Newton step by which the objective would fall by over so many roundoffs.
SHORTEN, OVERSHOOT = 0.25, 4
# At a kink, such steps gain a little for ever. Under this share of the tolerance, that is nothing.
LEAST_GAIN = 0.01
DEFAULT_MAX_ITER = 10_000
# Acceleration keeps about twenty copies of the parameters, so by default only of this many.
MAX_ACCELERATED = 1 << 18
# The default tolerance in nats, and the number of rows beyond which it grows with them.
DEFAULT_TOL, DEFAULT_TOL_ROWS = 1e-5, 1000


class Limits(NamedTuple):
    """When to stop. These are values, so changing them needs no compile."""

    tol: Any
    max_iter: Any
    eps: Any
    """The unit roundoff of the pass."""
    max_error: Any = float("inf")
    """The error in a row's log-density at which to give way to a safer precision, if any."""


class Outcome(NamedTuple):
    """Where a restart has got to."""

    params: Params
    objective: Any
    log_likelihood: Any
    status: Any
    n_iter: Any
    n_passes: Any


class State(NamedTuple):
    """All that a running restart carries from one step to the next."""

    outcome: Outcome
    algorithm: Any
    fresh: Any
    """Whether `outcome.params` have yet to be evaluated, in this precision."""
    calm: Any
    best: Any
    stale: Any
    restart: Any
    """Its number, from which a random algorithm takes its key."""


def default_tol(total_weight: Any, row_weight: Any) -> Any:
    """1e-5 nats for small tables, and 1e-8 a row for large ones: far below sampling error."""
    larger = total_weight / DEFAULT_TOL_ROWS > row_weight
    return DEFAULT_TOL * (larger * total_weight / DEFAULT_TOL_ROWS + (1 - larger) * row_weight)


def choose_algorithm(model: Model, algorithm: Algorithm | None, params: Params) -> Algorithm:
    """The caller's algorithm, checked, or the fastest safe one."""
    if algorithm is None:
        size = sum(np.size(leaf) for leaf in jax.tree.leaves(params))
        suits = model.accelerates and size <= MAX_ACCELERATED
        return Accelerated() if suits else plain_algorithm(model)
    if not isinstance(algorithm, Algorithm):
        raise ValueError(f"algorithm must be such as jaxem.EM(), not {algorithm!r}.")
    algorithm.check(model)
    return algorithm


def check_max_iter(max_iter: int | None) -> int:
    """The caller's limit on steps, checked, or the default."""
    return DEFAULT_MAX_ITER if max_iter is None else checks.whole_number("max_iter", max_iter, 0)


def begin(algorithm: Algorithm, outcome: Outcome, restart: Any = 0) -> State:
    """The state that takes up `outcome` where it stands."""
    zero = jnp.zeros((), jnp.int32)
    running = outcome._replace(status=zero + Status.RUNNING.code)
    lowest = jnp.full((), -jnp.inf, float)
    inner = algorithm.init(outcome.params)
    return State(running, inner, jnp.array(True), zero, lowest, zero, zero + restart)


def next_tilt(algorithm: Algorithm, state: State) -> Tilt | None:
    """How the E step at the algorithm's proposal is to depart from the posterior."""
    return algorithm.tilt(state.outcome.n_iter + ~state.fresh, state.restart)


def _shortened(state: State, bound: Bound, limits: Limits) -> tuple[Any, Any]:
    """Whether a Newton step has overshot, and the algorithm's state with a shorter one."""
    last = state.outcome
    rounding = OVERSHOOT * limits.eps * (jnp.abs(last.objective) + bound.weight)
    # While an algorithm explores, only a fall of over a nat a row is put down to the M step.
    slack = jnp.where(state.best > -jnp.inf, rounding, bound.weight)
    held = (bound.objective >= last.objective - slack) & jnp.isfinite(bound.objective)
    move = jax.tree.map(jnp.subtract, bound.params, last.params)
    length = tree_dot(move, move)
    shorter = jax.tree.map(lambda old, change: old + SHORTEN * change, last.params, move)
    overshot = ~state.fresh & ~held & (length > 0) & jnp.isfinite(length)
    return overshot, state.algorithm._replace(proposal=shorter)


def advance(
    algorithm: Algorithm, state: State, bound: Bound, amplification: Any, limits: Limits
) -> State:
    """The state after the E step `bound` at the algorithm's proposal."""
    last = state.outcome
    if bound.stats is None:  # A pass for the objective alone, with no step to follow.
        inner, verdict = state.algorithm, Verdict(jnp.array(True), jnp.array(jnp.inf))
    else:
        inner, verdict = algorithm.step(state.algorithm, bound)
    objective, monotone, compared = bound.objective, algorithm.monotone, ~state.fresh
    if bound.tilt is not None:
        # Falls and plateaus count from the first iterate after the exploring.
        monotone, compared = True, state.best > -jnp.inf
    # The objectives of two minibatches cannot tell whether a step overshot.
    by_newton = monotone and not (bound.model.linear or bound.model.closed_form)
    if by_newton:
        overshot, retry = _shortened(state, bound, limits)
        overshot &= verdict.accepted
        inner, compared = tree_where(overshot, retry, inner), False
        verdict = verdict._replace(accepted=verdict.accepted & ~overshot)

    nat = bound.model.nat(bound.value, bound.weight)
    error = limits.eps * amplification
    noise = FALL_MARGIN * (error * bound.weight + limits.eps * jnp.abs(objective))
    broken = verdict.accepted & ~jnp.isfinite(objective)
    fell = verdict.accepted & compared & (objective < last.objective - noise) & monotone
    # Any trouble may be the precision's fault, so a safer one gets to try first.
    coarse = verdict.accepted & (error > limits.max_error * nat)
    imprecise = jnp.isfinite(limits.max_error) & (coarse | broken | fell)
    taken = verdict.accepted & ~broken & ~imprecise

    n_iter = last.n_iter + (taken & ~state.fresh)
    near = verdict.remaining <= limits.tol * nat
    calm = jnp.where(taken, (state.calm + 1) * near, state.calm)
    improved = taken & (objective > state.best + by_newton * LEAST_GAIN * limits.tol)
    stale = jnp.where(improved, 0, state.stale + (~overshot if by_newton else 1))
    best = jnp.where(improved, objective, state.best)
    if bound.tilt is not None:
        calm, stale, best = tree_where(bound.tilt.exploring, (0, 0, -jnp.inf), (calm, stale, best))
    stuck = (stale > PATIENCE + n_iter // 4) & monotone
    if by_newton:
        stuck |= taken & newton.has_collapsed(bound)
    endings = {
        Status.IMPRECISE: imprecise,
        Status.NON_FINITE: broken,
        Status.DECREASED: fell,
        Status.CONVERGED: (limits.tol > 0) & ((calm >= CALM_STEPS) | stuck),
        Status.MAX_ITER: n_iter >= limits.max_iter,
    }
    status = jnp.int32(Status.RUNNING.code)
    for ending, reached in reversed(endings.items()):
        status = jnp.where(reached, ending.code, status)

    likelihood = bound.value if bound.likelihood is None else bound.likelihood
    new = last._replace(params=bound.params, objective=objective, log_likelihood=likelihood)
    outcome = tree_where(taken, new, last)._replace(
        status=status, n_iter=n_iter, n_passes=last.n_passes + 1
    )
    moved = State(outcome, inner, jnp.array(False), calm, best, stale, state.restart)
    # A stopped restart's algorithm runs on unheeded. The next pass is then plainly at the proposal
    # that `step` has just scored, and the compiler shares that work.
    return tree_where(last.status == Status.RUNNING.code, moved, state)._replace(algorithm=inner)
