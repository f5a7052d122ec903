"""Which checkpoints a run directory keeps, and finding a usable one."""

from __future__ import annotations

import logging
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from .._base.errors import EngineError, require_int, suggest
from . import archive

log = logging.getLogger("hookloop")

FORMAT = 1


@dataclass(frozen=True)
class Checkpoints:
    """When to save, besides each epoch's end and a stop, and what to keep."""

    every: int | None = None
    """Windows between two saves."""
    minutes: float | None = 10
    """Time between two saves."""
    keep_last: int = 2
    keep_best: int = 1
    keep_epochs: Sequence[int] = ()
    metric: str = "dev/loss"
    mode: Literal["min", "max"] = "min"

    def __post_init__(self) -> None:
        require_int("checkpoints.every", self.every, 1, optional=True)
        require_int("checkpoints.keep_last", self.keep_last, 1)
        require_int("checkpoints.keep_best", self.keep_best, 0)
        if not isinstance(self.keep_epochs, Sequence | set | frozenset):
            raise EngineError(f"checkpoints.keep_epochs must be a list of epochs, not {self.keep_epochs!r}")
        for epoch in self.keep_epochs:
            require_int("each of checkpoints.keep_epochs", epoch, 1)
        if self.minutes is not None and not (isinstance(self.minutes, int | float) and self.minutes > 0):
            raise EngineError(f"checkpoints.minutes must be more than 0, or None, not {self.minutes!r}")
        if self.mode not in ("min", "max"):
            raise EngineError(
                f"unknown checkpoints.mode {self.mode!r}{suggest(str(self.mode), ['min', 'max'])}"
            )


def path_of(run_dir: Path, step: int) -> Path:
    return run_dir / "checkpoints" / f"step-{step:010d}.pt"


def listed(run_dir: Path) -> dict[int, Path]:
    """The checkpoints by their step, oldest first."""
    names = (re.fullmatch(r"step-(\d+)\.pt", path.name) for path in (run_dir / "checkpoints").glob("*.pt"))
    return dict(sorted((int(name[1]), run_dir / "checkpoints" / name[0]) for name in names if name))


def ranked(scores: dict[int, dict[str, float]], metric: str, mode: str) -> list[int]:
    """The steps with a finite value of the metric, best first; of equals, the earlier."""
    values = {
        step: each[metric] for step, each in scores.items() if math.isfinite(each.get(metric, math.nan))
    }
    return sorted(values, key=lambda step: (values[step] if mode == "min" else -values[step], step))


def check_format(state: Any, source: object) -> None:
    if not isinstance(state, dict) or not isinstance(state.get("format"), int):
        raise archive.DamagedError(f"{source} is not a hookloop checkpoint; load_weights takes plain weights")
    if state["format"] > FORMAT:
        raise EngineError(
            f"{source} has format {state['format']}, and this hookloop reads up to {FORMAT}; upgrade it"
        )


def read(path: Path) -> dict[str, Any]:
    state: dict[str, Any] = archive.read(path)
    check_format(state, path)
    return state


def newest(run_dir: Path) -> tuple[int, dict[str, Any]] | None:
    """The newest usable checkpoint with its step. None only if there is no checkpoint at all."""
    problems = []
    for step, path in reversed(listed(run_dir).items()):
        try:
            state = read(path)
        except archive.DamagedError as error:
            problems.append(str(error))
            continue
        for problem in problems:
            log.warning("%s; using %s instead", problem, path.name)
        return step, state
    if problems:
        advice = "Restore one from a backup, or give another run directory to start over."
        raise EngineError("\n".join([f"no checkpoint in {run_dir} is usable:", *problems, advice]))
    return None


def find(run_dir: Path, which: str = "last") -> dict[str, Any]:
    """The last or the best checkpoint of a run."""
    run_dir = Path(run_dir)
    if (found := newest(run_dir)) is None:
        raise EngineError(f"there is no checkpoint in {run_dir}")
    step, state = found
    if which == "last":
        return state
    book, paths = state["directory"], listed(run_dir)
    for best in ranked(book["scores"], book["metric"], book["mode"])[:1]:
        if best in paths:
            return state if best == step else read(paths[best])
        raise EngineError(f"the best checkpoint, of step {best}, is no longer in {run_dir}")
    raise EngineError(f"there is no best checkpoint in {run_dir}: none has a value of {book['metric']!r}")
