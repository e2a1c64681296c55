"""`save` and `load`."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxem
from jaxem.core import archive
from jaxem.core.leaves import leaf_names
from jaxem.core.model import Model, Params
from jaxem.core.numerics import double_precision, tree_take
from jaxem.engine.loop import Outcome, Status
from jaxem.engine.monitor import Traces
from jaxem.engine.results import Fit, Restarts
from jaxem.engine.summary import Facts, Searched
from jaxem.storage import learned, settings, values

KIND, VERSION = "fit", 1
# The file's names for the fields of `Facts` and of `Searched`.
FACTS = {
    "rows": "rows",
    "total_weight": "weight",
    "unit_weight": "row_weight",
    "extent": "extent",
    "width": "width",
    "columns": "columns",
    "notes": "data_notes",
    "algorithm": "algorithm",
    "device": "device",
    "tol": "tol",
}
SEARCH = ("starts", "moves", "rows", "hits")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class LoadedRestarts(Restarts):
    """Restarts whose parameters are the file's to the bit, though working units round them."""

    saved: Params = None

    params = property(lambda self: self.saved)  # type: ignore[assignment]

    def __getitem__(self, index: int) -> Fit:
        fit = super().__getitem__(index)
        vars(fit)["params"] = jax.tree.map(np.array, tree_take(self.saved, fit.index))
        return fit


def _by_name(params: Params) -> dict[str, np.ndarray]:
    return dict(zip(leaf_names(params), jax.tree.leaves(params), strict=True))


def _record(fit: Fit, chosen: np.ndarray) -> dict[str, Any]:
    restarts, bound = fit.restarts, fit.restarts.bound_model
    arrays = {
        "log_likelihood": restarts.log_likelihood,
        "objective": restarts.objective,
        "score": bound.to_data_score(restarts.score),
        "status": np.array(restarts.status, str),
        "n_iter": restarts.n_iter,
        "n_passes": restarts.n_passes,
        "start": np.array(restarts.start, str),
    }
    traces = [restarts[i].trace for i in chosen]
    search = restarts.search if len(chosen) == len(restarts) else None
    return {
        "written_by": jaxem.__version__,
        "name": fit.model.name,
        "model": settings.describe(fit.model),
        "learned": learned.keep(fit.model, bound),
        "fixed": None if restarts.held is None else _by_name(restarts.held),
        "training": {name: getattr(restarts.facts, field) for name, field in FACTS.items()},
        "search": search and {name: getattr(search, name) for name in SEARCH},
        "index": int(np.searchsorted(chosen, fit.index)),
        "params": _by_name(tree_take(restarts.params, chosen)),
        "restarts": tree_take(arrays, chosen),
        "collapsed": tuple(
            (row, j, cause)
            for row, i in enumerate(chosen)
            for j, cause in restarts[i].collapsed.items()
        ),
        "traces": {"values": np.concatenate(traces), "lengths": np.array(list(map(len, traces)))},
    }


def _as_params(leaves: dict[str, np.ndarray], blank: Params, leading: tuple[int, ...]) -> Params:
    found = {name: leaf.shape for name, leaf in leaves.items()}
    wanted = {name: (*leading, *leaf.shape) for name, leaf in _by_name(blank).items()}
    if found != wanted:
        raise ValueError(f"its parameters have the shapes {found}, not {wanted}")
    ordered = [np.asarray(leaves[name], np.float64) for name in wanted]
    return jax.tree.unflatten(jax.tree.structure(blank), ordered)


