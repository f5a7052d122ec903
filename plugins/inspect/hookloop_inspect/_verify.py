"""`verify`'s questions, and the trial runs that answer them."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from hookloop import EngineError
from hookloop.cli import Job

from . import _equality, _unused
from ._finding import Finding, Verdict
from ._process import isolated
from ._record import Record


def findings(job: Job, updates: int) -> Iterator[tuple[str, Finding]]:
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise EngineError("verify checks a single process; run it without torchrun")
    whole = _run(job, updates)
    if not whole.windows:
        raise EngineError("training ended before its first batch")

    again = _run(job, updates, new_interpreter=True)
    difference = _equality.first_difference(whole, again)
    # The runs that follow hash strings as the first did, so they may agree where that one did not.
    steady = difference is None or _equality.first_difference(whole, _run(job, updates)) is None
    repeated = _equality.repeated(whole, difference, hashing=steady)
    yield "Are two runs equal?", repeated

    question = "Is a stopped and resumed run equal to a whole one?"
    if not steady and repeated.verdict is Verdict.FAULT:
        yield question, Finding(Verdict.UNCHECKED, "Two runs have to be equal first.")
    else:
        yield question, _resume(job, updates, whole, exact=steady)

    yield "Does every parameter get a gradient?", _unused.check(whole)
    split, precision = isolated("_gradients:check", job)
    yield "Does a batch split in two give the same gradient?", split
    yield "Is low precision close to float32?", precision


def _run(job: Job, updates: int, *, new_interpreter: bool = False) -> Record:
    with tempfile.TemporaryDirectory(prefix="hookloop-verify-") as folder:
        record: Record = isolated("_trial:train", job, Path(folder), updates, new_interpreter=new_interpreter)
    return record


def _resume(job: Job, updates: int, whole: Record, *, exact: bool) -> Finding:
    if len(whole.windows) < 2:
        return Finding(
            Verdict.UNCHECKED, "The run has one update, so there is nowhere to stop. Raise epochs."
        )
    stop = max(len(whole.windows) - 2, 1)
    rest = len(whole.windows) - stop + (not whole.stopped)  # a run that ended by itself has to do so again
    with tempfile.TemporaryDirectory(prefix="hookloop-verify-") as folder:
        try:
            record: Record = isolated("_trial:train", job, Path(folder), updates, stop)
            record.extend(isolated("_trial:train", job, Path(folder), updates, rest))
        except EngineError as error:
            return Finding(Verdict.FAULT, "Stopping and resuming failed:", *str(error).splitlines())
    return _equality.resumed(whole, record, stop, exact=exact)
