"""The process groups within which a model is sharded, and across which it is replicated."""

import os
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from hookloop import EngineError, Run


class Groups:
    """One engine's process groups. The default process group is the user's, so none of these is that one."""

    def __init__(self, run: Run, group_size: int | None) -> None:
        ranks = list(range(run.world_size))
        size = min(group_size or len(ranks), len(ranks))
        if len(ranks) % size:
            raise EngineError(
                f"shard: {len(ranks)} ranks cannot be divided into groups of {size}; set shard.group_size "
                f"to a divisor of {len(ranks)}"
            )
        self.everyone = sharing = _own_group([ranks])
        self.replicas = None
        """The ranks that hold the same rows as this one, if there are several groups."""
        if size < len(ranks):
            sharing = _own_group([ranks[first : first + size] for first in ranks[::size]])
            self.replicas = _own_group([ranks[place::size] for place in range(size)])
        self.mesh = DeviceMesh.from_group(sharing, run.device.type)
        """The ranks that together hold one copy of the model with this one."""


def _own_group(partition: list[list[int]]) -> Any:
    """Make a process group of each list of ranks, and return the one that this rank is in."""
    minutes = float(os.environ.get("HOOKLOOP_TIMEOUT_MINUTES") or 30)  # the engine has checked it
    return dist.new_subgroups_by_enumeration(partition, timedelta(minutes=minutes))[0]
