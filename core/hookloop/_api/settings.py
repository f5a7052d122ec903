"""`run.settings`: what a run was set up with, flat, fit for JSON, and without secrets."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

from .._base.jsonable import jsonable
from .._base.redaction import redacted
from .checkpoints import Checkpoints
from .run import Run

RECIPE_SETTINGS = (
    "epochs",
    "max_updates",
    "accumulate",
    "eval_every",
    "score_every",
    "on_nonfinite",
    "monitor",
    "monitor_mode",
)


def run_settings(
    run: Run, plugins: Mapping[str, Any], checkpoints: Checkpoints, given: Mapping[str, Any]
) -> dict[str, Any]:
    """The engine's settings, the plugins' options and those that the caller has `given`, without secrets."""
    own = {
        **{name: getattr(run.recipe, name) for name in RECIPE_SETTINGS},
        "epochs": run.epochs,
        "optimizer": ", ".join(type(optimizer).__name__ for optimizer in run.optimizers),
        "seed": run.seed,
        "device": run.device.type,
        "world_size": run.world_size,
        "plugins": list(plugins),
        "checkpoints": _options(checkpoints) if run.run_dir else {},
    }
    given = dict(given)
    if (seed := given.pop("seed", run.seed)) != run.seed:  # the recipe's function has a seed of its own
        given["recipe.seed"] = seed
    parts = [own, {name: _options(each) for name, each in plugins.items()}, given]
    hidden = redacted({"parts": jsonable(parts, setting=True)})["parts"]
    return {key: value for part in hidden for key, value in _flat(part).items()}


def _options(owner: Any) -> dict[str, Any]:
    """The arguments of the owner's constructor that it keeps as attributes."""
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
            flat[f"{prefix}{key}"] = value
    return flat
