"""For `make check-gpu`: the code for several ranks on a single device, against a plain run.

NCCL wants a device for each rank, so it gets one rank. The engine would treat that as a single process, and
is made to take the paths of several instead. FSDP makes no collective on one rank, so two more ranks then
share the device, and talk through gloo.
"""

import os
import socket
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hookloop import Engine, Recipe, Run, _wiring, hookimpl, local_shard
from hookloop._distributed import process_group, replicas, sharded
from hookloop._optim.gradients import Gradients
from hookloop_gradclip import GradClip
from hookloop_shard import Shard

WIDTH = 16


class Net(nn.Module):
    """Two blocks, one of them recurrent, a layer outside the blocks, and a scalar that is not divided."""

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList([nn.LSTM(WIDTH, WIDTH, 2), nn.Linear(WIDTH, WIDTH)])
        self.head, self.scale = nn.Linear(WIDTH, WIDTH), nn.Parameter(torch.tensor(1.0))

    def forward(self, frames: Tensor) -> Any:
        hidden = self.head(self.blocks[1](self.blocks[0](frames)[0]).tanh())
        return (self.scale * hidden - frames.cos()).square().mean()


def train(device: str, *plugins: Any, window: int = 2, epochs: int = 2, **options: Any) -> Engine:
    """Nine batches, so that two ranks end an epoch unevenly. Float64 keeps TF32 out of the comparison."""
    data = list(torch.randn(9, 5, 3, WIDTH, generator=torch.Generator().manual_seed(0)).double())
    recipe = Recipe(
        model=Net().double(),
        step=options.pop("step", lambda model, frames: model(frames)),
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), 0.01, eps=1e-4),
        train_data=data,
        eval_data=data[:3],
        epochs=epochs,
        accumulate=window,
    )
    engine = Engine(recipe, plugins=[GradClip(norm=0.1), *plugins], device=device, **options)
    engine.train()
    return engine


def require_same(name: str, engine: Engine, plain: Engine) -> None:
    """Compare this rank's rows with the same rows of the plain run."""
    for found, expected in zip(engine.run.model.parameters(), plain.run.model.parameters(), strict=True):
        rows, start = local_shard(found.detach())
        wanted = expected.detach().flatten()[start : start + rows.numel()]
        torch.testing.assert_close(rows.flatten(), wanted, rtol=1e-6, atol=1e-7, msg=f"{name}: {{}}".format)
    print(f"{name}: the weights of a plain run.")


class ShardAlone(Shard):
    """Shards on one rank too."""

    @hookimpl
    def strategy(self, run: Run) -> object:
        return self._divide(run, {f"blocks.{n}": block for n, block in enumerate(run.model.blocks)})


def strategy_of_several(run: Run, ranks: process_group.ProcessGroup) -> tuple[Any, Gradients]:
    if not ranks.sharding:
        return replicas.Replicas(run, ranks, gradients := Gradients(run)), gradients
    of_shards = sharded.ShardedGradients(run, ranks)
    return sharded.Sharded(run, ranks, of_shards, ranks.sharding), of_shards


def talking(model: nn.Module, frames: Tensor) -> Any:
    dist.all_reduce(frames.new_ones(1))
    return model(frames)


def one_rank(device: str, folder: Path) -> None:
    plain = train(device)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with mock.patch.dict(
        os.environ, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), RANK="0", WORLD_SIZE="1"
    ):
        process_group.join(plain.run.device)
    backend = dist.get_backend()
    with (
        mock.patch.object(process_group, "join", lambda device: process_group.ProcessGroup()),
        mock.patch.object(_wiring, "_make_strategy", strategy_of_several),
    ):
        require_same(f"DDP on one rank of {backend}", train(device), plain)
        train(device, ShardAlone(), epochs=1, run_dir=folder / "run")
        resumed = train(device, ShardAlone(), run_dir=folder / "run")
        if not any(folder.glob("run/checkpoints/*.shard")):
            sys.exit("the run was not sharded")
        require_same(f"FSDP on one rank of {backend}, saved and resumed", resumed, plain)
        before = (ranks := process_group.ProcessGroup()).users_collectives()
        require_same("A step function with a collective", train(device, step=talking), plain)
        if ranks.users_collectives() == before:
            sys.exit("the step function's own collectives were not counted")


def one_of_two(rank: int, device: str, folder: Path) -> None:
    plain = train(device)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    require_same(f"Shards on rank {rank} of two that share {device}", train(device, "shard", window=1), plain)
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        one_rank(sys.argv[1], Path(temporary))
        torch.multiprocessing.spawn(one_of_two, (sys.argv[1], Path(temporary)), 2)
