"""What the command shows: the log, and errors."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import sys
import traceback
from collections.abc import Iterator

import click

from ._core import EngineError, Redactor

logger = logging.getLogger("hookloop")

secrets = Redactor()
"""It is shown every setting, and all that the command logs or records passes through it."""

# What a terminal obeys, what ends a line, and what reverses the text after it.
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


class BadSetting(EngineError):
    """Wrong usage: a flag or a config asks for something that makes no sense."""


def rank() -> int:
    return int(os.environ.get("RANK", "0")) if world_size() > 1 else 0


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def printable(text: str, keep: str = "") -> str:
    """Control characters, other than those in `keep`, as Python spells them."""
    return _CONTROL.sub(lambda match: match[0] if match[0] in keep else ascii(match[0])[1:-1], text)


class LogFormatter(logging.Formatter):
    """Keeps a message on one line, whatever its arguments hold, unless its template has several lines."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        label = f"[rank {rank()}] " if rank() else ""
        if record.levelno >= logging.WARNING:
            label += f"{record.levelname.lower()}: "
        return label + printable(secrets.text(record.message), keep="\n\t" if "\n" in str(record.msg) else "")


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # sys.stderr is looked up each time, since a live bar replaces it. A closed pipe must not end a run.
        with contextlib.suppress(OSError):
            sys.stderr.write(f"{self.format(record)}\n")
            sys.stderr.flush()


@contextlib.contextmanager
def logging_to_stderr() -> Iterator[None]:
    handler, level, propagate = _Handler(), logger.level, logger.propagate
    handler.setFormatter(LogFormatter())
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
    """Show every rank's warnings from now on. During start-up they would all say the same."""
    logger.setLevel(min(logger.level, logging.WARNING))


def error_text(error: Exception) -> str:
    """A refusal's message, or for any other error the traceback from where the user's code begins."""
    if (message := str(error) if isinstance(error, EngineError) else _file_problem(error)) is not None:
        # Further lines are indented, so that a name with a line break cannot pass for a message.
        parts = f"Error: {message}", *getattr(error, "__notes__", ())
        text = "\n".join(re.sub(r"\n(?! )", "\n  ", part) for part in map(secrets.text, parts))
        text = re.sub(r"\S{1000,}", lambda word: f"{word[0][:70]}...{word[0][-20:]}", text)
    else:
        theirs = error.__traceback__
        while theirs and _is_ours(theirs.tb_frame.f_globals.get("__name__", "")):
            theirs = theirs.tb_next
        text = "".join(traceback.format_exception(type(error), error, theirs or error.__traceback__))
    return printable(secrets.source(text), keep="\n\t").rstrip("\n")


def show(error: Exception) -> None:
    label = f"[rank {rank()}] " if world_size() > 1 else ""
    click.echo("\n".join(label + line for line in error_text(error).splitlines()), err=True)
    if "TORCHELASTIC_ERROR_FILE" in os.environ:  # so that torchrun's summary names the first failure
        from torch.distributed.elastic.multiprocessing.errors import get_error_handler  # noqa: PLC0415 (slow)

        text = "".join(traceback.format_exception(error))
        if secrets.source(text) == text:
            with contextlib.suppress(OSError):
                get_error_handler().record_exception(error)


def _file_problem(error: Exception) -> str | None:
    """The message for an `OSError` about a file, if none of the user's code was involved."""
    if not isinstance(error, OSError) or error.filename is None:
        return None
    modules = {frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)}
    libraries = {"torch", *sys.stdlib_module_names}
    if all(_is_ours(each) or each.partition(".")[0] in libraries for each in modules):
        return f"cannot use {error.filename}: {error.strerror}"
    return None


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] in ("hookloop", "click", "pluggy", "importlib", "contextlib")
