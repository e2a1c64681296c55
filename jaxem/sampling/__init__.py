"""Gibbs sampling for LDA, the usual alternative to variational EM."""

from jaxem.sampling.results import GibbsFit
from jaxem.sampling.sample import gibbs

__all__ = ["GibbsFit", "gibbs"]
