"""Activation checkpointing for hookloop."""

from ._plugin import Recompute

__all__ = ["Recompute"]
