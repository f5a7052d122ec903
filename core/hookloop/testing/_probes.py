"""Plugins that the checks put beside the one under test.

Hooks run in the order of the plugins' names, so a name in brackets comes first, and one in braces last.
"""

import contextlib
import math
from collections.abc import Callable, Collection, Generator, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._api.hooks import Stage, hookimpl
from .._api.run import Run, Step
from . import _globals
from ._trial import same

Transforms = list[tuple[Stage, Callable[[Step, list[nn.Parameter]], None]]]
Wrapper = Generator[None, Any, Any]


@dataclass
class Scaler:
    """Scales gradients by a power of two until `UNSCALE`, and reads them at `INSPECT`."""

    name: str
    scales: bool
    seen: list[list[Tensor]] = field(default_factory=list)

    @hookimpl(wrapper=True, trylast=True)  # as with a real scaler, other wrappers see the plain loss
    def backward(self, loss: Tensor) -> Wrapper:
        with loss.register_hook(lambda gradient: gradient * (16 if self.scales else 1)):
            return (yield)

    @hookimpl
    def grad_transforms(self) -> Transforms:
        def unscale(step: Step, parameters: list[nn.Parameter]) -> None:
            torch._foreach_div_(_gradients(parameters), 16)

        def inspect(step: Step, parameters: list[nn.Parameter]) -> None:
            self.seen.append([gradient.clone() for gradient in _gradients(parameters)])

        reads: Transforms = [(Stage.INSPECT, inspect)]
        return [(Stage.UNSCALE, unscale), *reads] if self.scales else reads


def _gradients(parameters: list[nn.Parameter]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


@dataclass
class Saboteur:
    """Vetoes the updates of the listed batches, and fills some batches with NaN."""

    name = "(saboteur)"
    vetoed: Collection[int]
    poisoned: Collection[int] = ()

    @hookimpl(tryfirst=True)
    def pre_step(self, run: Run, step: Step) -> None:
        number = run.global_train_step + 1
        if step.mode == "train" and number in self.vetoed:
            step.skip("vetoed by the check")
            if number in self.poisoned:
                step.batch = step.batch | {"inputs": step.batch["inputs"] * math.nan}


@dataclass
class Adder:
    """Adds up a window's gradients itself, and notes the parameters where the engine has another sum.

    What `torch.autograd.grad` computes may be a mere measurement, or may be added to `.grad` by hand.
    So there are two right sums: of what autograd accumulated, and of all that it computed.
    """

    name = "(adder)"
    latest: dict[str, Tensor] = field(default_factory=dict)
    computed: dict[str, Tensor] = field(default_factory=dict)
    accumulated: dict[str, Tensor] = field(default_factory=dict)
    wrong: list[str] = field(default_factory=list)

    @hookimpl
    def grad_transforms(self, run: Run) -> Transforms:
        trained = {name: each for name, each in run.model.named_parameters() if each.requires_grad}
        for name, parameter in trained.items():
            parameter.register_hook(partial(self._on_computed, name))
            parameter.register_post_accumulate_grad_hook(partial(self._on_accumulated, name))

        def compare(step: Step, parameters: list[nn.Parameter]) -> None:
            for name, total in self.computed.items():
                # By direction, since a loss scale and the window's count change the length.
                found, sums = trained[name].grad, (total, self.accumulated.get(name, total))
                if found is not None and found.any() and all(_cosine(found, each) < 0.9999 for each in sums):
                    self.wrong.append(name)

        return [(Stage.INSPECT, compare)]

    def _on_computed(self, name: str, gradient: Tensor | None) -> None:
        if gradient is not None:
            self.latest[name] = gradient.detach().to(torch.float64, copy=True)
            self.computed[name] = self.computed.get(name, 0) + self.latest[name]

    def _on_accumulated(self, name: str, parameter: Tensor) -> None:
        if name in self.latest:
            self.accumulated[name] = self.accumulated.get(name, 0) + self.latest.pop(name)

    @hookimpl(wrapper=True, tryfirst=True)
    def report(self) -> Wrapper:
        result = yield
        self.computed.clear()
        self.accumulated.clear()
        return result


def _cosine(first: Tensor, second: Tensor) -> float:
    return float(torch.cosine_similarity(first.double().flatten(), second.flatten(), dim=0, eps=1e-300))


@dataclass
class DrawWatcher:
    """Notes draws from the global generators between a backward pass and the end of its report."""

    name = "(watcher)"
    mark: dict[str, Any] | None = None
    places: dict[str, None] = field(default_factory=dict)

    def _look(self, place: str) -> None:
        now = _globals.streams()
        if self.mark is not None and not same(self.mark, now):
            self.places[place] = None
        self.mark = now

    @hookimpl(wrapper=True, tryfirst=True)
    def backward(self) -> Wrapper:
        result = yield
        self.mark = _globals.streams()  # also after a closure's replay, whose dropout may draw
        return result

    @hookimpl(wrapper=True, tryfirst=True)
    def optimizer_step(self) -> Wrapper:
        self._look("a gradient transform")
        result = yield
        self._look("optimizer_step")
        return result

    @hookimpl(wrapper=True, tryfirst=True)
    def report(self) -> Wrapper:
        self.mark = _globals.streams()
        result = yield
        self._look("report")
        return result


@dataclass
class GradModeWatcher:
    """Notes a hook that leaves grad mode changed. It looks at once, since the engine restores it later."""

    name = "(watcher)"
    leaked: bool = False

    @hookimpl(tryfirst=True)
    @contextlib.contextmanager
    def run_ctx(self) -> Iterator[None]:
        before = torch.is_grad_enabled()
        try:
            yield
        finally:
            self.leaked |= torch.is_grad_enabled() != before

    @hookimpl(wrapper=True, tryfirst=True)
    def backward(self) -> Wrapper:
        with self.run_ctx():
            return (yield)

    optimizer_step = backward
