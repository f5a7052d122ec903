"""The files of a run directory, and a quick look into its checkpoints. This module imports no torch."""

from __future__ import annotations

import collections
import fnmatch
import os
import pickle
import re
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from .._base.errors import EngineError
from .upgrade import upgrade

_OWN = (
    "config.toml",
    "metrics.jsonl*",
    "starts.jsonl",
    "log.txt",
    ".lock",
    "nonfinite-step-*.pt",
    "checkpoints",
    "checkpoints/step-*",
    "lengths/*",
    "recipes/*.py",
    "rows/*.jsonl",
)


def checkpoint_path(run_dir: Path, step: int) -> Path:
    return run_dir / "checkpoints" / f"step-{step:010d}.pt"


def list_checkpoints(run_dir: Path) -> dict[int, Path]:
    """The checkpoint files by their step, oldest first."""
    folder = run_dir / "checkpoints"
    try:
        names = os.listdir(folder)  # `glob` would take a folder that it cannot read for an empty one
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        raise EngineError(f"cannot list {folder}: {error.strerror}; mend that and start again") from error
    matches = (re.fullmatch(r"step-([0-9]+)\.pt", name) for name in names)
    return dict(sorted((int(match[1]), folder / match[0]) for match in matches if match))


def is_run(folder: Path) -> bool:
    """Whether a run has begun here. A copy of a run's config, or any metrics.jsonl, does not make one."""
    begun = os.path.isfile(folder / ".lock") and os.path.isdir(folder / "checkpoints")
    return begun or os.path.isfile(folder / "starts.jsonl") or any(folder.glob("checkpoints/step-*.pt"))


def is_run_file(path: Path) -> bool:
    """Whether `path` is a name under which a run, any run, writes for itself."""
    path = path.resolve()
    names = {folder: path.relative_to(folder).as_posix().lower() for folder in path.parents[:2]}
    return any(fnmatch.fnmatch(names[folder], own) and is_run(folder) for folder in names for own in _OWN)


def read_outline(path: Path) -> dict[str, Any]:
    """A checkpoint with a placeholder for each tensor, whose data is not read. Empty if it is unreadable."""
    # Damage shows as any exception at all, and a run may prune the file meanwhile.
    with suppress(Exception), zipfile.ZipFile(path) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        return upgrade(_PlainUnpickler(archive.open(name)).load(), path)
    return {}


def newest_outline(run_dir: Path) -> dict[str, Any]:
    """`read_outline` of the newest checkpoint that can be read. Empty if there is none."""
    return next(filter(None, map(read_outline, reversed(list_checkpoints(run_dir).values()))), {})


class _Placeholder:
    """Stands for each object in a checkpoint that is not a plain value."""

    def __init__(self, *args: Any) -> None: ...

    def __setstate__(self, state: Any) -> None: ...

    def __setitem__(self, key: Any, value: Any) -> None: ...


class _PlainUnpickler(pickle.Unpickler):
    """Imports nothing, so a file cannot run code."""

    def find_class(self, module: str, name: str) -> type:
        return collections.OrderedDict if (module, name) == ("collections", "OrderedDict") else _Placeholder

    def persistent_load(self, pid: Any) -> None:
        return None
