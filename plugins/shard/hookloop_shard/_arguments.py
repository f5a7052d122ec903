"""Giving a block its caller's own lists and dicts.

FSDP copies each container that holds a tensor with a gradient, so what a block added to it would be lost.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass
from typing import Any

from torch import nn


@contextmanager
def kept_from_fsdp(module: nn.Module) -> Iterator[None]:
    """A context for `fully_shard`, which puts FSDP's hook between one that hides and one that shows."""
    module.register_forward_pre_hook(_on_arguments(_show), prepend=True, with_kwargs=True)
    yield
    module.register_forward_pre_hook(_on_arguments(_hide), prepend=True, with_kwargs=True)


class _Hidden:
    """A wrapper that FSDP does not look into."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _hide(value: Any) -> Any:
    return _Hidden(value) if isinstance(value, list | dict) or is_dataclass(value) else value


def _show(value: Any) -> Any:
    return value.value if isinstance(value, _Hidden) else value


def _on_arguments(function: Callable[[Any], Any]) -> Callable[..., Any]:
    def apply(value: Any) -> Any:
        return tuple(apply(each) for each in value) if type(value) is tuple else function(value)

    return lambda _, args, kwargs: (apply(args), {key: apply(each) for key, each in kwargs.items()})
