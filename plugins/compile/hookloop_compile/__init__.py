"""`torch.compile` for hookloop."""

from ._plugin import Compile

__all__ = ["Compile"]
