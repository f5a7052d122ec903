"""The weights that are scored and shipped, where a plugin or an optimizer keeps its own."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from .._api.run import Run
from .._base import rng
from .._base.errors import EngineError
from .._base.shards import local_shard
from .._optim.gradients import parameters_of
from .._optim.modes import has_modes
from .._plugins.manager import Hooks
from .origin import WeightsOrigin


class ScoredWeights:
    """Swaps the weights to score into the model, and the trained ones back."""

    def __init__(self, run: Run, hooks: Hooks, origin: WeightsOrigin) -> None:
        self._run, self._hooks, self._origin = run, hooks, origin
        self._stack: ExitStack | None = None
        self._swapped = False

    @contextmanager
    def applied(self) -> Iterator[bool]:
        """A context with the scored weights. It gives whether they may differ from the trained ones."""
        if self._stack is not None:
            yield self._swapped
            return
        try:
            self.enter()
            yield self._swapped
        finally:
            self.leave()

    def enter(self) -> None:
        if self._stack is not None:
            return
        run, loaded = self._run, self._origin.loaded
        self._stack, self._swapped = ExitStack(), False
        if loaded and loaded.is_scored:  # a checkpoint has put the scored weights themselves into the model
            return
        optimizers = list(filter(_is_training, run.optimizers))
        if not optimizers and "eval_ctx" not in self._hooks.implemented:
            return
        self._swapped = bool(optimizers)
        with rng.undisturbed(run.device):  # a save may come at any time, and must not change what is drawn
            for optimizer in optimizers:
                self._stack.enter_context(_in_eval_mode(optimizer))
            for context in self._hooks.eval_ctx(run=run):
                if not hasattr(context, "__enter__"):
                    raise EngineError(
                        f"a plugin's eval_ctx returned {context!r}, which is not a context manager"
                    )
                self._stack.enter_context(context)
                self._swapped = True

    def leave(self) -> None:
        """Put the trained weights back. An unfinished pass of `forward` enters again if it goes on."""
        stack, self._stack = self._stack, None
        if stack is not None:
            stack.close()

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """A context with the trained weights."""
        entered = self._stack is not None
        self.leave()
        try:
            yield
        finally:
            if entered:
                self.enter()


def _is_training(optimizer: Any) -> bool:
    return has_modes(optimizer) and all(group.get("train_mode", True) for group in optimizer.param_groups)


@contextmanager
def _in_eval_mode(optimizer: Any) -> Iterator[None]:
    """A context with a schedule-free optimizer in eval mode. Its own way back rounds, so a copy is kept."""
    parameters = [
        local_shard(each.detach())[0] for each in parameters_of([optimizer]) if each in optimizer.state
    ]
    trained = [each.to("cpu", copy=True) for each in parameters]
    optimizer.eval()
    try:
        yield
    finally:
        optimizer.train()
        for parameter, value in zip(parameters, trained, strict=True):
            parameter.copy_(value)
