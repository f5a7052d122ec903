"""For `--dry-run`: how much of any data is padding."""

import time
from typing import Any

import numpy as np
import torch

from ..data import Batches
from ._core_torch import containers, loaders

_SECONDS = 2


def summarize_data(data: Any) -> tuple[str, float]:
    """A line about the data, and its share of padding, which is 0 where it is not known."""
    batches = loaders.length(data)
    if isinstance(data, Batches) and (batches is not None or data.accounts()["batches"]):
        text = (
            "{sequences:,} sequences in {batches:,} batches, {padding:.1%} padding, {filtered:,} filtered, "
        )
        text += "{oversize:,} oversize" + " (of what was read)" * (batches is None)
        return text.format(**data.accounts()), data.accounts()["padding"]
    text = f"{'an unknown number of' if batches is None else f'{batches:,}'} batches"
    real = padded = seen = 0
    until = time.monotonic() + _SECONDS
    for batch in data:
        frames = _frames(containers.named_parts(batch) or {})
        real, padded, seen = real + frames[0], padded + frames[1], seen + 1
        if not padded or time.monotonic() > until:
            break
    if not padded:
        return f"{text}; padding is not known without <key>_len or attention_mask", 0
    padding = 1 - real / padded
    return f"{text}, {padding:.1%} padding" + f" in the first {seen:,}" * (seen != batches), padding


def _frames(batch: Any) -> tuple[int, int]:
    """The frames without and with padding, in the widest tensor whose lengths the batch gives."""
    arrays = {key: part for key, part in batch.items() if isinstance(part, torch.Tensor | np.ndarray)}
    found = [
        (
            int((part != 0).sum() if key == "attention_mask" else arrays[f"{key}_len"].sum()),
            len(part) * part.shape[1],
        )
        for key, part in arrays.items()
        if (part.ndim == 2 if key == "attention_mask" else part.ndim > 1 and f"{key}_len" in arrays)
    ]
    return max([pair for pair in found if pair[0] <= pair[1]], key=lambda pair: pair[1], default=(0, 0))
