"""Two ranks as replicas and as shards: a rank's peak memory, and a step beside hand-written DDP and FSDP2."""

import ctypes
import gc
import multiprocessing
import os
import re
import socket
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from hookloop import Engine, Event, Recipe, hookimpl, local_shard

from ._compare import Different
from ._rounds import alternate, duration, ratio, show

T = TypeVar("T")

RANKS, BLOCKS, ROWS = 2, 12, 64
DELAY = 1e-3
"""Seconds that are added to each of the engine's messages, to stand for many ranks on a network."""
BASELINES = {
    "replicas": "hand-written DDP",
    "shards": "hand-written FSDP2",
    "shards, 1 ms more for a message": "hand-written FSDP2",
}
STRATEGIES = {"replicas": [], "shards": ["shard"]}


class Net(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
            for _ in range(BLOCKS)
        )

    def forward(self, hidden: Tensor) -> Tensor:
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return hidden.square().mean()


def _adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), 1e-4, fused=True)


def _batches(device: torch.device, width: int, steps: int) -> list[Tensor]:
    generator = torch.Generator().manual_seed(dist.get_rank())
    return list(torch.randn(steps, ROWS, width, generator=generator).to(device))


def _engine(device: torch.device, width: int, steps: int, plugins: list[Any], **options: Any) -> Engine:
    data = _batches(device, width, steps)
    recipe = Recipe(model=Net(width), step=lambda model, x: model(x), optimizer=_adamw, train_data=data)
    return Engine(recipe, plugins=plugins, device=device, **options)


class Peaks:
    """The most memory held since the last reading, beyond what was held at the start."""

    name = "peaks"

    def __init__(self, device: torch.device) -> None:
        self._device, self.training = device, 0.0
        self._start = self._read("VmRSS")
        self.take()

    def _read(self, key: str) -> float:
        if self._device.type != "cpu":
            return float(torch.accelerator.max_memory_allocated()) / 2**20 * (key == "VmHWM")
        found = re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())
        assert found
        return int(found[1]) / 1024

    def take(self) -> float:
        peak = self._read("VmHWM") - self._start
        if self._device.type == "cpu":
            Path("/proc/self/clear_refs").write_text("5")
        else:
            torch.accelerator.reset_peak_memory_stats()
        return peak

    @hookimpl
    def report(self, event: Event) -> None:
        if event.kind == "epoch":  # the save follows
            self.training = self.take()


def _memory(device: torch.device, width: int, plugins: list[Any], folder: Path) -> list[float]:
    if device.type == "cpu":
        ctypes.CDLL(None).mallopt(-3, 1 << 16)  # M_MMAP_THRESHOLD: freed tensors go back to the system
    _engine(device, 8, 2, plugins, run_dir=folder / "warm").train()  # what is imported late is not counted
    peaks = Peaks(device)
    _engine(device, width, 4, [*plugins, peaks], run_dir=folder / "run").train()
    saving = peaks.take()
    gc.collect()
    peaks.take()
    with _engine(device, width, 4, plugins, run_dir=folder / "run").open():
        return [peaks.training, saving, peaks.take()]


class Clock:
    name = "clock"

    def __init__(self) -> None:
        self.times: list[float] = []

    def tick(self, loss: Any) -> None:
        float(loss)  # which waits for the device
        self.times.append(time.perf_counter())

    @hookimpl
    def report(self, event: Event) -> None:
        if event.kind == "step":
            self.tick(event.metrics["loss"])

    def result(self, model: nn.Module) -> tuple[float, Tensor]:
        """The seconds for a step after the second one, and a few of the weights."""
        weights = local_shard(next(model.parameters()).detach())[0][0].cpu().clone()
        return (self.times[-1] - self.times[1]) / (len(self.times) - 2), weights


def _ours(device: torch.device, width: int, steps: int, plugins: list[Any]) -> tuple[float, Tensor]:
    engine = _engine(device, width, steps, [*plugins, clock := Clock()])
    engine.train()
    return clock.result(engine.run.model)


def _delayed(device: torch.device, width: int, steps: int) -> tuple[float, Tensor]:
    """The engine's messages go through `dist.all_gather`, which FSDP does not use."""
    all_gather = dist.all_gather

    def slow(*arguments: Any) -> Any:
        time.sleep(DELAY)
        return all_gather(*arguments)

    with mock.patch.object(dist, "all_gather", side_effect=slow) as sent:
        result = _ours(device, width, steps, ["shard"])
    if sent.call_count < steps:
        raise Different("the engine's messages were not delayed")
    return result


