"""Hidden Markov models over any family."""

from jaxem.models.hmm.chain import HMMParams
from jaxem.models.hmm.model import HMM

__all__ = ["HMM", "HMMParams"]
