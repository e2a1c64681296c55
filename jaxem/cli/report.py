"""A fit as JSON."""

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxem.engine.results import Fit
from jaxem.study.comparison import Selection


def _plain(value: Any) -> Any:
    """Dicts, lists and finite numbers: JSON has no NaN or infinity, so they become null."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, np.ndarray | np.generic | float):
        return np.ma.masked_array(value, ~np.isfinite(value)).tolist()
    return value


def of_fit(fit: Fit, scores: tuple[str, ...]) -> dict[str, Any]:
    """What the summary says, at full precision, and every parameter."""
    statuses = Counter(str(status) for status in fit.restarts.status)
    return {
        "model": fit.model.name,
        "k": fit.model.k,
        **{name: getattr(fit, name) for name in scores},
        "converged": fit.converged,
        "status": str(fit.status),
        "n_iter": fit.n_iter,
        "restarts": {
            "count": len(fit.restarts),
            "status": statuses,
            "objective": fit.restarts.objective,
        },
        "notes": fit.notes,
        "params": fit.params,
    }


def of_selection(selection: Selection) -> dict[str, Any]:
    """The table, with an object for each model."""
    return {
        "criterion": selection.criterion,
        "best": selection.index,
        "table": selection.table.to_dict("records"),
        "notes": selection.notes,
    }


def as_json(record: Mapping[str, Any]) -> str:
    """One object, with a line for each of its keys."""
    lines = (f"  {json.dumps(key)}: {json.dumps(_plain(item))}" for key, item in record.items())
    return "{\n" + ",\n".join(lines) + "\n}"
