"""Checkpointing one call of a block, so that its replay in backward starts from the same state."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.checkpoint import checkpoint

from hookloop import map_tensors

Buffers = dict[tuple[nn.Module, str], Tensor]

# A larger buffer's copy is kept only if the call has changed it. Comparing them waits for the device.
_SMALL = 2**16


def checkpointed(
    block: nn.Module, forward: Callable[..., Any], may_compile: bool, /, *args: Any, **kwargs: Any
) -> Any:
    """Call the block's `forward`, and keep none of its activations."""
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    if not torch.compiler.is_compiling():
        return _with_state(block, forward, args, kwargs)
    if not may_compile or list(block.buffers()):  # the compiler's checkpointing could move buffers twice
        return torch.compiler.disable(_with_state)(block, forward, args, kwargs)
    return checkpoint(forward, *args, use_reentrant=False, **kwargs)


def _with_state(block: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Torch restores its own generators and autocast for the replay. This restores the rest."""
    if any(map(is_lazy, [*block.parameters(), *block.buffers()])):
        return forward(*args, **kwargs)  # this call initializes them, which a replay would not
    inputs: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        inputs.append(tensor)
        return tensor

    # In containers of their own, since the caller may go on to append to a list, as DenseNet does.
    arguments = map_tensors(note, (args, kwargs))
    buffers = {slot: buffer.clone() for slot, buffer in _buffers(block).items()}
    generators = random.getstate(), np.random.get_state()
    first = [(args, kwargs)]

    def call(*_inputs: Tensor) -> Any:
        if first:
            args, kwargs = first.pop()
            return forward(*args, **kwargs)
        args, kwargs = map_tensors(lambda tensor: tensor, arguments)
        with _replaying(buffers, generators):
            return forward(*args, **kwargs)

    output = checkpoint(call, *inputs, use_reentrant=False)
    for slot, copy in list(buffers.items()):
        if copy.numel() > _SMALL and torch.equal(copy, getattr(*slot)):
            del buffers[slot]
    return output


def _buffers(block: nn.Module) -> Buffers:
    return {
        (module, name): buffer
        for module in block.modules()
        for name, buffer in module.named_buffers(recurse=False)
    }


@contextmanager
def _replaying(buffers: Buffers, generators: tuple[Any, Any]) -> Iterator[None]:
    """The replay works on copies of the earlier buffers, so running statistics move only once."""
    present = {slot: getattr(*slot) for slot in buffers}, (random.getstate(), np.random.get_state())
    _install({slot: buffer.clone() for slot, buffer in buffers.items()}, generators)
    try:
        yield
    except RuntimeError as error:
        error.add_note("recompute was running this block again. If it fills a cache, pass use_cache=False.")
        raise
    finally:
        _install(*present)


def _install(buffers: Buffers, generators: tuple[Any, Any]) -> None:
    for slot, buffer in buffers.items():
        setattr(*slot, buffer)
    random.setstate(generators[0])
    np.random.set_state(generators[1])
