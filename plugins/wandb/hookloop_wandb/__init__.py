"""Tracking with Weights & Biases."""

from ._plugin import Wandb

__all__ = ["Wandb"]
