"""Early stopping."""

from ._plugin import EarlyStop

__all__ = ["EarlyStop"]
