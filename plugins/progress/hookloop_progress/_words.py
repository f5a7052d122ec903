"""Figures as people read them."""

import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch

from hookloop import map_tensors

if sys.platform != "win32":
    import resource


def printable(text: str) -> str:
    """The text with control characters escaped, so that it can neither break a line nor move the cursor."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", lambda match: ascii(match[0])[1:-1], text)


def duration(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{second:02}"


def percent(share: float) -> str:
    """The share as a percentage, rounded down so that 100% means done."""
    return f"{int(share * 1000 + 1e-6) / 10:.1f}%"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def rate(per_second: float | None) -> list[str]:
    """The words for the loss's count per second, or none if it is not known."""
    if per_second is None:
        return []
    return [f"count {per_second:,.0f}/s" if per_second >= 100 else f"count {per_second:.3g}/s"]


def figures(metrics: Mapping[str, float]) -> list[str]:
    """The metrics as words, with the losses first. Those that a line shows in its own way are left out."""
    keys = [key for key in metrics if key not in ("complete", "remaining", "epoch")]
    return [
        f"{key} {metrics[key]:.4g}" for key in sorted(keys, key=lambda key: key.rpartition("/")[2] != "loss")
    ]


def batch_size(batch: Any) -> str | None:
    """The shape of the batch's largest tensor."""
    tensors: list[torch.Tensor] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_nested and tensor.ndim:
            tensors.append(tensor)
        return tensor

    map_tensors(note, batch)
    return "batch " + "x".join(map(str, max(tensors, key=torch.numel).shape)) if tensors else None


def memory(device: torch.device) -> str | None:
    """The words for the device's peak memory, or on the CPU for the process's."""
    size = None
    if device.type == "mps":
        size = torch.mps.current_allocated_memory()
    elif device.type != "cpu":
        with suppress(AttributeError, RuntimeError):  # not every backend keeps count
            size = torch.get_device_module(device).max_memory_allocated(device)
    elif sys.platform != "win32":
        size = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return None if size is None else f"memory {size / 2**30:.2f} GiB"
