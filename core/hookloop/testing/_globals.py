"""The process-wide state that a plugin could leave changed."""

import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from .._base import rng
from .._base.torch_private import DISPATCH_MODES, FUNCTION_MODES

CPU = torch.device("cpu")
Setting = tuple[Callable[[], Any], Callable[[Any], object]]


def _attribute(holder: object, name: str) -> Setting:
    return partial(getattr, holder, name), partial(setattr, holder, name)


def _stack(depth: Callable[[], int], pop: Callable[[], object]) -> Setting:
    return depth, lambda wanted: [pop() for _ in range(depth() - wanted)]


_SETTINGS: dict[str, Setting] = {
    "torch's default dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "torch's default device": (
        torch.get_default_device,
        lambda device: torch.set_default_device(None if device == CPU else device),
    ),
    "grad mode": (torch.is_grad_enabled, torch.set_grad_enabled),
    "autocast": (partial(torch.is_autocast_enabled, "cpu"), partial(torch.set_autocast_enabled, "cpu")),
    "autocast's dtype": (partial(torch.get_autocast_dtype, "cpu"), partial(torch.set_autocast_dtype, "cpu")),
    "anomaly detection": (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    "deterministic mode": (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
    "the float32 matmul precision": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    "the number of threads": (torch.get_num_threads, torch.set_num_threads),
    "mkldnn.enabled": _attribute(torch.backends.mkldnn, "enabled"),
    "cudnn.benchmark": _attribute(torch.backends.cudnn, "benchmark"),
    "cudnn.deterministic": _attribute(torch.backends.cudnn, "deterministic"),
    "cudnn.allow_tf32": _attribute(torch.backends.cudnn, "allow_tf32"),
    "the number of TorchFunctionModes": _stack(*FUNCTION_MODES),
    "the number of TorchDispatchModes": _stack(*DISPATCH_MODES),
    "the working directory": (os.getcwd, os.chdir),
    "sys.stdout": _attribute(sys, "stdout"),
    "sys.stderr": _attribute(sys, "stderr"),
    **{
        f"the handler of {each.name}": (partial(signal.getsignal, each), partial(signal.signal, each))
        for each in (signal.SIGINT, signal.SIGTERM)
    },
}


def settings() -> dict[str, Any]:
    return {name: get() for name, (get, _) in _SETTINGS.items()}


def streams() -> dict[str, Any]:
    return rng.capture(CPU)


@contextmanager
def preserved() -> Iterator[None]:
    """Undo whatever a broken plugin leaves behind, so that it fails no later check or test."""
    before = settings()
    try:
        with rng.undisturbed(CPU):
            yield
    finally:
        for name, (get, put) in _SETTINGS.items():
            if get() != before[name]:
                put(before[name])
