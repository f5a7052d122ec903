"""Measuring the loss and the gradient that the engine makes of given batches, without ever updating."""

import dataclasses
import inspect
import math
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hookloop import Engine, Event, Recipe, Run, Stage, Step, hookimpl, map_tensors

from ._marks import dense, random_streams, tensors_in
from ._noise import SharedNoise
from ._restore import restored
from ._trial import first_eval_batches, parameter_names

PRECISION_PLUGINS = ("amp", "bf16")
BATCH_NORM = tuple(getattr(nn, name) for name in dir(nn) if "BatchNorm" in name)
_SAMPLE = 4096

Picker = Callable[[nn.Module], bool]


@dataclass
class Measurement:
    loss: float = math.nan
    gradient: dict[str, Tensor] = field(default_factory=dict)
    outputs: dict[str, Tensor] = field(default_factory=dict)
    """A sample of each module's output, in the order in which they finished."""
    epsilon: float = 0.0
    """The machine epsilon of the coarsest dtype among the outputs."""
    random: bool = False
    """Whether the step drew from a global generator."""

    @property
    def tolerance(self) -> float:
        """The share of the gradient that another order of additions can change."""
        return max(3e-4, 4 * self.epsilon)

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss) and all(each.sum().isfinite() for each in self.gradient.values())


def dot(one: dict[str, Tensor], other: dict[str, Tensor]) -> float:
    return sum(float((one[name].double() * other[name].double()).sum()) for name in one if name in other)


def distance(found: dict[str, Tensor], reference: dict[str, Tensor]) -> float:
    """The L2 norm of the difference. A missing tensor is one of zeros."""
    zero = torch.zeros(())
    gaps = (found.get(name, zero) - reference.get(name, zero) for name in found | reference)
    return math.sqrt(sum(float(gap.square_().sum()) for gap in gaps))  # norm() adds less exactly


class Bench:
    """Measures a recipe's loss and gradient on chosen batches, and leaves the recipe as it was."""

    def __init__(self, recipe: Recipe, device: str | None, seed: int, without: Sequence[str] = ()) -> None:
        self.recipe, self._device, self._seed, self._without = recipe, device, seed, without
        self.precision = [each.name for each in recipe.plugins if each.name in PRECISION_PLUGINS]
        self._eval_data = first_eval_batches(recipe)  # a plugin may refuse a recipe that has none
        self.turns: list[str] = []
        """The names that the step has yielded with a loss in `first_batches`."""
        self.turn: str | None = None
        """The turn to measure."""

    def first_batches(self, count: int) -> list[Any]:
        """The first training batches, as the engine hands them to plugins."""
        taker = _Taker(count)
        with self._engine(taker, accumulate=1) as engine:
            engine.train()
        self.turns = list(taker.turns)
        return taker.batches

    def measure(self, batches: Sequence[Any], *, switch_off: Picker, low: bool = False) -> Measurement:
        """One window of these batches, with the modules that `switch_off` picks in eval mode.

        It runs in float32, or with `low` under the recipe's amp and bf16.
        """
        model = self.recipe.model
        probe = _Probe(partial(_switched_off, model, switch_off), self._reseed, self.turn)
        # A scaler's first tries may overflow. Each gets copies, since a step may change its batch in place.
        tries = 20 if low else 1
        data = (map_tensors(torch.clone, batch) for _ in range(tries) for batch in batches)
        with self._engine(probe, low=low, train_data=data, accumulate=len(batches)) as engine:
            for name, module in _hookable(model):
                module.register_forward_hook(partial(probe.see, name))
            self._reseed()  # for what plugins draw
            engine.train()
        return probe.found

    def _reseed(self) -> None:
        random.seed(self._seed)
        np.random.seed(self._seed % 2**32)
        torch.manual_seed(self._seed)

    @contextmanager
    def _engine(self, added: Any, *, low: bool = False, **changes: Any) -> Iterator[Engine]:
        """An engine for one experiment. It has the recipe's own plugins, whose `setup` the step may need."""
        left_out = ("compile", *(() if low else PRECISION_PLUGINS))  # compiled code hides modules from hooks
        plugins = [each for each in self.recipe.plugins if each.name not in left_out]
        changes |= dict.fromkeys(["eval_every", "schedule", "lr_scheduler"])
        changes |= {"epochs": 1, "on_nonfinite": "ignore", "plugins": plugins, "eval_data": self._eval_data}
        recipe = dataclasses.replace(self.recipe, step=_at_the_start(self.recipe.step), **changes)
        with restored(recipe):
            self._reseed()  # a `setup` may make layers
            if not low and any(
                each.requires_grad and each.itemsize == 2 for each in recipe.model.parameters()
            ):
                recipe.model.float()
            yield Engine(recipe, plugins=[added], without=self._without, device=self._device, seed=self._seed)


