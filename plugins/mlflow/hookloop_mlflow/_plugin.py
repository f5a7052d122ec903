"""The plugin: which events become metrics of an MLflow run, and when they are sent."""

from __future__ import annotations

import logging
import os
import random
import shlex
import sys
import threading
import time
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


@dataclass(kw_only=True, eq=False)
class MLflow:
    """Sends a run's settings and metrics to MLflow."""

    name: ClassVar[str] = "mlflow"

    # Without a repr it is none of `run.settings`, where a password in it would be sent and shown.
    tracking_uri: str | None = field(default=None, repr=False, metadata={"help": "By default, MLflow's own."})
    experiment: str | None = field(
        default=None, metadata={"help": "By default MLFLOW_EXPERIMENT_NAME, or else hookloop."}
    )
    run_name: str | None = field(default=None, metadata={"help": "By default, the run directory's name."})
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
        self._points: list[Point] = []
        self._windows, self._sent, self._failed = 0, 0.0, False
        if run.rank != 0:
            run.decline(self.report)

    @hookimpl
    def report(self, run: Run, event: Event) -> None:
        if event.kind == "end" and event.mode == "train":
            self._flush()
            if tracked := self._tracked:
                self._request(lambda: tracked.finish(event.outcome))
            self._tracked, self._failed = None, False
        elif (metrics := self._chosen(run, event)) and not self._failed:
            self._tracked = self._tracked or self._start(run)
            self._points.append((run.global_train_step, time.time(), dict(metrics)))
            if time.monotonic() > self._sent + _SECONDS:
                self._flush()

    @hookimpl
    def post_save(self, path: Path) -> None:
        self._flush()  # the steps before a checkpoint will not come again if the process dies
        if tracked := self._tracked:
            self._request(lambda: tracked.note_checkpoint(path, upload=self.upload))

    def _chosen(self, run: Run, event: Event) -> Mapping[str, float]:
        if event.kind == "step" and event.mode == "train":
            self._windows += 1
            return event.metrics if (self._windows - 1) % self.every == 0 and not self._failed else {}
        if event.kind == "epoch":  # its evaluation has been sent already
            return {
                key: value for key, value in event.metrics.items() if key.split("/")[0] in ("epoch", "train")
            }
        if event.kind == "eval":  # `Engine.evaluate` has plain keys, and no place on the curves
            sets = run.recipe.eval_data
            prefixes = tuple(f"{name}/" for name in (sets if isinstance(sets, Mapping) else ["dev"]))
            return {key: value for key, value in event.metrics.items() if key.startswith(prefixes)}
        return {}

    def _start(self, run: Run) -> TrackedRun | None:
        experiment = self.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "hookloop"
        name, settings = self.run_name or (run.run_dir.name if run.run_dir else None), run.settings

        def start() -> TrackedRun:
            from ._tracked_run import TrackedRun

            return TrackedRun(self.tracking_uri, experiment, name, self._id, settings)

        tracked: TrackedRun | None = self._request(start)
        if tracked:
            if self._id not in (None, tracked.id):
                log.warning("mlflow does not have the run %s, so a new one begins", self._id)
            log.info("mlflow: run %s", tracked.id)
            self._id, self._sent = tracked.id, time.monotonic()
        return tracked

    def _flush(self) -> None:
        points, self._points = self._points, []
        if points and (tracked := self._tracked):
            self._request(lambda: tracked.send(points))
        self._sent = time.monotonic()

    def _request(self, function: Callable[[], Any]) -> Any:
        """None after a failure. The client retries for longer than other ranks would wait, hence a thread."""
        if self._failed:
            return None
        result: Future[Any] = Future()

        def call() -> None:
            try:
                result.set_result(function())
            except Exception as error:
                result.set_exception(error)

        stream = random.getstate()  # MLflow draws names and pauses from it, and a recipe may draw from it too
        threading.Thread(target=call, daemon=True).start()
        try:
            return result.result(self.timeout)
        except Exception as error:
            cause = (
                f"{type(error).__name__}: {error}" if result.done() else f"no answer in {self.timeout:g} s"
            )
            log.warning("mlflow failed, and training goes on without it: %s", cause)
            self._failed = True
            return None
        finally:
            random.setstate(stream)

    def state_dict(self) -> dict[str, Any]:
        return {"id": self._id, "windows": self._windows}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._id, self._windows = state["id"], state["windows"]
