"""The lock that lets one process at a time train in a run directory.

It is an `flock` on `.lock`. Some cluster file systems have no locks, or keep them within one machine, so
the holder also writes its name into the file and touches it every few seconds, as a heartbeat.
"""

from __future__ import annotations

import logging
import os
import re
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from .._base.errors import EngineError

if sys.platform != "win32":  # an engine without a run directory works on Windows too
    import fcntl

log = logging.getLogger("hookloop")

_BEAT_SECONDS = 3.0
_SILENCE_SECONDS = 60.0  # after so long without a heartbeat, the holder counts as dead
_PATIENCE_SECONDS = 180.0  # NFS frees a dead machine's lock after its lease, which is 90 s by default

# An `flock` belongs to the open file, so it passes to forked loader workers. Those may outlive their
# parent, so they close it.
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
    """Hold the directory. A live holder is a refusal, and one that may be dead is waited for."""
    path = run_dir.resolve() / ".lock"
    with _changing:
        if path in _held:
            raise EngineError(f"the run directory {run_dir} is in use by another engine of this process")
        _held[path] = None
    try:
        with path.open("a") as file:
            _held[path] = file
            has_flock = _wait_for_turn(file, path)
            file.truncate(0)
            print(_own_name(), file=file, flush=True)
            if not has_flock:
                time.sleep(0.2)  # of two jobs that start together, the one that has written last wins
                require_held(run_dir)
            with _beating(path):
                yield
    finally:
        _held.pop(path, None)


def require_held(run_dir: Path) -> None:
    """Refuse to write on if another job has taken this one for dead, as it may after a suspension."""
    holder, _ = _holder(run_dir / ".lock")
    if holder and holder.splitlines()[-1] != _own_name():
        raise EngineError(f"the run directory {run_dir} has been taken over by {holder.splitlines()[-1]}")


def is_locked(run_dir: Path) -> bool:
    """Whether a live process is training there."""
    path = run_dir / ".lock"
    try:
        with path.open() as file:
            got = _flock(file, fcntl.LOCK_SH)
    except OSError:
        return False
    holder, beat = _holder(path)
    return got is False or _may_be_alive(holder, beat, has_flock=bool(got))


def _wait_for_turn(file: IO[str], path: Path) -> bool:
    """Return once nobody else holds the directory. The result is whether the file system has locks."""
    began, first_beat, announced = time.monotonic(), _holder(path)[1], False
    while True:
        got, (holder, beat) = _flock(file, fcntl.LOCK_EX), _holder(path)
        if got is not False and not _may_be_alive(holder, beat, has_flock=bool(got)):
            return bool(got)
        waited = time.monotonic() - began
        alive = bool(holder) and (beat != first_beat or _is_running_here(holder))
        if (alive and waited > 0.2) or waited > _PATIENCE_SECONDS:  # `is_locked` holds the lock for a moment
            raise EngineError(
                f"the run directory {path.parent} is in use by {holder or 'another process'}. "
                f"If no job is training there, remove {path}"
            )
        if waited > 1 and not announced:
            log.info("waiting to see whether %s still trains in %s", holder or "another process", path.parent)
            announced = True
        time.sleep(0.02 if waited < 1 else 0.5)


def _flock(file: IO[str], kind: int) -> bool | None:
    """Try to lock. None where the file system has no locks."""
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError:
        return None
    return True


def _own_name() -> str:
    return f"process {os.getpid()} on {socket.gethostname()}"


def _holder(path: Path) -> tuple[str, float]:
    """The name in the file, which is empty after a clean end, and the time of the last heartbeat."""
    with suppress(OSError), path.open(errors="replace") as file:  # opening makes NFS refresh the time
        return file.read().strip(), os.fstat(file.fileno()).st_mtime
    return "", 0.0


def _may_be_alive(holder: str, beat: float, *, has_flock: bool) -> bool:
    """Whether a holder may be training although no `flock` says so."""
    if holder.endswith(f" on {socket.gethostname()}"):
        return not has_flock and _is_running_here(holder)
    return bool(holder) and time.time() - beat < _SILENCE_SECONDS


def _is_running_here(holder: str) -> bool:
    found = re.fullmatch(rf"process (\d{{1,9}}) on {re.escape(socket.gethostname())}", holder)
    if not found or int(found[1]) == os.getpid():  # a restarted container gives out the same numbers
        return False
    try:
        os.kill(int(found[1]), 0)  # signal 0 only asks whether the process exists
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


@contextmanager
def _beating(path: Path) -> Iterator[None]:
    """Touch the file while the block runs, and then remove this process's name from it."""
    ended = threading.Event()

    def beat() -> None:
        while not ended.wait(_BEAT_SECONDS):
            with suppress(OSError):
                os.utime(path)

    thread = threading.Thread(target=beat, name="hookloop-lock", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        if _holder(path)[0].endswith(_own_name()):
            with suppress(OSError):
                os.truncate(path, 0)
