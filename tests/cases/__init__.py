"""The models that the laws run over. A model joins with a module here that has `CASES`."""

import importlib
import pkgutil
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class LawCase:
    model: Any
    x: Any
    """Data that can be sliced by rows."""
    n: int
    gradient_em: bool = True
    """Whether gradient EM should reach the closed form's optimum."""
    exempt: dict[str, str] = field(default_factory=dict)
    """The laws that do not apply, by test name, with the reason."""


def all_cases():
    modules = [
        importlib.import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__)
    ]
    return {name: case for module in modules for name, case in module.CASES.items()}
