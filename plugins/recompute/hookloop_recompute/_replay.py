"""Checkpointing one call of a block, so that its replay in backward starts from the same state."""

import copy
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

State = dict[tuple[nn.Module, str], Any]
"""Buffers or plain attributes, by module and name."""

_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_PLAIN = {bool, int, float, type(None), Tensor, *_GENERATORS}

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
    attributes, generators = _with_copied_generators(_attributes(block)), _global_generators()
    first = [(args, kwargs)]

    def call(*_inputs: Tensor) -> Any:
        if first:
            args, kwargs = first.pop()
            return forward(*args, **kwargs)
        args, kwargs = map_tensors(lambda tensor: tensor, arguments)
        with _replaying(buffers, attributes, generators):
            return forward(*args, **kwargs)

    output = checkpoint(call, *inputs, use_reentrant=False)
    for slot, before in list(buffers.items()):
        if before.numel() > _SMALL and torch.equal(before, getattr(*slot)):
            del buffers[slot]
    return output


def _buffers(block: nn.Module) -> State:
    return {
        (module, name): buffer
        for module in block.modules()
        for name, buffer in module.named_buffers(recurse=False)
    }


def _attributes(block: nn.Module) -> State:
    """The block's plain attributes: `training`, a counter, or the `weight` that `spectral_norm` sets."""
    return {
        (module, name): value
        for module in block.modules()
        for name, value in vars(module).items()
        if type(value) in _PLAIN
    }


def _with_copied_generators(attributes: State) -> State:
    """The attributes, with copies in place of the generators among them."""
    copies: dict[int, Any] = {}  # modules that share a generator share its copy
    return {
        slot: copy.deepcopy(value, copies) if type(value) in _GENERATORS else value
        for slot, value in attributes.items()
    }


def _global_generators() -> tuple[Any, Any]:
    return random.getstate(), np.random.get_state()


@contextmanager
def _replaying(buffers: State, attributes: State, generators: tuple[Any, Any]) -> Iterator[None]:
    """The replay works on copies of the earlier state, so running statistics move only once."""
    present = (
        {slot: getattr(*slot) for slot in buffers},
        {(module, name): vars(module)[name] for module, name in attributes if name in vars(module)},
        _global_generators(),
    )
    _install(
        {slot: buffer.clone() for slot, buffer in buffers.items()},
        _with_copied_generators(attributes),
        generators,
    )
    try:
        yield
    except RuntimeError as error:
        error.add_note("recompute was running this block again. If it fills a cache, pass use_cache=False.")
        raise
    finally:
        _install(*present)


def _install(buffers: State, attributes: State, generators: tuple[Any, Any]) -> None:
    for slot, buffer in buffers.items():
        setattr(*slot, buffer)
    for (module, name), value in attributes.items():
        if name in vars(module):  # one that was None may have become a parameter or a module since
            vars(module)[name] = value
    random.setstate(generators[0])
    np.random.set_state(generators[1])
