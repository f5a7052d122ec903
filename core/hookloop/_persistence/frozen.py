"""Leaving out of checkpoints the parameters that the recipe can make again, but for a checksum."""

from __future__ import annotations

import copy
import zlib
from typing import Any

import torch
from torch import Tensor, nn

from .._api.run import Run
from .._base.containers import listing
from .._base.errors import EngineError
from .._base.shards import is_sharded, whole
from .._base.state_dicts import plain_key
from .._optim.gradients import parameters_of


class FrozenWeights:
    """Goes by values and not by flags, since a frozen parameter may be thawed, or be updated by hand."""

    def __init__(self, run: Run) -> None:
        trained = {each for each in parameters_of(run.optimizers) if each.requires_grad}
        self._initial = {
            plain_key(run.model, name): fingerprint(parameter)
            for name, parameter in run.model.named_parameters(remove_duplicate=False)
            if parameter not in trained and _is_plain(parameter)
        }

    def leave_out(self, state: dict[str, Any]) -> dict[str, Any]:
        model, kept = (
            copy.copy(state["model"]),
            state["structure"]["tensors"].keys() | (state["scored"] or ()),
        )
        frozen = {
            key: mark
            for key, mark in self._initial.items()
            if key in model and key not in kept and fingerprint(model[key]) == mark
        }
        for key in frozen:
            del model[key]
        return state | {"model": model, "frozen": frozen}


def _is_plain(tensor: Tensor) -> bool:
    plain = type(tensor) is nn.Parameter or is_sharded(tensor)
    return plain and tensor.layout == torch.strided and not tensor.is_meta


def fingerprint(tensor: Tensor) -> dict[str, Any]:
    """The same for any number of ranks. Those of a sharded run call this together."""
    data = whole(tensor).detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    dtype = str(tensor.dtype).removeprefix("torch.")
    return {"shape": list(tensor.shape), "dtype": dtype, "crc32": zlib.crc32(data.data)}


def require_same(own: dict[str, Any], frozen: dict[str, Any]) -> None:
    """The model may be in another dtype than the run was, since a plugin may have cast that one."""
    other = [
        key
        for key, mark in frozen.items()
        if key not in own or fingerprint(own[key].to(getattr(torch, mark["dtype"]))) != mark
    ]
    if not other:
        return
    remedy = "Build the model from the same pretrained weights and seed"
    if (first := other[0]) in own and own[first].dtype != getattr(torch, dtype := frozen[first]["dtype"]):
        remedy += f", and leave them in {dtype}: a cast to {own[first].dtype} may change their checksums"
    raise EngineError(
        "the checkpoint leaves out the frozen weights, and was trained on others than the model's "
        f"{listing(other, most=5)}. {remedy}"
    )
