"""Saving and resuming a large model through a run directory, against plain torch."""

import gc
import os
import shutil
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hookloop import Checkpoints, Engine, Event, Recipe, Run, hookimpl

from ._compare import Different
from ._rounds import alternate, duration, in_a_new_process, ratio, show
from ._work import wall_time

LAYERS = 25


class StopAfterOne:
    name = "stop"

    @hookimpl
    def report(self, run: Run, event: Event) -> None:
        if event.kind == "step":
            run.request_stop()
            self.time = wall_time(run.device)


class Resumed(Exception):
    """Leaves the loop at its first batch, so that nothing new is saved."""


class LeaveAtOnce:
    name = "leave"

    @hookimpl
    def pre_step(self, run: Run) -> None:
        self.time = wall_time(run.device)
        raise Resumed


class SecondPause:
    """Times the second of the saves that come every two steps, when the first is on disk."""

    name = "pause"

    @hookimpl
    def report(self, run: Run, event: Event) -> None:
        if event.kind == "step":
            self.start = wall_time(run.device)

    @hookimpl
    def pre_step(self, run: Run) -> None:
        assert run.run_dir
        if run.global_train_step == 3:
            while not any(run.run_dir.glob("checkpoints/step-*.pt")):
                time.sleep(0.01)
        elif run.global_train_step == 4:
            self.seconds = wall_time(run.device) - self.start
            raise Resumed


def _digest(run: Run) -> list[float]:
    moments = [tensor for state in run.optimizers[0].state.values() for _, tensor in sorted(state.items())]
    return [tensor.detach().sum().item() for tensor in [*run.model.parameters(), *moments]]


def _step(model: nn.Module, batch: Tensor) -> Any:
    return model(batch).square().mean()


def _recipe(width: int) -> Recipe:
    model = nn.Sequential(*[nn.Linear(width, width) for _ in range(LAYERS)])
    return Recipe(model=model, step=_step, train_data=[torch.randn(1, width)] * 5)


def _save(device: torch.device, width: int, run_dir: Path, digest: list[float]) -> float:
    shutil.rmtree(run_dir, ignore_errors=True)
    engine = Engine(_recipe(width), plugins=[stop := StopAfterOne()], device=device, run_dir=run_dir)
    engine.train()
    seconds = wall_time(device) - stop.time
    digest[:] = _digest(engine.run)
    return seconds


def _pause(device: torch.device, width: int, run_dir: Path) -> float:
    shutil.rmtree(run_dir, ignore_errors=True)
    policy, pause = Checkpoints(every=2, background=True), SecondPause()
    engine = Engine(_recipe(width), plugins=[pause], device=device, run_dir=run_dir, checkpoints=policy)
    with suppress(Resumed):
        engine.train()
    _resume(device, width, run_dir, _digest(engine.run))
    return pause.seconds


def _resume(device: torch.device, width: int, run_dir: Path, digest: list[float]) -> float:
    engine = Engine(_recipe(width), plugins=[leave := LeaveAtOnce()], device=device, run_dir=run_dir)
    gc.collect()
    start = wall_time(device)
    with suppress(Resumed):
        engine.train()
    if _digest(engine.run) != digest:
        raise Different("hookloop resumed with another state than it saved")
    return leave.time - start


def _plain_save(device: torch.device, width: int, path: Path) -> float:
    path.unlink(missing_ok=True)
    model = _recipe(width).model.to(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    _step(model, torch.randn(1, width, device=device)).backward()
    optimizer.step()
    start = wall_time(device)
    with path.open("wb") as file:
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file)
        file.flush()
        os.fsync(file.fileno())
    return wall_time(device) - start


def _plain_load(device: torch.device, width: int, path: Path) -> float:
    _model = _recipe(width).model.to(device)  # it takes up memory on our side too
    gc.collect()
    start = wall_time(device)
    _state = torch.load(path, weights_only=True)  # held, so that freeing it is not timed
    return wall_time(device) - start


def main(device: torch.device, rounds: int = 9, width: int = 2000) -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        plain: Any = (device, width, Path(folder, "plain.pt"))
        ours: Any = (device, width, Path(folder, "run"), [])
        load, resume = partial(_plain_load, *plain), partial(_resume, *ours)
        cases = {
            "saving, against torch.save and fsync": (partial(_plain_save, *plain), partial(_save, *ours)),
            "the pause for a save in the background, against the same": (
                partial(_plain_save, *plain),
                partial(_pause, device, width, Path(folder, "background")),
            ),
            "resuming in a new process, against torch.load": (
                partial(in_a_new_process, load),
                partial(in_a_new_process, resume),
            ),
            "resuming again and again in one process": (load, resume),
        }
        for case, sides in cases.items():
            theirs, mine = alternate({"plain": sides[0], "ours": sides[1]}, rounds).values()
            rows.append([case, duration(theirs), duration(mine), ratio(mine, theirs)])
    size = LAYERS * width * (width + 1)
    title = f"{size / 1e6:.0f} million parameters with AdamW's state; wall time; {rounds} rounds"
    show(title, ["", "plain torch", "hookloop", "ratio (range)"], rows)
