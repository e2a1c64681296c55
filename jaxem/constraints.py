"""The sets that parameters live in."""

from jaxem.core.constraints import (
    Constraint,
    Positive,
    PositiveDefinite,
    Real,
    Simplex,
    UnitInterval,
)

__all__ = ["Constraint", "Positive", "PositiveDefinite", "Real", "Simplex", "UnitInterval"]
