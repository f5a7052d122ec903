"""A moving average of the weights."""

from ._plugin import Ema

__all__ = ["Ema"]
