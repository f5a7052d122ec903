"""Ten times the steps: does anything grow?"""

import multiprocessing
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch

from . import tiny
from ._compare import measure
from ._contenders import ours
from ._rounds import alternate, duration, ratio, show


def _train(device: torch.device, steps: int) -> tuple[float, float]:
    """Seconds per step, and the peak of this process's memory and the GPU's, in bytes."""
    import resource

    torch.set_num_threads(1)
    per_step = measure(ours, tiny.work(device, steps)).per_step
    assert per_step is not None
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return per_step, peak + (torch.cuda.max_memory_allocated(device) if device.type == "cuda" else 0)


def _in_a_new_process(device: torch.device, steps: int) -> tuple[float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_train, device, steps).result()


def main(device: torch.device, rounds: int = 9, steps: int = 3000) -> None:
    sides = {f"{count:,}": partial(_in_a_new_process, device, count) for count in (steps, 10 * steps)}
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
