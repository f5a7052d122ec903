"""Making sure, on one batch, that a step's pieces add up to the whole."""

import logging
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from hookloop import EngineError, Mean

from ._padding import Padding, Piece

log = logging.getLogger("hookloop.microbatch")

Metrics = dict[str, Mean | float]
Evaluate = Callable[[Piece], Metrics | None]

_FLOAT32, _TF32, _SIXTEEN_BITS = 1e-4, 2e-3, 2e-2  # what rounding may take, as a share of the totals
# A smaller mean may be a difference of larger numbers, and carry their rounding.
_LEAST_LOSS, _LEAST_METRIC = 1e-2, 1


def require_means(metrics: Metrics) -> None:
    for key, value in metrics.items():
        if key.rpartition("/")[2] == "loss" and not isinstance(value, Mean):
            raise EngineError(
                f"microbatch weighs a batch's pieces by their counts, and the step's {key} is a bare scalar; "
                "return Mean(total, count). For a Hugging Face model: count = (labels != -100).sum(), with "
                "labels[:, 1:] if it is causal, and then Mean(output.loss * count, count)"
            )


def require_additive(
    evaluate: Evaluate, padding: Padding, cut: Callable[[list[int]], list[list[int]]], most: int
) -> bool:
    """On up to `most` rows, or as many of them as fit. False if this batch could not tell."""
    order, count = np.argsort(padding.lengths, kind="stable"), most
    while count:
        rows = sorted(order[np.linspace(0, len(order) - 1, count).round().astype(int)].tolist())
        try:
            whole = evaluate(padding.whole(rows))
        except Exception as error:  # it may need gradients; any other fault will show in training
            log.warning("microbatch: the step goes unchecked, as it fails in eval mode: %r", error)
            return True
        if whole is not None:
            groups = cut(rows)
            if len(groups) == 1 and count > 1:
                groups = [rows[: count // 2], rows[count // 2 :]]
            return _compare(evaluate, padding, rows, whole, [padding.piece(group) for group in groups])
        count = (count + 1) // 2 if count > 2 else count - 1
    return False


def _compare(
    evaluate: Evaluate, padding: Padding, rows: list[int], whole: Metrics, pieces: list[Piece]
) -> bool:
    require_means(whole)
    try:
        parts = [evaluate(piece) for piece in pieces]
    except Exception as error:
        hint = f" If {padding.untrimmed} go by frame, name them in microbatch.trim." * bool(padding.untrimmed)
        raise EngineError(
            f"microbatch: the step works on a whole batch, and fails on a piece: {error}.{hint}"
        ) from error
    means = {key: value for key, value in whole.items() if isinstance(value, Mean)}
    if None in parts or not all(math.isfinite(mean.total) for mean in means.values()):
        return False
    for key, mean in means.items():
        found = [each for part in parts if part and isinstance(each := part.get(key), Mean)]
        total, count = sum(float(each.total) for each in found), sum(float(each.count) for each in found)
        is_loss = key.rpartition("/")[2] == "loss"
        least = float(mean.count) * (_LEAST_LOSS if is_loss else _LEAST_METRIC)
        scale = max(sum(abs(float(each.total)) for each in found), abs(float(mean.total)), least)
        off, miscounted = (
            abs(total - float(mean.total)),
            not math.isclose(count, mean.count, rel_tol=_FLOAT32),
        )
        if off <= _FLOAT32 * scale and not miscounted:
            continue
        with _Arithmetic() as seen:
            again = evaluate(padding.whole(rows))
        if seen.has_generator or (again is not None and again[key] != mean):
            log.warning("microbatch: the step draws random numbers in eval mode, so it goes unchecked")
            return True
        # A share of right answers moves in whole steps, and rounding can tip one.
        rough = not is_loss and off <= 1 and float(mean.total).is_integer()
        if miscounted or not (off <= seen.tolerance * scale or rough):
            raise EngineError(
                f"microbatch: a batch's pieces give {key} a total of {total:.6g} over {count:g}, and the "
                f"whole batch {mean.total:.6g} over {mean.count:g}. The step couples its sequences, as a "
                "contrastive loss does, or reads the padding; mask that, or train without this plugin"
            )
    return True


class _Arithmetic(TorchFunctionMode):
    """Notices 16-bit arithmetic, whoever has asked for it, and draws that a seed makes repeat."""

    def __init__(self) -> None:
        super().__init__()
        self.tolerance, self.has_generator = _FLOAT32, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self.has_generator |= (kwargs or {}).get("generator") is not None
        if isinstance(result, torch.Tensor) and result.is_floating_point():
            own = _SIXTEEN_BITS if result.element_size() < 4 else _FLOAT32 if result.is_cpu else _TF32
            self.tolerance = max(self.tolerance, own)
        return result
