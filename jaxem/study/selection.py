"""`select`: fit several models to the same data, and compare them."""

import threading
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxem.core import checks
from jaxem.core.data import Dataset
from jaxem.core.model import Model
from jaxem.engine import devices as hardware
from jaxem.engine import plan
from jaxem.engine.fit import fit as fit_model
from jaxem.engine.loop import Status
from jaxem.engine.ranking import SAME_SCORE
from jaxem.engine.results import Fit, FitWarning
from jaxem.engine.search import Search
from jaxem.models import Mixture
from jaxem.study.comparison import CRITERIA, Row, Selection
from jaxem.study.padding import Padded, share_programs

# Options that name components, and so would mean something else in a padded model.
PARTICULAR = ("fixed", "labels")
# The most models that are fitted at once. Each takes further threads for its restarts.
MAX_WORKERS = 4
# The runs in a round of a narrow search; the efforts of a short one and of a long one.
NARROW, SHORT, LONG = 16, 1 / 3, 2
# A model is in the running if it is behind by less than this, or than its number of parameters.
MARGIN = 10


class _Narrow(Search):
    """A search whose rounds have one size at any effort, so that all efforts share a program."""

    def width(self, model: Model, data: Dataset, machine: plan.Machine, share: float = 1.0) -> int:
        return min(NARROW, Search().width(model, data, machine, share))


class _Short(_Narrow):
    """Spare components can gain a little for ever, though never enough to win."""

    most_rounds = 6


class _Entry(NamedTuple):
    fit: Fit
    row: Row
    ranked: float


def has_likelihood(model: Model) -> bool:
    """Whether BIC means anything. Models for which it would mislead give a headline instead."""
    return type(model).headline is Model.headline


def _doubt(fit: Fit) -> float:
    """-log of each training row's largest posterior, summed. Labelled rows are certain."""
    data, total = fit.restarts.data, 0.0
    if data is None or not fit.model.takes_labels:
        return np.nan
    for _, rows in data.scan():
        largest = fit.posterior(Dataset(rows.x, labels=rows.labels)).max(axis=1)
        total -= float(np.asarray(rows.weights) @ np.log(largest))
    return total


def _assess(model: Model, x: Any, held_out: Any, criterion: str, options: dict) -> _Entry:
    if isinstance(model, Padded):
        # Scoring with the padding still on shares its programs too.
        masked: dict = options | {"fixed": model.mask}
        whole = fit_model(model, x, **masked)
        fit = model.trim(whole)
    else:
        whole = fit = fit_model(model, x, **options)
    scores = np.hstack(jax.tree.leaves(np.nan if held_out is None else whole.log_prob(held_out)))
    bic, aic = (fit.bic, fit.aic) if has_likelihood(model) else (np.nan, np.nan)
    row = Row(
        fit.model.name,
        fit.model.k,
        fit.log_likelihood,
        fit.n_params,
        bic,
        bic + 2 * _doubt(whole) if np.isfinite(bic) else np.nan,
        aic,
        float(scores.sum()),
        max(0.0, fit.objective - fit.restarts.bound_model.to_data_score(fit.score)),
        fit.restarts.hits,
        fit.restarts.hits > 1,
        bool(fit.collapsed),
        fit.converged,
    )
    return _Entry(fit, row, _ranked(fit, row, len(scores), criterion))


def _ranked(fit: Fit, row: Row, n_held_out: int, criterion: str) -> float:
    if fit.status in (Status.NON_FINITE, Status.DECREASED):
        return np.nan
    if criterion != "held_out":
        return getattr(row, criterion) + 2 * row.collapse_gain
    # Tied values recur in new rows, where a spike on them gains as much for each row.
    return row.held_out - row.collapse_gain * n_held_out / fit.restarts.facts.weight


def _in_turn(work: Any, groups: list[list[int]], workers: int) -> None:
    """`work(i)` for every member. A group stays with one worker, which compiles its program."""
    waiting, stopped = iter(groups), threading.Event()

    def worker(_: int) -> None:
        for i in (i for group in waiting for i in group if not stopped.is_set()):
            work(i)

    try:
        hardware.in_parallel(worker, max(1, min(workers, len(groups))))
    finally:
        stopped.set()


