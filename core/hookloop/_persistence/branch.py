"""Beginning a new run directory from a checkpoint of another, which is only read."""

from __future__ import annotations

import logging
import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from .._base.atomic import replacing, sync
from .._base.errors import EngineError
from .._base.redaction import redacted
from . import archive
from .lock import locked
from .metrics_file import set_aside
from .run_files import checkpoint_path, list_checkpoints, newest_outline
from .selection import default_choice, despite_pruning, ranked, select
from .upgrade import upgrade

log = logging.getLogger("hookloop")


def make_branch(source: Path, choice: str | None, target: Path, without: Collection[str]) -> None:
    """Give `target` the chosen checkpoint, the best ones before it, and the metrics up to it.

    The state of the plugins `without` is left behind. The checkpoints appear all together or not at all.
    """
    choice = default_choice(source) if choice is None else choice
    if len(despite_pruning(source, lambda: select(source, choice))) > 1:
        raise EngineError(
            f"a branch goes on with an optimizer's state, and the average {choice} has none; "
            "to train from its weights, call load_weights in the recipe's init"
        )
    scratch = target / ".branch.tmp"
    try:
        target.mkdir(parents=True, exist_ok=True)
        with locked(target):
            if list_checkpoints(target):
                raise EngineError(f"another job has begun a run in {target}")
            try:
                step, size = despite_pruning(
                    source, lambda: _copy_checkpoints(source, choice, scratch, without)
                )
                set_aside(target / "metrics.jsonl")
                _copy_metrics(source / "metrics.jsonl", target / "metrics.jsonl", size)
                with suppress(OSError):  # they only spare the branch from measuring its data again
                    shutil.copytree(source / "lengths", target / "lengths", dirs_exist_ok=True)
                (scratch / "checkpoints").replace(target / "checkpoints")
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
    except OSError as error:
        raise EngineError(f"cannot make the branch in {target}: {error}") from error
    log.info("branching from checkpoint %s of %s: step %d", choice, source, step)


def _copy_checkpoints(source: Path, choice: str, scratch: Path, without: Collection[str]) -> tuple[int, int]:
    """Returns the step that the branch begins at, and the size of metrics.jsonl at that step."""
    shutil.rmtree(scratch, ignore_errors=True)
    (scratch / "checkpoints").mkdir(parents=True)
    path = select(source, choice)[0]
    state = upgrade(archive.read(path, lazily=True), path)
    if "directory" not in state or not path.parent.samefile(source / "checkpoints"):
        raise EngineError(f"{path} is not one of the checkpoints in {source}")
    step, index = state["counters"]["global_train_step"], state["directory"]
    origin = {"run_dir": str(source), "checkpoint": choice, "step": step}
    _write_copy(state, path, scratch, origin, without)

    paths = list_checkpoints(source)
    scores = {each: index["scores"][each] for each in paths if each <= step and each in index["scores"]}
    best: set[int] = set()
    latest = newest_outline(source).get("directory") or index
    for options in index, latest:  # the metric may have changed since
        best.update(ranked(scores, options["metric"], options["mode"])[: options["keep_best"]])
    for path in (paths[each] for each in best - {step}):
        _write_copy(upgrade(archive.read(path, lazily=True), path), path, scratch, origin, without)
    return step, index["metrics_bytes"]


def _write_copy(
    state: dict[str, Any], path: Path, run_dir: Path, origin: dict[str, Any], without: Collection[str]
) -> None:
    """Write the checkpoint that was read from `path` as one of the branch's own."""
    step, index = state["counters"]["global_train_step"], state["directory"]
    copy = checkpoint_path(run_dir, step)
    for name in (Path(each).name for each in state.get("shards", {}).get("files", ())):
        try:
            sync(shutil.copyfile(path.with_name(name), copy.with_name(name)))
        except FileNotFoundError:
            raise EngineError(f"{path} is unusable: its shard {name} is missing") from None
    own = {"pruned": step - 1, "pinned": [], "branched_from": origin, "settings": redacted(index["settings"])}
    plugins = {name: saved for name, saved in state["plugins"].items() if name not in without}
    archive.write(state | {"finished": None, "plugins": plugins, "directory": index | own}, copy)


def _copy_metrics(source: Path, target: Path, size: int) -> None:
    if source.exists():
        with replacing(target) as temporary:
            shutil.copyfile(source, temporary)
            os.truncate(temporary, min(size, temporary.stat().st_size))