def _rebuild(record: dict[str, Any], model: Model) -> Fit:
    bound, own = learned.restore(model, record["learned"]), record["restarts"]
    count, blank = len(own["objective"]), bound.blank()
    lengths, trace = record["traces"]["lengths"], record["traces"]["values"]
    if {a.shape for a in (lengths, *own.values())} != {(count,)} or lengths.sum() != len(trace):
        raise ValueError("its arrays disagree on the number of restarts or steps")
    params = _as_params(record["params"], blank, (count,))
    held = None if record["fixed"] is None else _as_params(record["fixed"], blank, ())
    causes = np.full((count, model.k), "", object)
    for restart, j, cause in record["collapsed"]:
        causes[restart, j] = cause

    def working(params: Params) -> Params:
        with double_precision(), np.errstate(all="ignore"):
            return jax.tree.map(np.array, bound.to_working_units(params))

    def unshown(score: np.ndarray) -> np.ndarray:
        zero = bound.to_data_score(np.float64(0))
        with np.errstate(all="ignore"):
            return (score - zero) / (bound.to_data_score(np.float64(1)) - zero)

    outcomes = Outcome(
        params=working(params),
        objective=unshown(own["objective"]),
        log_likelihood=unshown(own["log_likelihood"]),
        status=np.array([Status(status).code for status in own["status"]], np.int32),
        n_iter=own["n_iter"],
        n_passes=own["n_passes"],
    )
    restarts = LoadedRestarts(
        model=model,
        bound_model=bound if held is None else bound.replace(fixed=working(held)),
        outcomes=outcomes,
        score=unshown(own["score"]),
        causes=causes,
        traces=Traces(unshown(trace), np.append(0, lengths.cumsum())),
        start=own["start"].astype(object),
        held=held,
        facts=Facts(**{field: record["training"][name] for name, field in FACTS.items()}),
        data=None,
        search=record["search"] and Searched(**{name: record["search"][name] for name in SEARCH}),
        saved=params,
    )
    fit = restarts[record["index"]]
    repr(fit)  # The summary draws on nearly everything, so whatever is amiss shows now.
    return fit


def _require_range(fit: Fit, loaded: Fit) -> None:
    """Refuse a fit that exists only in working units, as on data near 1e200 or 1e-200."""
    try:
        with np.errstate(over="raise", under="raise"):
            fit.restarts.bound_model.to_data_units(fit.working_params)
            fit.restarts.bound_model.to_data_score(np.float64(1))
    except FloatingPointError:
        again = fit.restarts.bound_model.to_working_units(loaded.params)
        pairs = zip(jax.tree.leaves(again), jax.tree.leaves(fit.working_params), strict=True)
        if not (np.isfinite(loaded.score) and all(np.allclose(a, b) for a, b in pairs)):
            raise ValueError(
                "This fit cannot be saved: in the data's units its numbers are too large or too "
                "small for float64. Rescale the data, and fit again."
            ) from None


def save(fit: Fit, path: str | os.PathLike, *, restarts: bool = True) -> None:
    """Write a fit to a file, with all of its restarts or else with only itself."""
    chosen = np.arange(len(fit.restarts)) if restarts else np.array([fit.index])
    arrays: list[np.ndarray] = []
    try:
        header = values.pack(_record(fit, chosen), arrays)
    except values.NotPlain as kind:
        raise ValueError(
            f"This fit cannot be saved: the settings or levels of {fit.model.name}, or what its "
            f"`bind` stored, include a {kind}. Use numbers, text, arrays, tuples, lists and dicts."
        ) from None
    # A file that would not open must fail now, while the fit still exists.
    _require_range(fit, _rebuild(values.unpack(header, arrays), fit.model))
    archive.write(Path(path), KIND, VERSION, header, arrays)


def load(path: str | os.PathLike, model: Model | None = None) -> Fit:
    """Open a file that `fit.save` wrote. No code in or named by the file is ever run.

    Args:
        path: the file.
        model: the model as it was passed to `fit`, if it has your own classes or functions in it.
    """
    if not isinstance(model, Model | None):
        raise ValueError(f"model must be the model that was fitted, not {model!r}.")
    header, arrays = archive.read(Path(path), KIND, VERSION)
    try:
        record = values.unpack(header, arrays)
        if model is None:
            return _rebuild(record, settings.build(record["model"]))
        if wrong := settings.difference(record["model"], settings.describe(model)):
            raise ValueError(wrong)
        return _rebuild(record, model)
    except settings.NeedsModel:
        problem = (
            f"holds a fit of {record['name']}, which has your own code in it. Code is never "
            "saved, so pass the model back in: jaxem.load(path, model)"
        )
    except settings.UnknownType as unknown:
        problem = (
            f"has a {str(unknown)!r}, which this jaxem does not know; it may be from a newer one"
        )
    except Exception as error:  # A header that was tampered with can break anything.
        what = "is damaged" if model is None else "is not a fit of this model"
        problem = f"{what}: {error if type(error) is ValueError else repr(error)}"
    raise ValueError(f"{path} {problem.rstrip('.')}.")
