"""The plugin: which events become rows of a W&B run."""

from __future__ import annotations

import logging
import shlex
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from hookloop import EngineError, Event, Run, hookimpl

if TYPE_CHECKING:
    import wandb

log = logging.getLogger("hookloop.wandb")

_AXIS = "global_train_step"
_FINISH_SECONDS = 300  # by default W&B waits for a lost network for ever


@dataclass(kw_only=True, eq=False)
class Wandb:
    """Sends a run's settings and metrics to Weights & Biases."""

    name: ClassVar[str] = "wandb"
    tracker: ClassVar[bool] = True

    project: str | None = field(default=None, metadata={"help": "By default, W&B's own choice."})
    run_name: str | None = field(
        default=None, metadata={"help": "By default, the run directory's name.", "per_run": True}
    )
    mode: Literal["online", "offline", "disabled"] | None = field(
        default=None, metadata={"help": "By default, W&B's own setting."}
    )
    every: int = field(default=1, metadata={"help": "Send one window in so many. Evaluations are all sent."})
    upload: bool = field(default=False, metadata={"help": "Send each checkpoint as an artifact."})

    def __post_init__(self) -> None:
        for option in ("project", "run_name"):
            if not isinstance(getattr(self, option), str | None):
                raise TypeError(f"{option} must be text, not {getattr(self, option)!r}")
        if self.mode not in ("online", "offline", "disabled", None):
            raise ValueError(f"mode must be online, offline or disabled, not {self.mode!r}")
        if type(self.every) is not int or self.every < 1:
            raise ValueError(f"every must be a whole number from 1, not {self.every!r}")
        if not isinstance(self.upload, bool):
            raise TypeError(f"upload must be true or false, not {self.upload!r}")

    @hookimpl
    def setup(self, run: Run) -> None:
        found = find_spec("wandb")
        if found is None or found.origin is None:  # the latter is just W&B's folder of runs
            command = f"{shlex.quote(sys.executable)} -m pip install wandb"
            raise EngineError(f"the plugin wandb needs hookloop's extra [wandb]; install it with: {command}")
        self._tracked: wandb.Run | None = None
        self._id: str | None = None
        self._rows = self._windows = 0
        self._failed = False
        if run.rank != 0:
            run.decline(self.report)

    @hookimpl
    def report(self, run: Run, event: Event) -> None:
        if event.kind == "end" and event.mode == "train":
            self._finish(event.outcome)
        elif (metrics := self._chosen(run, event)) and (self._tracked or not self._failed):
            with self._forgiving():
                tracked = self._tracked or self._start(run)
                tracked.log({**metrics, _AXIS: run.global_train_step}, step=self._rows, commit=True)
                self._rows += 1

    @hookimpl
    def post_save(self, path: Path) -> None:
        if self._tracked:
            with self._forgiving():
                self._tracked.summary["checkpoint"] = str(path)
                if self.upload:
                    self._tracked.log_artifact(path, name=f"checkpoint-{self._id}", type="model")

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

    def _start(self, run: Run) -> wandb.Run:
        import wandb  # noqa: PLC0415 (an optional dependency)

        settings = run.settings
        # W&B's metadata has the command line, which a secret may be on, as it may be in the code.
        private: dict[str, Any] = (
            {"x_disable_meta": True, "save_code": False} if "<secret>" in str(settings) else {}
        )
        self._tracked = tracked = wandb.init(
            project=self.project,
            name=self.run_name or (run.run_dir.name if run.run_dir else None),
            id=self._id,
            resume="allow",
            dir=run.run_dir,
            mode=self.mode,
            reinit="create_new",  # a program's own `wandb.run` is left alone
            settings=wandb.Settings(console="off", silent=True, finish_timeout=_FINISH_SECONDS, **private),
        )
        # After a crash the server has more rows than the checkpoint knows of, and would drop ours.
        self._id, self._rows = tracked.id, max(self._rows, tracked.step)
        tracked.config.update(settings, allow_val_change=True)  # type: ignore[no-untyped-call]
        tracked.define_metric("*", step_metric=_AXIS)
        if run.recipe.monitor:
            tracked.define_metric(run.recipe.monitor, step_metric=_AXIS, summary=run.recipe.monitor_mode)
        if not tracked.disabled:
            log.info("wandb: %s", Path(tracked.dir).parent if tracked.offline else tracked.url)
        return tracked

    def _finish(self, outcome: str | None) -> None:
        if tracked := self._tracked:
            with suppress(Exception):  # `finish` will fail too, and say so
                tracked.summary["outcome"] = outcome
            with self._forgiving():
                tracked.finish(exit_code=int(outcome == "failed"))
        self._tracked, self._failed = None, False

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        """Turn the first failure of a start into a warning, and pass over the later ones."""
        try:
            yield
        except Exception as error:
            if not self._failed:
                log.warning(
                    "wandb failed, and training goes on without it: %s: %s", type(error).__name__, error
                )
            self._failed = True

    def state_dict(self) -> dict[str, Any]:
        return {"id": self._id, "rows": self._rows, "windows": self._windows}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._id, self._rows, self._windows = state["id"], state["rows"], state["windows"]
