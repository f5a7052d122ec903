"""Choosing the blocks, which are the modules that FSDP gathers one at a time."""

import logging
from collections import Counter
from collections.abc import Sequence

from torch import nn

from hookloop import find_blocks

log = logging.getLogger("hookloop.shard")


def choose(model: nn.Module, patterns: Sequence[str] | None, *, quiet: bool) -> dict[str, nn.Module]:
    """The blocks by name, without those that have nothing to divide or share a parameter with others."""
    names: dict[nn.Module, list[str]] = {}
    for name, module in find_blocks(model, patterns).items():
        names.setdefault(module, []).append(name)
    uses = _uses(model)
    blocks, tied = {}, []
    for module, own in names.items():
        if any(uses[parameter] > count * len(own) for parameter, count in _uses(module).items()):
            tied.append(own[0])
        elif any(parameter.ndim for parameter in module.parameters()):
            blocks[own[0]] = module
    if tied and not quiet:
        log.warning(
            "shard: %s shares a parameter with another module, so it stays gathered throughout each step",
            tied[0] + (f" (like {len(tied) - 1} more)" if tied[1:] else ""),
        )
    return blocks


def _uses(module: nn.Module) -> Counter[nn.Parameter]:
    """How many names each parameter has in the module."""
    return Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))
