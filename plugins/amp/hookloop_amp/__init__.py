"""Mixed precision for hookloop: autocast and loss scaling."""

from ._plugin import Amp

__all__ = ["Amp"]
