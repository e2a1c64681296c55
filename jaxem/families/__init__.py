"""Densities for the components of a mixture or the emissions of a hidden Markov model."""

from jaxem.families.bernoulli import Bernoulli, BernoulliParams
from jaxem.families.categorical import Categorical, CategoricalParams
from jaxem.families.family import Family
from jaxem.families.gaussian import Gaussian, GaussianParams
from jaxem.families.multinomial import Multinomial, MultinomialParams
from jaxem.families.poisson import Poisson, PoissonParams
from jaxem.families.product import Product
from jaxem.families.regression import Regression, RegressionParams
from jaxem.families.student import StudentT, StudentTParams

__all__ = [
    "Bernoulli",
    "BernoulliParams",
    "Categorical",
    "CategoricalParams",
    "Family",
    "Gaussian",
    "GaussianParams",
    "Multinomial",
    "MultinomialParams",
    "Poisson",
    "PoissonParams",
    "Product",
    "Regression",
    "RegressionParams",
    "StudentT",
    "StudentTParams",
]
