"""Calling the recipe's `init`, which a resume leaves out."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .._base.containers import listing
from .._base.errors import EngineError
from .._base.layout import Layout


def call_init(init: Callable[[Any], object], model: nn.Module) -> None:
    """Let `init` load values. Any other change to the model is refused, since a resume would lack it."""
    before, parameters = Layout.of(model, [], outside=[]), dict(model.named_parameters())
    with torch.no_grad():
        result = init(model)
    if isinstance(result, nn.Module) and result not in model.modules():
        raise EngineError(
            "the recipe's init has returned another model, as from_pretrained does, and that is not the one "
            "that would be trained. Copy its weights with model.load_state_dict, and return nothing"
        )
    after = Layout.of(model, [], outside=[])
    lazy = {name for name, entry in before.tensors.items() if entry["shape"] == "lazy"}
    for what, old, new in (
        ("the modules", before.modules, after.modules),
        ("the shape, dtype or tie of", before.tensors, after.tensors),
        ("requires_grad of", before.requires_grad, after.requires_grad),
        ("the train or eval mode of", before.modes, after.modes),
        ("the objects, and not only the values, of", _ids(parameters), _ids(dict(model.named_parameters()))),
    ):
        if changed := [name for name in old | new if old.get(name) != new.get(name) and name not in lazy]:
            raise EngineError(
                f"the recipe's init has changed {what} {listing(changed, most=5)}. A resume does not call "
                "init, so it may only load values; make that change where the model is built"
            )


def _ids(parameters: dict[str, nn.Parameter]) -> dict[str, Any]:
    return {name: id(parameter) for name, parameter in parameters.items()}
