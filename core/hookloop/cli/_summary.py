"""Where a run stands, from its files alone. This module imports no torch, and takes no lock."""

from __future__ import annotations

import contextlib
import json
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import _config
from ._console import logger, secrets
from ._core import is_locked, run_files

STARTS = "starts.jsonl"


@dataclass
class Summary:
    """One row of `engine runs`."""

    run_dir: str
    state: str
    reason: str | None
    epoch: int | None
    step: int
    skipped: int
    metric: str
    best: float | None
    best_epoch: int | None
    settings: dict[str, Any]
    given: set[str]
    """The settings that a flag or a config has named."""
    metrics: set[str]
    """The names of all metrics that the run has."""


def summarize(folder: Path, metric: str | None = None, mode: str | None = None) -> Summary:
    """The run's state, and its best value of `metric`. By default that is the metric that the run follows."""
    running = is_locked(folder)  # first, or a run that ends meanwhile would seem killed
    checkpoint, entries = run_files.newest_outline(folder), read_starts(folder)
    if not checkpoint and run_files.list_checkpoints(folder):
        logger.warning("no checkpoint in %s can be read", folder)
    counters, index = checkpoint.get("counters", {}), checkpoint.get("directory", {})
    state, reason = ("running", None) if running else _state(checkpoint, entries[-1] if entries else {})

    path = folder / _config.NAME  # only its owner can read one that holds a secret
    config = _config.read(path) if os.access(path, os.R_OK) and _config.is_written(path) else None
    epoch, step = counters.get("epoch"), counters.get("global_train_step", 0)
    unsaved = [each.get("settings") for each in entries if each["kind"] == "start" and each["step"] >= step]
    settings = (unsaved and unsaved[-1]) or index.get("settings") or _settings_by_config(checkpoint, config)
    secrets.learn(settings)  # an older release has recorded them
    settings = secrets.value(({"recipe": config.recipe} if config else {}) | settings)

    records, skips = list(index.get("scores", {}).values()), 0
    for line in _metrics(folder):
        epoch, step = line.get("epoch", epoch), line.get("step", step)
        records += [line] if line.get("kind") != "step" else []
        skips += line.get("skipped", 0) if line.get("kind") == "epoch" else 0
    modes = _followed_metrics(settings, index)
    metric = metric or next(iter(modes))
    sign = -1 if (mode or modes.get(metric)) == "max" else 1
    scored = [each for each in records if _is_finite(each.get(metric))]
    best: dict[str, Any] = min(
        scored, key=lambda each: (sign * each[metric], each.get("epoch", math.inf)), default={}
    )
    return Summary(
        run_dir=str(folder),
        state=state,
        reason=reason,
        epoch=epoch,
        step=step,
        skipped=max(skips, counters.get("skipped", 0)),
        metric=metric,
        best=best.get(metric),
        best_epoch=best.get("epoch"),
        settings=settings,
        given=set(config.set if config else ()),
        metrics={key for each in records for key in each if "/" in key},
    )


def read_starts(run_dir: Path) -> list[dict[str, Any]]:
    """The entries of starts.jsonl, without any that a kill has cut short."""
    entries = []
    with contextlib.suppress(OSError):
        for line in (run_dir / STARTS).read_bytes().splitlines():
            with contextlib.suppress(ValueError):
                entries.append(json.loads(line))
    return [entry for entry in entries if isinstance(entry, dict) and {"kind", "step"} <= entry.keys()]


def _followed_metrics(settings: dict[str, Any], index: dict[str, Any]) -> dict[str, Any]:
    """The recipe's monitor and the checkpoints' metric, in that order, each with its mode."""
    modes, monitor = {}, settings.get("monitor")
    if isinstance(monitor, str) and "/" in monitor:  # else it is an option of the recipe's function
        modes[monitor] = settings.get("monitor_mode")
    metric = index.get("metric", settings.get("checkpoints.metric", "dev/loss"))
    modes.setdefault(metric, index.get("mode", settings.get("checkpoints.mode")))
    return modes


def _state(checkpoint: dict[str, Any], last: dict[str, Any]) -> tuple[str, str | None]:
    """The state and its reason, by the last entry of starts.jsonl unless an app has trained on."""
    current = bool(last) and last["step"] >= checkpoint.get("counters", {}).get("global_train_step", 0)
    if current and last["kind"] == "end":
        return last["state"], last["reason"]
    if not current and checkpoint and _is_done(checkpoint):
        return "done", checkpoint.get("finished")
    return "stopped", "killed" if last.get("kind") == "start" else None


def _is_done(checkpoint: dict[str, Any]) -> bool:
    counters, limits = checkpoint["counters"], checkpoint["settings"]["recipe"]
    position = checkpoint["position"]["epoch"]
    last_epoch = limits["epochs"] or (math.inf if limits["max_updates"] else 1)
    all_epochs = position == "done" and counters["epoch"] >= last_epoch
    all_updates = position in ("cut", "done") and counters["updates"] >= (limits["max_updates"] or math.inf)
    return bool(checkpoint.get("finished") or all_epochs or all_updates)


def _settings_by_config(checkpoint: dict[str, Any], config: _config.Config | None) -> dict[str, Any]:
    """The nearest thing to `run.settings`, for a run that has not recorded those."""
    settings: dict[str, Any] = dict(checkpoint.get("settings", {}).get("recipe", {}))
    for key, value in (config.defaults | config.set if config else {}).items():
        if isinstance(value, dict):
            settings |= {f"{key}.{inner}": item for inner, item in value.items()}
        else:
            settings["plugins" if key == "all_plugins" else key] = None if value == "none" else value
    return settings


def _is_finite(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _metrics(folder: Path) -> Iterator[dict[str, Any]]:
    """The lines of metrics.jsonl. Of each stretch of steps, which are nearly all of it, only the last."""
    lines: list[bytes] = []
    with contextlib.suppress(FileNotFoundError), (folder / "metrics.jsonl").open("rb") as file:
        after_step = False
        for line in file:
            is_step = line.startswith(b'{"kind": "step"')
            if is_step and after_step and line.endswith(b"\n"):
                lines.pop()
            lines.append(line)
            after_step = is_step
    for line in lines:
        with contextlib.suppress(ValueError):  # it is being written, or was cut short
            if isinstance(entry := json.loads(line), dict):
                yield entry
