"""`fit`: check everything, then start, run and rank the restarts."""

import contextlib
import warnings
from typing import Any

import numpy as np

from jaxem.algorithms import Algorithm
from jaxem.algorithms.online import OnlineEM
from jaxem.core import checks
from jaxem.core.data import Dataset, annotate
from jaxem.core.model import Model
from jaxem.core.numerics import double_precision
from jaxem.engine import devices as hardware
from jaxem.engine import hosts, identity, loop, plan, rounds
from jaxem.engine.field import Field
from jaxem.engine.monitor import Monitor
from jaxem.engine.online import Batching
from jaxem.engine.results import Fit, FitWarning, Restarts
from jaxem.engine.runner import Runner
from jaxem.engine.search import Search
from jaxem.engine.starts import Starts, hold_fixed
from jaxem.engine.summary import Facts

# The tolerance on a sample, in its own nats: there, runs only have to tell optima apart.
SAMPLE_TOL = 1e-2
# Copies of every restart's parameters that the host holds at once.
PARAM_COPIES = 4


def _check_dtype(dtype: Any) -> str | None:
    if dtype is None:
        return None
    with contextlib.suppress(TypeError):
        dtype = np.dtype(dtype).name
    return checks.one_of("dtype", dtype, ("float32", "float64"))


def _check_restarts(restarts: Any, starts: Starts) -> int | Search:
    if restarts is None and not starts.n_given:
        return Search()
    if isinstance(restarts, Search):
        return restarts
    count = checks.whole_number("restarts", starts.n_given if restarts is None else restarts)
    if count < starts.n_given:
        raise ValueError(
            f"init has {starts.n_given} starts, but restarts is {count}; leave restarts out."
        )
    size = 8 * starts.model.param_size
    checks.require_memory(PARAM_COPIES * count * size, f"Keeping {count:,} restarts", "run fewer")
    return count


def fit(
    model: Model,
    x: Any,
    *,
    restarts: int | Search | None = None,
    algorithm: Algorithm | OnlineEM | None = None,
    tol: float | None = None,
    max_iter: int | None = None,
    init: Any = None,
    weights: Any = None,
    labels: Any = None,
    fixed: Any = None,
    dtype: Any = None,
    seed: Any = 0,
    progress: bool | None = None,
    checkpoint: Any = None,
    devices: Any = None,
) -> Fit:
    """Fit a model from many starts at once, and return the best.

    Args:
        model: such as `GaussianMixture(3)`.
        x: the data. For mixtures, an array, list or data frame of rows; NaN is a missing cell.
            A memmap, an HDF5 or Zarr array or a re-iterable source of batches is read as needed.
        restarts: how many independent starts to run to the end, all kept in `fit.restarts`. The
            default is `Search()`, which races and refines starts to reach the best optimum soonest.
        algorithm: such as `EM()`, `GradientEM()`, `Accelerated()` or `OnlineEM()`. The default is
            the fastest safe one.
        tol: the most nats that may be left to gain, in total, as estimated from the rate of
            convergence. The default is 1e-5, or 1e-8 a row if that is more. With 0, exactly
            `max_iter` steps are taken.
        max_iter: the most steps for a restart; 10,000 by default.
        init: the name of a strategy, parameters, or a dict by leaf name such as `{"means": m}`.
            Values may have a leading restart axis, and set the default number of restarts.
        weights: a weight for each row. A weight of 2 is the row twice.
        labels: the class of each row, or -1 where it is unknown.
        fixed: a dict by leaf name of values to hold. NaN leaves an entry free, and a dict such
            as `{"means": {0: m}}` holds single components.
        dtype: "float32" or "float64", to force one precision on the passes over the data.
        seed: an int or a JAX key.
        progress: whether to show a bar. By default, on long fits in a terminal or notebook.
        checkpoint: a file to write every few seconds, from which the same call resumes.
        devices: "cpu", "gpu", or some JAX devices; all of them by default. Under
            `jax.distributed`, every process makes the same call with its own rows.
    """
    if not isinstance(model, Model):
        raise ValueError(
            f"The model comes first, as in fit(GaussianMixture(3), x); got {type(model)}."
        )
    max_iter, dtype = loop.check_max_iter(max_iter), _check_dtype(dtype)
    tol = None if tol is None else checks.real_number("tol", tol)
    if labels is not None and not model.takes_labels:
        raise ValueError(f"{model.name} has no class for each row, so it cannot take labels.")

    monitor, devices = Monitor(progress), hardware.choose(devices)
    shared = hardware.span_hosts(devices)

    def read() -> Dataset:
        return annotate(model.read(x), weights, labels, model.k)

    bound, data = hosts.bind(model, read) if shared else model.bind(read())
    bound, held = hold_fixed(bound, fixed)
    starts, batching = Starts.read(bound, init, seed), None
    if isinstance(algorithm, OnlineEM):  # The default algorithm finishes what minibatches leave.
        batching, algorithm = Batching.of(algorithm, starts, devices, tol is None), None
    algorithm = loop.choose_algorithm(bound, algorithm, bound.blank())
    bound, algorithm = starts.model, algorithm.seeded(starts.words)
    restarts = _check_restarts(restarts, starts)
    machine = plan.machine_for(hardware.local(devices)[0])
    tol = bound.default_tol(data) if tol is None else tol
    tol = loop.default_tol(data.total_weight, data.row_weight) if tol is None else tol
    given, data = data, data if shared else bound.condense(data)
    if isinstance(restarts, Search) and not (tol and max_iter and algorithm.monotone):
        # Runs can only be raced if they converge, and may be paused on the way.
        restarts = max(restarts.width(bound, data, machine), starts.n_given)

    def open_field(rows: Dataset, count: int) -> Field:
        if rows is data:
            racing = isinstance(restarts, Search)
            new_runner = batching.runner if batching else Runner
            runner = new_runner(bound, data, algorithm, count, dtype, devices, saved, racing)
            return Field(runner, tol, max_iter, monitor)
        runner = Runner(bound, rows, algorithm, count, dtype, hardware.local(devices), racing=True)
        runner.ladder = plan.for_sample(runner.ladder)
        rough = max(tol, SAMPLE_TOL * rows.row_weight)
        return Field(runner, rough, max_iter, monitor.show, finish=False)

    with double_precision(), contextlib.closing(monitor):
        settings = repr((restarts, tol, max_iter, dtype))
        if batching and checkpoint is not None:
            settings += batching.digest(bound, data)
        saved = identity.open_checkpoint(checkpoint, starts, given, algorithm, settings, shared)
        if isinstance(restarts, Search):
            field, searched = restarts.run(open_field, starts, data, machine, shared)
        else:
            field, searched = open_field(data, restarts), None
            field.run(rounds.enter_starts(field, starts, restarts))
        if saved is not None:
            saved.write()

    best = Restarts(
        model,
        bound_model=bound,
        outcomes=field.outcomes._replace(params=bound.canonical(field.outcomes.params)),
        score=field.scores,
        causes=field.causes,
        traces=monitor.traces(field.outcomes),
        start=field.names,
        held=held,
        facts=Facts.of(field.runner, given, tol),
        data=given,
        search=searched,
        starts=starts,
    ).best
    if not np.isfinite(best.objective):
        bound.explain(best.working_params, data)
    for note in best.notes:
        warnings.warn(note, FitWarning, stacklevel=2)
    return best
