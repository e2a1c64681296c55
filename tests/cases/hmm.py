import numpy as np

from jaxem import HMM
from jaxem.families import Gaussian
from jaxem.priors import Dirichlet
from tests.cases import LawCase

rng = np.random.default_rng(0)


def sequence(length):
    """With missing cells, and now and then a step that has none."""
    z = (rng.integers(2) + np.cumsum(rng.random(length) < 0.15)) % 2
    x = np.array([[0, 0], [3, 1]])[z] + rng.normal(size=(length, 2))
    x[1:][rng.random((length - 1, 2)) < 0.15] = np.nan
    return x


X = [sequence(length) for length in (40, 1, 25, 33) * 2]
MODEL = HMM(Gaussian("diag"), 2, prior=Dirichlet([[3, 1], [1.5, 2]]), initial_prior=Dirichlet(2))

CASES = {"hmm-gaps-prior": LawCase(MODEL, X, len(X))}
