"""`--dry-run`: what a run would do, and a trial of its largest batch."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import click
import numpy as np
import torch

from .._api.metrics import is_loss
from .._api.recipe import eval_sets
from .._api.run import Run
from .._api.run_state import RunState
from .._base import containers
from .._base.device import ask
from .._base.errors import EngineError
from .._base.loaders import length, set_epoch
from .._engine import Engine
from .._optim.choose_schedule import make_schedule
from .._plugins.manager import Trace
from ..data import Batches
from ._accounts import describe_data
from ._console import printable, warnings_only
from ._job import Build

_SCAN_SECONDS = 10
_WASTEFUL = 0.3  # the share of padding from which cutting batches pays
_CURVE_UPDATES = 1_000_000
_TRIAL_UPDATES = 2  # only the second forward has the optimizer's state beside it in memory
_TRIAL_WINDOWS = 30  # a loss scaler may skip the first few


def describe(build: Build, trace: Trace | None) -> None:
    calls = _Calls(trace)
    engine = build.engine(trace=calls)  # it has no run directory, and is of no use afterwards
    with engine.open():
        for label, text in _lines(engine, calls):
            if engine.run.rank == 0:
                click.echo(printable(f"{label:18}{text}", keep="\n"))


class _Calls:
    """The engine's `trace`: notes who is called where, and leaves the loggers out of the trial."""

    def __init__(self, inner: Trace | None) -> None:
        self._inner = inner
        self.all: list[tuple[str, str]] = []

    def __call__(self, place: str, plugin: str, function: Callable[..., Any]) -> Callable[..., Any]:
        self.all.append((place, plugin))
        function = self._inner(place, plugin, function) if self._inner else function
        if place != "report":
            return function
        return lambda *args: None if self._is_logger(plugin) else function(*args)

    def _is_logger(self, plugin: str) -> bool:
        """One that only hears reports would write the trial's steps among those of a real run."""
        return {place for place, owner in self.all if owner == plugin} <= {
            "setup",
            "pre_train",
            "post_save",
            "report",
        }


def _lines(engine: Engine, calls: _Calls) -> Iterator[tuple[str, str]]:
    run, recipe = engine.run, engine.run.recipe
    data = recipe.train_data
    parameters = [p for p in run.model.parameters() if not torch.nn.parameter.is_lazy(p)]
    total, trained = sum(p.numel() for p in parameters), sum(p.numel() for p in parameters if p.requires_grad)
    megabytes = sum(p.nbytes for p in parameters) / 1e6
    yield "device", f"{run.device}" + f", {run.world_size} ranks" * (run.world_size > 1)
    yield "parameters", f"{total:,} ({trained:,} trainable, {megabytes:,.1f} MB)"
    yield "optimizer", ", ".join(type(optimizer).__name__ for optimizer in run.optimizers)

    set_epoch(data, 1)
    largest, where = _largest(data)
    batches = length(data)
    steps = None if batches is None else math.ceil(batches / recipe.accumulate)
    yield "steps per epoch", "unknown" if steps is None else f"{batches:,} batches, {steps:,} updates"
    for name, each in {"train": data, **eval_sets(recipe)}.items():
        text, padding = describe_data(each)
        yield f"{name} data", text
        if name == "train" and padding >= _WASTEFUL and not any(p == "split_batch" for p, _ in calls.all):
            yield "", "--plugin microbatch would spare most of that padding, and give the same updates"
    yield from _curve(run, steps)
    yield from _hooks(calls.all)
    yield "largest batch", f"{where}: {containers.describe(largest)}"
    yield "trial", _trial(engine, largest)


def _largest(data: Any) -> tuple[Any, str]:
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
    """Play the counters through a schedule like the engine's, taking every epoch to be like the first."""
    live = RunState()
    run, recipe, counters = dataclasses.replace(run, _state=live), run.recipe, live.counters
    groups = [group for optimizer in run.optimizers for group in optimizer.param_groups]
    before = [dict(group) for group in groups]
    for group in groups:  # a new scheduler starts from the initial rate, and may write into a tensor
        group["lr"] = copy.deepcopy(group.get("initial_lr", group.get("lr")))
    schedule = make_schedule(run)
    ends = [run.epochs * steps if run.epochs and steps else None, recipe.max_updates]
    planned = min(filter(None, ends), default=None)
    total = min(planned or 1000, _CURVE_UPDATES) if recipe.schedule or recipe.lr_scheduler else 1
    shown = sorted({round(share * (total - 1)) for share in (0.02, 0.05, *np.linspace(0, 1, 11))})
    provided, rates = run.epoch_continuous is not None, {}
    for update in range(total) if recipe.lr_scheduler else shown:
        counters.updates, counters.epoch = update, update // steps + 1 if steps else 1
        counters.global_train_step = update * recipe.accumulate * run.world_size
        run.epoch_continuous = None if not provided else update / steps if steps else None if update else 0.0
        schedule.advance()
        if update in shown:
            rates[update] = [float(group["lr"]) for group in groups]
    for group, values in zip(groups, before, strict=True):
        group.update(values)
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
    stages = dict.fromkeys(place for place, _ in calls if place.startswith("Stage."))
    for hook in (
        "strategy",
        "setup",
        "pre_train",
        "pre_step",
        "split_batch",
        "run_ctx",
        "post_step",
        "backward",
        *stages,
        "optimizer_step",
        "eval_ctx",
        "post_save",
        "report",
    ):
        names = [plugin + place.removeprefix(hook) for place, plugin in calls if place.split()[0] == hook]
        yield hook, "(default)" if names == [f"(default {hook})"] else ", ".join(names) or "-"


def _trial(engine: Engine, batch: Any) -> str:
    run, recipe = engine.run, engine.run.recipe
    # Whole windows: from the second batch on, gradients lie beside the activations, and batches pile up.
    recipe.train_data = [batch] * (_TRIAL_WINDOWS * recipe.accumulate)
    recipe.max_updates, recipe.eval_data, recipe.eval_every = _TRIAL_UPDATES, None, None
    recipe.epochs = 1
    began = time.perf_counter()
    with warnings_only():  # progress through this made-up epoch would mislead
        means = engine.train()[-1]
    losses = [f"{key.removeprefix('train/')} {value:.4g}" for key, value in means.items() if is_loss(key)]
    text = f"{', '.join(losses) or 'no loss'} over {run.updates} updates"
    text += f", {time.perf_counter() - began:.2f} s with warm-up"
    if peak := ask(run.device, "max_memory_allocated"):
        text += f", peak memory {peak(run.device) / 1e6:,.0f} MB"
    return text + (f"; {run.skipped} more were skipped" if run.skipped else "")
