"""Choosing the device."""

import os

import torch

from .errors import EngineError, suggest


def choose_device(name: str | torch.device | None = None) -> torch.device:
    """The device asked for, or the best one there is. Under torchrun, this rank's."""
    if name is None or name == "auto":
        alone = int(os.environ.get("WORLD_SIZE", "1")) == 1  # MPS has no collectives
        name = "cuda" if torch.cuda.is_available() else "mps" if alone and torch.mps.is_available() else "cpu"
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        raise EngineError(f"unknown device {name!r}{suggest(str(name), ['cpu', 'cuda', 'mps'])}") from None
    if device.type not in ("cpu", "mps") and device.index is None and "LOCAL_RANK" in os.environ:
        device = torch.device(device.type, int(os.environ["LOCAL_RANK"]))
    try:
        return torch.empty(1, device=device).device  # with the index that tensors will report
    except Exception as error:  # each backend fails in its own way
        reason = str(error).strip().partition("\n")[0].partition(". ")[0]
        raise EngineError(f"device {str(device)!r} is not available here: {reason}") from None
