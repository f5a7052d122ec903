"""Reading a run directory's checkpoints, and finding the newest one that is usable."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any, BinaryIO

from .._base.errors import EngineError
from . import archive
from .run_files import list_checkpoints
from .shard_files import ShardFiles
from .upgrade import DamagedError, upgrade

log = logging.getLogger("hookloop")


def read(path: Path, *, lazily: bool = False, opened: BinaryIO | None = None) -> dict[str, Any]:
    """One checkpoint, in the present format. Its shards are only verified: `assembled` reads them."""
    return checked(archive.read(path, lazily=lazily, opened=opened), path)


def checked(content: Any, path: Path) -> dict[str, Any]:
    """The same as `read`, for a file whose content has been read already."""
    state = upgrade(content, path)
    if files := ShardFiles.take_from(state, path):
        files.verify(path)
        state["shards"] = files
    return state


def assembled(state: dict[str, Any]) -> dict[str, Any]:
    """The checkpoint with whole tensors, whether or not it is sharded."""
    files: ShardFiles | None = state.pop("shards", None)
    return files.fill(state) if files else state


def newest(run_dir: Path, *, lazily: bool = False) -> tuple[int, dict[str, Any]] | None:
    """The newest usable checkpoint with its step. None only if there is no checkpoint at all."""
    problems = []
    for step, path in reversed(list_checkpoints(run_dir).items()):
        try:
            state = read(path, lazily=lazily)
        except DamagedError as error:
            problems.append(str(error))
            continue
        for problem in problems:
            log.warning("%s; using %s instead", problem, path.name)
        return step, state
    if problems:
        advice = "Restore one from a backup, or give another run directory to start over."
        raise EngineError("\n".join([f"no checkpoint in {run_dir} is usable:", *problems, advice]))
    return None
