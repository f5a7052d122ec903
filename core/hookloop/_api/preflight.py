"""Refusing at the start of training what would otherwise fail after hours."""

import types
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from .._base.errors import EngineError
from .._base.loaders import length, require_iterable
from .recipe import eval_sets
from .run import Run


def require_trainable(run: Run) -> None:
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
    if isinstance(data, DataLoader):
        return data.persistent_workers or hasattr(data, "state_dict")
    return isinstance(data, Iterator)
