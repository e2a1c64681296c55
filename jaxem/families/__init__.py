"""Densities for the components of a mixture or the emissions of a hidden Markov model."""

from jaxem.families.family import Family
from jaxem.families.gaussian import Gaussian, GaussianParams

__all__ = ["Family", "Gaussian", "GaussianParams"]
