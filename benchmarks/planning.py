"""Time and memory of planning an epoch from given lengths: `python -m benchmarks.planning`."""

import argparse
import time
import tracemalloc
from collections.abc import Callable
from functools import partial

import numpy as np

from hookloop.data import Batches


def plan(lengths: np.ndarray, order: str) -> int:
    items = [{"audio": np.zeros(1, np.float32)}] * len(lengths)
    return len(Batches(items, lengths=lengths, max_frames=20_000, max_seqs=200, order=order))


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--orders", nargs="+", default=["laplace"])
    options = parser.parse_args()
    print(f"{'order':<16}{'sequences':>12}{'CPU seconds':>14}{'peak MB':>10}")
    for order in options.orders:
        for size in options.sizes:
            work = partial(plan, np.random.default_rng(0).integers(50, 2000, size), order)
            # Tracing slows the work down, so it gets a run of its own.
            print(f"{order:<16}{size:>12,}{seconds(work):>14.2f}{peak_megabytes(work):>10.0f}", flush=True)


if __name__ == "__main__":
    main()
