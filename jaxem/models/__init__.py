"""Latent-variable models. They know nothing of algorithms or of the engine."""

from jaxem.models.kmeans import KMeans, KMeansParams
from jaxem.models.mixture import GaussianMixture, Mixture, MixtureParams
from jaxem.models.topics import LDA, PLSA, LDAParams, PLSAParams

__all__ = [
    "LDA",
    "PLSA",
    "GaussianMixture",
    "KMeans",
    "KMeansParams",
    "LDAParams",
    "Mixture",
    "MixtureParams",
    "PLSAParams",
]
