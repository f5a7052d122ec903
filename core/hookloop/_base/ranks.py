"""Passing small values between the ranks of a job."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from .errors import EngineError

T = TypeVar("T")


class Ranks:
    """The ranks of a job with a single process. `ProcessGroup` is the subclass for several."""

    rank, world_size = 0, 1
    sharding: Any = None
    """What the owner of the hook `strategy` has given."""

    def wait(self) -> None:
        """In a sharded run, take part in the other ranks' steps until all of them have come here."""

    def gather(self, value: T, *, by_plugin: bool = False) -> list[T]:
        """Each rank's value, on every rank."""
        return [value]

    def users_collectives(self) -> int:
        """A count that grows with each collective that the user's own code makes."""
        return 0

    def note_failure(self) -> None:
        """Note that training has ended with an exception, so the other ranks may never answer again."""

    def on_first(self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0 only. Every rank gets its result or its refusal."""
        return function()


def is_distributed() -> bool:
    """Whether there is a process group, or a launcher that expects one."""
    launched = int(os.environ.get("WORLD_SIZE", "1")) > 1 and "RANK" in os.environ
    if dist.is_available() and (dist.is_initialized() or launched):
        return True
    # Only srun sets the step's count; SLURM_NTASKS is in a batch script too. Under --pty, task 0 is a shell.
    tasks = os.environ.get("SLURM_STEP_NUM_TASKS", "1")
    if tasks != "1" and not os.environ.keys() & {"WORLD_SIZE", "SLURM_PTY_PORT"}:
        raise EngineError(
            f"srun has started {tasks} tasks, and each would train alone. For one run, start one task a node "
            "with `srun --ntasks-per-node=1 torchrun ...`, as in docs/ranks.md; "
            "for separate runs, set WORLD_SIZE=1"
        )
    return False
