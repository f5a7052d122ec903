"""The checkpoints in a run directory, and finding a usable one."""

from __future__ import annotations

import logging
import math
import os
import re
from pathlib import Path
from typing import Any

from .._base.errors import EngineError
from . import archive
from .shard_files import ShardFiles

log = logging.getLogger("hookloop")

FORMAT = 2


def path_of(run_dir: Path, step: int) -> Path:
    return run_dir / "checkpoints" / f"step-{step:010d}.pt"


def listed(run_dir: Path) -> dict[int, Path]:
    """The checkpoints by their step, oldest first."""
    folder = run_dir / "checkpoints"
    try:
        names = os.listdir(folder)  # `glob` would take a folder that it cannot read for an empty one
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise EngineError(f"cannot list {folder}: {error.strerror}; mend that and start again") from error
    matches = (re.fullmatch(r"step-([0-9]+)\.pt", name) for name in names)
    return dict(sorted((int(match[1]), folder / match[0]) for match in matches if match))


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


def read(path: Path, *, lazily: bool = False) -> dict[str, Any]:
    """A sharded one's files are verified, and `assembled` reads them."""
    return checked(archive.read(path, lazily=lazily), path)


def checked(state: Any, path: Path) -> dict[str, Any]:
    check_format(state, path)
    if files := ShardFiles.take_from(state, path):
        files.verify(path)
        state["shards"] = files
    return state  # type: ignore[no-any-return]


def assembled(state: dict[str, Any]) -> dict[str, Any]:
    """With whole tensors, whether or not the checkpoint is sharded."""
    files: ShardFiles | None = state.pop("shards", None)
    return files.fill(state) if files else state


def newest(run_dir: Path, *, lazily: bool = False) -> tuple[int, dict[str, Any]] | None:
    """The newest usable checkpoint with its step. None only if there is no checkpoint at all."""
    problems = []
    for step, path in reversed(listed(run_dir).items()):
        try:
            state = read(path, lazily=lazily)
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
