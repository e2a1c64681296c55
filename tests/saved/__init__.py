"""Files of every format that a release has written, and the fits that they hold.

The files are never rewritten. For a new format or model, `python -m tests.saved` adds those that
are missing. Each comes with the scores that its fit gave before it was saved.
"""

import datetime
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import jaxem
from jaxem import families, priors

FOLDER = Path(__file__).parent

# Arithmetic in place of a generator, whose stream NumPy may change.
N = 60
Z = np.arange(N) % 2
NOISE = np.sin(np.arange(1, 4 * N + 1) ** 2.0).reshape(N, 4)
X = 1000 + NOISE[:, :2] + 4 * Z[:, None]
COUNTS = np.round(3 + 3 * NOISE + 6 * (Z[:, None] == [0, 0, 1, 1]))
FRAME = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "sum": X.sum(axis=1), "same": 7.0})
MIXED = FRAME[["a", "same"]].assign(
    visits=COUNTS[:, 0],
    member=(NOISE[:, 1] > -0.8) == Z,
    left=COUNTS[:, 1],
    right=COUNTS[:, 2],
    colour=np.where(Z, "röd", np.where(NOISE[:, 2] > 0, "blue", None)),
    band=pd.cut(X[:, 1], [990, 1000, 1010]),
    day=[datetime.date(2020, 1, 1 + z) for z in Z],
)
PARTS = families.Product(
    size=(families.StudentT("diag", dof=5), ["a", "same"]),
    visits=(families.Poisson(priors.Gamma(2, 0.5)), "visits"),
    member=(families.Bernoulli(priors.Beta(2, 3)), "member"),
    split=(families.Multinomial(), ["left", "right"]),
    kind=(families.Categorical(), ["colour", "band", "day"]),
)
LINES = families.Regression(priors.NormalInverseGamma(scale=2.0), tied=True)
CHAIN = jaxem.HMM(
    families.Poisson(), 2, prior=priors.Dirichlet(2), initial_prior=priors.Dirichlet(3)
)
PRIOR = [priors.Dirichlet(2), priors.NormalInverseWishart(scale=[1, 2, 3, 4])]

CASES = {
    "gaussian": (jaxem.GaussianMixture(2), FRAME, {"fixed": {"weights": [0.4, 0.6]}}),
    "prior": (jaxem.GaussianMixture(2, "spherical", prior=PRIOR), COUNTS, {"weights": 1 + Z}),
    "product": (jaxem.Mixture(PARTS, 2), MIXED, {}),
    "regression": (jaxem.Mixture(LINES, 2), (FRAME[["a"]], FRAME["b"]), {}),
    "hmm": (CHAIN, [COUNTS[:40], COUNTS[40:]], {}),
    "factors": (jaxem.FactorAnalysis(1), pd.DataFrame(COUNTS + X[:, :1], columns=list("abcd")), {}),
    "kmeans": (jaxem.KMeans(2), 16 * X, {}),
    "plsa": (jaxem.PLSA(2, eta=1.5), COUNTS, {}),
    "lda": (jaxem.LDA(2, alpha="auto"), COUNTS, {}),
}


def make(name, **options):
    model, x, own = CASES[name]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", jaxem.FitWarning)
        return jaxem.fit(model, x, restarts=2, **own, **options)


def answers(fit, name):
    """What a fit must go on saying."""
    scores = fit.log_prob(CASES[name][1])
    return [fit.log_likelihood, fit.objective, fit.n_params, fit.n_iter, *np.hstack(scores)[:3]]
