"""Latent-variable models. They know nothing of algorithms or of the engine.

Only the commonest are imported here, so that a small fit does not wait for the rest.
"""

from jaxem.models.kmeans import KMeans, KMeansParams
from jaxem.models.mixture import GaussianMixture, Mixture, MixtureParams

__all__ = ["GaussianMixture", "KMeans", "KMeansParams", "Mixture", "MixtureParams"]
