"""Saving and resuming a large model through a run directory, against plain torch."""

import gc
import os
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hookloop import Engine, Event, Recipe, Run, hookimpl

from ._compare import Different
from ._rounds import alternate, duration, ratio, show
from ._work import wall_time

LAYERS = 25


class Marks:
    """Notes when the first batch begins and when its update has ended, and then stops the run."""

    name = "marks"

    @hookimpl
    def pre_step(self, run: Run) -> None:
        self.began = wall_time(run.device)
        self.state = _digest(run.model, run.optimizers[0])

    @hookimpl
    def report(self, run: Run, event: Event) -> None:
        if event.kind == "step":
            run.request_stop()
            self.ended = wall_time(run.device)


def _digest(model: nn.Module, optimizer: torch.optim.Optimizer) -> list[float]:
    moments = [tensor for state in optimizer.state.values() for _, tensor in sorted(state.items())]
    return [tensor.detach().sum().item() for tensor in [*model.parameters(), *moments]]


def _step(model: nn.Module, batch: Tensor) -> Any:
    return model(batch).square().mean()


def _recipe(width: int) -> Recipe:
    model = nn.Sequential(*[nn.Linear(width, width) for _ in range(LAYERS)])
    return Recipe(model=model, step=_step, train_data=[torch.randn(1, width)] * 4)


def _ours(device: torch.device, width: int) -> tuple[float, float, float]:
    with tempfile.TemporaryDirectory() as run_dir:
        marks = Marks()
        engine = Engine(_recipe(width), plugins=[marks], device=device, run_dir=run_dir)
        engine.train()
        saving = wall_time(device) - marks.ended
        saved = _digest(engine.run.model, engine.run.optimizers[0])

        engine = Engine(_recipe(width), plugins=[marks], device=device, run_dir=run_dir)
        gc.collect()
        start = wall_time(device)
        engine.train()
    if marks.state != saved:
        raise Different("hookloop resumed with another state than it saved")
    return saving, marks.began - start, marks.began - start


def _plain(device: torch.device, width: int) -> tuple[float, float, float]:
    """Seconds to save, to load the file, and to also give it to the model and the optimizer."""

    def build() -> tuple[nn.Module, torch.optim.Optimizer]:
        model = _recipe(width).model.to(device)
        return model, torch.optim.AdamW(model.parameters(), fused=True)

    model, optimizer = build()
    _step(model, torch.randn(1, width, device=device)).backward()
    optimizer.step()
    with tempfile.TemporaryDirectory() as folder:
        start = wall_time(device)
        with Path(folder, "plain.pt").open("wb") as file:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file)
            file.flush()
            os.fsync(file.fileno())
        saving = wall_time(device) - start

        model, optimizer = build()  # as on our side: the old ones' memory is free to be used again
        gc.collect()
        start = wall_time(device)
        state = torch.load(file.name, weights_only=True)
        loaded = wall_time(device)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        return saving, loaded - start, wall_time(device) - start


def main(device: torch.device, rounds: int = 7, width: int = 2000) -> None:
    results = alternate(
        {"plain": partial(_plain, device, width), "ours": partial(_ours, device, width)}, rounds
    )
    plain, ours = (zip(*results[side], strict=True) for side in ("plain", "ours"))
    cases = [
        "saving, against torch.save and fsync",
        "resuming, against torch.load",
        "resuming, against torch.load and load_state_dict",
    ]
    rows = [
        [case, duration(theirs), duration(mine), ratio(mine, theirs)]
        for case, theirs, mine in zip(cases, plain, ours, strict=True)
    ]
    size = LAYERS * width * (width + 1)
    title = f"{size / 1e6:.0f} million parameters with AdamW's state; wall time; {rounds} rounds"
    show(title, ["", "plain torch", "hookloop", "ratio (range)"], rows)
