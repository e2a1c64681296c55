"""`fit`: check everything, then start, run and rank the restarts."""

import contextlib
import functools
import warnings
from typing import Any

import jax
import numpy as np

from jaxem.algorithms import Algorithm
from jaxem.core import checks
from jaxem.core.chunks import n_rows
from jaxem.core.data import Dataset, annotate
from jaxem.core.model import Model
from jaxem.core.numerics import double_precision
from jaxem.engine import devices as hardware
from jaxem.engine import hosts, identity, loop
from jaxem.engine.checkpoint import Checkpoint
from jaxem.engine.monitor import Monitor
from jaxem.engine.ranking import rank
from jaxem.engine.results import Fit, FitWarning, Restarts
from jaxem.engine.runner import Runner, not_started
from jaxem.engine.starts import Starts, hold_fixed

DEFAULT_RESTARTS = 32
# Copies of every restart's parameters that the host holds at once.
PARAM_COPIES = 4


def _check_dtype(dtype: Any) -> str | None:
    if dtype is None:
        return None
    with contextlib.suppress(TypeError):
        dtype = np.dtype(dtype).name
    return checks.one_of("dtype", dtype, ("float32", "float64"))


def _open_checkpoint(
    path: Any, starts: Starts, data: Dataset, algorithm: Algorithm, settings: str, shared: bool
) -> Checkpoint | None:
    """The checkpoint, if there is one. Processes that share the fit must agree on everything."""
    if path is None and not shared:
        return None
    digests = {
        "settings": identity.of_values(settings, starts.words, starts.strategies, starts.given),
        "model, algorithm or versions": identity.of_step(starts.model, algorithm, data),
    }
    if shared:
        hosts.require_same("model or options", (digests, path is None))
    if path is None:
        return None
    rows = functools.partial(identity.of_data, starts.model, data)
    digests = {"data": identity.of_values(hosts.gather(rows) if shared else rows())} | digests
    if not shared:
        return Checkpoint(path, digests)
    opened: list[Checkpoint] = []
    hosts.gather(lambda: opened.append(Checkpoint(path, digests, jax.process_index() == 0)))
    hosts.require_same("checkpoint file", opened[0].position)
    return opened[0]


def _count_restarts(restarts: Any, starts: Starts, default: int | None) -> int:
    given = 0 if starts.given is None else n_rows(starts.given)
    count = (given or default or DEFAULT_RESTARTS) if restarts is None else restarts
    count = checks.whole_number("restarts", count)
    if count < given:
        raise ValueError(f"init has {given} starts, but restarts is {count}; leave restarts out.")
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(starts.model.blank()))
    checks.require_memory(PARAM_COPIES * count * size, f"Keeping {count:,} restarts", "run fewer")
    return count


def fit(
    model: Model,
    x: Any,
    *,
    restarts: int | None = None,
    algorithm: Algorithm | None = None,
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
        restarts: how many independent starts to run to the end. All are kept in `fit.restarts`.
        algorithm: such as `EM()`, `GradientEM()` or `Accelerated()`. The default is the fastest
            safe one.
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
    algorithm = loop.choose_algorithm(bound, algorithm, bound.blank())
    starts = Starts.read(bound, init, seed)
    bound, algorithm = starts.model, algorithm.seeded(starts.words)
    numbers = np.arange(_count_restarts(restarts, starts, bound.default_restarts(data)))
    tol = bound.default_tol(data) if tol is None else tol
    tol = loop.default_tol(data.total_weight, data.row_weight) if tol is None else tol

    with double_precision(), contextlib.closing(monitor):
        settings = repr((len(numbers), tol, max_iter, dtype))
        saved = _open_checkpoint(checkpoint, starts, data, algorithm, settings, shared)
        runner = Runner(bound, data, algorithm, len(numbers), dtype, devices, saved)
        first = starts.draw(data.whole, numbers, runner.machine.workers, runner.feed.homes[0])
        outcomes = not_started(first)
        runner.run(outcomes, numbers, tol, max_iter, monitor)
        scores, causes = rank(runner, outcomes)
        if saved is not None:
            saved.write()

    best = Restarts.collect(
        model,
        runner,
        outcomes,
        scores,
        causes,
        monitor.traces(outcomes),
        starts.names(numbers),
        held,
        tol,
    ).best
    if not np.isfinite(best.objective):
        bound.explain(best.working_params, data)
    for note in best.notes:
        warnings.warn(note, FitWarning, stacklevel=2)
    return best
