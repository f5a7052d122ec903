"""Finding the Transformers models inside a recipe's model, and switching their settings for a while."""

import shlex
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from hookloop import EngineError


def pretrained_models(model: nn.Module, plugin: str) -> list[nn.Module]:
    """Each `PreTrainedModel` in the model, outer ones first. Backbones such as `LlamaModel` count too."""
    try:
        from transformers import PreTrainedModel  # noqa: PLC0415 (an optional dependency)
    except ImportError as error:
        command = f"{shlex.quote(sys.executable)} -m pip install transformers"
        raise EngineError(
            f"the plugin {plugin} needs hookloop's extra [transformers]; install it with: {command}"
        ) from error
    return [module for module in model.modules() if isinstance(module, PreTrainedModel)]


@contextmanager
def cache_off(models: Iterable[nn.Module]) -> Iterator[None]:
    """Turn the key-value cache off by default. A call that asks for it, as `generate` does, still gets it."""
    with _switched_off([model.config for model in models], "use_cache"):
        yield


@contextmanager
def eval_flags(model: nn.Module) -> Iterator[None]:
    """Clear every module's `training` flag. Calling `eval()` could do more, such as merge an adapter."""
    with _switched_off(model.modules(), "training"):
        yield


@contextmanager
def _switched_off(owners: Iterable[Any], flag: str) -> Iterator[None]:
    switched = [owner for owner in owners if getattr(owner, flag, False)]
    for owner in switched:
        setattr(owner, flag, False)
    try:
        yield
    finally:
        for owner in switched:
            setattr(owner, flag, True)
