import numpy as np

from jaxem import Mixture
from jaxem.families import Bernoulli, Multinomial, Poisson
from jaxem.priors import Beta, Dirichlet, Gamma
from tests.cases import LawCase

N = 240
rng = np.random.default_rng(0)
Z = rng.permutation(np.arange(N) % 2)


def with_gaps(x, share=0.15):
    """The first column stays complete, so that no row is empty."""
    return np.where((rng.random(x.shape) < share) & (np.arange(x.shape[1]) > 0), np.nan, x)


COUNTS = rng.poisson(np.array([[2, 9, 70], [8, 3, 85]])[Z])
BITS = rng.binomial(1, np.array([[0.8, 0.8, 0.2, 0.2, 0.7], [0.2, 0.2, 0.8, 0.8, 0.3]])[Z])


def case(family, x, gradient_em=False):
    return LawCase(Mixture(family, 2), x, N, gradient_em)


CASES = {
    "poisson-gaps-prior": case(Poisson(Gamma(2, [1, 1, 0.1])), with_gaps(COUNTS), True),
    "bernoulli-gaps-prior": case(Bernoulli(Beta(2, 3)), with_gaps(BITS)),
    "multinomial-gaps-prior": case(Multinomial(Dirichlet(2)), with_gaps(COUNTS)),
}
