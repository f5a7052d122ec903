"""`--dry-run`: what a run would do, and a trial of its largest batch."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import click
import numpy as np
import torch

from .. import Engine, EngineError, Run
from ..data import Batches
from ._accounts import summarize_data
from ._build import Build
from ._console import printable, warnings_only
from ._core_torch import HOOKS, containers, loaders, preview_rates
from ._trace import Timings

_SCAN_SECONDS = 10
_WASTEFUL = 0.3  # the share of padding from which cutting batches pays
_CURVE_UPDATES = 1_000_000
_TRIAL_UPDATES = 2  # only the second forward has the optimizer's state beside it in memory
_TRIAL_WINDOWS = 30  # a loss scaler may skip the first few


def show(build: Build, trace: Timings | None) -> None:
    """Print what the run would do."""
    calls = _Calls(trace)
    engine = build.engine(trace=calls)  # it has no run directory, and is of no use afterwards
    with engine.open():
        for label, text in _lines(engine, calls):
            if engine.run.rank == 0:
                click.echo(printable(f"{label:18}{text}", keep="\n"))


class _Calls:
    """The engine's `trace`: notes who is called where, and leaves the loggers out of the trial."""

    def __init__(self, inner: Timings | None) -> None:
        self._inner = inner
        self.all: list[tuple[str, str]] = []

    def __call__(self, place: str, plugin: str, function: Callable[..., Any]) -> Callable[..., Any]:
        self.all.append((place, plugin))
        function = self._inner(place, plugin, function) if self._inner else function
        if place != "report":
            return function
        return lambda *args: None if self._is_logger(plugin) else function(*args)

    def _is_logger(self, plugin: str) -> bool:
        """Whether the plugin only listens. It would write the trial's steps among those of a real run."""
        listening = {"setup", "pre_train", "post_save", "report"}
        return {place for place, owner in self.all if owner == plugin} <= listening


def _lines(engine: Engine, calls: _Calls) -> Iterator[tuple[str, str]]:
    run, recipe = engine.run, engine.run.recipe
    data = recipe.train_data
    parameters = [p for p in run.model.parameters() if not torch.nn.parameter.is_lazy(p)]
    total, trained = sum(p.numel() for p in parameters), sum(p.numel() for p in parameters if p.requires_grad)
    megabytes = sum(p.nbytes for p in parameters) / 1e6
    yield "device", f"{run.device}" + f", {run.world_size} ranks" * (run.world_size > 1)
    yield "parameters", f"{total:,} ({trained:,} trainable, {megabytes:,.1f} MB)"
    yield "optimizer", ", ".join(type(optimizer).__name__ for optimizer in run.optimizers)

    loaders.set_epoch(data, 1)
    largest, where = _largest(data)
    batches = _batches_per_rank(run, data)
    steps = None if batches is None else math.ceil(batches / recipe.accumulate)
    yield "steps per epoch", "unknown" if steps is None else f"{batches:,} batches, {steps:,} updates"
    spares_padding = "pack" in run.settings["plugins"] or any(
        place == "split_batch" for place, _ in calls.all
    )
    for name, each in {"train": data, **run.eval_sets}.items():
        text, padding = summarize_data(each)
        yield f"{name} data", text
        if name == "train" and padding >= _WASTEFUL and not spares_padding:
            yield "", "--plugin microbatch would spare most of that padding, and give the same updates"
    yield from _curve(run, steps)
    yield from _hooks(calls.all)
    yield "largest batch", f"{where}: {containers.describe(largest)}"
    yield "trial", _trial(engine, largest)


def _batches_per_rank(run: Run, data: Any) -> int | None:
    """Data of the same length on all ranks is taken to be the same, which the engine will divide."""
    batches = loaders.length(data)
    sampler = getattr(getattr(data, "batch_sampler", None), "sampler", None)
    is_divided = isinstance(data, Batches) or hasattr(sampler, "num_replicas")
    if len(set(run.gather(batches))) > 1 or batches is None or is_divided:
        return batches
    return math.ceil(batches / run.world_size)


