"""Batches of sequences whose lengths differ."""

from .._api.engine_aware import DataContext, EngineAware
from ._batches import Batches
from ._mix import Mix

__all__ = ["Batches", "DataContext", "EngineAware", "Mix"]
