"""Whether the time for a step or the peak memory grows in a run that is ten times as long."""

import statistics
import sys
from functools import partial

import torch

from . import tiny
from ._compare import measure
from ._contenders import ours
from ._rounds import alternate, duration, in_a_new_process, ratio, show


def _train(device: torch.device, steps: int) -> tuple[float, float]:
    """Seconds per step, and the peak of this process's memory and the GPU's, in bytes."""
    import resource  # noqa: PLC0415 (Windows lacks it)

    per_step = measure(ours, tiny.work(device, steps)).per_step
    assert per_step is not None
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return per_step, peak + (torch.cuda.max_memory_allocated(device) if device.type == "cuda" else 0)


def main(device: torch.device, rounds: int = 9, steps: int = 3000) -> None:
    sides = {f"{count:,}": partial(in_a_new_process, _train, device, count) for count in (steps, 10 * steps)}
    columns = {name: list(zip(*results, strict=True)) for name, results in alternate(sides, rounds).items()}
    short_times, short_peaks = next(iter(columns.values()))
    rows = [
        [
            name,
            duration(times),
            ratio(times, short_times),
            f"{statistics.median(peaks) / 2**20:.1f} MiB",
            ratio(peaks, short_peaks),
        ]
        for name, (times, peaks) in columns.items()
    ]
    title = f"The perceptron in hookloop, each run in a new process; {rounds} rounds"
    show(title, ["steps", "per step", "ratio (range)", "peak memory", "ratio (range)"], rows)
