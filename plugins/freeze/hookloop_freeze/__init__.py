"""Freezing parts of a model for hookloop, for a while or for good."""

from ._plugin import Freeze

__all__ = ["Freeze"]
