import numpy as np

from jaxem import GaussianMixture
from jaxem.priors import Dirichlet, NormalInverseWishart
from tests.cases import LawCase

rng = np.random.default_rng(0)
X = rng.normal(size=(240, 3)) @ [[1, 0.5, 0], [0, 1, -0.3], [0, 0, 1]] + 4 * rng.permutation(
    np.repeat([[0, 0, 0], [1, 0, 1]], 120, axis=0)
)
GAPPY = np.where(rng.random(X.shape) < [0, 0.2, 0.2], np.nan, X)
PRIOR = [Dirichlet(3.0), NormalInverseWishart(mean=1.0, shrinkage=0.5, scale=[1, 2, 3], dof=6)]

CASES = {
    form: LawCase(GaussianMixture(2, form), X, len(X))
    for form in ("full", "tied", "diag", "spherical")
} | {
    "full-gaps": LawCase(GaussianMixture(2), GAPPY, len(X)),
    "diag-gaps": LawCase(GaussianMixture(2, "diag"), GAPPY, len(X), gradient_em=False),
    "tied-prior": LawCase(GaussianMixture(2, "tied", prior=PRIOR), X, len(X)),
    "spherical-prior": LawCase(
        GaussianMixture(2, "spherical", prior=PRIOR), X, len(X), gradient_em=False
    ),
}
