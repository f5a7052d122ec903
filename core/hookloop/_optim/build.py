"""Making the recipe's optimizers, and noting the settings that they start from."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._api.recipe import Recipe
from .._api.run import Run
from .._api.settings import RECIPE_SETTINGS
from .._base import rng
from .._base.containers import as_plain, map_tensors
from .._base.device import has_fused_adamw
from .._base.errors import EngineError
from .._base.placement import move_trained
from .gradients import parameters_of
from .schedule import require_rate_in_range


def build_optimizers(recipe: Recipe, device: torch.device) -> tuple[list[Optimizer], list[str]]:
    """The optimizers, and their names if the recipe gives a mapping."""
    if recipe.optimizer is None:
        return _default(recipe.model, device), []
    made: Any = recipe.optimizer
    if isinstance(made, type):
        raise EngineError(f"optimizer is a class; give `lambda model: {made.__name__}(model.parameters())`")
    if callable(made):
        made = made(recipe.model)
    names = list(made) if isinstance(made, Mapping) else []
    if not all(isinstance(name, str) and name for name in names):
        raise EngineError(f"the names of optimizers must be strings, not {names}")
    optimizers: list[Any] = (
        list(made.values()) if names else list(made) if isinstance(made, list | tuple) else [made]
    )
    if not optimizers or not all(isinstance(optimizer, Optimizer) for optimizer in optimizers):
        raise EngineError(
            f"optimizer must be a torch optimizer, or a list or a mapping of them, not {made!r}"
        )
    _check_parameters(recipe.model, optimizers)
    for group in [group for optimizer in optimizers for group in optimizer.param_groups]:
        require_rate_in_range(group.get("lr"))
    if outside := [tensor for tensor in parameters_of(optimizers) if tensor.device != device]:
        move_trained(outside, device)
    for optimizer in optimizers:
        if optimizer.state and device.type != "cpu":  # made before the model moved; loading moves it too
            optimizer.load_state_dict(optimizer.state_dict())
    return optimizers, names


def _default(model: nn.Module, device: torch.device) -> list[Optimizer]:
    parameters = list(model.parameters())
    fused = has_fused_adamw(device) and all(p.is_floating_point() for p in parameters)
    return [torch.optim.AdamW(parameters, fused=fused or None)] if parameters else []


def _check_parameters(model: nn.Module, optimizers: list[Optimizer]) -> None:
    names = {parameter: name for name, parameter in model.named_parameters()}
    owners: dict[nn.Parameter, int] = {}
    for number, optimizer in enumerate(optimizers, 1):
        for parameter in parameters_of([optimizer]):
            if owners.setdefault(parameter, number) != number:
                raise EngineError(
                    f"optimizers {owners[parameter]} and {number} overlap: both would update "
                    f"{names.get(parameter, 'a parameter')!r}; give each parameter to one of them"
                )
    if names.keys().isdisjoint(owners) and names:
        raise EngineError("the optimizer has none of the model's parameters; was it made for another model?")


def initial_settings(run: Run, schedulers: list[Any]) -> dict[str, Any]:
    """The settings before training has moved any, by which a resume tells what the recipe has changed."""
    groups = [
        [
            {key: value for key, value in group.items() if key not in ("params", "param_names")}
            for group in each
        ]
        for each in (optimizer.param_groups for optimizer in run.optimizers)
    ]
    settings = {
        "recipe": {name: getattr(run.recipe, name) for name in RECIPE_SETTINGS} | {"seed": run.seed},
        "optimizers": [type(optimizer).__name__ for optimizer in run.optimizers],
        "groups": groups,
        "scheduled": run.recipe.schedule is not None,
        "schedulers": [type(scheduler).__name__ for scheduler in schedulers],
        "scheduler_options": [scheduler.state_dict() for scheduler in schedulers],
    }
    return copy.deepcopy(map_tensors(Tensor.tolist, as_plain(settings)))  # type: ignore[no-any-return]


def add_missing_state(optimizer: Optimizer) -> None:
    """Start from zero the state that a newly enabled option needs, such as that of Adam's `amsgrad`.

    Optimizers make all their state in a parameter's first step, so a step on a small stand-in shows it.
    """
    for group in optimizer.param_groups:
        if not (started := [each for each in group["params"] if optimizer.state.get(each)]):
            continue
        stand_in = nn.Parameter(torch.ones(2, 2, device=started[0].device))
        stand_in.grad = torch.ones_like(stand_in)
        needed: dict[str, Any] = {}
        # An optimizer that cannot be tried in this way is left as it is.
        with suppress(Exception), rng.undisturbed(stand_in.device):
            trial = copy.copy(optimizer)
            options = {key: value for key, value in group.items() if key not in ("params", "param_names")}
            trial.param_groups = [copy.deepcopy(options) | {"params": [stand_in]}]
            trial.state = defaultdict(dict)
            type(trial).step(trial)
            needed = trial.state[stand_in]
        for parameter in started:
            for key in needed.keys() - optimizer.state[parameter].keys():
                if getattr(needed[key], "shape", None) == stand_in.shape:
                    optimizer.state[parameter][key] = torch.zeros_like(parameter)
