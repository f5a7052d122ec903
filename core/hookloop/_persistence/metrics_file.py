"""metrics.jsonl, which a resume cuts back to what its checkpoint had seen."""

from __future__ import annotations

import itertools
import json
import logging
import os
import time
from pathlib import Path
from typing import Any

from .._api.hooks import hookimpl
from .._api.metrics import Metrics
from .._api.run import Event, Run
from .._base.errors import EngineError
from .._base.jsonable import jsonable

log = logging.getLogger("hookloop")

_SECONDS, _LINES = 2.0, 256  # how far the file may lag; a write for each step would slow small ones
_FIELDS = {"kind", "step", "epoch", "skipped"}  # a metric with such a name is written as train/NAME
_encode = json.JSONEncoder(allow_nan=False, ensure_ascii=False).encode


class MetricsFile:
    """A built-in plugin that writes a line for each training window, evaluation and epoch."""

    name = "(metrics.jsonl)"

    def __init__(self, path: Path) -> None:
        self._path = path
        self._pending: list[tuple[Event, int, int]] = []
        self._written = time.monotonic()
        self._open = False
        self.before_epoch = 0
        """The file's size before its latest epoch line."""

    def open(self, size: int) -> None:
        """Start writing, after the whole lines within the first `size` bytes."""
        with self._path.open("ab+") as file:
            if file.tell() < size:
                log.warning(
                    "%s has %d bytes, and had %d at the checkpoint: the lines between are lost",
                    self._path,
                    file.tell(),
                    size,
                )
                size = file.tell()
            while size:
                start = file.seek(max(size - 4096, 0))
                size = start + (end := file.read(size - start).rfind(b"\n") + 1)
                if end:
                    break
            file.truncate(size)
        self._pending.clear()
        self._open = True

    @hookimpl
    def report(self, run: Run, event: Event) -> None:
        if not self._open or (event.mode != "train" and event.kind != "eval"):
            return
        if event.kind == "eval" and not any(
            key.startswith(f"{name}/") for key in event.metrics for name in run.eval_sets
        ):
            return  # an app has called `Engine.evaluate` between two steps
        if event.kind == "end":
            self._open = False
            self.flush()
            return
        if event.kind == "epoch":
            self.before_epoch = self.flush()
        self._pending.append((event, run.global_train_step, run.epoch))
        if len(self._pending) >= _LINES or time.monotonic() - self._written > _SECONDS:
            self.flush()

    def flush(self, *, durable: bool = False) -> int:
        """Write what is pending. Returns the file's size."""
        Metrics.fetch([event.metrics for event, _, _ in self._pending if isinstance(event.metrics, Metrics)])
        text = "".join([_line(*entry) for entry in self._pending])
        self._pending.clear()
        self._written = time.monotonic()
        try:
            with self._path.open("ab") as file:
                file.write(text.encode(errors="backslashreplace"))
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
                return file.tell()
        except OSError as error:
            raise EngineError(
                f"could not write {self._path}: {error.strerror}. The checkpoints are whole"
            ) from error


def _line(event: Event, step: int, epoch: int) -> str:
    head: dict[str, Any] = {"kind": event.kind}
    if event.kind != "epoch":
        head["step"], head["epoch"] = step, epoch
    if event.skipped:
        head["skipped"] = event.skipped
    values = event.metrics.as_dict() if isinstance(event.metrics, Metrics) else event.metrics
    if event.kind == "step" and not _FIELDS.isdisjoint(values):
        values = {f"train/{key}" if key in _FIELDS else key: value for key, value in values.items()}
    entry = {**head, **values}
    try:
        return _encode(entry) + "\n"
    except ValueError:  # JSON has neither NaN nor infinity
        return _encode(jsonable(entry)) + "\n"


def set_aside(path: Path) -> Path | None:
    """Rename the metrics of a run that starts over to a name that is free, and return that."""
    if not path.exists() or not path.stat().st_size:
        return None
    names = (f"{path.name}.old" + f".{number}" * (number > 1) for number in itertools.count(1))
    return path.replace(next(free for name in names if not (free := path.with_name(name)).exists()))
