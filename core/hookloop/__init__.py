"""A minimal PyTorch training loop that fires pluggy hooks.

Names are imported on first use, so that the command can answer `--help` and set a
config's environment before torch loads.
"""

import importlib
import logging
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._batch import map_tensors
    from ._checkpoints import Checkpoints
    from ._engine import Engine
    from ._errors import EngineError
    from ._hooks import Stage, hookimpl
    from ._recipe import Mean, Recipe
    from ._run import Event, Run, Step
    from ._schedule import PiecewiseLinear
    from ._weights import load_weights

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
    "hookimpl",
    "load_weights",
    "map_tensors",
]

_HOMES = {
    "Checkpoints": "_checkpoints",
    "Engine": "_engine",
    "EngineError": "_errors",
    "Event": "_run",
    "Mean": "_recipe",
    "PiecewiseLinear": "_schedule",
    "Recipe": "_recipe",
    "Run": "_run",
    "Stage": "_hooks",
    "Step": "_run",
    "hookimpl": "_hooks",
    "load_weights": "_weights",
    "map_tensors": "_batch",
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
