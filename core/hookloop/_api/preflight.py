"""Checks at the start of training, for what would otherwise fail after hours or never show."""

import types
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from .._base.errors import EngineError, require_int
from .._base.loaders import length, require_iterable
from .recipe import Recipe, eval_sets
from .run import Run, warn_once


class RecipeEdits:
    """Copies later edits of `epochs` and `max_updates` to the engine's copy of a recipe. Others warn."""

    def __init__(self, original: Recipe) -> None:
        self._original, self._seen = original, dict(vars(original))

    def take_up(self, run: Run) -> None:
        for name, value in vars(self._original).items():
            if value is self._seen.get(name):
                continue
            if name in ("epochs", "max_updates"):
                require_int(name, value, 1, optional=True)
                setattr(run.recipe, name, value)
            else:
                warn_once(run, f"recipe.{name} has changed since this engine was made; make a new engine")
        self._seen = dict(vars(self._original))


def warn_of_eval_mode(run: Run) -> None:
    """Warn of trained submodules in eval mode. A single layer, such as a frozen BatchNorm, is let be."""
    inside: tuple[str, ...] = ()
    for name, module in run.model.named_modules():
        if module.training or f"{name}.".startswith(inside) or next(module.children(), None) is None:
            continue
        inside += (f"{name}.",)
        if any(parameter.requires_grad for parameter in module.parameters()):
            warn_once(
                run,
                f"{name!r} is trained in eval mode, so without dropout and with fixed running statistics; "
                "unless that is meant, call model.train() in the recipe",
            )


def require_wide_weights(run: Run) -> None:
    """Refuse trained parameters in 16 bits under torch's optimizers, which round most updates away."""
    for optimizer in run.optimizers:
        if not type(optimizer).__module__.startswith("torch.optim."):
            continue  # others may round stochastically, or keep float32 copies
        held = {p for group in optimizer.param_groups for p in group["params"] if p.requires_grad}
        if narrow := {p for p in held if p.dtype in (torch.bfloat16, torch.float16)}:
            names = {parameter: name for name, parameter in run.model.named_parameters()}
            parameter = next(each for each in (*names, *narrow) if each in narrow)
            name = repr(names[parameter]) if parameter in names else "outside the model"
            raise EngineError(
                f"the trained parameter {name} is in {parameter.dtype}, where "
                f"{type(optimizer).__name__} would round most updates away. Add the plugin amp, which makes "
                "the weights float32, or bf16, which keeps them in 16 bits; or call model.float()"
            )


def require_trainable(run: Run) -> None:
    """Refuse a recipe whose data or optimizers could not see training through."""
    recipe = run.recipe
    if recipe.train_data is None:
        raise EngineError("the recipe has no train_data")
    if not run.optimizers:
        raise EngineError("the model has no parameters to train")
    several = (run.epochs or 1) > 1 and not recipe.max_updates
    uses = {"train_data": (recipe.train_data, several)}
    for name, data in eval_sets(recipe).items():
        uses[f"eval_data {name!r}"] = (data, several or bool(recipe.eval_every))
        if recipe.eval_every and data is recipe.train_data and _has_one_position(data):
            raise EngineError(
                f"eval_data {name!r} is train_data itself, which would lose its place at each "
                "evaluation; make a second loader"
            )
    for label, (data, repeated) in uses.items():
        require_iterable(label, data)
        if repeated and isinstance(data, types.GeneratorType):
            raise EngineError(
                f"{label} is a generator, which would be exhausted in epoch 2 or at its second use; "
                "give a list, a DataLoader or an object with __iter__"
            )
        if run.world_size == 1 and not hasattr(data, "set_epoch") and length(data) == 0:
            raise EngineError(f"{label} is empty: it has no batch")


def _has_one_position(data: Any) -> bool:
    """Whether a second pass over the data would move the first."""
    if isinstance(data, DataLoader):
        return data.persistent_workers or hasattr(data, "state_dict")
    return isinstance(data, Iterator)
