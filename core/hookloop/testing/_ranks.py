"""The check that two real ranks stay equal."""

import multiprocessing
import os
import pickle
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch
from torch import distributed

from ._trial import (
    BATCHES,
    FORWARD,
    MOMENTS,
    WEIGHTS,
    Fault,
    Refusal,
    Subject,
    batches,
    explain,
    maker,
    may_refuse,
    require_same,
)

SECONDS = 120.0


def ranks(subject: Subject) -> None:
    """Base each update only on what ranks share: the gradients, `run.updates` and `run.generator(name)`,
    never one rank's batch or loss. Call a collective on all ranks or on none: a rank that has run out of
    data gets no `pre_step`, and its `step.batch` is None. Or raise `EngineError` in `setup` if
    `run.world_size > 1`."""
    makers = [_pickled(make) for make in (subject.make, *subject.beside)]
    context: Any = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
    context.set_forkserver_preload([__name__, "torch._dynamo"])  # imported once, for all ranks and checks
    processes = [context.Process(target=_rank, args=(rank, makers, subject.folder)) for rank in range(2)]
    try:
        for process in processes:
            process.start()
        deadline = time.monotonic() + SECONDS
        running = {process.sentinel: process for process in processes}
        while running and not any(process.exitcode for process in processes):
            if not (ended := wait(list(running), deadline - time.monotonic())):
                raise Fault(f"the ranks had not ended after {SECONDS:g} seconds; one waits for the other")
            for sentinel in ended:
                running.pop(sentinel).join()
        statuses = [process.exitcode for process in processes]
    finally:
        for process in processes:
            if process.is_alive():
                process.kill()
                process.join()
    if (path := subject.folder / "error").exists():
        raise pickle.loads(path.read_bytes())
    if any(statuses):
        raise Fault(f"a rank died; the exit statuses are {statuses}")
    first, second = (pickle.loads((subject.folder / f"rank-{rank}").read_bytes()) for rank in range(2))
    require_same(first, second, "being rank 1 and not rank 0")


def _pickled(make: Callable[[], Any]) -> bytes:
    """The function itself if it can travel, and else (a lambda, say) a copy of what it makes."""
    for candidate in (make, maker(make())):
        try:
            return pickle.dumps(candidate)
        except Exception as error:
            problem = error
    raise Fault(f"it cannot be sent to another process ({problem}); define its class at a module's top level")


def _rank(rank: int, makers: list[bytes], folder: Path) -> None:
    try:
        torch.set_num_threads(1)
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
        distributed.init_process_group("gloo", f"file://{folder / 'store'}", rank=rank, world_size=2)
        make, *beside = map(pickle.loads, makers)
        with may_refuse():
            trial = Subject(make, beside, folder).trial(train_data=batches(BATCHES - rank, seed=2 + rank))
        outcome = trial.outcome()
        shared = {label: outcome[label] for label in (WEIGHTS, MOMENTS, FORWARD)}
        (folder / f"rank-{rank}").write_bytes(pickle.dumps(shared))
        distributed.barrier()
    except Exception as error:
        found = error if isinstance(error, Refusal) else Fault(f"on rank {rank}, {explain(error)}")
        # The first error is the cause. The other rank may then only find its peer gone.
        if not (folder / "error").exists():
            (folder / f"error-{rank}").write_bytes(pickle.dumps(found))
            (folder / f"error-{rank}").replace(folder / "error")
        os._exit(1)
    os._exit(0)  # with no teardown: freeing a gloo group waits for threads that may be waiting for the GIL
