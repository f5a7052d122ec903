"""Optimizer steps that go through plugins, or that may run their window again, as LBFGS's and SAM's do."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Protocol

import torch
from torch.optim import LBFGS, Optimizer

from .._api.hooks import Stage
from .._api.metrics import Sums
from .._api.run import Run, Step
from .._base.errors import EngineError
from .._base.numbers import read
from .._plugins.manager import Plugins, Transform, requires_closure
from .gradients import Gradients


def check_closures(run: Run, transforms: list[Transform]) -> None:
    """A closure makes new gradients in the middle of a step, where nothing else can get at them."""
    for optimizer in filter(requires_closure, run.optimizers):
        kind = type(optimizer).__name__
        if run.world_size > 1:
            raise EngineError(
                f"{kind} runs each window again through a closure, which needs a single process"
            )
        for transform in transforms:
            if transform.stage != Stage.INSPECT:
                raise EngineError(
                    f"{kind} recomputes its gradients through a closure, so it cannot work beside plugin "
                    f"{transform.plugin!r}, which changes them at stage {transform.stage.name}"
                )


class Stepped(Protocol):
    """What a closure needs of the window."""

    sums: Sums
    turn: str | None

    def stepping(self) -> AbstractContextManager[None]: ...


class _Vetoed(Exception):
    """Unwinds the wrappers of `optimizer_step` without calling its owner."""


class Closure:
    def __init__(
        self,
        run: Run,
        plugins: Plugins,
        gradients: Gradients,
        window: Stepped,
        recompute: Callable[[], float],
    ) -> None:
        self._run, self._plugins, self._gradients = run, plugins, gradients
        self._window, self._recompute = window, recompute
        self._free = False
        """Whether the next call may give the loss and the gradients that are already there."""

    def step_all(self, optimizers: list[Optimizer], step: Step) -> bool:
        """Step each optimizer, up to a veto. False if a search went non-finite, and has been undone."""
        searching = [optimizer for optimizer in optimizers if requires_closure(optimizer)]
        plain = [optimizer for optimizer in optimizers if optimizer not in searching]
        checks = searching and self._run.recipe.on_nonfinite != "ignore"
        before = [parameter.detach().clone() for parameter in self._gradients.trained] if checks else []
        # A search overwrites the gradients, so it comes last. Only LBFGS calls before it moves the weights.
        for number, optimizer in enumerate(plain + searching):
            self._free = optimizer in plain or (number == 0 and isinstance(optimizer, LBFGS))
            if not step._log.first_veto():
                self._step(optimizer, step, optimizer in searching)
        if not checks or all(read([parameter.isfinite().all() for parameter in self._gradients.trained])):
            return True
        with torch.no_grad():
            torch._foreach_copy_(list(self._gradients.trained), before)
        for optimizer in searching:
            optimizer.state.clear()  # its history holds the same values
        return False

    def _step(self, optimizer: Optimizer, step: Step, searches: bool) -> None:
        if self._plugins.optimizer_step:
            with suppress(_Vetoed):
                self._plugins.optimizer_step(run=self._run, step=step, optimizer=optimizer, closure=self)
        else:
            with self._window.stepping():
                optimizer.step(*([self] if searches else []))

    def around_owner(self, step: Step) -> AbstractContextManager[None]:
        """Between the wrappers of `optimizer_step` and its owner."""
        if step._log.first_veto():
            raise _Vetoed
        return self._window.stepping()

    def __call__(self) -> float:
        if self._free:
            self._free = False
            return self._window.sums.means().get("loss", math.nan)
        if self._window.turn is not None:
            raise EngineError(
                "optimizer_step called its closure again, which cannot work with a step that yields"
            )
        changers = sorted({t.plugin for t in self._plugins.transforms if t.stage != Stage.INSPECT})
        if changers or self._run.world_size > 1:
            beside = f"beside plugin {changers[0]!r}" if changers else "with several ranks"
            raise EngineError(f"optimizer_step called its closure again, which cannot work {beside}")
        return self._recompute()
