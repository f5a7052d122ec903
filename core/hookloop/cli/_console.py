"""What the command shows: the log, and errors."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import traceback
from collections.abc import Iterator

import click

from .._base.errors import EngineError

logger = logging.getLogger("hookloop")


class BadSetting(EngineError):
    """Wrong usage: a flag or a config asks for something that makes no sense."""


def rank() -> int:
    return int(os.environ.get("RANK", "0")) if world_size() > 1 else 0


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = f"[rank {rank()}] " if rank() else ""
        if record.levelno >= logging.WARNING:
            label += f"{record.levelname.lower()}: "
        # sys.stderr is looked up each time, since a live bar replaces it. A closed pipe must not end a run.
        with contextlib.suppress(OSError):
            sys.stderr.write(f"{label}{self.format(record)}\n")
            sys.stderr.flush()


@contextlib.contextmanager
def logging_to_stderr() -> Iterator[None]:
    handler, level, propagate = _Handler(), logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.ERROR if rank() else logging.INFO)
    logger.propagate = False  # or a recipe's `logging.basicConfig` would double each line
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


@contextlib.contextmanager
def warnings_only() -> Iterator[None]:
    level = logger.level
    logger.setLevel(max(level, logging.WARNING))
    try:
        yield
    finally:
        logger.setLevel(level)


def hear_all_ranks() -> None:
    """While they start up, all ranks say the same. From then on a warning is about a rank's own batches."""
    logger.setLevel(min(logger.level, logging.WARNING))


def show(error: Exception) -> None:
    """One message for what the engine refuses. Else the traceback, from where the user's code begins."""
    if isinstance(error, EngineError):
        text = "\n".join([f"Error: {error}", *getattr(error, "__notes__", ())])
    else:
        theirs = error.__traceback__
        while theirs and _is_ours(theirs.tb_frame.f_globals.get("__name__", "")):
            theirs = theirs.tb_next
        text = "".join(traceback.format_exception(type(error), error, theirs or error.__traceback__))
    label = f"[rank {rank()}] " if world_size() > 1 else ""
    click.echo("\n".join(label + line for line in text.splitlines()), err=True)
    if "TORCHELASTIC_ERROR_FILE" in os.environ:  # so that torchrun's summary names the first failure
        from torch.distributed.elastic.multiprocessing.errors.error_handler import ErrorHandler

        with contextlib.suppress(OSError):
            ErrorHandler().record_exception(error)


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] in ("hookloop", "click", "pluggy", "importlib", "contextlib")
