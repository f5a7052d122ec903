"""Telling whether a value would load with `weights_only=True`."""

import io
import re
from typing import Any

import torch

from .containers import map_tensors
from .shards import is_sharded


def why_unsafe(value: Any) -> str | None:
    """None if it would. Torch's own loader decides, on a copy without the tensors' data."""
    buffer = io.BytesIO()
    try:
        torch.save(
            map_tensors(lambda t: None if type(t) is torch.Tensor or is_sharded(t) else t, value), buffer
        )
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
