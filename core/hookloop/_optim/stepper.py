"""Stepping the optimizers, through the hook `optimizer_step` and with a closure for those that need one."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch.optim import LBFGS

from .._api.hooks import Stage
from .._api.metrics import Sums
from .._api.run import Run, Step
from .._api.step_log import Skip, StepLog
from .._base.errors import EngineError
from .._base.numbers import read
from .._plugins.defaults import requires_closure
from .._plugins.manager import Hooks
from .gradients import Gradients


class Applied(Protocol):
    """What the stepper needs of a turn."""

    name: str | None
    sums: Sums
    log: StepLog
    stepped: bool

    def set_stepped(self, stepped: bool) -> None: ...


@dataclass
class Stepper:
    """Steps the optimizers of a turn."""

    run: Run
    hooks: Hooks
    gradients: Gradients

    def __post_init__(self) -> None:
        for optimizer in filter(requires_closure, self.run.optimizers):
            if obstacle := self.obstacle_to_closures():
                raise EngineError(
                    f"{type(optimizer).__name__} runs each window again through a closure, "
                    f"which cannot work {obstacle}"
                )

    def obstacle_to_closures(self) -> str | None:
        """A closure makes new gradients in the middle of a step, where nothing else can get at them."""
        if self.run.world_size > 1:
            return "with several ranks; it needs a single process"
        for each in [*self.hooks.transforms_before_check, *self.hooks.transforms_after_check]:
            if each.stage != Stage.INSPECT:
                return (
                    f"beside plugin {each.plugin!r}, which changes the gradients at stage {each.stage.name}"
                )
        return None

    def step(self, turn: Applied, step: Step, recompute: Callable[[], float]) -> Skip | None:
        """Step each optimizer, up to a veto. Returns the reason if the update is not applied after all."""
        optimizers = self.gradients.optimizers
        searching = [each for each in optimizers if requires_closure(each)]
        weights = self.gradients.trained if searching and self.run.recipe.on_nonfinite != "ignore" else []
        before = [weight.detach().clone() for weight in weights]
        if searching:  # a search overwrites the gradients, so it comes last
            optimizers = sorted(optimizers, key=requires_closure)
        for optimizer in optimizers:
            # LBFGS's first call reuses the gradients that are already there. SAM moves the weights first.
            reuses = optimizer not in searching or (
                optimizer is optimizers[0] and isinstance(optimizer, LBFGS)
            )
            if turn.log.first_veto():
                break
            try:
                closure = _Closure(self, turn, recompute, reuses)
                self.hooks.optimizer_step(run=self.run, step=step, optimizer=optimizer, closure=closure)
            except _Vetoed:
                break
        torch.clear_autocast_cache()  # an autocast around all of training holds casts of the old weights
        if weights and not all(read([weight.isfinite().all() for weight in weights])):
            with torch.no_grad():
                torch._foreach_copy_(list(weights), before)
            for optimizer in searching:
                optimizer.state.clear()  # its history holds the same values
            return Skip("non-finite value in the optimizer's search", nonfinite=True)
        veto = turn.log.first_veto()
        return Skip(veto) if veto else None


class _Vetoed(Exception):
    """Unwinds the wrappers of `optimizer_step` without calling its owner."""


class _Closure:
    """The closure that `optimizer_step` gets. It is also entered as a context around the hook's owner."""

    __slots__ = ("_recompute", "_reuses", "_stepper", "_turn", "_was_stepped")

    def __init__(self, stepper: Stepper, turn: Applied, recompute: Callable[[], float], reuses: bool) -> None:
        self._stepper, self._turn, self._recompute = stepper, turn, recompute
        self._reuses = reuses
        """Whether the next call may give the loss and the gradients that are already there."""
        self._was_stepped = turn.stepped

    def __call__(self) -> float:
        if self._reuses:
            self._reuses = False
            return self._turn.sums.means().get("loss", math.nan)
        yields = self._turn.name is not None
        if obstacle := "with a step that yields" if yields else self._stepper.obstacle_to_closures():
            raise EngineError(f"optimizer_step called its closure again, which cannot work {obstacle}")
        return self._recompute()

    def __enter__(self) -> None:
        if self._turn.log.first_veto():
            raise _Vetoed
        self._turn.set_stepped(True)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """An interrupt may come at any point of a step, but an error comes before the weights change."""
        if isinstance(error, Exception):
            self._turn.set_stepped(self._was_stepped)
