"""What the command uses of the core's private modules once torch is imported. See `_core` for the rest."""

from __future__ import annotations

import contextlib
from typing import Any

from torch import nn

from .. import _wiring
from .._api.recipe import Recipe, held_out_sets, score_takes_name
from .._api.settings import RECIPE_SETTINGS
from .._base import containers, loaders
from .._base.device import as_current, choose_device, name_device
from .._base.errors import EngineError
from .._base.ranks import Ranks
from .._base.rng import seed_all
from .._base.shards import is_sharded
from .._base.state_dicts import on_cpu, plain_state
from .._optim.preview import preview_rates
from .._persistence import choice, selection
from .._persistence.branch import make_branch
from .._persistence.rows_file import rows_file_name
from .._plugins.manager import by_name
from .._plugins.validation import HOOKS
from ._console import world_size

__all__ = [
    "HOOKS",
    "RECIPE_SETTINGS",
    "by_name",
    "choice",
    "containers",
    "held_out_sets",
    "loaders",
    "make_branch",
    "preview_rates",
    "rows_file_name",
    "seed_all",
    "selection",
]


def join_ranks(device: str | None) -> Ranks:
    """Join the job's ranks. This comes before the recipe is imported, which may ask for its rank."""
    # Even looking for the best device makes CUDA read CUDA_VISIBLE_DEVICES, which the recipe may yet set.
    unasked = device in (None, "auto") and world_size() == 1
    return _wiring.join_ranks(name_device("cpu" if unasked else device))


def as_current_device(name: str | None) -> contextlib.AbstractContextManager[object]:
    """With `--device cuda:1`, a context in which that is what "cuda" means."""
    return as_current(choose_device(name)) if name and ":" in name else contextlib.nullcontext()


def call_score(recipe: Recipe, rows: list[dict[str, Any]], name: str) -> Any:
    """The recipe's scores of a named set."""
    assert recipe.score
    return recipe.score(rows, name) if score_takes_name(recipe.score) else recipe.score(rows)


def require_unsharded(model: nn.Module) -> None:
    if any(map(is_sharded, model.parameters())):
        raise EngineError("export needs the whole model; run it in one process, without torchrun")


def weights_of(model: nn.Module) -> dict[str, Any]:
    """The model's state dict as a checkpoint has it."""
    return on_cpu(plain_state(model.train()))  # in eval mode an adapter may merge itself
