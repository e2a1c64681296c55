"""The base of models, families and algorithms."""

import copy
from typing import Any, Self, TypeAlias

import equinox as eqx
from jaxtyping import PyTree

Params: TypeAlias = PyTree


def _bare(kind: type) -> Any:
    return object.__new__(kind)


class Module(eqx.Module):
    """An immutable tree of settings."""

    # Equinox makes each bound method a tree of its own, which costs 50 microseconds a call.
    __getattribute__ = object.__getattribute__

    def __reduce__(self) -> tuple:
        """Equinox keeps for ever a module that is made without `__init__`, as a copy would be."""
        return _bare, (type(self),), self.__dict__

    def replace(self, **fields: Any) -> Self:
        """A copy with other values of some fields."""
        changed = copy.copy(self)
        for name, value in fields.items():
            object.__setattr__(changed, name, value)
        return changed
