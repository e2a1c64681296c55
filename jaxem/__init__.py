"""Expectation-maximisation in JAX: all restarts at once, right by default."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Names are imported on first use, so that `jaxem --help` does not wait for JAX.
# To export a name, add it to `_EXPORTS`, and to the imports below it for type checkers.
_EXPORTS = {
    "jaxem": ["constraints", "families", "plot", "priors", "testing"],
    "jaxem.algorithms": ["EM", "Accelerated", "Algorithm", "GradientEM"],
    "jaxem.algorithms.variants": ["AnnealedEM", "HardEM", "StochasticEM"],
    "jaxem.algorithms.online": ["OnlineEM"],
    "jaxem.core.model": ["Model"],
    "jaxem.engine.fit": ["fit"],
    "jaxem.engine.loop": ["Status"],
    "jaxem.engine.pure": ["Run", "e_step", "elbo", "log_likelihood", "m_step", "run"],
    "jaxem.engine.results": ["Fit", "FitWarning", "Restarts"],
    "jaxem.engine.search": ["Search"],
    "jaxem.engine.stream": ["Stream"],
    "jaxem.models": ["GaussianMixture", "KMeans", "KMeansParams", "Mixture", "MixtureParams"],
    "jaxem.models.factors": ["FactorAnalysis", "FactorParams"],
    "jaxem.models.hmm": ["HMM", "HMMParams"],
    "jaxem.models.joint": ["LogJoint"],
    "jaxem.models.topics": ["LDA", "PLSA", "LDAParams", "PLSAParams"],
    "jaxem.sampling": ["GibbsFit", "gibbs"],
    "jaxem.storage": ["load"],
    "jaxem.study.bootstrap": ["Bootstrap", "bootstrap"],
    "jaxem.study.census": ["Census", "Optimum", "optima"],
    "jaxem.study.comparison": ["Selection"],
    "jaxem.study.diagnosis": ["Diagnosis", "diagnose"],
    "jaxem.study.selection": ["select"],
}

if TYPE_CHECKING:
    from jaxem import constraints as constraints
    from jaxem import families as families
    from jaxem import plot as plot
    from jaxem import priors as priors
    from jaxem import testing as testing
    from jaxem.algorithms import EM as EM
    from jaxem.algorithms import Accelerated as Accelerated
    from jaxem.algorithms import Algorithm as Algorithm
    from jaxem.algorithms import GradientEM as GradientEM
    from jaxem.algorithms.online import OnlineEM as OnlineEM
    from jaxem.algorithms.variants import AnnealedEM as AnnealedEM
    from jaxem.algorithms.variants import HardEM as HardEM
    from jaxem.algorithms.variants import StochasticEM as StochasticEM
    from jaxem.core.model import Model as Model
    from jaxem.engine.fit import fit as fit
    from jaxem.engine.loop import Status as Status
    from jaxem.engine.pure import Run as Run
    from jaxem.engine.pure import e_step as e_step
    from jaxem.engine.pure import elbo as elbo
    from jaxem.engine.pure import log_likelihood as log_likelihood
    from jaxem.engine.pure import m_step as m_step
    from jaxem.engine.pure import run as run
    from jaxem.engine.results import Fit as Fit
    from jaxem.engine.results import FitWarning as FitWarning
    from jaxem.engine.results import Restarts as Restarts
    from jaxem.engine.search import Search as Search
    from jaxem.engine.stream import Stream as Stream
    from jaxem.models import GaussianMixture as GaussianMixture
    from jaxem.models import KMeans as KMeans
    from jaxem.models import KMeansParams as KMeansParams
    from jaxem.models import Mixture as Mixture
    from jaxem.models import MixtureParams as MixtureParams
    from jaxem.models.factors import FactorAnalysis as FactorAnalysis
    from jaxem.models.factors import FactorParams as FactorParams
    from jaxem.models.hmm import HMM as HMM
    from jaxem.models.hmm import HMMParams as HMMParams
    from jaxem.models.joint import LogJoint as LogJoint
    from jaxem.models.topics import LDA as LDA
    from jaxem.models.topics import PLSA as PLSA
    from jaxem.models.topics import LDAParams as LDAParams
    from jaxem.models.topics import PLSAParams as PLSAParams
    from jaxem.sampling import GibbsFit as GibbsFit
    from jaxem.sampling import gibbs as gibbs
    from jaxem.storage import load as load
    from jaxem.study.bootstrap import Bootstrap as Bootstrap
    from jaxem.study.bootstrap import bootstrap as bootstrap
    from jaxem.study.census import Census as Census
    from jaxem.study.census import Optimum as Optimum
    from jaxem.study.census import optima as optima
    from jaxem.study.comparison import Selection as Selection
    from jaxem.study.diagnosis import Diagnosis as Diagnosis
    from jaxem.study.diagnosis import diagnose as diagnose
    from jaxem.study.selection import select as select
else:
    _HOMES = {name: home for home, names in _EXPORTS.items() for name in names}
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'jaxem' has no attribute {name!r}")
        if _HOMES[name] == __name__:
            return importlib.import_module(f"{__name__}.{name}")
        globals()[name] = value = getattr(importlib.import_module(_HOMES[name]), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