def _hookable(model: nn.Module) -> list[tuple[str, nn.Module]]:
    modules = model.named_modules()
    return [
        (name or "the model", each) for name, each in modules if not isinstance(each, torch.jit.ScriptModule)
    ]


@contextmanager
def _switched_off(model: nn.Module, picks: Picker) -> Iterator[None]:
    changes: list[tuple[nn.Module, str, Any]] = [
        # cuDNN has no backward for an RNN in eval mode.
        (each, "dropout", 0.0) if isinstance(each, nn.RNNBase) else (each, "training", False)
        for each in model.modules()
        if picks(each)
    ]
    before = [(module, name, getattr(module, name)) for module, name, _ in changes]
    for change in changes:
        setattr(*change)
    try:
        yield
    finally:
        for change in before:
            setattr(*change)


class _AtTheStart:
    """The run as it is at its first step. A step function has to see one time in each part of a batch."""

    global_train_step = 0

    def __init__(self, run: Run) -> None:
        self._run = run
        self.epoch_continuous = run.epoch_continuous and 0.0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._run, name)


def _at_the_start(step: Callable[..., Any]) -> Callable[..., Any]:
    asked = inspect.signature(step).parameters.get("run")
    if asked is None or asked.default is not asked.empty:
        return step
    return lambda model, batch, run: step(model, batch, run=_AtTheStart(run))


class _Taker:
    name = "verify"

    def __init__(self, count: int) -> None:
        self.batches: list[Any] = []
        self.turns: dict[str, None] = {}
        self._count = count

    @hookimpl(wrapper=True)
    def backward(self, step: Step) -> Any:
        if step.turn is not None:
            self.turns[step.turn] = None
        return (yield)

    @hookimpl(wrapper=True)
    def pre_step(self, run: Run, step: Step) -> Any:
        if step.mode == "train":
            self.batches.append(map_tensors(torch.clone, step.batch))
            step.skip("only read")
        if step.mode != "train" or len(self.batches) == self._count:
            run.request_stop()
        return (yield)


class _Probe:
    name = "verify"

    def __init__(self, around: Callable[[], Any], reseed: Callable[[], None], turn: str | None) -> None:
        self.found, self._around, self._reseed, self._turn = Measurement(), around, reseed, turn
        self._training = self._taken = False

    @hookimpl
    def grad_transforms(self, run: Run) -> list[tuple[Stage, Any]]:
        self._names, self.device = parameter_names(run), run.device
        return [(Stage.INSPECT, self._take)]

    @hookimpl
    @contextmanager
    def run_ctx(self, step: Step) -> Iterator[None]:
        self._training = step.mode == "train"
        self._reseed()  # for each batch, so that a part draws the same alone as in a window
        before = random_streams(self.device)
        with self._around(), SharedNoise():
            yield
        after = random_streams(self.device)
        self.found.random |= step.mode == "train" and any(before[key].distance(after[key]) for key in before)

    @hookimpl(wrapper=True)
    def backward(self) -> Any:
        with self._around():  # activation checkpointing runs modules again here
            return (yield)

    def see(self, name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        tensor = next((each for each in tensors_in(output) if each.is_floating_point()), None)
        if self._training and tensor is not None and name not in self.found.outputs:
            flat = dense(tensor).flatten()
            self.found.outputs[name] = flat[:: len(flat) // _SAMPLE + 1].float().cpu().clone()
            self.found.epsilon = max(self.found.epsilon, torch.finfo(tensor.dtype).eps)

    def _take(self, step: Step, parameters: list[nn.Parameter]) -> None:
        step.skip("only measured")
        if step.turn != self._turn or self._taken:
            return
        self._taken = True  # the name may come again in this window
        gradients = {self._names[each]: dense(each.grad) for each in parameters if each.grad is not None}
        self.found.gradient = {
            name: each.to("cpu", torch.promote_types(each.dtype, torch.float32), copy=True)
            for name, each in gradients.items()
        }

    @hookimpl
    def report(self, run: Run, event: Event) -> None:
        if (event.kind, event.mode) == ("step", "train"):
            self.found.loss = event.metrics.get(f"{self._turn}/loss" if self._turn else "loss", math.nan)
            self._taken = False
            # Only an overflow in backward is worth another try: no loss scale mends the forward pass.
            if self.found.finite or not math.isfinite(self.found.loss):
                run.request_stop()
