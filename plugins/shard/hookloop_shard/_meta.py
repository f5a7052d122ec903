"""Giving values to a model that was built on the meta device."""

import itertools

import torch
from torch import Tensor, nn

from hookloop import EngineError

_METHODS = ("init_weights", "reset_parameters")


def materialize(model: nn.Module) -> None:
    """Give the model's meta tensors host memory, and fill them by calling the model's own method.

    The submodules' methods would not do, since the model's constructor may have changed what they set.
    """
    if not (empty := {name: tensor for name, tensor in tensors(model).items() if tensor.is_meta}):
        return
    method = next((name for name in _METHODS if hasattr(model, name)), None)
    if method is None:
        raise EngineError(
            f"shard: {next(iter(empty))} is on the meta device, and {type(model).__name__} cannot say "
            "what it holds; give it a method `init_weights` that initialises or loads every tensor in place"
        )
    for tensor in empty.values():
        replace_contents(tensor, torch.full_like(tensor, _unset(tensor), device="cpu"))
    with torch.no_grad():
        getattr(model, method)()
    for name, tensor in tensors(model).items():
        if name in empty and _is_unset(tensor):
            raise EngineError(
                f"shard: {type(model).__name__}.{method}() gave no value to the meta tensor {name}"
            )


def tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(itertools.chain(model.named_parameters(), model.named_buffers()))


def replace_contents(tensor: Tensor, contents: Tensor) -> None:
    """Swap a tensor's contents. Unlike `to_empty`, this keeps its ties and its place in an optimizer."""
    if isinstance(tensor, nn.Parameter):
        contents = nn.Parameter(contents, tensor.requires_grad)
    vars(contents).update(vars(tensor))
    torch.utils.swap_tensors(tensor, contents)


def _unset(tensor: Tensor) -> float:
    """The value that marks a tensor as not yet initialised."""
    if tensor.is_floating_point() or tensor.is_complex():
        return torch.nan
    return 0 if tensor.dtype is torch.bool else torch.iinfo(tensor.dtype).max


def _is_unset(tensor: Tensor) -> bool:
    if tensor.is_meta:
        return True
    if tensor.is_floating_point() or tensor.is_complex():
        return bool(tensor.isnan().any())
    return tensor.dtype is not torch.bool and tensor.numel() > 0 and bool((tensor == _unset(tensor)).all())
