"""k-means: EM with a hard E step."""

from jaxem.models.kmeans.density import KMeansParams
from jaxem.models.kmeans.model import KMeans

__all__ = ["KMeans", "KMeansParams"]
