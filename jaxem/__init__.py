"""Expectation-maximisation in JAX: all restarts at once, right by default."""

from jaxem import constraints, families, priors
from jaxem.algorithms import EM, Algorithm, GradientEM
from jaxem.core.model import Model
from jaxem.engine.fit import fit
from jaxem.engine.loop import Status
from jaxem.engine.pure import Run, e_step, elbo, log_likelihood, m_step, run
from jaxem.engine.results import Fit, FitWarning, Restarts
from jaxem.models import GaussianMixture, Mixture, MixtureParams

__version__ = "0.1.0"

__all__ = [
    "EM",
    "Algorithm",
    "Fit",
    "FitWarning",
    "GaussianMixture",
    "GradientEM",
    "Mixture",
    "MixtureParams",
    "Model",
    "Restarts",
    "Run",
    "Status",
    "constraints",
    "e_step",
    "elbo",
    "families",
    "fit",
    "log_likelihood",
    "m_step",
    "priors",
    "run",
]
