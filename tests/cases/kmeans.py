from jaxem import KMeans
from tests.cases import LawCase
from tests.cases.gaussian import GAPPY, X

CASES = {
    "kmeans": LawCase(KMeans(3), X, len(X)),
    "kmeans-gaps": LawCase(KMeans(3), GAPPY, len(X), gradient_em=False),
}
