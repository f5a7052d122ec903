"""Support for Transformers models, and packing of their batches, for hookloop."""

from ._pack import Pack
from ._plugin import Transformers

__all__ = ["Pack", "Transformers"]
