"""Telling whether a value would load with `weights_only=True`."""

import io
import re
from typing import Any

import torch

from .containers import map_tensors
from .shards import is_sharded


def why_unsafe(value: Any) -> str | None:
    """Why `value` would not load, or None. Torch's own loader decides, on a copy without tensors."""
    buffer, tried = io.BytesIO(), {torch.Tensor}

    def sample(tensor: torch.Tensor) -> torch.Tensor | None:
        """One tensor of each subclass stands for all, since a quantized model may be large."""
        if type(tensor) in tried or is_sharded(tensor):
            return None
        tried.add(type(tensor))
        return tensor

    try:
        torch.save(map_tensors(sample, value), buffer)
        buffer.seek(0)
        torch.load(buffer, weights_only=True)
    except Exception as error:
        return reason(error)
    return None


def reason(error: Exception) -> str:
    """The gist of a loading error, without torch's advice to turn the protection off."""
    if found := re.search(r"GLOBAL (\S+)", str(error)):
        return f"it holds an object made by {found[1]}"
    if "weights_only" in str(error):
        return "it holds something other than tensors and plain Python values"
    return str(error).strip().partition("\n")[0].partition(". ")[0] or type(error).__name__
