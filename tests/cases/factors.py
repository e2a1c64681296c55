import numpy as np

from jaxem import FactorAnalysis
from tests.cases import LawCase

N, D, K = 300, 8, 3


def table(seed=0, factors=K, sd=1.0, gaps=0.0):
    """`factors` is their number, or their strengths."""
    rng, strengths = (
        np.random.default_rng(seed),
        np.ones(factors) if np.isscalar(factors) else factors,
    )
    x = (rng.normal(size=(N, len(strengths))) * strengths) @ rng.normal(size=(len(strengths), D))
    x += sd * rng.normal(size=(N, D)) * rng.uniform(0.5, 1.5, D)
    return np.where(rng.random(x.shape) < gaps, np.nan, x)


CASES = {"factors-gaps": LawCase(FactorAnalysis(2), table(factors=2, gaps=0.1), N)}
