"""`run.settings`: what a run was set up with, flat and fit for JSON."""

from __future__ import annotations

import dataclasses
import enum
import inspect
import math
from collections.abc import Mapping, Set
from numbers import Integral, Real
from pathlib import PurePath
from typing import Any

import torch

from .checkpoints import Checkpoints
from .run import Run

_RECIPE = ("max_updates", "accumulate", "eval_every", "on_nonfinite", "monitor", "monitor_mode")


def describe(
    run: Run, plugins: Mapping[str, Any], checkpoints: Checkpoints, given: Mapping[str, Any]
) -> dict[str, Any]:
    own = {
        "epochs": run.epochs,
        **{name: getattr(run.recipe, name) for name in _RECIPE},
        "optimizer": ", ".join(type(optimizer).__name__ for optimizer in run.optimizers),
        "seed": run.seed,
        "device": run.device.type,
        "world_size": run.world_size,
        "plugins": list(plugins),
        "checkpoints": _options(checkpoints) if run.run_dir else {},
    }
    return _flat(own) | _flat({name: _options(each) for name, each in plugins.items()}) | _flat(given)


def _options(owner: Any) -> dict[str, Any]:
    """The arguments of its class that it keeps as attributes."""
    if dataclasses.is_dataclass(owner):
        names = [field.name for field in dataclasses.fields(owner) if field.init and field.repr]
    else:
        names = list(inspect.signature(type(owner).__init__).parameters)[1:]
    return {name: getattr(owner, name) for name in names if not name.startswith("_") and hasattr(owner, name)}


def _flat(values: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat |= _flat(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = _jsonable(value)
    return flat


def _jsonable(value: Any) -> Any:
    """An object leaves only its name."""
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real):
        return float(value) if math.isfinite(value) else str(value)
    if isinstance(value, Mapping):
        return _flat(value)
    if isinstance(value, list | tuple | Set):
        return [_jsonable(each) for each in (sorted(value, key=str) if isinstance(value, Set) else value)]
    if isinstance(value, PurePath | torch.dtype | torch.device):
        return str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else str(value)
    return f"<{getattr(value, '__name__', type(value).__name__)}>"
