"""Pure bfloat16 training for hookloop, without losing small updates."""

from ._plugin import Bf16

__all__ = ["Bf16"]
