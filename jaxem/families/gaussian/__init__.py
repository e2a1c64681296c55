"""The multivariate normal family."""

from jaxem.families.gaussian.family import Gaussian
from jaxem.families.gaussian.forms import GaussianParams

__all__ = ["Gaussian", "GaussianParams"]
