"""A run directory: resuming from it, saving into it, and clearing out old checkpoints."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from .._base.atomic import remove_leftovers
from .._base.errors import EngineError, suggest
from .._loop.epochs import Loop
from . import archive, checkpoints
from .checkpoints import Checkpoints
from .lock import locked
from .metrics_file import Journal
from .state import State, require_safe

log = logging.getLogger("hookloop")


class Directory:
    """Every rank calls these methods, and only the first touches the files."""

    def __init__(self, path: Path, policy: Checkpoints, loop: Loop, state: State, journal: Journal) -> None:
        self._path, self._policy, self._journal = path, policy, journal
        self._loop, self._ranks, self._state = loop, loop.ranks, state
        self._book: dict[str, Any] = {"metrics_bytes": 0, "scores": {}, "epoch_ends": {}}
        self._saved: object = None
        self._saved_at = time.monotonic()
        self._warned = False
        self._begun = self._ended_well = False

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Lock the directory, and resume from it."""
        with ExitStack() as stack:
            # What the engine itself has just saved is not loaded, which would undo the caller's edits.
            own, self._ended_well = self._mark() if self._ended_well else None, False
            checkpoint = self._ranks.on_first(lambda: self._claim(stack))
            if checkpoint is not None and _mark_of(checkpoint["position"]) != own:
                self._state.load(checkpoint)
                self._book = checkpoint.get("directory", self._book)
                self._saved = self._mark()
            if checkpoint is not None:
                self._announce()
            del checkpoint  # or a second copy of the weights would live as long as the run
            yield
            self._ended_well = True

    def _announce(self) -> None:
        run = self._loop.run
        if self._loop.finished:
            log.warning("the run in %s is already finished; raise epochs or max_updates to go on", self._path)
        else:
            log.info("resuming %s after step %d, in epoch %d", self._path, run.global_train_step, run.epoch)

    def _claim(self, stack: ExitStack) -> dict[str, Any] | None:
        try:
            (self._path / "checkpoints").mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(self._path))
            remove_leftovers(self._path / "checkpoints")
            if (found := checkpoints.newest(self._path)) is None:
                if self._begun:  # this engine has failed before its first save, and goes on from memory
                    self._book["metrics_bytes"] = self._journal.flush()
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
        self._ranks.on_first(lambda: self._journal.open(self._book["metrics_bytes"]))

    def is_due(self) -> bool:
        every, minutes = self._policy.every, self._policy.minutes
        if every and self._loop.position.windows % every == 0:
            return True
        return minutes is not None and time.monotonic() - self._saved_at >= minutes * 60

    def is_best(self, scores: dict[str, float]) -> bool:
        step = self._loop.run.global_train_step
        return step in self._best({**self._book["scores"], step: scores})

    def _best(self, scores: dict[int, dict[str, float]]) -> list[int]:
        return checkpoints.ranked(scores, self._policy.metric, self._policy.mode)[: self._policy.keep_best]

    def _mark(self) -> object:
        return _mark_of(vars(self._loop.position))

    def save(self, scores: dict[str, float] | None = None) -> None:
        if scores is None and self._saved == self._mark():
            return
        run, policy, book = self._loop.run, self._policy, self._book
        step = run.global_train_step
        if scores is not None:
            book["scores"][step] = dict(scores)
        if self._loop.position.epoch in ("cut", "done"):
            book["epoch_ends"][run.epoch] = step
            self._warn_of_missing_metric(scores or {})
        state = self._state.save(everyone=True)
        self._ranks.on_first(lambda: self._write(state, step))
        keep = {step, *self._best(book["scores"]), *(book["epoch_ends"].get(e) for e in policy.keep_epochs)}
        book["scores"] = {step: each for step, each in book["scores"].items() if step in keep}
        if run.rank == 0:
            for old, path in list(checkpoints.listed(self._path).items())[: -policy.keep_last]:
                if old not in keep:
                    path.unlink(missing_ok=True)
        self._saved, self._saved_at = self._mark(), time.monotonic()

    def _write(self, state: dict[str, Any], step: int) -> None:
        require_safe(state)
        size = self._journal.flush(durable=True)
        # An epoch that max_updates has cut is reported again if the run is taken further.
        size = self._journal.before_epoch if self._loop.position.epoch == "cut" else size
        self._book |= {"metrics_bytes": size, "metric": self._policy.metric, "mode": self._policy.mode}
        archive.write(state | {"directory": self._book}, checkpoints.path_of(self._path, step))

    def _warn_of_missing_metric(self, record: dict[str, float]) -> None:
        metric = self._policy.metric
        expected = self._loop.run.recipe.eval_data is not None or metric != Checkpoints.metric
        if self._policy.keep_best and record and expected and metric not in record and not self._warned:
            self._warned = True
            log.warning(
                "no best checkpoint is kept: checkpoints.metric is %r%s", metric, suggest(metric, record)
            )


def _mark_of(position: dict[str, Any]) -> object:
    return position["windows"], position["epoch"], position["evaluated_at"]
