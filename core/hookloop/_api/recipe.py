"""The recipe, which says what to train, and `Mean`, which a step function returns."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from torch import Tensor, nn
from torch.optim import Optimizer

from .._base.errors import EngineError, require_int, suggest

if TYPE_CHECKING:
    from .run import Run

Optimizers = Optimizer | Sequence[Optimizer] | Mapping[str, Optimizer]


@dataclass(slots=True)
class Mean:
    """A sum and the number of things summed, so that batches weigh by what they hold."""

    total: Tensor | float
    count: Tensor | float


@dataclass(kw_only=True, eq=False)
class Recipe:
    """What to train: a model, its data and a step function. docs/recipe.md describes the fields."""

    model: nn.Module
    step: Callable[..., Any]
    optimizer: Optimizers | Callable[[Any], Optimizers] | None = None
    train_data: Iterable[Any] | None = None
    eval_data: Iterable[Any] | Mapping[str, Iterable[Any]] | None = None
    epochs: int | None = None
    max_updates: int | None = None
    accumulate: int | Any = 1
    """An int, or a function of the epoch. In `run.recipe` it is always the present epoch's int."""
    eval_every: int | None = None
    schedule: Callable[..., float] | None = None
    lr_scheduler: Callable[[Optimizer], Any] | None = None
    forward: Callable[..., Any] | None = None
    plugins: Sequence[Any] = ()
    on_nonfinite: Literal["skip", "stop", "ignore"] = "skip"
    score: Callable[..., Mapping[str, Any]] | None = None
    monitor: str | None = None
    monitor_mode: Literal["min", "max"] = "min"
    test_data: Iterable[Any] | Mapping[str, Iterable[Any]] | None = None
    export: Callable[[Any, Path], object] | None = None
    init: Callable[[Any], object] | None = None
    score_every: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.model, nn.Module):
            raise EngineError(f"model must be a torch.nn.Module, not {type(self.model).__name__}")
        for name in ("step", "schedule", "lr_scheduler", "forward", "score", "export", "init"):
            value = getattr(self, name)
            if not callable(value) and (value is not None or name == "step"):
                raise EngineError(f"{name} must be a function, not {type(value).__name__}")
        for name in "step", "forward":
            function = getattr(self, name)
            asks = _asks_for_run(function)
            require_arguments(
                name, functools.partial(function, run=None) if asks else function, "model", "batch"
            )
        require_arguments("accumulate", self.accumulate, "epoch")
        require_arguments("score", self.score, "rows", *["name"] * score_takes_name(self.score))
        require_arguments("init", self.init, "model")
        require_int("score_every", self.score_every, 1)
        if self.score_every > 1 and not self.score:
            raise EngineError("score_every needs a `score` function")
        require_arguments("export", self.export, "model", "path")
        require_arguments("optimizer", self.optimizer, "model")
        require_arguments("lr_scheduler", self.lr_scheduler, "optimizer")
        for name in ("epochs", "max_updates", "eval_every"):
            require_int(name, getattr(self, name), 1, optional=True)
        if not callable(self.accumulate):
            require_int("accumulate", self.accumulate, 1)
        if self.on_nonfinite not in (policies := ("skip", "stop", "ignore")):
            raise EngineError(
                f"unknown on_nonfinite {self.on_nonfinite!r}{suggest(str(self.on_nonfinite), policies)}"
            )
        if self.schedule is not None and self.lr_scheduler is not None:
            raise EngineError("schedule and lr_scheduler would both set the learning rate; give one of them")
        if self.eval_every and self.eval_data is None:
            raise EngineError("eval_every needs eval_data")
        if self.score and not self.forward:
            raise EngineError("score needs a `forward` function, whose rows it is given")
        if self.monitor is not None and not isinstance(self.monitor, str):
            raise EngineError(f"monitor must be a metric's name, such as 'dev/loss', not {self.monitor!r}")
        if self.monitor is not None and self.eval_data is None:
            raise EngineError("monitor names a metric of eval_data, and the recipe has none")
        if self.monitor_mode not in ("min", "max"):
            raise EngineError(f"monitor_mode must be 'min' or 'max', not {self.monitor_mode!r}")
        for name in held_out_sets(self).keys() & {"train", *eval_sets(self)}:
            raise EngineError(f"test_data named {name!r} would hide other data; give it another name")
        if "train" in eval_sets(self):
            raise EngineError("eval_data named 'train' would hide the training metrics; give it another name")


def require_arguments(name: str, function: Any, *arguments: str) -> None:
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except (TypeError, ValueError):  # it is not a function, or a built-in one that does not tell
        return
    try:
        signature.bind(*arguments)
    except TypeError as error:
        raise EngineError(f"{name} will be called as {name}({', '.join(arguments)}): {error}") from None


def score_takes_name(function: Any) -> bool:
    """Whether the recipe's `score` has a second parameter without a default, for the set's name."""
    return any(each.kind <= each.POSITIONAL_OR_KEYWORD for each in _required(function, 1))


def _asks_for_run(function: Any) -> bool:
    return any(each.name == "run" for each in _required(function, 2))


def _required(function: Any, place: int) -> list[inspect.Parameter]:
    """The parameter at that place, if it has no default. Behind `*args`, the wrapped function decides."""
    for follow_wrapped in False, True:
        try:
            parameters = list(inspect.signature(function, follow_wrapped=follow_wrapped).parameters.values())
        except (TypeError, ValueError):
            return []
        if not any(each.kind is each.VAR_POSITIONAL for each in parameters):
            break
    return [each for each in parameters[place : place + 1] if each.default is each.empty]


def bind_run(recipe: Recipe, run: Run) -> None:
    """Give the run to the functions that ask for it. Plugins that wrap them see only `(model, batch)`."""
    for name in "step", "forward":
        if _asks_for_run(function := getattr(recipe, name)):
            setattr(recipe, name, functools.partial(function, run=run))


def follow_accumulate(recipe: Recipe) -> Callable[[int], None]:
    """Set `recipe.accumulate` to the first epoch's number, and return a function that sets another's."""
    function = recipe.accumulate if callable(recipe.accumulate) else None

    def set_epoch(epoch: int) -> None:
        if function:
            recipe.accumulate = function(epoch)
            require_int(f"accumulate({epoch})", recipe.accumulate, 1)

    set_epoch(1)
    return set_epoch


def last_epoch(recipe: Recipe) -> int | None:
    return recipe.epochs or (None if recipe.max_updates else 1)


def eval_sets(recipe: Recipe) -> dict[str, Iterable[Any]]:
    return _named(recipe.eval_data, "dev")


def held_out_sets(recipe: Recipe) -> dict[str, Iterable[Any]]:
    return _named(recipe.test_data, "test")


def _named(data: Any, name: str) -> dict[str, Iterable[Any]]:
    return {} if data is None else dict(data) if isinstance(data, Mapping) else {name: data}
