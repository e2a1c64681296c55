"""Ways to climb the bound. They propose parameters and never touch the data."""

from jaxem.algorithms.accelerated import Accelerated, plain_algorithm
from jaxem.algorithms.algorithm import Algorithm, Verdict
from jaxem.algorithms.em import EM
from jaxem.algorithms.gradient import GradientEM

__all__ = ["EM", "Accelerated", "Algorithm", "GradientEM", "Verdict", "plain_algorithm"]
