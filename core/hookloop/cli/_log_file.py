"""log.txt: the log of `engine run`, with times."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from ._console import LogFormatter, error_text, logger, rank

NAME = "log.txt"


class LogFile(logging.Handler):
    """Holds the lines back until `open`, since the directory may not exist yet, or be another process's."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(LogFormatter())
        self._path: Path | None = None
        self._waiting: list[str] = []

    def open(self, run_dir: Path) -> None:
        self._path = run_dir / NAME
        self._write()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            text = self.format(record)
        except Exception:  # a message that does not fit its arguments
            self.handleError(record)
            return
        time = logging.Formatter().formatTime(record, "%Y-%m-%d %H:%M:%S")
        self._waiting += [f"{time} {line}\n" for line in text.split("\n")]
        self._write()

    def _write(self) -> None:
        if self._path is None or not self._waiting:
            return
        lines, self._waiting = self._waiting, []
        # A full disk must not end the run here: the lines are on standard error too.
        with contextlib.suppress(OSError), self._path.open("ab") as file:
            file.write("".join(lines).encode(errors="backslashreplace"))


def with_log_file(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the keyword `log_file`, which hears its log and the error that ends it."""

    @functools.wraps(command)
    def logged(**values: Any) -> None:
        log_file = LogFile()
        if rank() == 0:
            logger.addHandler(log_file)
        try:
            command(log_file=log_file, **values)
        except Exception as error:
            if not isinstance(error, click.exceptions.Exit):  # on any rank, or the cause would be missing
                log_file.emit(logging.makeLogRecord({"msg": error_text(error), "levelno": logging.INFO}))
            raise
        finally:
            logger.removeHandler(log_file)

    return logged
