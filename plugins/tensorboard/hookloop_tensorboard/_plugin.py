"""The plugin: which events become curves."""

from __future__ import annotations

import logging
import os
import shlex
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from hookloop import EngineError, Event, Run, hookimpl

if TYPE_CHECKING:
    from ._events import EventFile

log = logging.getLogger("hookloop.tensorboard")


@dataclass(kw_only=True, eq=False)
class TensorBoard:
    """Writes the metrics of steps, evaluations and epochs as TensorBoard scalars."""

    name: ClassVar[str] = "tensorboard"
    tracker: ClassVar[bool] = True

    log_dir: str | Path | None = field(
        default=None,
        metadata={"help": "Where to write; by default, tensorboard/ in the run directory.", "per_run": True},
    )
    every: int = field(
        default=1, metadata={"help": "Write one window in so many. Evaluations are all written."}
    )

    def __post_init__(self) -> None:
        if not isinstance(self.log_dir, str | os.PathLike | None):
            raise TypeError(f"log_dir must be a path, not {self.log_dir!r}")
        if isinstance(self.every, bool) or not isinstance(self.every, int):
            raise TypeError(f"every must be a whole number, not {self.every!r}")
        if self.every < 1:
            raise ValueError(f"every must be at least 1, not {self.every}")
        self._file: EventFile | None = None

    @hookimpl
    def setup(self, run: Run) -> None:
        if find_spec("tensorboard") is None:
            command = f"{shlex.quote(sys.executable)} -m pip install tensorboard"
            raise EngineError(f"the plugin tensorboard needs TensorBoard; install it with: {command}")
        folder = self.log_dir or (run.run_dir and run.run_dir / "tensorboard")
        self._file, self._windows = None, 0
        if folder and run.rank == 0:
            from ._events import EventFile  # noqa: PLC0415 (tensorboard is an optional dependency)

            self._file = EventFile(Path(folder).expanduser().absolute())

    @hookimpl
    def pre_train(self, run: Run) -> None:
        if not self._file and run.rank == 0:
            log.warning("tensorboard writes nothing without a run directory or its option log_dir")

    @hookimpl
    def report(self, run: Run, event: Event) -> None:
        if not self._file:
            return
        step = run.global_train_step
        if event.kind == "step" and event.mode == "train":
            self._file.open(first_new=step)
            # The run's counters only give the start, since a window may have several skipped turns.
            self._windows = self._windows + 1 if self._windows else run.updates + run.skipped
            if (self._windows - 1) % self.every == 0:
                self._file.write(step, event.metrics)
        elif event.kind == "epoch":  # its evaluation has been written already
            self._file.write_once(step, _under(event.metrics, ["train"]))
        elif event.kind == "eval":  # `Engine.evaluate` has plain keys, and no place on the curves
            self._file.write_once(step, _under(event.metrics, list(run.eval_sets)))
        elif event.kind == "end" and event.mode == "train":
            self._file.close()

    @hookimpl
    def post_save(self) -> None:
        if self._file:
            self._file.flush()  # the steps before a checkpoint will not come again if the process dies


def _under(metrics: Mapping[str, float], names: list[str]) -> dict[str, float]:
    """The metrics of the data with these names."""
    prefixes = tuple(f"{name}/" for name in names)
    return {key: value for key, value in metrics.items() if key.startswith(prefixes)}
