"""One writer to a run directory."""

import errno
import logging
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .._base.errors import EngineError

log = logging.getLogger("hookloop")

# A POSIX lock dies with its process and does not pass to forked loader workers, which may outlive it.
# But it does not tell one process's threads apart, so those are told apart here.
_held: set[Path] = set()
_changing = threading.Lock()


@contextmanager
def locked(run_dir: Path) -> Iterator[None]:
    path = run_dir.resolve() / ".lock"
    with _changing:
        if path in _held:
            raise EngineError(f"the run directory {run_dir} is in use by another engine of this process")
        _held.add(path)
    try:
        with path.open("a+") as file:
            import fcntl  # an engine without a run directory also works where there is none

            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    owner = path.read_text().strip() or "another process"
                    raise EngineError(f"the run directory {run_dir} is in use by {owner}") from None
                log.warning("%s cannot be locked (%s): start only one run in it", run_dir, error.strerror)
            file.truncate(0)
            print(f"process {os.getpid()} on {socket.gethostname()}", file=file, flush=True)
            yield
    finally:
        _held.discard(path)
