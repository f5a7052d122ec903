"""Finding out what a model's own loss averages over, by watching it call torch's loss functions.

Nothing else tells reliably. `BartForCausalLM` does not shift its labels though `LlamaForCausalLM` does, and
many models never call the `loss_function` that they have. The targets that reach `cross_entropy` are final.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from hookloop import EngineError, Mean

from ._torch_private import innermost_function_mode

Count = Tensor | int

_BY_LABEL = (functional.cross_entropy, functional.nll_loss)
_BY_ELEMENT = (functional.mse_loss, functional.l1_loss, functional.binary_cross_entropy_with_logits)
_LOSSES = (*_BY_LABEL, *_BY_ELEMENT, functional.ctc_loss)
_SAME_VALUE = ("mean", "sum", "to", "float", "type_as", "squeeze", "clone", "contiguous", "detach")
_ADDITIONS = ("add", "add_", "__add__", "__iadd__")


class OwnLosses(TorchFunctionMode):
    """Notes the losses that Transformers models compute during a step, each with its count."""

    def __init__(self) -> None:
        super().__init__()
        self.depth = 0
        """How many calls of a model with labels are running. Losses outside them are the user's."""
        self._known: list[tuple[Tensor, Count | None, bool]] = []
        """A loss, its count, and whether it is a sum. Without a count it cannot be weighed."""

    def clear(self) -> None:
        self._known.clear()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if self.depth and func in _LOSSES:
            self._note(func, args, kwargs, result)
        elif self._known and args and isinstance(result, Tensor):
            self._follow(getattr(func, "__name__", ""), args, result)
        return result

    def _note(self, func: Callable[..., Any], args: Any, options: dict[str, Any], loss: Tensor) -> None:
        """Torch passes a mode the tensors by position, and every option by name."""
        reduction = options.get("reduction", "mean")
        if func is functional.ctc_loss and reduction != "none":
            self._known.append((loss, len(args[2]), reduction == "sum"))
        elif reduction == "mean" and func in _BY_ELEMENT:
            self._known.append((loss, args[1].numel(), False))
        elif reduction == "mean":
            self._known.append((loss, _labels_counted(args[0], args[1], options), False))

    def _follow(self, operation: str, args: Any, result: Tensor) -> None:
        """A loss keeps its count through a cast or `mean()`, and when the model adds a router's loss."""
        if (known := self._find(args[0])) is None:
            return
        auxiliary = self.depth and operation in _ADDITIONS and self._find(args[-1]) is None
        if operation in _SAME_VALUE or auxiliary:
            self._known.append((result, known[1], known[2]))
        elif result is args[0]:  # changed in place, so it is another loss now
            self._known = [each for each in self._known if each[0] is not result]

    def _find(self, value: Any) -> tuple[Tensor, Count | None, bool] | None:
        for known in reversed(self._known):
            if known[0] is value:
                return known
        return None

    def note_divided(self, loss: Tensor) -> None:
        """Record a loss that was divided by the caller's `num_items_in_batch`."""
        self._known.append((loss, None, False))

    def counted(self, value: Any) -> Any:
        """The value as a `Mean` if it is a model's own loss, and else as it is."""
        if (known := self._find(value)) is None:
            return value
        loss, count, is_sum = known
        if count is None:
            raise EngineError(
                "transformers: the model was given num_items_in_batch, but the engine already divides by the "
                "labels of all batches and ranks of an update; leave it out, or return Mean(total, count)"
            )
        loss = loss.to(torch.promote_types(loss.dtype, torch.float32))
        return Mean(loss if is_sum else loss * count, count)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stop watching, which otherwise costs a Python call for each operation."""
        if innermost_function_mode() is not self:
            yield
            return
        self.__exit__(None, None, None)  # type: ignore[no-untyped-call]
        try:
            yield
        finally:
            self.__enter__()  # type: ignore[no-untyped-call]


def _labels_counted(scores: Tensor, target: Tensor, options: dict[str, Any]) -> Count:
    """What `cross_entropy` divides by."""
    if target.is_floating_point():  # class probabilities
        return scores.numel() // scores.shape[min(1, scores.ndim - 1)]
    counted: Tensor = target != options.get("ignore_index", -100)
    if (weight := options.get("weight")) is None:
        return counted.sum()
    total: Tensor = (weight[target * counted].float() * counted).sum()
    return total
