"""Batches of sequences whose lengths differ."""

from ._batches import Batches
from ._mix import Mix

__all__ = ["Batches", "Mix"]
