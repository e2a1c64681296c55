"""Latent-variable models. They know nothing of algorithms or of the engine."""

from jaxem.models.kmeans import KMeans, KMeansParams
from jaxem.models.mixture import GaussianMixture, Mixture, MixtureParams

__all__ = ["GaussianMixture", "KMeans", "KMeansParams", "Mixture", "MixtureParams"]