def _largest(data: Any) -> tuple[Any, str]:
    """The batch with the most elements, and where it is in the data."""
    shapes = data.shapes() if hasattr(data, "shapes") else None
    if shapes:
        number = max(range(len(shapes)), key=lambda each: (math.prod(shapes[each]), shapes[each][1]))
        batch = (
            data.batch(number) if isinstance(data, Batches) else next(itertools.islice(data, number, None))
        )
        return batch, f"number {number + 1} of {len(shapes)}"
    largest, most, until = None, -1, time.monotonic() + _SCAN_SECONDS
    for seen, batch in enumerate(data, 1):
        size = sum(
            math.prod(x.shape) for x in containers.leaves(batch) if isinstance(x, torch.Tensor | np.ndarray)
        )
        if size > most:
            largest, most, number = batch, size, seen
        if time.monotonic() > until:
            return largest, f"number {number} of the first {seen}"
    if most < 0:
        raise EngineError("train_data is empty")
    return largest, f"number {number} of {seen}"


def _curve(run: Run, steps: int | None) -> Iterator[tuple[str, str]]:
    """The learning rate over the run, as a bar chart. Every epoch is taken to be as long as the first."""
    recipe = run.recipe
    ends = [run.epochs * steps if run.epochs and steps else None, recipe.max_updates]
    planned = min(filter(None, ends), default=None)
    total = min(planned or 1000, _CURVE_UPDATES) if recipe.schedule or recipe.lr_scheduler else 1
    shown = sorted({round(share * (total - 1)) for share in (0.02, 0.05, *np.linspace(0, 1, 11))})
    rates = preview_rates(run, shown, steps)
    yield (
        "learning rate",
        "constant" if total == 1 else "by update" + f", the first {total:,}" * (total != planned),
    )
    peak = max(each[0] for each in rates.values()) or 1
    for update, each in rates.items():
        bar = "#" * round(30 * each[0] / peak) * (total > 1)
        yield (
            "",
            f"{update + 1:>9,}  {' '.join(f'{rate:<9.3g}' for rate in dict.fromkeys(each))} {bar}".rstrip(),
        )


def _hooks(calls: list[tuple[str, str]]) -> Iterator[tuple[str, str]]:
    """Each hook and stage, with its plugins in the order of their calls."""
    stages = dict.fromkeys(place for place, _ in calls if place.startswith("Stage."))
    for hook in [each for name in HOOKS for each in (stages if name == "grad_transforms" else [name])]:
        names = [plugin + place.removeprefix(hook) for place, plugin in calls if place.split()[0] == hook]
        yield hook, "(default)" if names == [f"(default {hook})"] else ", ".join(names) or "-"


def _trial(engine: Engine, batch: Any) -> str:
    """Make two updates on the batch, and describe their loss, time and memory."""
    run, recipe = engine.run, engine.run.recipe
    # Whole windows: from the second batch on, gradients lie beside the activations, and batches pile up.
    recipe.train_data = [batch] * (_TRIAL_WINDOWS * recipe.accumulate * run.world_size)
    recipe.max_updates, recipe.eval_data, recipe.eval_every = _TRIAL_UPDATES, None, None
    recipe.epochs = 1
    began = time.perf_counter()
    with warnings_only():  # progress through this made-up epoch would mislead
        means = engine.train()[-1]
    losses = [
        f"{key.removeprefix('train/')} {value:.4g}" for key, value in means.items() if key.endswith("/loss")
    ]
    text = f"{', '.join(losses) or 'no loss'} over {run.updates} updates"
    text += f", {time.perf_counter() - began:.2f} s with warm-up"
    if peak := getattr(getattr(torch, run.device.type, None), "max_memory_allocated", None):
        text += f", peak memory {peak(run.device) / 1e6:,.0f} MB"
    return text + (f"; {run.skipped} more were skipped" if run.skipped else "")
