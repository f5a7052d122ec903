"""Checking, on a few sequences of one batch, that the step's results on pieces add up to the whole."""

import logging
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from hookloop import EngineError, Mean

from ._padding import Padding, Piece

log = logging.getLogger("hookloop.microbatch")

Metrics = dict[str, Mean | float]
Evaluate = Callable[[Piece], Metrics | None]

_FLOAT32, _TF32, _SIXTEEN_BITS = 1e-4, 2e-3, 2e-2  # what rounding may change, as a share of the totals
# A mean below these may be a difference of larger numbers, and carry their rounding.
_LEAST_LOSS, _LEAST_METRIC = 1e-2, 1
_SAMPLE = 4  # rows; an even number, which a step that takes them in pairs can still run on


def require_means(metrics: Mapping[str, Any]) -> None:
    """Refuse a bare loss. If it is a mean over tokens, weighing pieces by rows would change the update."""
    for key, value in metrics.items():
        if str(key).rpartition("/")[2] == "loss" and not isinstance(value, Mean | None):
            raise EngineError(
                f"microbatch weighs a batch's pieces by their counts, and the step's {key} is a bare scalar; "
                "return Mean(loss * count, count), with the count of the tokens or examples in that mean"
            )


def require_additive(evaluate: Evaluate, padding: Padding, most: int) -> bool:
    """Refuse a step whose pieces do not add up, on at most `most` rows. False if this batch cannot tell.

    The rows are from the shorter half of the batch, since those are cheap and have the most padding.
    """
    order, count = np.argsort(padding.lengths, kind="stable"), min(most, _SAMPLE)
    while count:
        places = np.linspace(0, max(len(order) // 2, count - 1), count).round().astype(int)
        shortest, *others = order[places].tolist()
        rows = sorted([shortest, *others])
        try:
            whole = evaluate(padding.whole(rows))
        except Exception as error:
            return _fails_on_any_rows(evaluate, padding, error)
        if whole is not None:
            pieces = [padding.piece(group) for group in ([shortest], sorted(others)) if group]
            return _compare(evaluate, padding, rows, whole, pieces)
        count //= 2
    return False


def _fails_on_any_rows(evaluate: Evaluate, padding: Padding, error: Exception) -> bool:
    """The step has failed on the sample. It cannot be cut if it works on the whole batch."""
    try:
        evaluate(padding.whole(list(range(padding.size))))
    except Exception:  # it may need gradients; any other fault will show in training
        log.warning("microbatch: the step goes unchecked, as it fails in eval mode: %r", error)
        return True
    raise EngineError(f"microbatch: the step fails on a few of the batch's rows: {error}") from error


def _compare(
    evaluate: Evaluate, padding: Padding, rows: list[int], whole: Metrics, pieces: list[Piece]
) -> bool:
    require_means(whole)
    try:
        parts = [evaluate(piece) for piece in pieces]
    except Exception as error:
        keys = padding.untrimmed
        hint = f" If {keys} have an entry for each frame, name them in microbatch.trim." if keys else ""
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
        # A count of right answers moves in whole steps, and rounding can change one answer.
        rough = not is_loss and off <= 1 and float(mean.total).is_integer()
        if miscounted or not (off <= seen.tolerance * scale or rough):
            raise EngineError(
                f"microbatch: a batch's pieces give {key} a total of {total:.6g} over {count:g}, and the "
                f"whole batch {mean.total:.6g} over {mean.count:g}. The step couples its sequences, as a "
                "contrastive loss does, or reads the padding; mask that, or train without this plugin"
            )
    return True


class _Arithmetic(TorchFunctionMode):
    """Watches a step for 16-bit arithmetic, and for random numbers from a generator that it seeds itself."""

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
