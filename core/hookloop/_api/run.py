"""What hooks are given: the run, a step and an event."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import torch

from .._base.ranks import Ranks
from .._base.rng import derive_seed

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from pathlib import Path

    from .._base.numbers import Number
    from .recipe import Recipe
    from .step_log import StepLog

T = TypeVar("T")
Mode = Literal["train", "eval", "forward"]


@dataclass(eq=False, repr=False)
class Run:
    """The state of training. Plugins read all of it, and may set `epoch_continuous`."""

    recipe: Recipe
    """The engine's own copy. A plugin's `setup` may wrap its `step` and `forward`."""
    model: torch.nn.Module
    optimizers: list[torch.optim.Optimizer]
    device: torch.device
    rank: int
    world_size: int
    seed: int
    run_dir: Path | None
    epochs: int | None
    """The last epoch, or None when only `max_updates` ends the run."""
    data: Any = None
    """What is being iterated."""
    data_lengths: list[int | None] = field(default_factory=list)
    """`len(data)` on each rank; None where it has none."""
    epoch: int = 1
    global_train_step: int = 0
    """Training batches done, on all ranks together."""
    updates: int = 0
    skipped: int = 0
    epoch_continuous: float | None = None
    """Epochs done, with a fraction. A plugin that provides it sets it to 0.0 in `setup`."""
    _optimizer_names: list[str] = field(default_factory=list)
    _turns_taken: int = 0
    _stopping: bool = False
    _declined: list[object] = field(default_factory=list)
    _warnings: set[str] = field(default_factory=set)
    finished: str | None = None
    """The reason that `finish` was given."""
    _settings: Callable[[], dict[str, Any]] = dict
    _ranks: Ranks = field(default_factory=Ranks)

    @property
    def settings(self) -> dict[str, Any]:
        """The resolved settings, flat and fit for JSON: `epochs`, `gradclip.norm`, the recipe's options."""
        return self._settings()

    def finish(self, reason: str) -> None:
        """End the run for good when the window ends. It trains again only if it is reopened."""
        self.finished = self.finished or str(reason) or "no reason was given"
        self._stopping = True

    def request_stop(self) -> None:
        """End training when the window ends. Safe from another thread and from a signal handler."""
        self._stopping = True

    def decline(self, method: Callable[..., object]) -> None:
        """In `setup`, switch off one of the plugin's own hooks: `run.decline(self.backward)`."""
        self._declined.append(method)

    def generator(self, name: str) -> torch.Generator:
        """A private random stream on the device: the same on all ranks, fresh for each update and turn."""
        turn = [self._turns_taken] if self._turns_taken else []
        return torch.Generator(self.device).manual_seed(derive_seed(self.seed, name, self.updates, *turn))

    def gather(self, value: T) -> list[T]:
        """Each rank's value, which is small and is pickled, on every rank. All ranks call this together."""
        return self._ranks.gather(value, by_plugin=True)

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            logging.getLogger("hookloop").warning("%s", message)


@dataclass(eq=False, repr=False, slots=True)
class Step:
    """One batch."""

    mode: Mode
    index: int
    """Its place in this rank's pass over the data, from 0, batches before a resume included."""
    batch: Any
    """None only for a rank that has run out of data and still takes part in the update."""
    _log: StepLog

    @property
    def turn(self) -> str | None:
        """From `backward` on, the name that the step function has yielded. None in a plain step."""
        return self._log.turn

    def log(self, key: str, value: Number, *, combine: Callable[[list[float]], float] | None = None) -> None:
        """Add a number or a scalar tensor to this window's event. The last value wins.

        In training, `combine` (say, `max`) merges the values that ranks log before the update
        is decided; it is pickled, so a lambda will not do. Without it each rank reports its own.
        """
        self._log.log(key, value, combine)

    def skip(self, reason: str, *, when: bool | torch.Tensor = True) -> None:
        """Veto this window's update, or its turn's. A tensor `when` costs no extra read from the device."""
        self._log.veto(reason, when)

    def grad_norm(self) -> Number:
        """In a gradient transform, the L2 norm of all gradients as the transform found them.

        It is a float where the loop has already read it, and else a tensor on the device.
        """
        return self._log.grad_norm()


@dataclass(eq=False, slots=True)
class Event:
    """Something that has happened."""

    kind: Literal["step", "epoch", "eval", "end"]
    mode: Mode
    metrics: Mapping[str, float]
    """Reads the device only when a value is asked for."""
    skipped: str | None = None
    """Why the window's update was vetoed."""
    outcome: Literal["done", "stopped", "failed"] | None = None
    """On "end"."""
