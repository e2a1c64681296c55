"""k-means: EM with a hard E step."""

from jaxem.models.kmeans.model import KMeans, KMeansParams

__all__ = ["KMeans", "KMeansParams"]
