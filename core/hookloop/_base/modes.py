"""Each module's train or eval mode."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import nn


def modes_of(model: nn.Module) -> dict[nn.Module, bool]:
    return {module: module.training for module in model.modules()}


def set_modes(modes: dict[nn.Module, bool]) -> None:
    """Set each module's mode, parents first.

    A module may do more in `train` than set its flag: an adapter may merge itself.
    """
    for module, training in modes.items():
        if module.training != training:
            module.train(training)
            module.training = training


@contextmanager
def restoring_modes(model: nn.Module) -> Iterator[None]:
    modes = modes_of(model)
    try:
        yield
    finally:
        set_modes(modes)


def enter_train_mode(model: nn.Module, optimized: Iterable[nn.Parameter]) -> None:
    """Call `model.train()`, but leave those of the model's parts as they are that nothing trains.

    Such a part is a teacher or a frozen encoder. A frozen layer further in, such as one beside an adapter,
    belongs to something that is trained.
    """
    trained = {parameter for parameter in optimized if parameter.requires_grad}
    kept: dict[nn.Module, bool] = {}
    for part in _parts(model):
        if (parameters := set(part.parameters())) and trained.isdisjoint(parameters):
            kept |= modes_of(part)
    model.train()
    set_modes(kept)


def _parts(model: nn.Module) -> Iterator[nn.Module]:
    """The model's children, and those of children that only hold others, as a ModuleDict does."""
    for child in model.children():
        yield child
        if type(child).forward is nn.Module.forward and not isinstance(child, nn.ModuleList):
            yield from _parts(child)
