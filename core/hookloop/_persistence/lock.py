"""One writer to a run directory."""

import logging
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from .._base.errors import EngineError

log = logging.getLogger("hookloop")

# A lock by `flock` belongs to the open file. Unlike one by `lockf`, it outlasts the closing of another
# descriptor, as when the process copies its run directory. It does pass to forked loader workers, which may
# outlive their parent, so they close it.
_held: dict[Path, IO[str] | None] = {}
_changing = threading.Lock()


def _close_inherited() -> None:
    for file in filter(None, _held.values()):
        file.close()
    _held.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)


@contextmanager
def locked(run_dir: Path) -> Iterator[None]:
    path = run_dir.resolve() / ".lock"
    with _changing:
        if path in _held:
            raise EngineError(f"the run directory {run_dir} is in use by another engine of this process")
        _held[path] = None
    try:
        with path.open("a+") as file:
            _held[path] = file
            try:
                _lock(file)
            except (BlockingIOError, PermissionError):
                owner = path.read_text().strip() or "another process"
                raise EngineError(f"the run directory {run_dir} is in use by {owner}") from None
            except OSError as error:
                log.warning("%s cannot be locked (%s): start only one run in it", run_dir, error.strerror)
            file.truncate(0)
            print(f"process {os.getpid()} on {socket.gethostname()}", file=file, flush=True)
            yield
    finally:
        _held.pop(path, None)


def _lock(file: IO[str]) -> None:
    import fcntl  # an engine without a run directory also works where there is none

    def take() -> None:
        os.lockf(file.fileno(), os.F_TEST, 0)  # the release that wrote format 1 locks in this way
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)

    for _ in range(10):  # `is_locked` holds it for a moment
        with suppress(BlockingIOError, PermissionError):
            return take()
        time.sleep(0.02)
    return take()


def is_locked(run_dir: Path) -> bool:
    """Whether a live process is training there."""
    import fcntl

    try:
        with (run_dir / ".lock").open() as file:
            os.lockf(file.fileno(), os.F_TEST, 0)
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError | PermissionError) and error.filename is None
    return False
