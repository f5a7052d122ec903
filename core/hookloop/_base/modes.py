"""Each module's train or eval mode."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


def set_modes(modes: dict[nn.Module, bool]) -> None:
    """Parents come first. A module may do more in `train` than set its flag: an adapter may merge itself."""
    for module, training in modes.items():
        if module.training != training:
            module.train(training)
            module.training = training


@contextmanager
def restoring_modes(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        yield
    finally:
        set_modes(modes)
