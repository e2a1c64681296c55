"""Plain values as strict JSON, with their arrays set aside in a list."""

import datetime
import decimal
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

# Labels of a categorical column that are written as text. A datetime is a date, so it comes first.
_AS_TEXT: dict[str, tuple[type, Callable[[Any], str], Callable[[str], Any]]] = {
    "$datetime": (datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    "$date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "$time": (datetime.time, datetime.time.isoformat, datetime.time.fromisoformat),
    "$decimal": (decimal.Decimal, str, decimal.Decimal),
    "$bytes": (bytes, bytes.hex, bytes.fromhex),
    "$float": (float, repr, float),
}


class NotPlain(TypeError):
    """A value that only a pickle could hold."""


def _interval(left: Any, right: Any, closed: Any) -> Any:
    import pandas as pd

    return pd.Interval(left, right, closed)


def pack(value: Any, arrays: list[np.ndarray]) -> Any:
    """`value` as JSON. A tuple is a list, and what JSON lacks is an object with one `$` key."""
    value = value.item() if isinstance(value, np.generic) else value
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, float) and math.isfinite(value):
        return value
    if isinstance(value, np.ndarray | jax.Array) and np.asarray(value).dtype.kind in "biufU":
        arrays.append(np.asarray(value))
        return {"$array": len(arrays) - 1}
    if type(value) is tuple:
        return [pack(item, arrays) for item in value]
    if type(value) is list:
        return {"$list": pack(tuple(value), arrays)}
    if type(value) is dict:
        if all(isinstance(key, str) and not key.startswith("$") for key in value):
            return {key: pack(item, arrays) for key, item in value.items()}
        return {"$dict": pack(tuple(value.items()), arrays)}
    if type(value).__name__ == "Interval" and type(value).__module__.startswith("pandas"):
        return {"$interval": pack((value.left, value.right, value.closed), arrays)}
    for tag, (kind, write, _) in _AS_TEXT.items():
        if isinstance(value, kind):
            return {tag: write(value)}
    raise NotPlain(type(value).__name__)


def unpack(packed: Any, arrays: list[np.ndarray]) -> Any:
    """The inverse of `pack`."""
    if isinstance(packed, list):
        return tuple(unpack(item, arrays) for item in packed)
    if not isinstance(packed, dict):
        return packed
    items = {key: unpack(item, arrays) for key, item in packed.items()}
    if not any(key.startswith("$") for key in items):
        return items
    ((tag, content),) = items.items()
    readers: dict[str, Callable[[Any], Any]] = {
        "$array": arrays.__getitem__,
        "$list": list,
        "$dict": dict,
        "$interval": lambda ends: _interval(*ends),
    }
    return (readers.get(tag) or _AS_TEXT[tag][2])(content)
