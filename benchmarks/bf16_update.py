"""Time and memory of AdamW's update under the bf16 plugin."""

import gc
import itertools
import statistics
from collections.abc import Callable, Generator
from functools import partial
from typing import Any

import torch
from torch import nn

from hookloop import Engine, Recipe, hookimpl
from hookloop_bf16 import Bf16

from . import tiny, transformer
from ._rounds import alternate, duration, ratio, show
from ._work import Stopwatch, now

SIDES: dict[str, Callable[[], list[Any]]] = {
    "float32": list,
    "bf16, nearest": lambda: [Bf16(update="nearest")],
    "bf16, compensated": lambda: [Bf16()],
}


class Meter:
    """Times each update, and counts the bytes that outlive it."""

    name = "meter"

    def __init__(self, device: torch.device, plugins: list[Any]) -> None:
        self._device, self._plugins = device, plugins
        self.seconds: list[float] = []
        self.held = 0

    @hookimpl(wrapper=True)
    def optimizer_step(self, optimizer: torch.optim.Optimizer) -> Generator[None, object, None]:
        start = now(self._device)
        yield
        self.seconds.append(now(self._device) - start)
        tensors = [x for p, state in optimizer.state.items() for x in (p, p.grad, *state.values())]
        tensors += [x for each in self._plugins for x in each.state_dict().get("residuals", {}).values()]
        self.held = sum(x.untyped_storage().nbytes() for x in tensors if x is not None)


def one_table(device: torch.device, steps: int, rows: int) -> Recipe:
    """Nearly all parameters are in one tensor."""
    model = nn.Sequential(nn.Embedding(rows, 256), nn.Linear(256, transformer.SYMBOLS))
    batch = (torch.randint(rows, (1, 16)), torch.randint(transformer.SYMBOLS, (16,)))
    return Recipe(model=model, step=transformer.step, train_data=Stopwatch([batch], steps, device))


def small_tensors(device: torch.device, steps: int, tensors: int) -> Recipe:
    """What each tensor costs in calls outweighs the arithmetic."""
    model = nn.Sequential(*[nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16)) for _ in range(tensors // 4)])
    batch = (torch.randn(16, 16), torch.randint(16, (16,)))
    return Recipe(model=model, step=tiny.step, train_data=Stopwatch([batch], steps, device))


def train(make: Callable[[], Recipe], side: str, device: torch.device) -> tuple[Meter, float]:
    """The meter, and the seconds of a whole step."""
    torch.manual_seed(0)
    recipe, plugins = make(), SIDES[side]()
    meter = Meter(device, plugins)
    Engine(recipe, plugins=[*plugins, meter], device=device).train()
    assert isinstance(recipe.train_data, Stopwatch)
    return meter, recipe.train_data.per_step


def peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    """The most that torch's allocator had handed out at once, from building the model to the last update."""
    gc.collect()  # or an earlier model, freed during this work, would be subtracted from it
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as run:
        work()
    assert run.profiler is not None
    events = [event for event in run.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    sizes = [event.nbytes() for event in events if event.device_type().name.lower() == device.type]
    return int(max(itertools.accumulate(sizes)))


def compare(title: str, make: Callable[[int], Recipe], device: torch.device, rounds: int, steps: int) -> None:
    count = sum(parameter.numel() for parameter in make(1).model.parameters())
    peaks = {side: peak_bytes(partial(train, partial(make, 1), side, device), device) for side in SIDES}
    results = alternate({side: partial(train, partial(make, steps), side, device) for side in SIDES}, rounds)
    # The first updates make the optimizer's state.
    updates = {side: [statistics.median(meter.seconds[2:]) for meter, _ in results[side]] for side in SIDES}
    rows = [
        [
            side,
            f"{statistics.median(updates[side]) / count * 1e9:.1f} ns",
            ratio(updates[side], updates["float32"]) if side != "float32" else "1",
            duration([per_step for _, per_step in results[side]]),
            f"{results[side][0][0].held / count:.1f}",
            f"{peaks[side] / count:.1f}",
        ]
        for side in SIDES
    ]
    header = ["", "update, per parameter", "ratio (range)", "whole step", "bytes held", "peak bytes"]
    show(f"{title}, {count / 1e6:.3g} million parameters, fused AdamW; {rounds} rounds", header, rows)


def main(
    device: torch.device,
    rounds: int = 5,
    steps: int = 4,
    width: int = 256,
    rows: int = 80_000,
    tensors: int = 2000,
) -> None:
    compare("A transformer", lambda n: transformer.work(device, n, width).recipe(), device, rounds, steps)
    compare("One embedding table", lambda n: one_table(device, n, rows), device, rounds, steps)
    compare(f"{tensors} small tensors", lambda n: small_tensors(device, n, tensors), device, rounds, steps)
