"""Choosing the device, and asking it what it can do."""

from __future__ import annotations

import functools
import os
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from .errors import EngineError, suggest

T = TypeVar("T")


def choose_device(name: str | torch.device | None = None) -> torch.device:
    """The device asked for, or the best one there is. Under torchrun, this rank's."""
    device = name_device(name)
    try:
        return torch.empty(1, device=device).device  # with the index that tensors will report
    except Exception as error:  # each backend fails in its own way
        reason = str(error).strip().partition("\n")[0].partition(". ")[0]
        raise EngineError(f"device {str(device)!r} is not available here: {reason}") from None


def name_device(name: str | torch.device | None) -> torch.device:
    """The device that `choose_device` would give, without starting it and fixing its allocator."""
    if name is None or name == "auto":
        best = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
        alone = int(os.environ.get("WORLD_SIZE", "1")) == 1
        name = best.type if best and (alone or collective_backend(best)) else "cpu"
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        known = ["cpu", "cuda", "mps", "xpu"]
        raise EngineError(f"unknown device {name!r}{suggest(str(name), known)}") from None
    if device.index is None and "LOCAL_RANK" in os.environ and ask(device, "device"):
        return torch.device(device.type, int(os.environ["LOCAL_RANK"]))
    return device


def ask(device: torch.device, name: str) -> Any:
    """A member of the device's module, such as `torch.cuda`, or None if it has none."""
    return getattr(getattr(torch, device.type, None), name, None)


def collective_backend(device: torch.device) -> str | None:
    """The library through which such accelerators exchange tensors: NCCL for CUDA, and none for MPS."""
    backend = dist.Backend.default_device_backend_map.get(device.type) if dist.is_available() else None
    return None if backend == "gloo" else backend


@functools.cache
def has_float64(device: torch.device) -> bool:
    try:
        torch.ones(1, dtype=torch.float64, device=device).add_(1)
    except (RuntimeError, TypeError):
        return False
    return True


@functools.cache
def has_fused_adamw(device: torch.device) -> bool:
    if device.type == "cpu":
        return True
    try:
        weight = torch.zeros(1, dtype=torch.float32, device=device)
        weight.grad = torch.zeros_like(weight)
        torch.optim.AdamW([weight], fused=True).step()
    except RuntimeError:
        return False
    return True


def as_current(device: torch.device) -> AbstractContextManager[object]:
    """A context that makes this the current device, which a plain "cuda" and custom kernels use."""
    select = ask(device, "device")
    return select(device) if select else nullcontext()


def each_as_current(device: torch.device, results: Generator[T]) -> Iterator[T]:
    """The generator's results, with the device current while it runs and not while its caller does."""
    try:
        while True:
            with as_current(device):
                try:
                    result = next(results)
                except StopIteration:
                    return
            yield result
    finally:
        with as_current(device):
            results.close()
