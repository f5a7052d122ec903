"""The checkpoints in a run directory, and finding a usable one."""

from __future__ import annotations

import logging
import math
import re
from pathlib import Path
from typing import Any

from .._base.errors import EngineError
from . import archive

log = logging.getLogger("hookloop")

FORMAT = 1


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
