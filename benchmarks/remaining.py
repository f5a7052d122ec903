"""The ETA that progress predicts in a first, sorted epoch, over the time that then passes."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hookloop import Engine, Event, Recipe, hookimpl
from hookloop.data import Batches
from hookloop_progress import Progress

from ._rounds import alternate, ratio, show

DONE = (0.1, 0.25, 0.5)
MODELS = ("Transformer, 4 sequences", "Transformer with dropout, 750 frames", "LSTM, 750 frames")
ORDERS = ("sorted", "sorted_reverse")


@dataclass(frozen=True)
class Case:
    model: str
    order: str
    sequences: int
    width: int
    longest: int

    def recipe(self) -> Recipe:
        lengths = np.random.default_rng(0).integers(self.longest // 20, self.longest, self.sequences)
        items = [{"x": np.ones((length, self.width), np.float32)} for length in lengths]
        if self.model == MODELS[0]:
            data = Batches(items, order=self.order, max_seqs=4)
        else:
            data = Batches(items, order=self.order, max_frames=self.longest * 15 // 4)
        model: nn.Module = nn.LSTM(self.width, self.width, 2, batch_first=True)
        if self.model != MODELS[2]:
            dropout = 0.1 * (self.model == MODELS[1])
            model = nn.TransformerEncoderLayer(self.width, 4, 4 * self.width, dropout, batch_first=True)
        return Recipe(model=model, step=step, train_data=data)


def step(model: nn.Module, batch: dict[str, Any]) -> Tensor:
    output = model(batch["x"])
    return torch.mean((output[0] if isinstance(output, tuple) else output) ** 2)


class Trace:
    """A row for each step: the clock, the share that is complete, and the estimate."""

    name = "trace"

    def __init__(self, clock: Callable[[], float]) -> None:
        self.clock = clock
        self.rows: list[tuple[float, float, float]] = []

    @hookimpl
    def report(self, event: Event) -> None:
        if event.kind == "step":
            self.rows.append(
                (self.clock(), event.metrics["complete"], event.metrics.get("remaining", np.nan))
            )


def epoch(case: Case, device: torch.device) -> np.ndarray:
    clock = time.process_time if device.type == "cpu" else time.perf_counter
    Engine(case.recipe(), plugins=[Progress(clock=clock), seen := Trace(clock)], device=device).train()
    return np.array(seen.rows)


def compare(case: Case, traces: list[np.ndarray]) -> list[list[str]]:
    times, complete, estimates = np.transpose(traces, (2, 0, 1))
    spent = times - times[:, :1]
    usual, rows = spent.mean(axis=0), []
    for share in DONE:
        i = max(int(np.searchsorted(complete[0], share)), 2)
        by_items = spent[:, i] * (1 - complete[0, i]) / (complete[0, i] - complete[0, 0])
        by_hindsight = spent[:, i] * (usual[-1] / usual[i] - 1)
        guesses, truth = (estimates[:, i], by_items, by_hindsight), spent[:, -1] - spent[:, i]
        rows.append([case.model, case.order, *(ratio(each.tolist(), truth.tolist()) for each in guesses)])
    return rows


def main(
    device: torch.device,
    rounds: int = 3,
    sequences: int = 1600,
    width: int = 64,
    longest: int = 200,
) -> None:
    cases = {f"{m} {o}": Case(m, o, sequences, width, longest) for o in ORDERS for m in MODELS}
    traces = alternate({name: partial(epoch, case, device) for name, case in cases.items()}, rounds)
    tables = zip(*(compare(case, traces[name]) for name, case in cases.items()), strict=True)
    header = ["Model, batch", "Order", "progress", "Counting items", "Hindsight"]
    for share, rows in zip(DONE, tables, strict=True):
        show(f"Predicted over true time remaining, with {share:.0%} of the sequences done", header, rows)
