"""The recipe that the checks give to the real command, and the way to run that."""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hookloop import Event, Mean, Recipe, Run, hookimpl
from hookloop.data import Batches


class Witness:
    """Prints where training began and its peak memory, and dies at the batch that KILL_AT names."""

    name = "witness"
    began = False

    @hookimpl
    def pre_step(self, run: Run) -> None:
        if not self.began:
            self.began = True
            print(f"began at batch {run.global_train_step}")
        if str(run.global_train_step) == os.getenv("KILL_AT"):
            os.kill(os.getpid(), signal.SIGKILL)

    @hookimpl
    def report(self, run: Run, event: Event) -> None:
        peak = getattr(torch.get_device_module(run.device), "max_memory_allocated", None)
        if event.kind == "end" and peak:
            print(f"really used {peak(run.device) / 1e6:.0f} MB")


def step(model: nn.Module, batch: dict[str, Any]) -> Mean:
    frames = batch["frames"]
    real = torch.arange(frames.shape[1], device=frames.device) < batch["frames_len"][:, None]
    errors = (model(frames).float() - frames).square().mean(2)
    return Mean((errors * real).sum(), real.sum())


def recipe(width: int = 64, length: int = 20, dropout: float = 0.1) -> Recipe:
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    items = [{"frames": torch.randn(length - number % 7, 8)} for number in range(100)]
    hidden = [each for _ in range(4) for each in (nn.Linear(width, width), nn.GELU(), nn.Dropout(dropout))]
    return Recipe(
        model=nn.Sequential(nn.Linear(8, width), *hidden, nn.Linear(width, 8)),
        step=step,
        optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.05, momentum=0.9),
        train_data=Batches(items, max_seqs=4, order="random"),
        epochs=2,
        plugins=[Witness()],
    )


def engine_run(device: str, *flags: object, launcher: Sequence[str] = (), status: int = 0, **env: str) -> str:
    """Run the command on this recipe, and return its output. An unexpected exit status ends the check."""
    command = [sys.executable, *launcher, "-m", "hookloop", "run", __file__, "--device", device]
    done = subprocess.run(
        [*command, *map(str, flags)],
        env=os.environ | env,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    if done.returncode != status:
        sys.exit(f"{done.stdout}\nthe command ended with {done.returncode}, not {status}")
    return done.stdout


def last_checkpoint(run_dir: Path) -> dict[str, Any]:
    """Load the last checkpoint without `map_location`, as on a machine that lacks the device."""
    state: dict[str, Any] = torch.load(max((run_dir / "checkpoints").glob("*.pt")), weights_only=True)
    return state
