"""Batches of sequences whose lengths differ."""

from ._batches import Batches

__all__ = ["Batches"]
