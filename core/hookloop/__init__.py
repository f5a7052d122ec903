"""A minimal PyTorch training loop that fires pluggy hooks.

Names are imported on first use, so that the command can answer `--help` and set a
config's environment before torch loads.
"""

import importlib
import logging
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._api.checkpoints import Checkpoints
    from ._api.hooks import Stage, hookimpl
    from ._api.piecewise import PiecewiseLinear
    from ._api.recipe import Mean, Recipe
    from ._api.run import Event, Run, Step
    from ._api.warmup_cosine import WarmupCosine
    from ._base.blocks import find_blocks
    from ._base.containers import map_tensors
    from ._base.errors import EngineError
    from ._base.shards import local_shard
    from ._engine import Engine
    from ._optim.adamw import adamw
    from ._persistence.weights import load_weights

__all__ = [
    "Checkpoints",
    "Engine",
    "EngineError",
    "Event",
    "Mean",
    "PiecewiseLinear",
    "Recipe",
    "Run",
    "Stage",
    "Step",
    "WarmupCosine",
    "adamw",
    "find_blocks",
    "hookimpl",
    "load_weights",
    "local_shard",
    "map_tensors",
]

_HOMES = {
    "Checkpoints": "_api.checkpoints",
    "Engine": "_engine",
    "EngineError": "_base.errors",
    "Event": "_api.run",
    "Mean": "_api.recipe",
    "PiecewiseLinear": "_api.piecewise",
    "Recipe": "_api.recipe",
    "Run": "_api.run",
    "Stage": "_api.hooks",
    "Step": "_api.run",
    "WarmupCosine": "_api.warmup_cosine",
    "adamw": "_optim.adamw",
    "find_blocks": "_base.blocks",
    "hookimpl": "_api.hooks",
    "load_weights": "_persistence.weights",
    "local_shard": "_base.shards",
    "map_tensors": "_base.containers",
}

# Without a handler, Python would print warnings in an app that has not set up logging.
logging.getLogger(__name__).addHandler(logging.NullHandler())

if not TYPE_CHECKING:  # a type checker should still catch a misspelt name

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__
