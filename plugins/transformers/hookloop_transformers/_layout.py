"""Laying the sequences of a padded batch end to end in a few rows."""

import heapq
import math
from collections import UserDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hookloop import EngineError, map_tensors

IGNORED = -100
_LABELS = ("labels", "shift_labels")


@dataclass(frozen=True)
class Span:
    """Where one sequence is in a padded batch."""

    row: int
    start: int
    length: int


Rows = list[list[Span]]


def find_spans(batch: Any) -> list[Span]:
    """The batch's sequences, in one read from the device. A batch that cannot be packed is refused."""
    ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
    if not isinstance(ids, Tensor) or ids.ndim != 2 or not _labels(batch):
        raise refusal("a batch must be a mapping with input_ids and labels of the same shape")
    columns = torch.arange(ids.shape[1], device=ids.device)
    if (mask := batch.get("attention_mask")) is not None:
        if mask.shape != ids.shape:
            raise refusal("the attention_mask must have the shape of input_ids")
        real = mask != 0
    elif (lengths := batch.get("input_ids_len")) is not None:
        real = columns < lengths[:, None]
    else:  # it has no padding, or is packed already
        return [Span(row, 0, ids.shape[1]) for row in range(len(ids))]
    starts, lengths = real.long().argmax(1), real.sum(1)
    positions = columns - starts[:, None]
    given = batch.get("position_ids")
    if given is not None and given.shape not in (ids.shape, (1, ids.shape[1])):
        raise refusal("position_ids must have the shape of input_ids")
    faults = {
        "the attention_mask has gaps inside a sequence": real & (positions >= lengths[:, None]),
        "the padding has labels, which must be -100 there": ~real & (batch[_labels(batch)] != IGNORED),
        "the batch's position_ids do not count from 0 in each sequence": real
        & (positions != (positions if given is None else given)),
    }
    table = torch.stack([starts, lengths, *(fault.sum(1) for fault in faults.values())]).tolist()
    for fault, counts in zip(faults, table[2:], strict=True):
        if any(counts):
            raise refusal(fault)
    return [Span(row, *place) for row, place in enumerate(zip(table[0], table[1], strict=True)) if place[1]]


def last_labelled(batch: Mapping[str, Any]) -> list[int]:
    """For each row, the column after its last label, or 0 if it has none."""
    labelled: Tensor = batch[_labels(batch)] != IGNORED
    return (labelled * torch.arange(1, labelled.shape[1] + 1, device=labelled.device)).amax(1).tolist()


def _labels(batch: Mapping[str, Any]) -> str:
    """The key of the labels that the loss goes by, or an empty string."""
    shape = batch["input_ids"].shape
    return next((key for key in reversed(_LABELS) if getattr(batch.get(key), "shape", None) == shape), "")


def refusal(reason: str) -> EngineError:
    return EngineError(f"pack: {reason}. The plugin microbatch removes padding without packing")


def cheapest_rows(spans: Sequence[Span], attention_width: float, max_width: float) -> Rows:
    """The sequences of each packed row. Fewer rows leave less padding, but attention costs more in them.

    In a row of `attention_width` tokens, attention takes as long as everything else.
    """
    longest_first = sorted(spans, key=lambda span: -span.length)
    most = math.ceil(sum(span.length for span in spans) / longest_first[0].length)
    counts = {len(spans), *range(most - 4, most + 2), most // 2, most // 3}

    def cost(rows: Rows) -> float:
        width = _width(rows)
        fits = width <= max(max_width, longest_first[0].length)
        return len(rows) * width * (1 + width / attention_width) if fits else math.inf

    return min((_fill(longest_first, n) for n in sorted(counts) if 0 < n <= len(spans)), key=cost)


def _fill(longest_first: Sequence[Span], count: int) -> Rows:
    """Put each sequence into the emptiest of `count` rows."""
    rows: Rows = [[] for _ in range(count)]
    filled = [(0, number) for number in range(count)]
    for span in longest_first:
        tokens, number = filled[0]
        rows[number].append(span)
        heapq.heapreplace(filled, (tokens + span.length, number))
    return rows


def _width(rows: Rows) -> int:
    return max(sum(span.length for span in row) for row in rows)


def packed(batch: Mapping[str, Any], rows: Rows) -> Any:
    """The batch in those rows. Transformers keeps sequences apart by `position_ids` if there is no mask."""
    tensors, positions, _ = _gather(batch, rows, _width(rows))
    if "labels" in tensors:  # or a sequence's first token would be predicted from the sequence before
        tensors["labels"].masked_fill_(positions == 0, IGNORED)
    return _with(batch, tensors | {"attention_mask": None, "position_ids": positions})


def padded(batch: Mapping[str, Any], spans: Sequence[Span]) -> Any:
    """The batch with one of those sequences in each row, padded on the right."""
    tensors, _, real = _gather(batch, [[span] for span in spans], max(span.length for span in spans))
    size, rows = len(batch["input_ids"]), [span.row for span in spans]
    for key, value in batch.items():
        if key in tensors:
            continue
        if str(key).removesuffix("_len") in tensors:
            tensors[key] = real.sum(1)
        elif isinstance(value, Tensor) and value.shape[:1] == (size,):
            tensors[key] = value[rows]
        elif isinstance(value, list) and len(value) == size:
            tensors[key] = [value[row] for row in rows]
    return _with(batch, tensors)


def _with(batch: Mapping[str, Any], values: dict[str, Any]) -> Mapping[str, Any]:
    """A copy of the batch with these values. A `BatchEncoding` stays one, so `batch.input_ids` works."""
    if not isinstance(batch, dict | UserDict):
        return {**batch, **values}
    twin = map_tensors(lambda tensor: tensor, batch)
    for key, value in values.items():
        twin[key] = value
    return twin


def _gather(batch: Mapping[str, Any], rows: Rows, width: int) -> tuple[dict[str, Any], Tensor, Tensor]:
    """Each tensor that has an entry for every token, the tokens' positions, and which tokens are real."""
    ids = batch["input_ids"]
    index = np.zeros((4, len(rows), width), np.int64)
    for number, row in enumerate(rows):
        end = 0
        for span in row:
            start, end, counting = end, end + span.length, np.arange(span.length)
            index[:, number, start:end] = np.broadcast_arrays(span.row, span.start + counting, counting, 1)
        index[2, number, end:] = np.arange(width - end)  # the filling is one more sequence, without labels
    source_rows, columns, positions, flags = torch.from_numpy(index).to(ids.device)
    real, tensors = flags != 0, {}
    for key, value in batch.items():
        if isinstance(value, Tensor) and value.shape[:2] == ids.shape:
            filling = ~real.view(*real.shape, *[1] * (value.ndim - 2))
            tensors[key] = value[source_rows, columns].masked_fill(filling, IGNORED if key in _LABELS else 0)
    if batch.get("position_ids") is not None:
        tensors["position_ids"] = positions
    return tensors, positions, real
