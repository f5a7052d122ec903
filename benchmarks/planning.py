"""Time and memory of planning an epoch from given lengths."""

import time
import tracemalloc
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

from hookloop.data import Batches

from ._rounds import alternate, duration, show


def plan(lengths: np.ndarray) -> int:
    items = [{"audio": np.zeros(1, np.float32)}] * len(lengths)
    return len(Batches(items, lengths=lengths, max_frames=20_000, max_seqs=200, order="laplace"))


def seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def peak_megabytes(work: Callable[[], object]) -> float:
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def main(device: torch.device, rounds: int = 3, sizes: Sequence[int] = (1_000_000, 10_000_000)) -> None:
    """Planning runs on the CPU, whatever the device."""
    works = {f"{size:,}": partial(plan, np.random.default_rng(0).integers(50, 2000, size)) for size in sizes}
    times = alternate({name: partial(seconds, work) for name, work in works.items()}, rounds)
    # Tracing slows the work down, so it gets a run of its own.
    rows = [[name, duration(times[name]), f"{peak_megabytes(work):.0f} MB"] for name, work in works.items()]
    show("Planning a laplace epoch from given lengths", ["Sequences", "CPU time", "Peak memory"], rows)
