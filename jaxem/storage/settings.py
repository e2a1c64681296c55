"""A model as the arguments that make it. A file can only choose among the classes listed here."""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any

import equinox as eqx
import numpy as np

from jaxem import families, priors
from jaxem.models import GaussianMixture, KMeans, Mixture
from jaxem.models.components import ComponentModel
from jaxem.models.factors import FactorAnalysis
from jaxem.models.hmm import HMM
from jaxem.models.joint import LogJoint
from jaxem.models.topics import LDA, PLSA

# What stands for the user's code, which is never saved.
OWN_CLASS, OWN_FUNCTION = "own class", "own function"


def _fields(*names: str, **paths: str) -> Callable[[Any], dict[str, Any]]:
    """Arguments that are kept under their own names, or else at some dotted path."""
    paths = dict(zip(names, names, strict=True)) | paths
    return lambda thing: {name: operator.attrgetter(path)(thing) for name, path in paths.items()}


def _priors(model: ComponentModel, *more: Any) -> tuple[Any, ...]:
    return tuple(one for one in (model.weight_prior, *more, *model.other_priors) if one is not None)


ARGUMENTS: dict[type, Callable[[Any], dict[str, Any]]] = {
    GaussianMixture: lambda m: {
        "k": m.k,
        "covariance": m.family.covariance,
        "prior": _priors(m, m.family.prior),
    },
    Mixture: lambda m: {"family": m.family, "k": m.k, "prior": _priors(m)},
    HMM: lambda m: _fields("family", "k", "initial_prior")(m) | {"prior": _priors(m)},
    LogJoint: _fields("k", fn="density.function"),
    FactorAnalysis: _fields("k", "isotropic"),
    KMeans: _fields("k"),
    PLSA: _fields("k", "alpha", "eta"),
    LDA: lambda m: {"k": m.k, "alpha": "auto" if m.learns_alpha else m.alpha, "eta": float(m.eta)},
    families.Gaussian: _fields("covariance", "prior"),
    families.StudentT: _fields("dof", covariance="normal.covariance", prior="normal.prior"),
    families.Regression: _fields("intercept", "tied", "prior"),
    families.Categorical: _fields("prior", "levels"),
    families.Bernoulli: _fields("prior"),
    families.Multinomial: _fields("prior"),
    families.Poisson: _fields("prior"),
    families.Product: lambda p: {name: (p.families[name], some) for name, some in p.places},
    priors.Beta: _fields("a", "b"),
    priors.Dirichlet: _fields("concentration"),
    priors.Gamma: _fields("shape", "rate"),
    priors.NormalInverseWishart: _fields("mean", "shrinkage", "scale", "dof"),
    priors.NormalInverseGamma: lambda p: (
        _fields("mean", "precision", "dof")(p)
        | {"scale": None if p.scale is None else float(p.scale)}
    ),
}
_CLASSES = {kind.__name__: kind for kind in ARGUMENTS}


def own_fields(thing: Any) -> list[str]:
    """The fields that classes from outside jaxem add to a model or family."""
    inside = [kind for kind in type(thing).__mro__ if kind.__module__.startswith("jaxem.")]
    known = {name for kind in inside for name in getattr(kind, "__dataclass_fields__", ())}
    return [field.name for field in dataclasses.fields(thing) if field.name not in known]


def _own_settings(thing: Any) -> dict[str, Any]:
    """What can be compared of a user's class. Its arrays might be rows, so they are left out."""
    base = next((kind for kind in type(thing).__mro__ if kind in ARGUMENTS), None)
    values = {name: getattr(thing, name) for name in own_fields(thing)}
    simple = int | float | str | eqx.Module | None
    chosen = {name: value for name, value in values.items() if isinstance(value, simple)}
    return (ARGUMENTS[base](thing) if base else {}) | chosen


def describe(thing: Any) -> Any:
    """A model, family or prior as `{"type": ..., "settings": ...}`, through and through."""
    if isinstance(thing, tuple):
        return tuple(map(describe, thing))
    if type(thing) in ARGUMENTS:
        head, settings = {"type": type(thing).__name__}, ARGUMENTS[type(thing)](thing)
    elif isinstance(thing, eqx.Module):
        head, settings = {"type": OWN_CLASS, "name": type(thing).__name__}, _own_settings(thing)
    elif callable(thing):
        return {"type": OWN_FUNCTION, "name": getattr(thing, "__name__", None)}
    else:
        return thing
    return head | {"settings": {name: describe(value) for name, value in settings.items()}}


class NeedsModel(Exception):
    """The model has the user's code in it."""


class UnknownType(Exception):
    """The file names a class that this release does not have."""


def build(described: Any) -> Any:
    """The inverse of `describe`, for what is built in."""
    if isinstance(described, tuple):
        return tuple(map(build, described))
    if not isinstance(described, dict):
        return described
    if described["type"] in (OWN_CLASS, OWN_FUNCTION):
        raise NeedsModel
    if described["type"] not in _CLASSES:
        raise UnknownType(described["type"])
    settings = {name: build(value) for name, value in described["settings"].items()}
    return _CLASSES[described["type"]](**settings)


def difference(saved: Any, given: Any, place: str = "type") -> str | None:
    """The first way in which two descriptions disagree. Settings added since do not count."""
    if isinstance(saved, dict) and isinstance(given, dict):
        pairs = [(saved[key], given.get(key), key) for key in saved]
    elif isinstance(saved, tuple) and isinstance(given, tuple) and len(saved) == len(given):
        pairs = [(a, b, place) for a, b in zip(saved, given, strict=True)]
    else:
        arrays = isinstance(saved, np.ndarray) or isinstance(given, np.ndarray)
        same = np.array_equal(saved, given) if arrays else saved == given or saved != saved
        return None if same else f"its {place} is {saved!r}, not {given!r}"
    return next(filter(None, (difference(*pair) for pair in pairs)), None)
