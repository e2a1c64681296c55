"""Linear regressions with normal errors."""

from jaxem.families.regression.density import RegressionParams
from jaxem.families.regression.family import Regression

__all__ = ["Regression", "RegressionParams"]
