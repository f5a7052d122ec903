"""The private names of torch that this package needs."""

from torch import Tensor, nn


def is_view(tensor: Tensor) -> bool:
    """Whether the tensor is a view of another, which no public name tells."""
    return tensor._base is not None


def version_of(tensor: Tensor) -> int:
    """How often the tensor has been changed in place, other than through its `data`."""
    return tensor._version


def hide_sharding(module: nn.Module) -> None:
    """Remove FSDP's mark, on which transformers' `generate` makes an all-reduce for each token.

    A rank that has no batch left would never join that one.
    """
    vars(module).pop("_is_fsdp_managed_module", None)


def has_gradient_hooks(tensor: Tensor) -> bool:
    """Whether a gradient hook is registered on the tensor. Torch has no public list of them."""
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)
