"""Seeding, capturing and restoring random number generators, in forms that a checkpoint can hold."""

from __future__ import annotations

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from .containers import as_plain

CPU = torch.device("cpu")
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


def derive_seed(*parts: object) -> int:
    """A seed that depends on all the parts, and is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest(), "little")


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def seed_host(seed: int, torch_seed: int | None = None) -> None:
    """Seed Python's, numpy's and torch's CPU generator, and leave those of devices alone."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed if torch_seed is None else torch_seed)


def seed_apart(seed: int) -> None:
    """Like `seed_host`, but torch gets another seed, since from the same one it would draw numpy's bits."""
    seed_host(seed, torch_seed=seed >> 24)


@contextmanager
def host_kept() -> Iterator[None]:
    """Restore Python's, numpy's and torch's CPU generator when the block ends. Quicker than `undisturbed`."""
    python, numpy, cpu = random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)


def capture(device: torch.device) -> dict[str, Any]:
    """The state of the global generators of Python, numpy, torch and the device."""
    state = {"python": _get(random), "numpy": _get(np.random), "cpu": torch.get_rng_state()}
    if device.type != "cpu" and hasattr(module := getattr(torch, device.type, None), "get_rng_state"):
        state[device.type] = module.get_rng_state(device)  # type: ignore[union-attr]
    return state


def restore(state: dict[str, Any], device: torch.device) -> None:
    _set(random, state["python"])
    _set(np.random, state["numpy"])
    torch.set_rng_state(state["cpu"])
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)


@contextmanager
def undisturbed(device: torch.device, data: Any = None) -> Iterator[None]:
    """Restore the global generators, and those that `data` keeps, when the block ends."""
    streams, own = capture(device), capture_own(data)
    try:
        yield
    finally:
        restore(streams, device)
        restore_own(own, data)


def capture_own(data: Any) -> dict[str, Any]:
    """The state of the generators that a loader, its samplers, its dataset and their transforms keep."""
    return {path: _get(generator) for path, generator in _own(data)}


def restore_own(state: dict[str, Any], data: Any) -> None:
    for path, generator in _own(data):
        if path in state:
            _set(generator, state[path])


def seed_own(data: Any, seed: int) -> None:
    """Seed the generators that `capture_own` finds."""
    for _, generator in _own(data):
        if isinstance(generator, torch.Generator):
            generator.manual_seed(seed)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        else:
            generator.seed(seed)


def _own(holder: Any, path: str = "", depth: int = 3) -> Iterator[tuple[str, Any]]:
    for name, value in getattr(holder, "__dict__", {}).items():
        if isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom):
            yield f"{path}{name}", value
        elif depth and (callable(value) or name in ("sampler", "batch_sampler", "dataset", "loader")):
            yield from _own(value, f"{path}{name}.", depth - 1)


def _get(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if hasattr(generator, "getstate"):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return as_plain(generator.bit_generator.state)
    return as_plain(generator.get_state(legacy=False))


def _set(generator: Any, state: Any) -> None:
    if hasattr(generator, "setstate"):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)