def _by_hand(device: torch.device, width: int, steps: int, sharded: bool) -> tuple[float, Tensor]:
    model: Any = Net(width).to(device)
    if sharded:
        mesh = init_device_mesh(device.type, (RANKS,))
        for module in [*model.blocks, model]:
            fully_shard(module, mesh=mesh)
    else:
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer, clock = _adamw(model), Clock()
    for batch in _batches(device, width, steps):
        optimizer.zero_grad()
        (loss := model(batch)).backward()
        optimizer.step()
        clock.tick(loss.detach())
    return clock.result(model)


def _times(
    device: torch.device, width: int, steps: int, rounds: int
) -> dict[str, list[tuple[float, Tensor]]]:
    work = device, width, steps + 2
    sides = {
        "hand-written DDP": partial(_by_hand, *work, False),
        "replicas": partial(_ours, *work, []),
        "hand-written FSDP2": partial(_by_hand, *work, True),
        "shards": partial(_ours, *work, ["shard"]),
        "shards, 1 ms more for a message": partial(_delayed, *work),
    }
    return alternate(sides, rounds)


def _all_times(device: torch.device, sizes: dict[int, int], rounds: int) -> dict[int, Any]:
    return {width: _times(device, width, steps, rounds) for width, steps in sizes.items()}


def _as_rank(rank: int, port: int, kind: str, function: Callable[..., T], *arguments: Any) -> T:
    torch.set_num_threads(1)
    device = torch.device(kind) if kind == "cpu" else torch.device(kind, rank)
    if kind != "cpu":
        torch.accelerator.set_device_index(rank)
    backend = "gloo" if kind == "cpu" else f"cpu:gloo,{kind}:{dist.get_default_backend_for_device(device)}"
    dist.init_process_group(backend, f"tcp://127.0.0.1:{port}", rank=rank, world_size=RANKS)
    result = function(device, *arguments)
    dist.barrier()
    return result


def _on_ranks(device: torch.device, function: Callable[..., T], *arguments: Any) -> list[T]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with ProcessPoolExecutor(RANKS, multiprocessing.get_context("spawn")) as pool:
        jobs = [pool.submit(_as_rank, rank, port, device.type, function, *arguments) for rank in range(RANKS)]
        return [job.result() for job in jobs]


def memory(device: torch.device, width: int = 512) -> None:
    peaks = {}
    for name, plugins in STRATEGIES.items():
        with tempfile.TemporaryDirectory() as folder:
            peaks[name] = _on_ranks(device, _memory, width, plugins, Path(folder))
    rows = [
        [phase, *(" and ".join(f"{rank[number]:.0f}" for rank in each) for each in peaks.values())]
        for number, phase in enumerate(["training", "saving", "resuming"])
    ]
    count = sum(each.numel() for each in Net(width).parameters())
    show(f"Peak MiB on each rank; {count:,} parameters, AdamW", ["", *peaks], rows)


def main(device: torch.device, rounds: int = 5, steps: int = 4, width: int = 512, peaks: bool = True) -> None:
    if device.type != "cpu" and torch.accelerator.device_count() < RANKS:
        print("\nEach of the two ranks needs a device of its own, and there is one.")
        return
    if peaks and (device.type != "cpu" or os.path.exists("/proc/self/clear_refs")):
        memory(device, width)
    sizes = {width: steps, width // 4: 3 * steps}  # messages weigh more in a short step
    for each, results in _on_ranks(device, _all_times, sizes, rounds)[0].items():
        _show_times(results, each, rounds)


def _show_times(results: dict[str, list[tuple[float, Tensor]]], width: int, rounds: int) -> None:
    for name, ((_, weights), *_) in results.items():
        if not torch.allclose(weights, results["hand-written DDP"][0][1], atol=2e-5):
            raise Different(f"{name} ended with other weights")
    times = {name: [seconds for seconds, _ in each] for name, each in results.items()}
    rows = [
        [name, duration(each), ratio(each, times[BASELINES[name]]) if name in BASELINES else "1"]
        for name, each in times.items()
    ]
    title = f"A step of {ROWS} rows on each rank, {BLOCKS} blocks of width {width}; {rounds} rounds"
    show(title, ["", "per step", "ratio (range)"], rows)
