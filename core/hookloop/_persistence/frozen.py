"""Leaving frozen parameters out of checkpoints. Checksums show whether the recipe makes the same again."""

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
    """The parameters that nothing trained when the engine was built.

    One is left out for as long as it keeps its value. `requires_grad` does not decide that, since a frozen
    parameter may have been thawed for a while, or be updated by hand.
    """

    def __init__(self, run: Run) -> None:
        trained = {each for each in parameters_of(run.optimizers) if each.requires_grad}
        self._initial = {
            plain_key(run.model, name): fingerprint(parameter)
            for name, parameter in run.model.named_parameters(remove_duplicate=False)
            if parameter not in trained and _is_plain(parameter)
        }

    def leave_out(self, state: dict[str, Any]) -> dict[str, Any]:
        model = copy.copy(state["model"])
        kept = state["structure"]["tensors"].keys() | (state["scored"] or ())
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
    """The tensor's shape, dtype and checksum. The ranks of a sharded run call this together."""
    data = whole(tensor).detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    dtype = str(tensor.dtype).removeprefix("torch.")
    return {"shape": list(tensor.shape), "dtype": dtype, "crc32": zlib.crc32(data.data)}


def require_same(own: dict[str, Any], frozen: dict[str, Any]) -> None:
    """Refuse a model whose weights `own` are not those that the checkpoint has left out.

    They are compared in the checkpoint's dtype, since a plugin may have cast the model that was trained.
    """
    other = [
        key
        for key, mark in frozen.items()
        if key not in own
        or not fingerprint(own[key].to(getattr(torch, mark["dtype"]))).items() <= mark.items()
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


def thawed_averages(own: dict[str, Any], frozen: dict[str, Any]) -> dict[str, Tensor]:
    """Complete the averages of weights that only some of the averaged checkpoints have left out.

    Such an entry of `frozen` has the `share` of checkpoints that did, and the `rest` of the average.
    """
    averages = {}
    for key, mark in frozen.items():
        if "rest" in mark:
            initial = whole(own[key]).detach().to("cpu", getattr(torch, mark["dtype"]))
            averages[key] = (mark["rest"] + mark["share"] * initial.to(mark["rest"].dtype)).to(initial.dtype)
    return averages
