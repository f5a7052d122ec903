"""Where a run stands, from its files alone. It imports no torch, and takes no lock."""

from __future__ import annotations

import collections
import contextlib
import json
import math
import pickle
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._persistence.lock import is_locked
from . import _config, _starts
from ._console import logger


@dataclass
class Summary:
    run_dir: str
    state: str
    reason: str | None
    epoch: int | None
    step: int
    metric: str
    best: float | None
    best_epoch: int | None
    settings: dict[str, Any]
    given: set[str]
    """The settings that a flag or a config has named."""


def is_run(folder: Path) -> bool:
    # A copy of a run's config does not make one, nor does another program's metrics.jsonl.
    begun = (folder / ".lock").is_file() and (folder / "checkpoints").is_dir()
    return begun or _config.holds_run(folder) or (folder / _starts.NAME).is_file()


def summarize(folder: Path) -> Summary:
    running = is_locked(folder)  # first, or a run that ends meanwhile would seem killed
    checkpoint, entries = _newest_checkpoint(folder), _starts.read(folder)
    counters, index = checkpoint.get("counters", {}), checkpoint.get("directory", {})
    state, reason = ("running", None) if running else _state(checkpoint, entries[-1] if entries else {})

    config = _config.read(path) if _config.is_written(path := folder / _config.NAME) else None
    epoch, step = counters.get("epoch"), counters.get("global_train_step", 0)
    unsaved = [each.get("settings") for each in entries if each["kind"] == "start" and each["step"] >= step]
    settings = (unsaved and unsaved[-1]) or index.get("settings") or _format_1_settings(checkpoint, config)
    settings = ({"recipe": config.recipe} if config else {}) | settings

    records = list(index.get("scores", {}).values())
    for line in _metrics(folder):
        epoch, step = line.get("epoch", epoch), line.get("step", step)
        records += [line] if line.get("kind") != "step" else []
    metric, mode = settings.get("monitor"), settings.get("monitor_mode")
    # An option of the recipe's function may have this name too, and mean something else.
    if not isinstance(metric, str) or "/" not in metric:
        metric, mode = index.get("metric", settings.get("checkpoints.metric", "dev/loss")), None
    mode = mode or index.get("mode", settings.get("checkpoints.mode"))
    scored = [each for each in records if _is_finite(each.get(metric))]
    scored.sort(key=lambda each: (each[metric] * (-1 if mode == "max" else 1), each.get("epoch", math.inf)))
    best = scored[0] if scored else {}
    given = set(config.set if config else ())
    return Summary(
        str(folder), state, reason, epoch, step, metric, best.get(metric), best.get("epoch"), settings, given
    )


def _state(checkpoint: dict[str, Any], last: dict[str, Any]) -> tuple[str, str | None]:
    """The last entry of starts.jsonl tells, unless a program that writes none has trained on."""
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


def _format_1_settings(checkpoint: dict[str, Any], config: _config.Config | None) -> dict[str, Any]:
    """As near to `run.settings` as the files allow."""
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


def _newest_checkpoint(folder: Path) -> dict[str, Any]:
    """Without its tensors, whose data is never read. Empty if there is none."""
    paths = sorted(folder.glob("checkpoints/step-*.pt"), reverse=True)
    for path in paths:
        # Damage shows as any exception at all, and a run may prune the file meanwhile.
        with contextlib.suppress(Exception), zipfile.ZipFile(path) as archive:
            (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            state: dict[str, Any] = _PlainUnpickler(archive.open(name)).load()
            if "counters" in state:
                return state
    if paths:
        logger.warning("no checkpoint in %s can be read", folder)
    return {}


class _Unread:
    """Stands for each object in a checkpoint that is not a plain value."""

    def __init__(self, *args: Any) -> None: ...

    def __setstate__(self, state: Any) -> None: ...


class _PlainUnpickler(pickle.Unpickler):
    """Imports nothing, so a file cannot run code."""

    def find_class(self, module: str, name: str) -> type:
        return collections.OrderedDict if (module, name) == ("collections", "OrderedDict") else _Unread

    def persistent_load(self, pid: Any) -> None:
        return None
