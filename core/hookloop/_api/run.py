"""What hooks are given: the run, a step and an event."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar
from weakref import WeakKeyDictionary

import torch

from .._base.numbers import Number
from .._base.ranks import Ranks
from .._base.rng import derive_seed
from .metrics import Metrics
from .recipe import Recipe, eval_sets, last_epoch
from .run_state import RunState
from .step_log import StepLog

T = TypeVar("T")
Mode = Literal["train", "eval", "forward"]


@dataclass(eq=False, repr=False)
class Run:
    """The state of training, as plugins and apps see it. All but `epoch_continuous` is read-only."""

    recipe: Recipe
    """The engine's own copy. A plugin's `setup` may wrap its `step` and `forward`."""
    model: torch.nn.Module
    optimizers: list[torch.optim.Optimizer]
    optimizer_names: list[str]
    """The optimizers' names if the recipe gave a mapping, and otherwise empty."""
    device: torch.device
    rank: int
    world_size: int
    seed: int
    run_dir: Path | None
    _state: RunState
    _ranks: Ranks
    _settings: Callable[[Run], dict[str, Any]]
    epoch_continuous: float | None = None
    """Epochs done, with a fraction. A plugin that provides it sets it to 0.0 in `setup`."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "epoch_continuous" and (name in vars(self) or hasattr(Run, name)):
            raise AttributeError(
                f"run.{name} is read-only, since the engine would not follow a new value. Change the model, "
                "an optimizer's param_groups or a field of run.recipe in place"
            )
        object.__setattr__(self, name, value)

    @property
    def epoch(self) -> int:
        """The present epoch, from 1."""
        return self._state.counters.epoch

    @property
    def epochs(self) -> int | None:
        """The last epoch, or None when only `max_updates` ends the run."""
        return last_epoch(self.recipe)

    @property
    def global_train_step(self) -> int:
        """The training batches that are done, on all ranks together."""
        counters = self._state.counters
        window = counters.window
        return counters.global_train_step + (window.batches_done if window else 0)

    @property
    def updates(self) -> int:
        """The updates that were applied."""
        return self._state.counters.updates

    @property
    def skipped(self) -> int:
        """The updates that were skipped."""
        return self._state.counters.skipped

    @property
    def data(self) -> Any:
        """The data that is being iterated."""
        return self._state.iterating.now.data

    @property
    def data_name(self) -> str | None:
        """The name of `data`: "train", an evaluation set's name, or None for data that a caller gave."""
        return self._state.iterating.now.name

    @property
    def data_lengths(self) -> list[int | None]:
        """The number of batches of `data` on each rank; None where that is not known."""
        return list(self._state.iterating.now.lengths)

    @property
    def eval_sets(self) -> dict[str, Iterable[Any]]:
        """The recipe's evaluation sets by name."""
        return eval_sets(self.recipe)

    @property
    def finished(self) -> str | None:
        """The reason that `finish` was given, or None."""
        return self._state.requests.finished

    @property
    def settings(self) -> dict[str, Any]:
        """The resolved settings, flat and fit for JSON: `epochs`, `gradclip.norm`, the recipe's options."""
        return self._settings(self)

    def finish(self, reason: str) -> None:
        """End the run for good when the window ends. It trains again only if it is reopened."""
        self._state.requests.finished = self.finished or str(reason) or "no reason was given"
        self.request_stop()

    def request_stop(self) -> None:
        """End training when the window ends. This is safe from another thread and from a signal handler."""
        self._state.requests.stop = True

    def request_save(self) -> None:
        """Save a checkpoint when the window ends, if there is a run directory. One rank may ask alone."""
        self._state.requests.save = True

    def decline(self, method: Callable[..., object]) -> None:
        """In `setup`, switch off one of the plugin's own hooks: `run.decline(self.backward)`."""
        self._state.requests.declined.append(method)

    def generator(self, name: str) -> torch.Generator:
        """A private random stream on the device: the same on all ranks, fresh for each update and turn."""
        window = self._state.counters.window
        turn = [window.turns_taken] if window and window.turns_taken else []
        return torch.Generator(self.device).manual_seed(derive_seed(self.seed, name, self.updates, *turn))

    def gather(self, value: T) -> list[T]:
        """Each rank's value, which is small and is pickled, on every rank. All ranks call this together."""
        return self._ranks.gather(value, by_plugin=True)


_warnings: WeakKeyDictionary[Run, set[str]] = WeakKeyDictionary()


def warn_once(run: Run, message: str) -> None:
    """Log a warning, unless this run has had the same one."""
    if message not in (given := _warnings.setdefault(run, set())):
        given.add(message)
        logging.getLogger("hookloop").warning("%s", message)


@dataclass(eq=False, repr=False, slots=True)
class Step:
    """One batch on its way through the hooks."""

    mode: Mode
    index: int
    """Its place in this rank's pass over the data, from 0, batches before a resume included."""
    batch: Any
    """None only for a rank that has run out of data and still takes part in the update."""
    _log: StepLog
    _run: Run
    result: Any = None
    """In `post_step`, what the step function has returned or yielded. A plugin may replace it."""

    @property
    def turn(self) -> str | None:
        """From `post_step` on, the name that the step function has yielded. None in a plain step."""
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

    def generator(self, name: str) -> torch.Generator:
        """A private random stream on the device that differs for each batch and rank.

        Outside training it does not depend on the epoch, so that evaluations can be compared.
        """
        run = self._run
        if self.mode == "train":
            return run.generator(repr((name, run.rank, run.epoch, self.index)))
        seed = derive_seed(run.seed, name, run.rank, run.data_name, self.index)
        return torch.Generator(run.device).manual_seed(seed)


@dataclass(eq=False, slots=True)
class Event:
    """What the hook `report` is told: that a window, an evaluation, an epoch or the whole job has ended."""

    kind: Literal["step", "epoch", "eval", "end"]
    mode: Mode
    metrics: Mapping[str, float]
    """The numbers by name. They are read from the device only when a value is asked for."""
    skipped: str | None = None
    """Why the window's update was skipped, or None."""
    outcome: Literal["done", "stopped", "failed"] | None = None
    """How the job has ended, in an event of the kind "end"."""

    @property
    def count(self) -> Number:
        """The count of a step event's loss, such as its tokens. It may be a tensor that has not been read."""
        return self.metrics.loss_count() if isinstance(self.metrics, Metrics) else 0
