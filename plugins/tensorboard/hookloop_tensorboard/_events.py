"""TensorBoard's event files, continued so that each step is shown once.

Not torch's `SummaryWriter`: its files from the same second, or from another host, can sort before
the ones that they continue, and readers then show the stale steps.
"""

# mypy: disable-error-code="import-untyped"

import logging
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from hookloop import EngineError

log = logging.getLogger("hookloop.tensorboard")

_PREFIX = "events.out.tfevents."
_FLUSH_SECONDS = 5


class EventFile:
    """A new file for each stretch of training. Nothing is made until there is something to write."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._writer: Any = None
        self._opened = False
        self._flush_at = 0.0
        self._written: set[tuple[int, str]] = set()

    def open(self, first_new: int) -> None:
        """Begin a file, if none is open. Readers drop what earlier ones hold from this step on."""
        if self._opened:
            return
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            stamps = [path.name.removeprefix(_PREFIX).partition(".")[0] for path in self._files()]
            stamp = max([int(time.time()), *[int(each) + 1 for each in stamps if each.isdecimal()]])
            self._writer = RecordWriter((self._folder / f"{_PREFIX}{stamp:010}.hookloop").open("xb"))
        except OSError as error:
            raise EngineError(f"tensorboard cannot write to {self._folder}: {error.strerror}") from None
        self._opened = True
        self._record(file_version="brain.Event:2")
        self._record(step=first_new, session_log=SessionLog(status=SessionLog.START))

    def write(self, step: int, scalars: Mapping[str, float]) -> None:
        values = [Summary.Value(tag=tag, simple_value=x) for tag, x in scalars.items() if math.isfinite(x)]
        self._record(step=step, summary=Summary(value=values))

    def write_once(self, step: int, scalars: Mapping[str, float]) -> None:
        """Write an evaluation or an epoch, unless a start that was killed has written it already."""
        if not scalars:
            return
        if not self._opened:
            self.open(first_new=step + 1)
            self._written = self._read_back()
        self.write(step, {tag: x for tag, x in scalars.items() if (step, tag) not in self._written})
        self._written = {pair for pair in self._written if pair[0] == step} | {(step, tag) for tag in scalars}
        self.flush()

    def flush(self) -> None:
        if self._writer:
            with self._forgiving():
                self._writer.flush()

    def close(self) -> None:
        if self._writer:
            with self._forgiving():
                self._writer.close()
        self._writer, self._opened, self._written = None, False, set()

    def _record(self, **fields: Any) -> None:
        if self._writer:
            with self._forgiving():
                self._writer.write(Event(wall_time=time.time(), **fields).SerializeToString())
        if (now := time.monotonic()) >= self._flush_at:
            self._flush_at = now + _FLUSH_SECONDS
            self.flush()

    def _read_back(self) -> set[tuple[int, str]]:
        """The latest step of each tag in the folder's files."""
        self.flush()
        reader = EventAccumulator(str(self._folder), size_guidance={"scalars": 0}).Reload()
        return {(kept[-1].step, tag) for tag in reader.Tags()["scalars"] if (kept := reader.Scalars(tag))}

    def _files(self) -> list[Path]:
        return list(self._folder.glob(f"{_PREFIX}*"))

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        """A failed write ends the curves with a warning, and not the training."""
        try:
            yield
        except OSError as error:
            log.warning("tensorboard cannot write to %s (%s); training goes on", self._folder, error.strerror)
            with suppress(OSError):
                self._writer.close()
            self._writer = None
