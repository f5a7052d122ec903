"""A step function that is a generator, and yields one optimizer's loss after another."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from .._api.run import Run
from .._base.containers import describe
from .._base.errors import EngineError, suggest
from .._plugins.defaults import requires_closure

END = "(no more turns)"


def check_turns(run: Run, schedulers: list[Any]) -> None:
    """Refuse optimizers and schedulers that cannot work with a step function that yields."""
    if not run.optimizer_names:
        raise EngineError(
            "a step function that yields needs optimizers by name, as in optimizer={'d': ..., 'g': ...}"
        )
    for optimizer in filter(requires_closure, run.optimizers):
        raise EngineError(
            f"{type(optimizer).__name__} runs the step again through a closure, and cannot take a step "
            "that yields: a turn that has been applied cannot be replayed"
        )
    if not run.recipe.monitor and any(isinstance(each, ReduceLROnPlateau) for each in schedulers):
        raise EngineError("each turn has a loss of its own, so ReduceLROnPlateau needs the recipe's monitor")


def require_same_turn(first: str | None, second: str | None) -> None:
    if first != second:
        raise EngineError(
            f"one batch of a window yields {first!r} where another yields {second!r}; all of them, on "
            "all ranks, must yield the same names in the same order. A loss of None sits a turn out"
        )


class Turns:
    """The generator that the step function has returned for one batch."""

    def __init__(self, generator: Generator[Any, None, Any], names: list[str], *, training: bool) -> None:
        self._generator, self._names, self._training = generator, names, training

    def advance(self) -> tuple[str, Any] | None:
        """Run up to the next `yield`, and return what it yields. Returns None when the generator ends."""
        recording, autocast = torch.is_grad_enabled(), _autocast_depth()
        try:
            turn = next(self._generator)
        except StopIteration as end:
            if end.value is not None:
                raise EngineError(
                    "the step function yields, so what it returns would be lost; yield it"
                ) from None
            return None
        # Evaluation has no update for a gradient penalty's `enable_grad` to leak into.
        if _autocast_depth() != autocast or (self._training and torch.is_grad_enabled() != recording):
            self._generator.close()  # which leaves its `with` blocks
            torch.set_grad_enabled(recording)
            raise EngineError(
                "the step function yields inside its own autocast or no_grad, which would then hold for the "
                "update; end the `with` block before the yield"
            )
        return self._checked(turn)

    def _checked(self, turn: Any) -> tuple[str, Any]:
        names = self._names
        match turn:
            case (str() as name, result):
                if name in names or not self._training:
                    return name, result
                raise EngineError(
                    f"the step function yields the unknown optimizer {name!r}{suggest(name, names)}"
                )
        raise EngineError(
            f"the step function must yield an optimizer's name and a loss, not {describe(turn)}"
        )


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()
