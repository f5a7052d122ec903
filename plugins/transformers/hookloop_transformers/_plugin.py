"""The plugin `transformers`: its option and hooks."""

import functools
import inspect
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from hookloop import Run, Step, hookimpl

from ._losses import OwnLosses
from ._models import cache_off, eval_flags, pretrained_models
from ._torch_private import is_under_no_grad


@dataclass(kw_only=True, eq=False)
class Transformers:
    """Weighs a Transformers model's own loss by its labels, and trains it in train mode with no cache."""

    name: ClassVar[str] = "transformers"

    train_mode: bool = field(
        default=True, metadata={"help": "put the pretrained models that an optimizer trains in train mode"}
    )

    def __post_init__(self) -> None:
        if not isinstance(self.train_mode, bool):
            raise TypeError(f"transformers: train_mode must be true or false, not {self.train_mode!r}")

    @hookimpl(tryfirst=True)  # before another plugin freezes parameters for a while
    def setup(self, run: Run) -> None:
        self._models = pretrained_models(run.model, self.name)
        self._with_labels = {
            model for model in self._models if "labels" in inspect.signature(model.forward).parameters
        }
        self._losses = OwnLosses()
        candidates = self._models if self.train_mode else []
        self._to_train, self._maybe_teachers = _arrived_in_eval_mode(run, candidates)

    @hookimpl(tryfirst=True)  # before another plugin puts some modules in eval mode
    def pre_train(self) -> None:
        for model in self._to_train:
            if not model.training:
                model.train()
        self._to_train = []  # a mode that the user sets later is meant

    @hookimpl
    def run_ctx(self, step: Step) -> AbstractContextManager[None] | None:
        return self._watching(step) if self._models and step.mode != "forward" else None

    @contextmanager
    def _watching(self, step: Step) -> Iterator[None]:
        """Replace each model's `forward` for one step. A hook would not do: PEFT calls `forward` directly."""
        self._losses.clear()
        own = {model: vars(model).get("forward") for model in self._models}
        for model in own:
            vars(model)["forward"] = self._watched(model, model.forward)
        try:
            with self._losses, cache_off(self._models) if step.mode == "train" else nullcontext():
                yield
        finally:
            for model, forward in own.items():
                del vars(model)["forward"]
                if forward is not None:
                    vars(model)["forward"] = forward

    def _watched(self, model: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
        losses, takes_labels, maybe_teacher = (
            self._losses,
            model in self._with_labels,
            model in self._maybe_teachers,
        )

        @functools.wraps(forward)  # `generate` reads its signature
        def call(*args: Any, **kwargs: Any) -> Any:
            if maybe_teacher and model.training and is_under_no_grad():
                with eval_flags(model):
                    return call(*args, **kwargs)
            if not takes_labels and "labels" not in kwargs:  # a backbone, where nearly all operations are
                with nullcontext() if torch.compiler.is_compiling() else losses.paused():
                    return forward(*args, **kwargs)
            losses.depth += 1
            try:
                output = forward(*args, **kwargs)
            finally:
                losses.depth -= 1
            if kwargs.get("num_items_in_batch") is not None:
                loss = output[0] if isinstance(output, tuple) else getattr(output, "loss", None)
                if isinstance(loss, Tensor):
                    losses.note_divided(loss)
            return output

        return call

    @hookimpl
    def post_step(self, step: Step) -> None:
        result = step.result
        if isinstance(result, Mapping):
            counted = {key: self._losses.counted(value) for key, value in result.items()}
            if any(counted[key] is not value for key, value in result.items()):
                step.result = counted
        else:
            step.result = self._losses.counted(result)
        self._losses.clear()

    @hookimpl(wrapper=True)
    def backward(self) -> Generator[None, object, object]:
        with cache_off(self._models):  # activation checkpointing may run a model again here
            return (yield)


def _arrived_in_eval_mode(run: Run, models: list[nn.Module]) -> tuple[list[nn.Module], set[nn.Module]]:
    """The models in eval mode that an optimizer trains, and those of them that may yet be teachers.

    A teacher is often not frozen, but just called under `no_grad` beside something else that is trained.
    """
    groups = [group for optimizer in run.optimizers for group in optimizer.param_groups]
    trained = {parameter for group in groups for parameter in group["params"] if parameter.requires_grad}
    # PEFT's prompt tuning keeps its parameters beside the model that they adapt.
    wrappers: Iterator[Any] = (each for each in run.model.modules() if hasattr(each, "peft_config"))
    adapted = {each.get_base_model(): each for each in wrappers if hasattr(each, "get_base_model")}
    found = {
        model: own
        for model in models
        if not model.training and (own := trained.intersection(adapted.get(model, model).parameters()))
    }
    inner = {each for model in found for each in model.modules() if each is not model}
    outermost = [model for model in found if model not in inner]
    return outermost, {model for model in outermost if found[model] != trained}
