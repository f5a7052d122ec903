"""Gradient noise and clipping for hookloop."""

from ._plugin import GradClip

__all__ = ["GradClip"]
