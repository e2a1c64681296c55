"""A model from its log-joint alone."""

from jaxem.models.joint.model import LogJoint

__all__ = ["LogJoint"]
