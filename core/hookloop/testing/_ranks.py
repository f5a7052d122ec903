"""The checks with two real ranks: that replicas stay equal, and that shards give what replicas do."""

import multiprocessing
import os
import pickle
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch
from torch import distributed

from ._trial import (
    BATCHES,
    FORWARD,
    MOMENTS,
    STATE,
    WEIGHTS,
    Fault,
    Outcome,
    Recorder,
    Refusal,
    Subject,
    Trial,
    batches,
    differences,
    explain,
    installed,
    maker,
    may_refuse,
    require_same,
)

SECONDS = 120.0
SHARD = "shard"


def ranks(subject: Subject) -> None:
    """Base each update only on what ranks share: the gradients, `run.updates` and `run.generator(name)`,
    never one rank's batch or loss. Call a collective on all ranks or on none: a rank that has run out of
    data gets no `pre_step`, and its `step.batch` is None. Or raise `EngineError` in `setup` if
    `run.world_size > 1`."""
    first, second = _on_two_ranks(subject, _shared)
    require_same(first, second, "being rank 1 and not rank 0")


def shards(subject: Subject) -> None:
    """Parameters and gradients are DTensors there. `float(grad.norm())` is one shard's: use
    `step.grad_norm()`, or `local_shard` and `run.gather`. Assigning `.data` does not reach a shard: use
    `copy_`, and load saved tensors with it too. Or raise `EngineError` in `setup` if a parameter is a
    DTensor."""
    for replicas, sharded, resumed in _on_two_ranks(subject, _with_and_without_shards):
        narrow = any(each.element_size() < 4 for each in replicas[WEIGHTS].values())
        tolerance = 0.2 if narrow else 1e-3  # random rounding differs, and then the path of training does
        require_same(replicas, sharded, "sharding", tolerance)
        require_same({WEIGHTS: replicas[WEIGHTS]}, resumed, "going on in shards", tolerance)


def _uneven(subject: Subject, **options: Any) -> Trial:
    rank = distributed.get_rank()
    with may_refuse():
        return subject.trial(train_data=batches(BATCHES - rank, seed=2 + rank), **options)


def _shared(subject: Subject) -> Outcome:
    outcome = _uneven(subject).outcome()
    return {label: outcome[label] for label in (WEIGHTS, MOMENTS, FORWARD)}


def _with_and_without_shards(subject: Subject) -> tuple[Outcome, Outcome, Outcome]:
    plain = replace(subject, beside=[make for make in subject.beside if not is_sharding(make())])
    sharded = subject
    if not any(is_sharding(make()) for make in (subject.make, *subject.beside)):
        sharded = replace(subject, beside=[*subject.beside, partial(installed, SHARD, blocks=["Linear"])])
    found = [_uneven(each).outcome() for each in (sharded, plain, plain)]
    # What differs between two runs of replicas, such as a clock's readings, says nothing.
    unsteady = {STATE, *differences(found[1], found[2])}
    for each, stop in ((plain, 4), (sharded, 9), (sharded, 0)):
        resumed = _uneven(each, run_dir="resumed", recorder=Recorder([stop])).train()
    outcome, expected = ({label: each[label] for label in each.keys() - unsteady} for each in found[:2])
    return expected, outcome, {WEIGHTS: resumed[WEIGHTS]}


def is_sharding(plugin: Any) -> bool:
    return hasattr(getattr(plugin, "strategy", None), "hookloop_impl")


def _on_two_ranks(subject: Subject, work: Callable[[Subject], Any]) -> list[Any]:
    makers = [_pickled(make) for make in (subject.make, *subject.beside)]
    context: Any = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
    context.set_forkserver_preload(
        [__name__, "torch._dynamo", "torch.distributed.fsdp"]
    )  # imported once, for all ranks and checks
    processes = [
        context.Process(target=_rank, args=(rank, makers, subject.folder, work)) for rank in range(2)
    ]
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
    return [pickle.loads((subject.folder / f"rank-{rank}").read_bytes()) for rank in range(2)]


def _pickled(make: Callable[[], Any]) -> bytes:
    """The pickled function, or if it cannot be pickled, as a lambda cannot, a copy of what it makes."""
    for candidate in (make, maker(make())):
        try:
            return pickle.dumps(candidate)
        except Exception as error:
            problem = error
    raise Fault(f"it cannot be sent to another process ({problem}); define its class at a module's top level")


def _rank(rank: int, makers: list[bytes], folder: Path, work: Callable[[Subject], Any]) -> None:
    try:
        torch.set_num_threads(1)
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
        distributed.init_process_group("gloo", f"file://{folder / 'store'}", rank=rank, world_size=2)
        make, *beside = map(pickle.loads, makers)
        (folder / f"rank-{rank}").write_bytes(pickle.dumps(work(Subject(make, beside, folder))))
        distributed.barrier()
    except Exception as error:
        found = error if isinstance(error, Refusal) else Fault(f"on rank {rank}, {explain(error)}")
        # The first error is the cause. The other rank may then only find its peer gone.
        if not (folder / "error").exists():
            (folder / f"error-{rank}").write_bytes(pickle.dumps(found))
            (folder / f"error-{rank}").replace(folder / "error")
        os._exit(1)
    os._exit(0)  # with no teardown: freeing a gloo group waits for threads that may be waiting for the GIL
