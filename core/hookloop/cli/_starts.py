"""starts.jsonl and recipes/: what each start of a run was made with, and how it ended."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import platform
import shlex
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from datetime import datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from .. import Engine, Run
from . import _config
from ._console import logger, secrets
from ._core import EngineError, registry
from ._output import writing
from ._summary import STARTS, read_starts


class Start:
    """The record of one start of `engine run`."""

    def __init__(self, recipe: str, command: list[str], run_dir: Path) -> None:
        self._where, self._command, self._run_dir = _config.split(recipe)[0], command, run_dir
        self._directory = Path.cwd()
        # Read at once: building the recipe may take minutes, in which its file is edited for the next run.
        self._source = _contents(Path(self._where)) if os.path.isabs(self._where) else None

    @functools.cached_property
    def _recipe(self) -> tuple[Path, bytes | None]:
        """The recipe's file and its source. A module's file is known once it has been imported."""
        file = Path(getattr(sys.modules.get(self._where), "__file__", None) or self._where)
        return file, self._source or _contents(file)

    @property
    def _copy(self) -> str | None:
        _, source = self._recipe
        return f"recipes/{hashlib.sha256(source).hexdigest()[:12]}.py" if source else None

    def report_changed_recipe(self, run: Run, run_dir: Path) -> None:
        """Warn if the recipe's file is not the one that has trained the checkpoint from `run_dir`."""
        # A start at this step or beyond it has left nothing in the checkpoint.
        starts = [each for each in read_starts(run_dir) if each["kind"] == "start"]
        copies = [each.get("recipe_copy") for each in starts if each["step"] < run.global_train_step]
        if copies and copies[-1] and self._copy not in (None, copies[-1]):
            compare = shlex.join(["diff", str(run_dir / copies[-1]), str(self._recipe[0])])
            logger.warning("the recipe file has changed since the checkpoint was trained; see: %s", compare)

    @contextlib.contextmanager
    def recording(self, engine: Engine, why_stopped: Callable[[], str | None]) -> Iterator[None]:
        """Record the start, and the end when the block is left. Only rank 0 does this."""
        run, (file, source) = engine.run, self._recipe
        if source and self._copy and not (self._run_dir / self._copy).exists():
            with writing(self._run_dir / self._copy) as temporary:
                temporary.write_bytes(os.fsencode(secrets.source(os.fsdecode(source))))
        self._append(
            "start",
            run,
            command=shlex.join(map(_without_secrets, self._command)),
            directory=str(self._directory),
            host=socket.gethostname(),
            device=str(run.device),
            device_name=_device_name(run),
            world_size=run.world_size,
            versions=_versions(run),
            git=_git(file.parent),
            recipe=str(file),
            recipe_copy=self._copy,
            settings=run.settings,
        )
        try:
            yield
        except Exception as error:
            kind = "" if isinstance(error, EngineError) else f"{type(error).__name__}: "
            self._append(
                "end", run, state="failed", reason=kind + secrets.text(str(error)).partition("\n")[0][:200]
            )
            raise
        if engine.done:
            self._append("end", run, state="done", reason=run.finished and secrets.text(run.finished))
        else:
            self._append("end", run, state="stopped", reason=why_stopped())

    def _append(self, kind: str, run: Run, **fields: Any) -> None:
        time = datetime.now().astimezone().isoformat(timespec="seconds")
        entry = {"kind": kind, "time": time, "step": run.global_train_step, "epoch": run.epoch, **fields}
        line = json.dumps(entry, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
        try:
            with (self._run_dir / STARTS).open("ab+") as file:
                file.seek(max(file.tell() - 1, 0))
                file.write(line if file.read() in (b"", b"\n") else b"\n" + line)
        except OSError as error:
            logger.warning("could not write %s: %s", self._run_dir / STARTS, error.strerror)


def _without_secrets(word: str) -> str:
    """A word of the command line. In KEY=VALUE the value reaches to the word's end, whatever it holds."""
    key, _, value = word.removeprefix("--set=").partition("=")
    return secrets.text(word.removesuffix(value) + secrets.value(value, key))


def _contents(path: Path) -> bytes | None:
    with contextlib.suppress(OSError):
        return path.read_bytes()
    return None


def _device_name(run: Run) -> str:
    return torch.cuda.get_device_name(run.device) if run.device.type == "cuda" else platform.machine()


def _versions(run: Run) -> dict[str, str]:
    """The versions of Python, hookloop, the run's plugins, and each imported package that states one."""
    versions: dict[str, str] = {}
    for name, module in list(sys.modules.items()):
        if "." not in name and not name.startswith("_") and name not in sys.stdlib_module_names:
            version = getattr(module, "__dict__", {}).get("__version__")
            versions |= {name: str(version)} if isinstance(version, str) else {}
    installed = registry.installed()
    points = [point for plugin in run.recipe.plugins for point in installed.get(plugin.name, ())]
    packages = [*metadata.distributions(name="hookloop"), *(point.dist for point in points if point.dist)]
    versions |= {package.name: package.version for package in packages}
    return {"python": platform.python_version(), **dict(sorted(versions.items()))}


def _git(folder: Path) -> dict[str, Any] | None:
    """The commit, and whether it is dirty. Untracked files may be the run's, and do not count."""
    status = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    try:
        done = subprocess.run(status, cwd=folder, capture_output=True, check=True, timeout=10)
    except (OSError, subprocess.SubprocessError):  # no git, or no repository
        return None
    lines = done.stdout.decode(errors="replace").splitlines()
    commit = next((line.split()[-1] for line in lines if line.startswith("# branch.oid ")), None)
    dirty = any(not line.startswith("#") for line in lines)
    return {"commit": None if commit == "(initial)" else commit, "dirty": dirty}
