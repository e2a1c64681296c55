"""Topic models of word counts."""

from jaxem.models.topics.lda import LDA, LDAParams
from jaxem.models.topics.plsa import PLSA, PLSAParams

__all__ = ["LDA", "PLSA", "LDAParams", "PLSAParams"]
