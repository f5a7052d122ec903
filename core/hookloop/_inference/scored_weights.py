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
from .._plugins.manager import Plugins


class ScoredWeights:
    def __init__(self, run: Run, plugins: Plugins) -> None:
        self._run, self._plugins = run, plugins
        self._stack: ExitStack | None = None
        self._swapped = False
        self._loaded = False
        """Whether a checkpoint has put the scored weights themselves into the model."""

    @contextmanager
    def applied(self) -> Iterator[bool]:
        """Gives whether anything may have swapped weights."""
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
        run, hook = self._run, None if self._loaded else self._plugins.eval_ctx
        optimizers = [each for each in run.optimizers if _is_training(each) and not self._loaded]
        self._stack, self._swapped = ExitStack(), bool(optimizers)
        if not optimizers and not hook:
            return
        with rng.undisturbed(run.device):  # saves come by the clock too
            for optimizer in optimizers:
                self._stack.enter_context(_in_eval_mode(optimizer))
            for context in hook(run=run) if hook else ():
                if not hasattr(context, "__enter__"):
                    raise EngineError(
                        f"a plugin's eval_ctx returned {context!r}, which is not a context manager"
                    )
                self._stack.enter_context(context)
                self._swapped = True

    def leave(self) -> None:
        """Also for a pass of `forward` that its caller has left waiting. It enters again if it goes on."""
        stack, self._stack = self._stack, None
        if stack is not None:
            stack.close()

    @contextmanager
    def suspended(self) -> Iterator[None]:
        entered = self._stack is not None
        self.leave()
        try:
            yield
        finally:
            if entered:
                self.enter()

    def forget(self, *, loaded: bool = False) -> None:
        """Other weights are about to be loaded."""
        self.leave()
        self._loaded = loaded


def _is_training(optimizer: Any) -> bool:
    return has_modes(optimizer) and all(group.get("train_mode", True) for group in optimizer.param_groups)


@contextmanager
def _in_eval_mode(optimizer: Any) -> Iterator[None]:
    """A schedule-free optimizer's way there and back rounds, so a copy restores the trained weights."""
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
