"""The run directory of a sharded run, in which each rank writes and reads its own rows."""

from __future__ import annotations

import functools
import secrets
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from .._base.containers import map_tensors
from .._base.errors import EngineError
from .._base.shards import is_sharded, shard_count
from .._base.state_dicts import on_cpu
from . import archive, shard_files
from .run_directory import RunDirectory
from .run_files import checkpoint_path
from .upgrade import upgrade

_PATIENCE = 5  # seconds for a new file to show on a network file system


class ShardedDirectory(RunDirectory):
    """Each rank of the first group writes a shard file. Rank 0 then writes the file that makes them count."""

    _commit: Callable[[], Path] | None = None
    """While shards are written in the background, the function that writes the checkpoint's own file."""

    def _newest(self, stack: ExitStack) -> dict[str, Any] | None:
        step = self._ranks.on_first(lambda: (self._claim(stack, lazily=True) or [None])[0])
        self._require_shared()
        if step is None:
            return None
        path = checkpoint_path(self._path, step)
        return self._on_all(lambda: _read(path, self._run.model))  # type: ignore[no-any-return]

    def _require_shared(self) -> None:
        def mark() -> str:
            archive.write({}, path := self._path / "checkpoints" / f".{secrets.token_hex(8)}.tmp")
            return path.name

        path = self._path / "checkpoints" / self._ranks.on_first(mark)
        deadline = time.monotonic() + _PATIENCE
        while not path.exists() and time.monotonic() < deadline:
            time.sleep(0.1)
        seen = self._ranks.gather(path.exists())
        if self._ranks.rank == 0:
            path.unlink()
        if not all(seen):
            raise EngineError(
                f"rank {seen.index(False)} does not see the run directory of rank 0. Each rank of a "
                "sharded run writes its own part of a checkpoint, so give one on a shared file system"
            )

    def _write(self, state: dict[str, Any], step: int, surplus: list[int]) -> Path | None:
        path, rank = checkpoint_path(self._path, step), self._ranks.rank
        writers = max(map(shard_count, self._run.model.parameters()), default=1)
        names = self._ranks.on_first(lambda: shard_files.new_names(path, writers))
        rest, stand_ins, rows = shard_files.split(self._without_frozen(state))
        if len(set(self._ranks.gather(hash(tuple(each.shape for each in stand_ins))))) > 1:
            raise EngineError("the ranks have different sharded tensors to save; look at the plugins' state")
        rest["shards"] = {"files": names, "tensors": stand_ins}
        content: dict[str, Any] = {}
        copied = functools.partial(on_cpu, independent=bool(self._writer))
        self._ranks.on_first(lambda: content.update(self._snapshot(rest, copied)))
        part = {"rows": rows if rank < writers else []}
        rows = (self._writer.buffers.snapshot(part) if self._writer else on_cpu(part))["rows"]

        def write() -> Path:
            if rank < writers:
                archive.write(rows, path.with_name(names[rank]))
            return path

        def commit() -> Path:
            return self._write_and_prune(content, step, surplus)

        if self._writer:
            self._writer.start(write)
            self._commit = commit
            return None
        self._on_all(write)
        return self._ranks.on_first(commit)

    def _poll_write(self) -> bool:
        if self._writer and self._commit and all(self._ranks.gather(self._writer.has_ended)):
            self._wait_for_write()
        return False

    def _wait_for_write(self) -> None:
        commit, self._commit = self._commit, None
        if commit and self._writer:
            self._on_all(self._writer.wait)
            written = self._ranks.on_first(commit)
            if self._ranks.rank == 0:
                self._post_save(written)

    def _finish_write(self) -> None:
        """Let this rank's write end. The checkpoint does not count without word from the other ranks."""
        self._commit = None
        with suppress(EngineError):
            self._writer and self._writer.wait()

    def _on_all(self, function: Callable[[], Any]) -> Any:
        """Call `function` on every rank. If one raises an `EngineError`, all do."""
        result = problem = None
        try:
            result = function()
        except EngineError as error:
            problem = str(error)
        for first in filter(None, self._ranks.gather(problem)):
            raise EngineError(first)
        return result


def _read(path: Path, model: nn.Module) -> dict[str, Any]:
    """Read this rank's part of a checkpoint, sharded or not, that rank 0 has verified."""
    state = upgrade(archive.read(path, lazily=True, verify=False), path)
    files = shard_files.ShardFiles.take_from(state, path)
    shards: list[Any] = list(filter(is_sharded, model.parameters()))
    divided = {each.shape for each in shards} - {each.shape for each in state["extra_parameters"]}

    def own(tensor: Tensor) -> Tensor:
        """Copy a tensor that the run keeps, since it is mapped from a file that rank 0 may remove."""
        return tensor if tensor.is_meta else tensor.clone()

    optimizers = map_tensors(lambda each: each if each.shape in divided else own(each), state["optimizers"])
    state = map_tensors(own, state | {"model": None, "optimizers": None}) | {
        "model": state["model"],
        "optimizers": optimizers,
    }
    return files.fill(state, shards[0].device_mesh if shards else None) if files else state
