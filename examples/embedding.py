"""An app that trains in a background thread, follows the progress, cancels, and resumes.

    python examples/embedding.py [RUN_DIR]

Ctrl-C cancels too. With a RUN_DIR, the same command then goes on where it stopped.
"""

import queue
import sys
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from hookloop import Engine, Event, Mean, Recipe, Run, hookimpl

EPOCHS = 6


def recipe() -> Recipe:
    """Fit a sine. The loader shuffles with its own generator, which the app's draws cannot disturb."""
    torch.manual_seed(0)  # for the initial weights
    model = nn.Sequential(nn.Linear(1, 64), nn.Tanh(), nn.Linear(64, 1))
    x = torch.linspace(-3, 3, 1600).unsqueeze(1)
    points = TensorDataset(x, x.sin())
    return Recipe(
        model=model,
        step=squared_error,
        optimizer=torch.optim.Adam(model.parameters(), lr=0.02),
        train_data=DataLoader(points, 32, shuffle=True, generator=torch.Generator().manual_seed(0)),
        epochs=EPOCHS,
    )


def squared_error(model: nn.Module, batch: list[Tensor]) -> Mean:
    x, y = batch
    return Mean((model(x) - y).square().sum(), len(x))


class Update(NamedTuple):
    step: int
    epochs_done: float
    loss: float


class Training:
    """One run in a background thread. It is also the plugin through which the app hears of it."""

    name = "app"

    def __init__(self, recipe: Recipe, run_dir: Path) -> None:
        self._updates: queue.SimpleQueue[Update | None] = queue.SimpleQueue()
        self._cancelled = threading.Event()
        # Built in the caller's thread, so that a bad recipe or plugin is refused at once.
        engine = Engine(recipe, plugins=["progress", self], run_dir=run_dir)
        thread = ThreadPoolExecutor(max_workers=1)
        self._history = thread.submit(engine.train)
        self._history.add_done_callback(lambda _: self._updates.put(None))
        thread.shutdown(wait=False)

    @hookimpl
    def report(self, run: Run, event: Event) -> None:
        # This runs in the training thread, so it hands over plain numbers and touches nothing of the app's.
        if event.kind == "step" and event.mode == "train" and "loss" in event.metrics:
            self._updates.put(
                Update(run.global_train_step, run.epoch_continuous or 0.0, event.metrics["loss"])
            )
        if self._cancelled.is_set():
            run.request_stop()

    def updates(self) -> Iterator[Update]:
        """Each step as it happens, until the run ends."""
        return iter(self._updates.get, None)

    def cancel(self) -> None:
        """The engine finishes its window and saves a checkpoint."""
        self._cancelled.set()

    def wait(self) -> list[dict[str, float]]:
        """The finished epochs. An exception from the training thread is raised here."""
        return self._history.result()


def follow(training: Training, cancel_at: float = float("inf")) -> None:
    """Stands in for a user who watches a progress bar and presses Cancel."""
    try:
        for update in training.updates():
            if update.step % 25 == 0:
                print(f"{update.epochs_done / EPOCHS:4.0%}  step {update.step:3}  loss {update.loss:.5f}")
            if update.epochs_done >= cancel_at:
                training.cancel()
    finally:
        training.cancel()  # or after Ctrl-C, Python would wait for the whole run
        print(f"{len(training.wait())} of {EPOCHS} epochs are done")


def main(run_dir: Path) -> None:
    follow(Training(recipe(), run_dir), cancel_at=2.5)
    print("resuming with a new engine, as after a restart of the app")
    follow(Training(recipe(), run_dir))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if sys.argv[1:] else scratch))
