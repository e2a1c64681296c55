"""Default fits against the best values that poLCA, flexmix and mixtools reach on real data."""

import numpy as np
import pandas as pd
import pytest

import jaxem
from jaxem.families import Categorical, Poisson, Regression
from tests import reference


def records(model):
    return reference.records(model=model, quantity="total_loglik")


def by_weight(fit):
    """The components, heaviest first."""
    order = np.argsort(-fit.params.weights)
    return fit.params.weights[order], [a[order] if a.ndim else a for a in fit.params.components]


@pytest.mark.parametrize("record", records("latent_class"))
def test_latent_classes_match_polca(record):
    fit = jaxem.fit(jaxem.Mixture(Categorical(), record["k"]), reference.table(record))
    assert fit.n_params == record["n_params"]
    if record.get("status") == "lower_bound":
        assert fit.log_likelihood > record["value"] - 0.01
        assert fit.bic < record["bic"] + 0.02
    else:
        assert fit.log_likelihood == pytest.approx(record["value"], abs=0.01)
        assert fit.bic == pytest.approx(record["bic"], abs=0.02)
    if record["k"] <= 2:
        _, (probs,) = by_weight(fit)
        for j, theirs in enumerate(record["probs"].values()):
            np.testing.assert_allclose(probs[:, j, : len(theirs[0])], theirs, atol=2e-3)


@pytest.mark.parametrize("record", records("poisson_mixture"))
def test_poisson_mixtures_match_r(record):
    days = pd.read_csv(reference.path(record)).get("days")
    fit = jaxem.fit(jaxem.Mixture(Poisson(), record["k"]), reference.table(record), weights=days)
    assert fit.log_likelihood == pytest.approx(record["value"], abs=0.01)
    rates = np.sort(fit.params.components.rates[:, 0])
    np.testing.assert_allclose(rates, record["rates"], rtol=3e-3)


@pytest.mark.parametrize("record", records("regression_mixture"))
def test_regression_mixtures_match_mixtools(record):
    x, y = reference.table(record).to_numpy().T
    family = Regression(tied="shared variance" in record["options"])
    fit = jaxem.fit(jaxem.Mixture(family, record["k"]), (x, y))
    assert fit.log_likelihood == pytest.approx(record["best_unrestricted"], abs=0.01)
    sigmas = np.sort(np.sqrt(fit.params.components.variances), axis=None)
    np.testing.assert_allclose(sigmas, np.sort(record["best_unrestricted_sigmas"]), rtol=2e-3)
