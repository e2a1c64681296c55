"""Factor analysis and probabilistic PCA."""

from jaxem.models.factors.density import FactorParams
from jaxem.models.factors.model import FactorAnalysis

__all__ = ["FactorAnalysis", "FactorParams"]
