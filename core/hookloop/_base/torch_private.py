"""Every private name of torch that the core uses, each with the reason why no public one will do."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _python_dispatch


def persistent_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """A module's saved buffers. `named_buffers` leaves out those that are None, and includes caches."""
    caches = module._non_persistent_buffers_set
    return {name: buffer for name, buffer in module._buffers.items() if name not in caches}


def version(tensor: Tensor) -> int:
    """A count of in-place changes, which tells of one without a read from the device."""
    return tensor._version


def preserving_version(tensor: Tensor) -> AbstractContextManager[None]:
    """A context for a write that changes no value, which a pending backward pass would else refuse."""
    return torch.autograd.grad_mode._unsafe_preserve_version_counter(tensor)


def module_versions(state: Any) -> dict[str, Any] | None:
    """What a state dict notes of each module, by which torch upgrades old weights."""
    return getattr(state, "_metadata", None)


def set_module_versions(state: Any, versions: dict[str, Any]) -> None:
    state._metadata = versions


def mark_stepped(optimizer: Any) -> None:
    """Tell schedulers that the optimizer has stepped, since a plugin may update without calling `step`."""
    optimizer._opt_called = True


def end_persistent_workers(loader: Any) -> None:
    """End a loader's persistent workers, so that its next pass starts new ones with a new dataset copy."""
    loader._iterator = None


def update_index_sampler(loader: Any) -> None:
    """Give a loader's present sampler to its persistent iterator, which would keep the first it saw."""
    if loader._iterator is not None:
        loader._iterator._index_sampler = loader._index_sampler


def current_pass(loader: Any) -> object:
    """An object that is replaced when a loader that keeps its iterator starts another pass."""
    return getattr(loader._iterator, "_sampler_iter", loader._iterator)


def process_groups() -> list[Any]:
    """All process groups that this rank belongs to."""
    return list(torch.distributed.distributed_c10d._world.pg_map)


def collectives_made(group: Any) -> int:
    """The number of collectives that this rank has started in a process group, which its backends count."""
    backends = [group._get_backend(device) for device in group._device_types]
    return sum(backend._get_sequence_number_for_group() for backend in backends)


def plain_tensors(tensor: Tensor) -> list[Tensor]:
    """The tensor, or the ordinary tensors inside one that wraps them, as quantized weights do."""
    if hasattr(tensor, "__tensor_flatten__"):
        inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        return [each for part in inner for each in plain_tensors(part)]
    return [] if is_wrapper(tensor) else [tensor]


def is_wrapper(tensor: Tensor) -> bool:
    """Whether its class implements torch's operators itself. It may then support only a few of them."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def remove_reducer_hooks(ddp: nn.parallel.DistributedDataParallel) -> None:
    """Stop a DDP wrapper that has been replaced, which would else go on reducing until it is collected."""
    ddp._remove_autograd_hooks()


# How to count and how to pop the modes that a plugin under test may have left behind.
FUNCTION_MODES = torch._C._len_torch_function_stack, torch.overrides._pop_mode
DISPATCH_MODES = torch._C._len_torch_dispatch_stack, _python_dispatch._pop_mode


def select_on_start(device: torch.device) -> None:
    """Make it the current device once its backend starts. `set_device` would start that, and too early."""
    backend = torch.get_device_module(device)
    backend._lazy_call(lambda: backend.set_device(device))


def parts_of_scheduler(scheduler: Any) -> list[Any]:
    """The schedulers inside a `SequentialLR` or a `ChainedScheduler`, which show only their states."""
    return list(getattr(scheduler, "_schedulers", ()))
