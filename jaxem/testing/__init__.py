"""The laws that every model obeys, as a check for new ones."""

from jaxem.testing.check import LawError, Report, check_model
from jaxem.testing.laws import LAWS

__all__ = ["LAWS", "LawError", "Report", "check_model"]
