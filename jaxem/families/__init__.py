"""Densities for the components of a mixture or the emissions of a hidden Markov model."""

from jaxem.families.bernoulli import Bernoulli, BernoulliParams
from jaxem.families.family import Family
from jaxem.families.gaussian import Gaussian, GaussianParams
from jaxem.families.multinomial import Multinomial, MultinomialParams
from jaxem.families.poisson import Poisson, PoissonParams

__all__ = [
    "Bernoulli",
    "BernoulliParams",
    "Family",
    "Gaussian",
    "GaussianParams",
    "Multinomial",
    "MultinomialParams",
    "Poisson",
    "PoissonParams",
]
