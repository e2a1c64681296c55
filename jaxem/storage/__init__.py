"""Saved fits. docs/saving.md describes the format, which every later release must open."""

from jaxem.storage.fits import load, save

__all__ = ["load", "save"]
