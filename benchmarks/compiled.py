"""What the compile plugin gains or loses on the demo and the examples."""

import dataclasses
import importlib
import itertools
import multiprocessing
import os
import statistics
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch

from hookloop import Engine, Event, Recipe, Run, hookimpl
from hookloop_compile import Compile

from ._rounds import alternate, duration, ratio, show
from ._work import wall_time

# Each recipe's module, and how many of its batches make a round.
RECIPES = {
    "demo": ("hookloop._demo", 40),
    "cmudict": ("cmudict", 40),
    "speech": ("speech", 20),
}


class Pause:
    """Makes each `train()` one epoch."""

    name = "pause"

    @hookimpl
    def report(self, run: Run, event: Event) -> None:
        if event.kind == "epoch":
            run.request_stop()


def engine_for(name: str, plugins: list[Any], device: torch.device) -> Engine:
    """The recipe on batches from all over its epoch, so that their shapes differ."""
    module, count = RECIPES[name]
    torch.manual_seed(0)
    recipe: Recipe = importlib.import_module(module).recipe()
    data: Any = recipe.train_data
    batches = list(itertools.islice(data, 0, None, len(data) // count))[:count]
    recipe = dataclasses.replace(recipe, train_data=batches, eval_data=None, epochs=1000)
    return Engine(recipe, plugins=[*plugins, Pause()], device=device)


def seconds_of_an_epoch(engine: Engine) -> float:
    def clock() -> float:
        """On a CPU, its time together with the C++ compiler's."""
        return sum(os.times()[:4]) if engine.run.device.type == "cpu" else wall_time(engine.run.device)

    start = clock()
    engine.train()
    return clock() - start


def prepare(cache: str) -> None:
    # One compiler at a time: the clock would not see the time of a pool of them.
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TORCHINDUCTOR_COMPILE_THREADS="1")
    torch.set_num_threads(1)
    sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))


def measure(name: str, backend: str, device: torch.device, rounds: int) -> list[str]:
    sides = {"plain": [], "compiled": [Compile(backend=backend)]}
    epochs = {side: partial(seconds_of_an_epoch, engine_for(name, sides[side], device)) for side in sides}
    first = {side: epoch() for side, epoch in epochs.items()}
    later = alternate(epochs, rounds)
    steps = [duration([seconds / RECIPES[name][1] for seconds in later[side]]) for side in sides]
    compiling = first["compiled"] - statistics.median(later["compiled"])
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]  # noqa: SLF001 (torch has no public count)
    return [name, *steps, ratio(later["compiled"], later["plain"]), f"{compiling:.0f} s", str(graphs)]


def main(
    device: torch.device, rounds: int = 5, names: Sequence[str] = tuple(RECIPES), backend: str = "inductor"
) -> None:
    rows = []
    for name in names:
        # A new process and an empty cache, as at a first start.
        with tempfile.TemporaryDirectory() as cache:
            spawn = multiprocessing.get_context("spawn")
            with ProcessPoolExecutor(1, spawn, prepare, (cache,)) as process:
                rows.append(process.submit(measure, name, backend, device, rounds).result())
    header = ["recipe", "plain step", "compiled step", "ratio (range)", "compiling", "graphs"]
    show(f"Training steps in float32, the model compiled by {backend}; {rounds} rounds", header, rows)
