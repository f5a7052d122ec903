"""Alternating rounds, and the table of their ratios."""

import gc
import multiprocessing
import statistics
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")


def alternate(sides: Mapping[str, Callable[[], Result]], rounds: int) -> dict[str, list[Result]]:
    """Each round runs every side once, and starts one side further on, so that drift falls on all alike."""
    results: dict[str, list[Result]] = {name: [] for name in sides}
    names = list(sides)
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            gc.collect()
            results[name].append(sides[name]())
    return results


def in_a_new_process(function: Callable[..., Result], *arguments: Any) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,)) as process:
        return process.submit(function, *arguments).result()


def ratio(values: Sequence[float], baseline: Sequence[float]) -> str:
    """The median of the rounds' own ratios, with the lowest and the highest."""
    ratios = [value / base for value, base in zip(values, baseline, strict=True)]
    spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(ratios) > 1 else ""
    return f"{statistics.median(ratios):.2f}x{spread}"


def duration(seconds: Sequence[float]) -> str:
    """Their median."""
    middle = statistics.median(seconds)
    unit, scale = ("s", 1) if middle >= 1 else ("ms", 1e3) if middle >= 1e-3 else ("us", 1e6)
    return f"{middle * scale:.3g} {unit}" if middle * scale < 999.5 else f"{middle * scale:.0f} {unit}"


def show(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """As Markdown, to be read here or pasted into the docs."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    print(f"\n{title}\n")
    for row in [header, ["-" * width for width in widths], *rows]:
        print("| " + " | ".join(map(str.ljust, row, widths)) + " |", flush=True)
