"""Conjugate priors."""

from jaxem.core.priors import Dirichlet, NormalInverseWishart

__all__ = ["Dirichlet", "NormalInverseWishart"]
