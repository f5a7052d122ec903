"""A piece of training that every contender is given, and the stopwatch inside its data."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from hookloop import Recipe


@dataclass(frozen=True)
class Work:
    recipe: Callable[[], Recipe]
    """Makes the model and the data afresh. Without an optimizer, each side takes its default AdamW."""
    device: torch.device
    noise: float = 0.0
    value: float = 0.0
    norm: float = 0.0


def now(device: torch.device) -> float:
    """CPU time on a CPU, which other processes disturb less. Elsewhere, wall time once the device is idle."""
    return time.process_time() if device.type == "cpu" else wall_time(device)


def wall_time(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


class Stopwatch:
    """Batches that time the steps between two of them.

    That leaves out what a contender does once, and asks nothing of it. The first batches warm
    it up, and the last ones are not timed because some trainers fetch ahead.
    """

    MARGIN = 2

    def __init__(self, batches: Sequence[Any], steps: int, device: torch.device) -> None:
        self._batches, self._steps, self._device = batches, steps, device
        self._first = max(self.MARGIN, steps // 20)
        self._times: list[float] = []

    def __len__(self) -> int:
        return self._first + self._steps + self.MARGIN

    def __iter__(self) -> Iterator[Any]:
        batches, marks = self._batches, (self._first, self._first + self._steps)
        for index in range(len(self)):
            if index in marks:
                self._times.append(now(self._device))
            yield batches[index % len(batches)]

    @property
    def per_step(self) -> float:
        return (self._times[-1] - self._times[-2]) / self._steps
