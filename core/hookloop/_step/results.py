"""What a step function's result means: a loss to backpropagate, and a total and a count for each metric."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._api.metrics import Sums
from .._api.recipe import Mean
from .._api.run import Run, warn_once
from .._base.containers import describe
from .._base.errors import EngineError
from .._base.numbers import Number, detached, multiply, scalar


class Result(NamedTuple):
    """A step function's result, without its logits and whatever else is no metric."""

    loss: Number
    """Still in the autograd graph."""
    factor: float
    """What `loss` is multiplied by to give its total: 1 for a `Mean`, and a bare scalar's examples."""
    sums: Sums


def interpret(run: Run, result: Any, examples: float = 1) -> Result:
    """Read a result that is not None. A bare scalar is the mean over `examples`."""
    if type(result) is Tensor and not result.ndim and examples:  # the commonest result, without the search
        return Result(result, examples, Sums(loss=(multiply(result, examples), examples)))
    sums = Sums()
    loss: tuple[Number, float] = 0.0, 1
    for key, value in _by_name(result).items():
        if isinstance(value, Mean):
            number, factor = scalar(value.total, f"the total of the step function's {key}"), 1.0
            total, count = detached(number), _count(key, value)
        elif key == "loss" or is_metric(key, value):
            number, factor = scalar(value, f"the step function's {key}"), examples
            total, count = multiply(number, examples), examples
        else:
            if callable(getattr(value, "compute", None)):
                warn_once(
                    run,
                    f"the step function's {key!r} is a metric object, which is not reported; return a Mean, "
                    "or compute what is no mean in the recipe's `score`",
                )
            continue
        if key == "loss":
            loss = number, factor
        sums[str(key)] = (_zero_if_empty(total, count), count)
    return Result(*loss, sums)


def is_metric(key: Any, value: Any) -> bool:
    """Whether a value in a step function's result is a bare scalar."""
    if isinstance(value, Tensor):
        return value.numel() == 1 and key != "logits"  # a batch of one may have a single logit
    return isinstance(value, Real) or (
        isinstance(value, np.ndarray | np.generic) and value.size == 1 and value.dtype.kind in "biuf"
    )


def _by_name(result: Any) -> Mapping[Any, Any]:
    if isinstance(result, tuple | list):
        raise EngineError(
            f"the step function's loss must be a scalar, not {describe(result)}; return Mean(total, count) "
            'for a sum and its count, or {"loss": ..., "other": ...} for several values'
        )
    if isinstance(result, Tensor | Mean) or not isinstance(result, Mapping):
        return {"loss": result}
    if "loss" not in result:
        raise EngineError(f"the step function's result has no 'loss'; its keys are {list(result)}")
    return result


def _count(key: Any, mean: Mean) -> Number:
    count = detached(scalar(mean.count, f"the count of the step function's {key}"))
    if not isinstance(count, Tensor) and not count >= 0:
        raise EngineError(f"the count of the step function's {key} must be 0 or more, not {count}")
    return count


def _zero_if_empty(total: Number, count: Number) -> Number:
    """A total over nothing is 0, even when it was made as an empty mean (NaN) times its count."""
    if isinstance(count, Tensor):
        return torch.where(count != 0, total, 0)
    return total if count else 0.0


def require_weighable(run: Run, result: Any) -> None:
    """Refuse a piece's result in training if the pieces' results would not add up to the batch's."""
    given = result if isinstance(result, Mapping) else {"loss": result}
    if given.get("loss") is not None and not isinstance(given["loss"], Mean):
        raise EngineError("the pieces of a batch are weighed by their counts, so the loss must be a Mean")
    if bare := [key for key, value in given.items() if is_metric(key, value)]:
        warn_once(run, f"{bare} of a batch is the average over its pieces; return a Mean to have it exact")
