"""One job at a time in a run directory, also where the file system's locks fail."""

import errno
import fcntl
import os
import socket
import threading
import time

import pytest

from hookloop import EngineError
from hookloop._persistence import lock
from hookloop._persistence.lock import is_locked, locked, require_held

ELSEWHERE = "process 7 on another-node\n"


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    for name, seconds in ("BEAT", 0.02), ("SILENCE", 0.5), ("PATIENCE", 0.8):
        monkeypatch.setattr(lock, f"_{name}_SECONDS", seconds)


@pytest.fixture
def no_locks(monkeypatch):
    def flock(file, kind):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)


def test_without_locks_a_live_process_of_this_machine_keeps_the_directory(tmp_path, no_locks):
    (tmp_path / ".lock").write_text(f"process {os.getppid()} on {socket.gethostname()}\n")
    assert is_locked(tmp_path)
    with pytest.raises(EngineError, match=f"in use by process {os.getppid()}"), locked(tmp_path):
        pass
    (tmp_path / ".lock").write_text(f"process 99999999 on {socket.gethostname()}\n")
    with locked(tmp_path):
        assert str(os.getpid()) in (tmp_path / ".lock").read_text()
    assert not is_locked(tmp_path)


@pytest.mark.parametrize("has_locks", [False, True], ids=["no locks", "locks within one machine"])
def test_another_machine_keeps_the_directory_until_it_falls_silent(tmp_path, request, has_locks):
    if not has_locks:
        request.getfixturevalue("no_locks")
    (tmp_path / ".lock").write_text(ELSEWHERE)
    with lock._beating(tmp_path / ".lock"):
        assert is_locked(tmp_path)
        with pytest.raises(EngineError, match="in use by process 7 on another-node"), locked(tmp_path):
            pass
    assert (tmp_path / ".lock").read_text() == ELSEWHERE
    last_beat = (tmp_path / ".lock").stat().st_mtime
    with locked(tmp_path):
        assert time.time() - last_beat >= 0.5


def test_the_lock_of_a_dead_machine_is_waited_for_but_not_for_ever(tmp_path):
    (tmp_path / ".lock").write_text(ELSEWHERE)
    with (tmp_path / ".lock").open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        with pytest.raises(EngineError, match="in use"), locked(tmp_path):
            pass
        threading.Timer(0.4, fcntl.flock, [held, fcntl.LOCK_UN]).start()
        with locked(tmp_path):
            require_held(tmp_path)


def test_a_job_that_was_taken_for_dead_notices_and_leaves_the_new_holders_name(tmp_path):
    with locked(tmp_path):
        (tmp_path / ".lock").write_text(ELSEWHERE)
        with pytest.raises(EngineError, match="taken over by process 7"):
            require_held(tmp_path)
    assert (tmp_path / ".lock").read_text() == ELSEWHERE
