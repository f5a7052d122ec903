"""The plugin: which events become metrics of an MLflow run, and when they are sent."""

from __future__ import annotations

import logging
import os
import random
import re
import shlex
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from hookloop import EngineError, Event, Run, hookimpl

if TYPE_CHECKING:
    from ._tracked_run import Point, TrackedRun

log = logging.getLogger("hookloop.mlflow")

_SECONDS = 10  # between two requests; one for each step would slow training
_MOST_UNSENT = 100_000  # points; beyond that the oldest are dropped


@dataclass(kw_only=True, eq=False)
class MLflow:
    """Sends a run's settings and metrics to MLflow."""

    name: ClassVar[str] = "mlflow"
    tracker: ClassVar[bool] = True

    tracking_uri: str | None = field(default=None, metadata={"help": "By default, MLflow's own."})
    experiment: str | None = field(
        default=None, metadata={"help": "By default MLFLOW_EXPERIMENT_NAME, or else hookloop."}
    )
    run_name: str | None = field(
        default=None, metadata={"help": "By default, the run directory's name.", "per_run": True}
    )
    every: int = field(default=1, metadata={"help": "Send one window in so many. Evaluations are all sent."})
    upload: bool = field(default=False, metadata={"help": "Send each checkpoint as an artifact."})
    timeout: float = field(default=120.0, metadata={"help": "Seconds that training waits for one request."})

    def __post_init__(self) -> None:
        for option in ("tracking_uri", "experiment", "run_name"):
            if not isinstance(getattr(self, option), str | None):
                raise TypeError(f"{option} must be text, not {getattr(self, option)!r}")
        if type(self.every) is not int or self.every < 1:
            raise ValueError(f"every must be a whole number from 1, not {self.every!r}")
        if not isinstance(self.upload, bool):
            raise TypeError(f"upload must be true or false, not {self.upload!r}")
        if type(self.timeout) not in (int, float) or not 0 < self.timeout <= 86400:
            raise ValueError(f"timeout must be more than 0 seconds and at most 86400, not {self.timeout!r}")

    @hookimpl
    def setup(self, run: Run) -> None:
        found = find_spec("mlflow")
        if found is None or found.origin is None:  # the latter is just a folder of that name
            command = f"{shlex.quote(sys.executable)} -m pip install mlflow"
            raise EngineError(
                f"the plugin mlflow needs hookloop's extra [mlflow]; install it with: {command}"
            )
        self._tracked: TrackedRun | None = None
        self._id: str | None = None
        self._unsent: deque[Point] = deque(maxlen=_MOST_UNSENT)
        self._windows, self._next_try, self._is_failing = 0, 0.0, False
        if run.rank != 0:
            run.decline(self.report)

    @hookimpl
    def report(self, run: Run, event: Event) -> None:
        if event.kind == "end" and event.mode == "train":
            self._send(run)
            if tracked := self._tracked:
                self._request(lambda: tracked.finish(event.outcome))
            self._tracked, self._next_try = None, 0.0
        elif metrics := self._chosen(run, event):
            self._unsent.append((run.global_train_step, time.time(), dict(metrics)))
            if time.monotonic() >= self._next_try:
                self._send(run)

    @hookimpl
    def post_save(self, run: Run, path: Path) -> None:
        if self._is_failing and time.monotonic() < self._next_try:
            return
        self._send(run)  # the steps before a checkpoint will not come again if the process dies
        if not self._unsent and (tracked := self._tracked):
            self._request(lambda: tracked.note_checkpoint(path, upload=self.upload))

    def _chosen(self, run: Run, event: Event) -> Mapping[str, float]:
        """The event's metrics that are to be sent."""
        if event.kind == "step" and event.mode == "train":
            self._windows += 1
            return event.metrics if (self._windows - 1) % self.every == 0 else {}
        if event.kind == "epoch":  # its evaluation has been sent already
            return {
                key: value for key, value in event.metrics.items() if key.split("/")[0] in ("epoch", "train")
            }
        if event.kind == "eval":  # `Engine.evaluate` has plain keys, and no place on the curves
            prefixes = tuple(f"{name}/" for name in run.eval_sets)
            return {key: value for key, value in event.metrics.items() if key.startswith(prefixes)}
        return {}

    def _send(self, run: Run) -> None:
        """Send the points that are waiting. After a failure they go on waiting, for the next try."""
        if self._unsent and (tracked := self._tracked or self._start(run)):
            points = list(self._unsent)
            self._request(lambda: tracked.send(points))
            if not self._is_failing:
                self._unsent.clear()

    def _start(self, run: Run) -> TrackedRun | None:
        experiment = self.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "hookloop"
        name, settings = self.run_name or (run.run_dir.name if run.run_dir else None), run.settings

        def start() -> TrackedRun:
            from ._tracked_run import TrackedRun  # noqa: PLC0415 (mlflow is an optional dependency)

            return TrackedRun(self.tracking_uri, experiment, name, self._id, settings)

        tracked: TrackedRun | None = self._request(start)
        if tracked:
            if self._id not in (None, tracked.id):
                log.warning("mlflow does not have the run %s, so a new one begins", self._id)
            log.info("mlflow: run %s", tracked.id)
            self._tracked, self._id = tracked, tracked.id
        return tracked

    def _request(self, function: Callable[[], Any]) -> Any:
        """The function's result, or None after a failure.

        It runs in a thread, since MLflow's client retries for longer than other ranks would wait.
        """
        result: Future[Any] = Future()

        def call() -> None:
            try:
                result.set_result(function())
            except Exception as error:
                result.set_exception(error)

        began = time.monotonic()
        stream = random.getstate()  # MLflow draws names and pauses from it, and a recipe may draw from it too
        threading.Thread(target=call, daemon=True).start()
        try:
            value = result.result(self.timeout)
        except Exception as error:
            cause = (
                f"{type(error).__name__}: {error}" if result.done() else f"no answer in {self.timeout:g} s"
            )
            if not self._is_failing:
                cause = re.sub(r"(://[^\s/:@]*):\S+@", r"\1:<secret>@", cause)
                log.warning("mlflow failed; training goes on, and its metrics are kept for later: %s", cause)
            # However long a request takes to fail, trying costs at most about a tenth of the time.
            self._is_failing, self._next_try = True, began + max(_SECONDS, 10 * (time.monotonic() - began))
            return None
        finally:
            random.setstate(stream)
        self._is_failing, self._next_try = False, time.monotonic() + _SECONDS
        return value

    def state_dict(self) -> dict[str, Any]:
        unsent = {"unsent": list(self._unsent)} if self._is_failing else {}
        return {"id": self._id, "windows": self._windows, **unsent}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._id, self._windows = state["id"], state["windows"]
        self._unsent = deque(state.get("unsent", ()), _MOST_UNSENT)
