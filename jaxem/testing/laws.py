"""What must hold for every model. A law yields a sentence for each way in which it is broken."""

import math
from collections.abc import Callable, Iterator

import jax
import numpy as np

from jaxem.engine.loop import Status
from jaxem.testing.trial import Trial

# Shares of an objective: what rounding can do to one computed twice, or in two ways.
ROUNDING, AGREEMENT = 1e-11, 1e-9
# The nats a row that an exact M step may leave, and that a converged fit may.
M_STEP_GAIN, FIT_GAIN = 5e-15, 1e-7
# Steps in the free coordinates. The least shows a bound that crosses the objective.
SCALES = (1e-4, 0.03, 0.3, 1.0)

Problems = Iterator[str]


class NotApplicable(Exception):
    """A law says nothing of this model or these data."""


def _slack(trial: Trial, value: float, share: float) -> float:
    """An objective can be near zero by chance, so its scale is at least a hundredth a row."""
    return share * max(abs(value), trial.data.total_weight / 100)


def _differ(trial: Trial, a: float, b: float, share: float) -> bool:
    return not abs(a - b) <= _slack(trial, b, share)


def _need_closed_form(trial: Trial) -> None:
    if not trial.model.closed_form:
        raise NotApplicable("the model has no M step of its own")


def start_is_valid(trial: Trial) -> Problems:
    """Starts have a finite objective."""
    for params in trial.starts:
        if not math.isfinite(value := trial.objective(params)):
            try:
                trial.bound_model.explain(params, trial.data)
            except ValueError as error:
                yield trial.violation(params, "The start") or str(error)
            yield f"The objective is {value} at a start."


def m_step_keeps_the_constraints(trial: Trial) -> Problems:
    """The M step gives finite parameters that lie in their sets."""
    _need_closed_form(trial)
    for _, params in trial.m_steps:
        if problem := trial.violation(params, "After the M step"):
            yield problem


def bound_is_tight_after_e_step(trial: Trial) -> Problems:
    """The ELBO equals the objective at the parameters of the E step."""
    for q in trial.bounds:
        bound, exact = trial.elbo(q.params, q), trial.objective(q.params)
        if _differ(trial, bound, exact, 10 * ROUNDING):
            yield (
                f"The ELBO is {bound:.12g} and the objective {exact:.12g}, so `statistics` does "
                "not total `log_partition`."
            )


def bound_is_below_objective_elsewhere(trial: Trial) -> Problems:
    """The ELBO is at most the objective at any other parameters."""
    q = trial.bounds[0]
    for scale in SCALES:
        for other in trial.either_side(q.params, scale):
            bound, exact = trial.elbo(other, q), trial.objective(other)
            if math.isnan(bound + exact) and scale < SCALES[-2]:
                yield f"The ELBO is {bound} and the objective {exact}, {scale:g} from a start."
            if bound > exact + _slack(trial, exact, 10 * ROUNDING):
                yield (
                    f"The ELBO is {bound - exact:.2g} above the objective, {scale:g} from a start: "
                    "log p(x, z) is not linear in `natural`, or the statistics are wrong."
                )


def statistics_add_over_chunks(trial: Trial) -> Problems:
    """The sums over two halves of the rows add up to those over all."""
    if trial.n_rows < 2 or trial.model.row_leaves:
        raise NotApplicable("the data cannot be halved under the same parameters")
    # Alternate rows, as a cut in the middle could fall between the chunks of the whole.
    q = trial.bounds[0]
    a, b = (trial.e_step(q.params, slice(first, None, 2)) for first in (0, 1))
    triples = zip(*(jax.tree.leaves(part.stats) for part in (a, b, q)), strict=True)
    adds = all(
        (abs(u + v - total) <= AGREEMENT * (1 + abs(u) + abs(v))).all()
        for u, v, total in jax.device_get(list(triples))
    )
    if not adds or _differ(trial, float(a.value + b.value), float(q.value), ROUNDING):
        yield "Two halves do not add up to the whole, so a row's term depends on other rows."


def gradient_of_bound_is_zero_after_m_step(trial: Trial) -> Problems:
    """The M step maximises the ELBO. Skip this for a step that is only meant to raise it."""
    _need_closed_form(trial)
    for q, params in trial.m_steps:
        if leaves := trial.gains_left(params, q, M_STEP_GAIN * trial.data.total_weight):
            yield f"The M step does not maximise the ELBO, which can still gain by {leaves}."


def objective_never_falls(trial: Trial) -> Problems:
    """No step of any restart lowers the objective, or makes it NaN."""
    for fit in trial.fit.restarts:
        steps = np.diff(fit.trace)
        if fit.status == Status.NON_FINITE:
            yield f"The objective is not finite after step {fit.n_iter + 1}."
        if steps.min(initial=0) < -_slack(trial, fit.objective, ROUNDING):
            yield f"The objective fell by {-steps.min():.2g} at step {steps.argmin() + 1}."


def fit_is_a_stationary_point(trial: Trial) -> Problems:
    """Where EM has converged, the objective's gradient is zero."""
    fit = trial.fit
    if not fit.converged or fit.collapsed:
        raise NotApplicable("the best restart has collapsed, or has not converged")
    most = FIT_GAIN * trial.data.total_weight + fit.restarts.facts.tol
    if leaves := trial.gains_left(fit.params, trial.e_step(fit.params), most):
        yield f"EM stops short of a maximum: the objective can still gain by {leaves}."


def scores_belong_to_the_returned_parameters(trial: Trial) -> Problems:
    """A fit's log-likelihood and objective are those of its parameters, in the data's units."""
    fit = trial.fit
    for name in ("log_likelihood", "objective"):
        reported, exact = getattr(fit, name), getattr(trial, name)(fit.params)
        if _differ(trial, reported, exact, AGREEMENT):
            yield f"fit.{name} is {reported:.12g}, but that of fit.params is {exact:.12g}."


LAWS: dict[str, Callable[[Trial], Problems]] = {
    law.__name__: law
    for law in (
        start_is_valid,
        m_step_keeps_the_constraints,
        bound_is_tight_after_e_step,
        bound_is_below_objective_elsewhere,
        statistics_add_over_chunks,
        gradient_of_bound_is_zero_after_m_step,
        objective_never_falls,
        fit_is_a_stationary_point,
        scores_belong_to_the_returned_parameters,
    )
}
"""By name, in the order in which one's failure explains those after it."""
