"""Checks of options and resources, made before anything is compiled."""

import numbers
from collections.abc import Collection
from typing import Any

import numpy as np
import psutil


def whole_number(name: str, value: Any, least: int = 1) -> int:
    """`value` as an int, or an error that names the option."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def real_number(name: str, value: Any, least: float = 0.0, *, above: bool = False) -> float:
    """`value` as a finite float of at least (or `above`) `least`, or an error."""
    number = float(value) if isinstance(value, numbers.Real) else float("nan")
    if not least <= number < float("inf") or (above and number == least):
        bound = "above" if above else "of at least"
        raise ValueError(f"{name} must be a finite number {bound} {least:g}, not {value!r}.")
    return number


def flag(name: str, value: Any) -> bool:
    """`value` as a bool, or an error that names the option."""
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    """`value`, or an error that lists the choices."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def require_memory(n_bytes: float, what: str, way_out: str) -> None:
    """Refuse at once what would otherwise end with the process being killed."""
    total = psutil.virtual_memory().total
    if n_bytes > total:
        raise ValueError(
            f"{what} needs about {n_bytes / 1e9:,.0f} GB of memory, and this machine has "
            f"{total / 1e9:,.0f} GB; {way_out}."
        )