def _collect(entries: dict[int, _Entry], criterion: str) -> Selection:
    fits, rows, ranked = zip(*(entries[i] for i in range(len(entries))), strict=True)
    if not np.isfinite(ranked).any():
        raise ValueError(f"No model has a finite {CRITERIA[criterion]}; try `fit` on one of them.")
    return Selection(fits, rows, criterion, np.array(ranked))


def _unsure(choice: Selection, screened: list[int], small: bool) -> list[int]:
    """The models that have had only a short search, and might win after a full one."""
    sizes = np.array([row.n_params for row in choice.rows])
    close = choice.delta < np.maximum(MARGIN, sizes)
    if not small:  # With many rows, one misplaced component puts the right model far behind.
        larger = sizes[sizes > sizes[choice.index]]
        close |= sizes <= (larger.min() if len(larger) else np.inf)
    return [i for i in screened if close[i] and 2 * choice.rows[i].hits < NARROW]


def _check(models: list[Any], criterion: str, held_out: Any, options: dict) -> None:
    if not models or not all(isinstance(model, Model) for model in models):
        raise ValueError("models must be a list such as [GaussianMixture(k) for k in range(1, 7)].")
    checks.one_of("criterion", criterion, CRITERIA)
    if criterion == "held_out" and held_out is None:
        raise ValueError("criterion='held_out' needs rows that are not fitted: held_out=x_test.")
    if options.get("checkpoint") is not None:
        raise ValueError("One checkpoint cannot serve several models; call `fit` for each.")
    for model in models:
        if "inertia" in model.extras():
            raise ValueError(
                f"{model.name} has no likelihood, and its inertia falls with every cluster; "
                "compare Gaussian mixtures with spherical or tied covariances instead."
            )
        if criterion != "held_out" and not has_likelihood(model):
            raise ValueError(f"{CRITERIA[criterion]} does not suit {model.name}; give held_out.")
        if criterion == "icl" and not model.takes_labels:
            raise ValueError(f"{model.name} has no class for each row, so it has no ICL.")


def select(
    models: Iterable[Model],
    x: Any,
    *,
    criterion: str | None = None,
    held_out: Any = None,
    **options: Any,
) -> Selection:
    """Fit each model to `x`, and choose the best. No model wins by collapsing.

    Args:
        models: such as `[GaussianMixture(k) for k in range(1, 10)]`.
        x: the data, as for `fit`.
        criterion: "bic", "icl", "aic" or "held_out". The default is "bic", or "held_out" for
            models that have no BIC.
        held_out: other rows, whose total log-likelihood is added to the table.
        options: those of `fit`, for every model.
    """
    listed = list(models) if isinstance(models, Iterable) else [models]
    if criterion is None:
        usual = all(has_likelihood(m) for m in listed if isinstance(m, Model))
        criterion = "bic" if usual or held_out is None else "held_out"
    _check(listed, criterion, held_out, options)
    data = listed[0].read(x)
    groups: list[dict[int, Model]] = [{i: model} for i, model in enumerate(listed)]
    named_init = isinstance(options.get("init"), str | None)
    if named_init and all(options.get(name) is None for name in PARTICULAR):
        groups = share_programs(listed, len(data) * data.width)
    shared = {i: model for group in groups for i, model in group.items()}

    # On small data the time goes on compiles, each of which keeps one core busy.
    devices = options["devices"] = hardware.choose(options.get("devices"))
    small = data.small and not hardware.span_hosts(devices)
    workers = min(plan.machine_for(devices[0]).workers, MAX_WORKERS) if small else 1
    screening = named_init and options.get("restarts") is None and len(listed) > 1
    screened = [i for i, model in shared.items() if screening and isinstance(model, Mixture)]
    entries: dict[int, _Entry] = {}

    def assess(i: int) -> None:
        full = _Narrow(LONG) if small else Search()
        search = {"restarts": full if i in entries else _Short(SHORT)} if i in screened else {}
        entry = _assess(shared[i], x, held_out, criterion, options | search)
        if i not in entries or entry.fit.score >= entries[i].fit.score - SAME_SCORE:
            entries[i] = entry

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FitWarning)
        _in_turn(assess, list(map(list, groups)), workers)
        while unsure := _unsure(_collect(entries, criterion), screened, small):
            _in_turn(assess, [[i] for i in unsure], workers)
            screened = [i for i in screened if i not in unsure]

    choice = _collect(entries, criterion)
    for note in choice.best.notes:
        warnings.warn(note, FitWarning, stacklevel=2)
    return choice
