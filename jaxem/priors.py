"""Conjugate priors."""

from jaxem.core.priors import Beta, Dirichlet, Gamma, NormalInverseGamma, NormalInverseWishart

__all__ = ["Beta", "Dirichlet", "Gamma", "NormalInverseGamma", "NormalInverseWishart"]
