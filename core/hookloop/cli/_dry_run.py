"""`--dry-run`: what a run would do, and a trial of its largest batch."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Iterator
from typing import Any

import click
import numpy as np
import pluggy
import torch

from .._api.recipe import eval_sets
from .._base import containers
from .._base.errors import EngineError
from .._engine import Engine
from .._loop.batch_source import Feed, length, set_epoch
from ..data import Batches
from ._console import warnings_only

_SCAN_SECONDS = 10
_CURVE_UPDATES = 1_000_000
_TRIAL_UPDATES = 2  # only the second forward has the optimizer's state beside it in memory
_TRIAL_BATCHES = 30  # a loss scaler may skip the first few


def describe(engine: Engine) -> None:
    """The engine has no run directory, and is of no use afterwards."""
    for label, text in _lines(engine):
        if engine.run.rank == 0:
            click.echo(f"{label:18}{text}")


def _lines(engine: Engine) -> Iterator[tuple[str, str]]:
    run, recipe = engine.run, engine.run.recipe
    engine._check_training()
    data = recipe.train_data
    parameters = list(run.model.parameters())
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
        yield f"{name} data", _accounts(each)
    yield from _curve(engine, steps)
    yield from _hooks(engine)
    yield "largest batch", f"{where}: {containers.describe(largest)}"
    yield "trial", _trial(engine, largest)


def _accounts(data: Any) -> str:
    batches = length(data)
    if not isinstance(data, Batches) or (batches is None and not data.accounts()["batches"]):
        return (
            f"{'an unknown number of' if batches is None else f'{batches:,}'} batches; padding is not known"
        )
    text = "{sequences:,} sequences in {batches:,} batches, {padding:.1%} padding, {filtered:,} filtered, "
    text += "{oversize:,} oversize" + " (of what was read)" * (batches is None)
    return text.format(**data.accounts())


def _largest(data: Any) -> tuple[Any, str]:
    shapes = data.shapes() if hasattr(data, "shapes") else None
    if shapes:
        number = max(range(len(shapes)), key=lambda each: (math.prod(shapes[each]), shapes[each][1]))
        batch = (
            data._batch(number) if isinstance(data, Batches) else next(itertools.islice(data, number, None))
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


def _curve(engine: Engine, steps: int | None) -> Iterator[tuple[str, str]]:
    """Play the counters through the engine's own schedule, taking every epoch to be like the first."""
    run, recipe, schedule = engine.run, engine.run.recipe, engine._loop.schedule
    ends = [run.epochs * steps if run.epochs and steps else None, recipe.max_updates]
    planned = min(filter(None, ends), default=None)
    total = min(planned or 1000, _CURVE_UPDATES) if recipe.schedule or recipe.lr_scheduler else 1
    shown = sorted({round(share * (total - 1)) for share in (0.02, 0.05, *np.linspace(0, 1, 11))})
    provided, rates = run.epoch_continuous is not None, {}
    for update in range(total) if recipe.lr_scheduler else shown:
        run.updates, run.epoch = update, update // steps + 1 if steps else 1
        run.global_train_step = update * recipe.accumulate * run.world_size
        run.epoch_continuous = None if not provided else update / steps if steps else None if update else 0.0
        schedule.advance()
        if update in shown:
            rates[update] = [float(group["lr"]) for each in run.optimizers for group in each.param_groups]
    run.updates = run.global_train_step = 0
    run.epoch, run.epoch_continuous = 1, 0.0 if provided else None
    schedule.stepped = _TRIAL_UPDATES  # the schedulers are spent, so the trial must not step them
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


def _hooks(engine: Engine) -> Iterator[tuple[str, str]]:
    plugins = engine._plugins
    for hook in ("setup", "pre_step", "run_ctx", "backward", "stages", "optimizer_step", "report"):
        if hook == "stages":
            for stage, transforms in itertools.groupby(plugins.transforms, lambda transform: transform.stage):
                yield f"Stage.{stage.name}", ", ".join(transform.plugin for transform in transforms)
            continue
        impls = reversed(getattr(plugins.manager.hook, hook).get_hookimpls())
        names = [impl.plugin_name + " (wrapper)" * (impl.wrapper or impl.hookwrapper) for impl in impls]
        yield hook, ", ".join(names) or ("(default)" if hook in ("backward", "optimizer_step") else "-")


def _trial(engine: Engine, batch: Any) -> str:
    run, recipe = engine.run, engine.run.recipe
    recipe.train_data, recipe.eval_data, recipe.eval_every = [batch] * _TRIAL_BATCHES, None, None
    recipe.max_updates, recipe.accumulate = _TRIAL_UPDATES, 1
    recipe.epochs = run.epochs = 1
    engine._loop.feed = Feed(run, engine._loop.ranks)
    _leave_out_loggers(engine._plugins.manager)
    began = time.perf_counter()
    with warnings_only():  # progress through this made-up epoch would mislead
        loss = engine.train()[-1].get("train/loss", math.nan)
    text = f"loss {loss:.4g} over {run.updates} updates, {time.perf_counter() - began:.2f} s with warm-up"
    if run.device.type == "cuda":
        text += f", peak memory {torch.cuda.max_memory_allocated(run.device) / 1e6:,.0f} MB"
    return text + (f"; {run.skipped} more were skipped" if run.skipped else "")


def _leave_out_loggers(manager: pluggy.PluginManager) -> None:
    """A plugin that only hears reports would write the trial's steps among those of a real run."""
    for plugin in manager.get_plugins():
        if {hook.name for hook in manager.get_hookcallers(plugin) or ()} <= {"setup", "report"}:
            manager.unregister(plugin)
