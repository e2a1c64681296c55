import numpy as np

from jaxem import Mixture
from jaxem.families import (
    Bernoulli,
    Categorical,
    Multinomial,
    Poisson,
    Product,
    Regression,
    StudentT,
)
from jaxem.priors import Beta, Dirichlet, Gamma, NormalInverseGamma
from tests.cases import LawCase

N = 240
rng = np.random.default_rng(0)
Z = rng.permutation(np.arange(N) % 2)


class Pair(tuple):
    """(x, y), which a slice cuts by rows."""

    def __getitem__(self, index):
        if isinstance(index, slice):
            return Pair(part[index] for part in self)
        return super().__getitem__(index)


def with_gaps(x, share=0.15):
    """The first column stays complete, so that no row is empty."""
    return np.where((rng.random(x.shape) < share) & (np.arange(x.shape[1]) > 0), np.nan, x)


COUNTS = rng.poisson(np.array([[2, 70], [8, 85]])[Z])
BITS = rng.binomial(1, np.array([[0.8, 0.2], [0.2, 0.7]])[Z])
CODES = rng.binomial([1, 3], np.array([[0.7, 0.3], [0.4, 0.7]])[Z]) + 1
SHARES = rng.multinomial(rng.integers(3, 9, N), np.array([[0.5, 0.3, 0.2], [0.2, 0.3, 0.5]])[Z])
DISCRETE = with_gaps(np.hstack([COUNTS, BITS, CODES, SHARES]))
HEAVY = rng.multivariate_normal([0, 0], [[1, 0.5], [0.5, 1]], N) / np.sqrt(
    rng.gamma(1.5, 1 / 1.5, (N, 1))
)
HEAVY = with_gaps(HEAVY + 8 * Z[:, None])
X = rng.normal([5, -2], [1, 10], (N, 2))
Y = np.where(Z, 1 + X @ [2, 0.1], 30 - X @ [1, 0.2]) + rng.normal(size=N) * (0.5 + Z)

# Compiles are most of what a case costs, so the discrete families go through the laws together.
PARTS = {
    "counts": (Poisson(Gamma(2, [1, 0.1])), [0, 1]),
    "bits": (Bernoulli(Beta(2, 3)), [2, 3]),
    "codes": (Categorical(Dirichlet(2), levels=[[1, 2], range(1, 5)]), [4, 5]),
    "shares": (Multinomial(Dirichlet([2, 3, 4])), [6, 7, 8]),
}
LINE_PRIOR = NormalInverseGamma(mean=[3, 1, 0], precision=[0.1, 0.5, 2], scale=2.0)

CASES = {
    "discrete-gaps-priors": LawCase(Mixture(Product(**PARTS), 2), DISCRETE, N),
    "student-gaps": LawCase(Mixture(StudentT(), 2), HEAVY, N, gradient_em=False),
    "regression-prior": LawCase(
        Mixture(Regression(LINE_PRIOR), 2), Pair((X, Y)), N, gradient_em=False
    ),
}
