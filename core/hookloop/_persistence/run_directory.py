"""The checkpoint store that is a run directory: resuming from it, writing into it, and pruning it."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from .._api.checkpoints import Checkpoints
from .._base.atomic import remove_leftovers
from .._base.errors import EngineError, suggest
from .._base.ranks import Ranks
from .._loop.seams import CheckpointStore, Snapshot
from . import archive, checkpoints
from .lock import locked
from .metrics_file import MetricsFile
from .state import require_safe

log = logging.getLogger("hookloop")


class RunDirectory(CheckpointStore):
    """Every rank calls these methods, and only the first touches the files."""

    def __init__(self, path: Path, policy: Checkpoints, ranks: Ranks, *, evaluates: bool) -> None:
        self._path, self._policy, self._ranks, self._evaluates = path, policy, ranks, evaluates
        self.metrics_file = MetricsFile(path / "metrics.jsonl")
        self._index: dict[str, Any] = {"metrics_bytes": 0, "scores": {}, "epoch_ends": {}}
        """What is known of the other files. Each checkpoint has it under "directory"."""
        self._saved: object = None
        self._saved_at = time.monotonic()
        self._warned = False
        self._begun = self._ended_well = False

    @contextmanager
    def open(self, position: Snapshot, load: Callable[[dict[str, Any]], None]) -> Iterator[bool]:
        """Lock the directory, and `load` its newest checkpoint. Gives whether there is one."""
        with ExitStack() as stack:
            # What the engine itself has just saved is not loaded, which would undo the caller's edits.
            own, self._ended_well = _moment(position()) if self._ended_well else None, False
            checkpoint = self._ranks.on_first(lambda: self._claim(stack))
            if checkpoint is not None and _moment(checkpoint["position"]) != own:
                load(checkpoint)
                self._index = checkpoint.get("directory", self._index)
                self._saved = _moment(position())
            found = checkpoint is not None
            del checkpoint  # or a second copy of the weights would live as long as the run
            yield found
            self._ended_well = True

    def announce(self, step: int, epoch: int, done: bool) -> None:
        if done:
            log.warning("the run in %s is already finished; raise epochs or max_updates to go on", self._path)
        else:
            log.info("resuming %s after step %d, in epoch %d", self._path, step, epoch)

    def newest(self) -> dict[str, Any] | None:
        """Without the lock."""
        found = self._ranks.on_first(lambda: checkpoints.newest(self._path))
        return found and found[1]

    def _claim(self, stack: ExitStack) -> dict[str, Any] | None:
        try:
            (self._path / "checkpoints").mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(self._path))
            remove_leftovers(self._path / "checkpoints")
            if (found := checkpoints.newest(self._path)) is None:
                if self._begun:  # this engine has failed before its first save, and goes on from memory
                    self._index["metrics_bytes"] = self.metrics_file.flush()
                else:
                    self._set_metrics_aside()
                return None
            for step, path in checkpoints.listed(self._path).items():
                if step > found[0]:  # out of the way, or they would count as the last ones
                    path.replace(path.with_suffix(".damaged"))
        except OSError as error:
            raise EngineError(f"cannot use the run directory {self._path}: {error}") from error
        return found[1]

    def _set_metrics_aside(self) -> None:
        metrics = self._path / "metrics.jsonl"
        if metrics.exists() and metrics.stat().st_size:
            metrics.replace(kept := metrics.with_suffix(".jsonl.old"))
            log.warning(
                "%s has no checkpoint, so the run starts over; its metrics so far are in %s",
                self._path,
                kept.name,
            )

    def begin(self) -> None:
        """Training is about to go on."""
        self._saved_at, self._begun = time.monotonic(), True
        self._ranks.on_first(lambda: self.metrics_file.open(self._index["metrics_bytes"]))

    def is_due(self, windows: int) -> bool:
        every, minutes = self._policy.every, self._policy.minutes
        if every and windows % every == 0:
            return True
        return minutes is not None and time.monotonic() - self._saved_at >= minutes * 60

    def is_best(self, step: int, scores: dict[str, float]) -> bool:
        return step in self._best({**self._index["scores"], step: scores})

    def _best(self, scores: dict[int, dict[str, float]]) -> list[int]:
        return checkpoints.ranked(scores, self._policy.metric, self._policy.mode)[: self._policy.keep_best]

    def save(self, snapshot: Snapshot, scores: dict[str, float] | None = None) -> None:
        state = snapshot()
        if scores is None and self._saved == _moment(state["position"]):
            return
        step = state["counters"]["global_train_step"]
        if scores is not None:
            self._index["scores"][step] = dict(scores)
        if state["position"]["epoch"] in ("cut", "done"):
            self._index["epoch_ends"][state["counters"]["epoch"]] = step
            self._warn_of_missing_metric(scores or {})
        self._ranks.on_first(lambda: self._write(state, step))
        self._prune(step)
        self._saved, self._saved_at = _moment(state["position"]), time.monotonic()

    def _write(self, state: dict[str, Any], step: int) -> None:
        require_safe(state)
        size = self.metrics_file.flush(durable=True)
        # An epoch that max_updates has cut is reported again if the run is taken further.
        size = self.metrics_file.before_epoch if state["position"]["epoch"] == "cut" else size
        self._index |= {"metrics_bytes": size, "metric": self._policy.metric, "mode": self._policy.mode}
        archive.write(state | {"directory": self._index}, checkpoints.path_of(self._path, step))

    def _prune(self, newest: int) -> None:
        policy, index = self._policy, self._index
        keep = {newest, *self._best(index["scores"]), *map(index["epoch_ends"].get, policy.keep_epochs)}
        index["scores"] = {step: scores for step, scores in index["scores"].items() if step in keep}
        if self._ranks.rank == 0:
            for step, path in list(checkpoints.listed(self._path).items())[: -policy.keep_last]:
                if step not in keep:
                    path.unlink(missing_ok=True)

    def _warn_of_missing_metric(self, record: dict[str, float]) -> None:
        metric = self._policy.metric
        expected = self._evaluates or metric != Checkpoints.metric
        if self._policy.keep_best and record and expected and metric not in record and not self._warned:
            self._warned = True
            log.warning(
                "no best checkpoint is kept: checkpoints.metric is %r%s", metric, suggest(metric, record)
            )


def _moment(position: dict[str, Any]) -> object:
    """Equal for two states of a run only if nothing happened between them."""
    return position["windows"], position["epoch"], position["evaluated_at"]
