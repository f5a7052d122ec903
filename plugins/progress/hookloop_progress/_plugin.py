"""The plugin: its options, and its hooks."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Real
from typing import ClassVar

from hookloop import Event, Run, Step, hookimpl

from ._tracker import Tracker


@dataclass(kw_only=True, eq=False)
class Progress:
    """Shows how far the run has come and the time remaining, and provides `epoch_continuous`."""

    name: ClassVar[str] = "progress"

    interval: float = field(default=10.0, metadata={"help": "Seconds between log lines; 0 logs every step."})
    live: bool = field(
        default=False,
        metadata={"help": "On a terminal or in a notebook, draw a bar instead. The command turns this on."},
    )
    clock: Callable[[], float] = field(
        default=time.monotonic, metadata={"help": "Gives the time in seconds."}
    )

    def __post_init__(self) -> None:
        if isinstance(self.interval, bool) or not isinstance(self.interval, Real):
            raise TypeError(f"interval must be a number of seconds, not {self.interval!r}")
        if math.isnan(self.interval) or self.interval < 0:
            raise ValueError(f"interval must be 0 or more seconds, not {self.interval}")
        if not isinstance(self.live, bool):
            raise TypeError(f"live must be true or false, not {self.live!r}")
        if not callable(self.clock):
            raise TypeError(f"clock must be a function that gives seconds, not {self.clock!r}")
        self._tracker: Tracker | None = None

    @hookimpl
    def setup(self, run: Run) -> None:
        run.epoch_continuous = 0.0
        self._tracker = Tracker(run, self.interval, self.live, self.clock)

    @hookimpl(tryfirst=True)  # another plugin may replace the batch, or want `epoch_continuous`
    def pre_step(self, run: Run, step: Step) -> None:
        assert self._tracker
        current = self._tracker.advance(step)
        complete = current.completion.complete
        if step.mode == "train":
            run.epoch_continuous = None if complete is None else run.epoch - 1 + complete
        if complete is not None:
            step.log("complete", complete, combine=max)
        if (remaining := current.remaining()) is not None:
            step.log("remaining", remaining, combine=max)

    @hookimpl(trylast=True)  # what other plugins do here is no wait for data
    def report(self, event: Event) -> None:
        assert self._tracker
        if event.kind == "step":
            self._tracker.close_window(event)
        else:
            self._tracker.close_pass(event)

    @hookimpl
    def post_save(self) -> None:
        assert self._tracker
        self._tracker.note_save()
