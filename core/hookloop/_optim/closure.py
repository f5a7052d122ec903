"""Optimizer steps that may run their window again, as LBFGS's do."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch.optim import Optimizer

from .._api.hooks import Stage
from .._api.metrics import Sums
from .._api.run import Run, Step
from .._base.errors import EngineError
from .._base.numbers import read
from .._plugins.manager import Plugins, requires_closure
from .gradients import Gradients


class Closure:
    def __init__(
        self, run: Run, plugins: Plugins, gradients: Gradients, sums: Sums, recompute: Callable[[], float]
    ) -> None:
        self._run, self._plugins, self._gradients = run, plugins, gradients
        self._sums, self._recompute = sums, recompute
        self._current = False
        """Whether the window's loss and gradients are still those of the weights."""

    def step_all(self, step: Step) -> str | None:
        """Step each optimizer. Returns the reason, if the update had to be undone."""
        searching = [optimizer for optimizer in self._run.optimizers if requires_closure(optimizer)]
        plain = [optimizer for optimizer in self._run.optimizers if optimizer not in searching]
        checks = searching and self._run.recipe.on_nonfinite != "ignore"
        before = [parameter.detach().clone() for parameter in self._gradients.trained] if checks else []
        # A search overwrites the gradients, so it comes last; it starts afresh if weights have moved.
        for number, optimizer in enumerate(plain + searching):
            self._current = number == 0 or optimizer in plain
            self._step(optimizer, step, optimizer in searching)
        if not checks or all(read([parameter.isfinite().all() for parameter in self._gradients.trained])):
            return None
        with torch.no_grad():
            torch._foreach_copy_(list(self._gradients.trained), before)
        for optimizer in searching:
            optimizer.state.clear()  # its history holds the same values
        return "non-finite value in the optimizer's search"

    def _step(self, optimizer: Optimizer, step: Step, searches: bool) -> None:
        if self._plugins.optimizer_step:
            self._plugins.optimizer_step(run=self._run, step=step, optimizer=optimizer, closure=self)
        elif searches:
            optimizer.step(self)
        else:
            optimizer.step()

    def __call__(self) -> float:
        if self._current:
            self._current = False
            return self._sums.means().get("loss", math.nan)
        changers = sorted({t.plugin for t in self._plugins.transforms if t.stage != Stage.INSPECT})
        if changers or self._run.world_size > 1:
            beside = f"beside plugin {changers[0]!r}" if changers else "with several ranks"
            raise EngineError(f"optimizer_step called its closure again, which cannot work {beside}")
        return self._recompute()
