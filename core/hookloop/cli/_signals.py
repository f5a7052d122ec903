"""Turning signals and the time limit into a request to stop."""

from __future__ import annotations

import contextlib
import functools
import math
import multiprocessing
import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.process import BaseProcess
from typing import TYPE_CHECKING, Any

from ._console import logger

if TYPE_CHECKING:
    from .. import Run

SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name)]
_FIRST_STEP_SECONDS = 2


def left_in_slurm_job(since: float) -> float | None:
    """Seconds from the monotonic time `since` to the SLURM job's end.

    None outside a job, and if that end has passed, since the job has then been extended.
    """
    end = os.environ.get("SLURM_JOB_END_TIME", "")
    left = float(end) - time.time() if end.isdecimal() else 0
    return left + time.monotonic() - since if left > 0 else None


class Stop:
    """Listens for signals and the time limit, and asks the run to stop.

    While `patient` is false there is nothing to save, and a signal ends the process at once.
    """

    def __init__(self, deadline: float) -> None:
        self.signal: int | None = None
        self.timed_out = False
        self.patient = False
        self._deadline = deadline
        self._run: Run | None = None
        self._interrupts = self._first_step = 0
        self._attached = math.inf
        self._pid = os.getpid()
        self._torchrun = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None

    def attach(self, run: Run) -> None:
        self._first_step, self._attached = run.global_train_step, time.monotonic()
        self._run, self.patient = run, True
        if self.signal:
            run.request_stop()

    def reason(self) -> str | None:
        """What has stopped the run, as far as this rank knows."""
        if self.signal:
            return signal.Signals(self.signal).name
        return "the time limit" if self.timed_out else None

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        reader, writer = socket.socketpair()
        writer.setblocking(False)
        watcher = threading.Thread(target=self._watch, args=[reader], daemon=True)
        with reader, writer, contextlib.ExitStack() as undo:
            watcher.start()
            undo.callback(watcher.join)
            undo.callback(writer.send, b"\0")
            if undo.enter_context(_handling(self._handle)):
                undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno()))
                undo.enter_context(_shielding_children())
            yield

    def _handle(self, number: int, frame: object) -> None:
        self._interrupts += number == signal.SIGINT
        if os.getpid() != self._pid:  # a plain fork inherits this handler, and must stay killable
            os._exit(128 + number)
        self._quit_if_due(number, self._interrupts)
        self.signal = self.signal or number
        if self._run:
            self._run.request_stop()

    def _watch(self, reader: socket.socket) -> None:
        """Watch the clock and the signals in a thread, since Python runs no handler during a long call."""
        interrupts = 0
        while True:
            left = math.inf if self.timed_out else self._deadline - time.monotonic()
            if left <= 0 and self._run and self._has_had_its_chance(self._run):
                self.timed_out = True
                self._run.request_stop()
            elif self._torchrun not in (None, os.getppid()):
                # SIGUSR1 kills it without being passed on, and its workers would train on unseen.
                self._torchrun = None
                logger.warning("torchrun is gone")
                os.kill(self._pid, signal.SIGTERM)
            elif select.select([reader], [], [], min(max(left, 0.005), 0.5))[0]:
                if not (number := reader.recv(1)[0]):
                    return
                if number in SIGNALS:
                    interrupts += number == signal.SIGINT
                    self._quit_if_due(number, interrupts)
                    again = "; press Ctrl-C again to quit at once" if number == signal.SIGINT else ""
                    logger.info("%s: stopping after this window%s", signal.Signals(number).name, again)

    def _has_had_its_chance(self, run: Run) -> bool:
        """Whether the run has made a step or had two seconds for one. The time limit waits for that."""
        return (
            run.global_train_step > self._first_step
            or time.monotonic() > self._attached + _FIRST_STEP_SECONDS
        )

    def _quit_if_due(self, number: int, interrupts: int) -> None:
        if self.patient and interrupts < 2:
            return
        what = "quitting without saving" if self.patient else "stopped before training began"
        fresh = "\n" if os.isatty(2) else ""  # below a live bar
        with contextlib.suppress(OSError):
            os.write(2, f"{fresh}{signal.Signals(number).name}: {what}\n".encode())
        os._exit(128 + number)


@contextlib.contextmanager
def _handling(handler: Callable[[int, object], None]) -> Iterator[bool]:
    """Install the handler, and yield whether that was possible: only the main thread may."""
    ours = threading.current_thread() is threading.main_thread()
    with contextlib.ExitStack() as undo:
        for number in SIGNALS if ours else ():
            undo.callback(signal.signal, number, signal.signal(number, handler) or signal.SIG_DFL)
        yield ours


def unwinding() -> contextlib.AbstractContextManager[bool]:
    """A context in which a signal raises `SystemExit`, so that a half-written file is removed."""
    return _handling(lambda number, _: sys.exit(128 + number))


@contextlib.contextmanager
def _shielding_children() -> Iterator[None]:
    """Keep loader workers alive when a terminal or a scheduler signals every process of the job.

    The window cannot be finished without them. Ignoring the signals would not do, as torch's workers
    install a handler of their own; but a blocked signal stays blocked across fork and exec.
    """
    start = BaseProcess.start

    def shielded_start(process: BaseProcess) -> None:
        process.run = functools.partial(_run_shielded, process.run)  # type: ignore[method-assign]
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        try:
            start(process)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            del process.run

    if hasattr(signal, "sigtimedwait"):
        BaseProcess.start = shielded_start  # type: ignore[method-assign,assignment]
    try:
        yield
    finally:
        BaseProcess.start = start  # type: ignore[method-assign]


def _run_shielded(run: Callable[[], Any]) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)  # a fork server's child has the server's mask
    threading.Thread(target=_follow_parent, daemon=True).start()
    run()


def _follow_parent() -> None:
    """End this child when its parent calls `Process.terminate`, or is gone."""
    parent = multiprocessing.parent_process()
    while parent and parent.is_alive():
        received = signal.sigtimedwait(SIGNALS, 0.25)
        if received and (received.si_signo, received.si_pid) == (signal.SIGTERM, parent.pid):
            break
    os._exit(0)
