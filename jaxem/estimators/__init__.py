"""scikit-learn's interface over jaxem's engine. Each estimator keeps its `Fit` in `fit_`."""

try:
    from sklearn.utils.validation import validate_data as _  # noqa: F401
except ImportError as error:
    raise ImportError(
        "jaxem.estimators needs scikit-learn 1.6 or later: pip install 'jaxem[sklearn]'"
    ) from error

from jaxem.estimators.kmeans import KMeans
from jaxem.estimators.lda import LatentDirichletAllocation
from jaxem.estimators.mixture import GaussianMixture
from jaxem.estimators.plsa import PLSA

__all__ = ["PLSA", "GaussianMixture", "KMeans", "LatentDirichletAllocation"]
