"""Optimizers that have `train()` and `eval()` as a model has: the schedule-free ones."""

from typing import Any


def has_modes(optimizer: Any) -> bool:
    return callable(getattr(optimizer, "train", None)) and callable(getattr(optimizer, "eval", None))
