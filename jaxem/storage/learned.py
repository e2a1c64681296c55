"""What `bind` learned from the data that scoring needs again, under names that will not change.

Only this file knows where the classes keep those things, so a class may change without a new
format. What only fitting needs, such as floors on variances, is not kept.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from jaxem import families
from jaxem.core.model import Model
from jaxem.core.units import Units
from jaxem.families.gaussian.frame import Frame
from jaxem.families.regression.design import Design
from jaxem.models import KMeans
from jaxem.models.components import ComponentModel
from jaxem.models.factors import FactorAnalysis
from jaxem.models.joint import LogJoint
from jaxem.models.topics.model import TopicModel
from jaxem.storage import settings

# A regression's terms count as this large, so that scoring takes the form that never cancels.
VAST = 1e30


class Slot(NamedTuple):
    """A field of a bound model, and the way into a file and back. `old` is its unbound value."""

    field: str
    keep: Callable[[Any, Any], Any] = lambda old, new: new
    restore: Callable[[Any, Any], Any] = lambda old, kept: kept


def keep(model: Any, bound: Any) -> dict[str, Any]:
    """What the bound model or family knows that the unbound one does not."""
    return {
        name: slot.keep(getattr(model, slot.field), getattr(bound, slot.field))
        for name, slot in _slots(model).items()
        if getattr(model, slot.field) is not getattr(bound, slot.field)
    }


def restore(model: Any, kept: dict[str, Any]) -> Any:
    """The model or family, bound again."""
    slots = [(_slots(model)[name], value) for name, value in kept.items()]
    fields = {s.field: s.restore(getattr(model, s.field), value) for s, value in slots}
    return model.replace(**fields)


def _keep_units(_: Any, units: Units) -> dict[str, Any]:
    # A centre is a median, and so a cell of some training row until it is rounded.
    return {"centre": np.round(units.centre / units.scale) * units.scale, "scale": units.scale}


def _restore_units(_: Any, kept: dict[str, Any]) -> Units:
    return Units(kept["centre"], kept["scale"])


def _keep_frame(_: Any, frame: Frame) -> dict[str, Any]:
    return _keep_units(_, frame.units) | {"constant": frame.constant, "dependent": frame.dependent}


def _restore_frame(_: Any, kept: dict[str, Any]) -> Frame:
    zeros = np.zeros(len(kept["scale"]))
    return Frame(
        _restore_units(_, kept),
        floor=zeros,
        resolution=zeros,
        spread=zeros + 1,
        constant=kept["constant"],
        dependent=kept["dependent"],
        log_unit=np.log(kept["scale"]),
    )


def _keep_design(_: Any, design: Design) -> dict[str, Any]:
    assert design.frame is not None
    return _keep_frame(_, design.frame) | {"estimated": design.live}


def _restore_design(_: Any, kept: dict[str, Any]) -> Design:
    live, scale = kept["estimated"], kept["scale"]
    offsets, extent = np.append(0, kept["centre"] / scale), np.full(len(live), VAST)
    return Design(live, np.append(1, scale), offsets, extent, _restore_frame(_, kept))


def _each(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda old, new: {name: function(part, new[name]) for name, part in old.items()}


def _keep_own(old: Any, new: Any) -> Any:
    """A field of a user's class: a family, units, or else plain values as they are."""
    if isinstance(new, Units):
        return {"units": {"centre": new.centre, "scale": new.scale}}
    if isinstance(old, families.Family | Model):
        return {"part": keep(old, new)}
    structure: Any = jax.tree.structure(old)
    if old is not None and structure == jax.tree.structure(new):
        return {"leaves": tuple(jax.tree.leaves(new))}
    return {"value": new}


def _restore_own(old: Any, kept: dict[str, Any]) -> Any:
    if "units" in kept:
        return _restore_units(old, kept["units"])
    if "leaves" in kept:
        return jax.tree.unflatten(jax.tree.structure(old), kept["leaves"])
    return restore(old, kept["part"]) if "part" in kept else kept["value"]


_WIDTH = {"width": Slot("width")}

SLOTS: dict[type, dict[str, Slot]] = {
    ComponentModel: {"family": Slot("family", keep, restore)},
    LogJoint: {"row": Slot("row_layout")},
    FactorAnalysis: {"cells": Slot("cells", keep, restore), "names": Slot("columns")},
    KMeans: _WIDTH | {"columns": Slot("units", _keep_units, _restore_units)},
    TopicModel: {
        "shape": Slot("shape"),
        "tokens": Slot("n_tokens"),
        "document_weights": Slot("doc_weights"),
    },
    families.Family: _WIDTH,
    families.Gaussian: {"columns": Slot("frame", _keep_frame, _restore_frame)},
    families.StudentT: {"gaussian": Slot("normal", keep, restore)},
    families.Regression: {
        "columns": Slot("design", _keep_design, _restore_design),
        "response": Slot("response"),
    },
    families.Categorical: {"levels": Slot("levels")},
    families.Multinomial: {"totals": Slot("totals")},
    families.Product: {
        "parts": Slot("families", _each(keep), _each(restore)),
        "positions": Slot("places"),
    },
}


def _slots(model: eqx.Module) -> dict[str, Slot]:
    own = {
        f"own {name}": Slot(name, _keep_own, _restore_own) for name in settings.own_fields(model)
    }
    return {k: v for kind in type(model).__mro__ for k, v in SLOTS.get(kind, {}).items()} | own
