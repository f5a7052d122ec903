"""Which of a run's checkpoints `last`, `best:3`, `epoch:20` and the like stand for."""

from __future__ import annotations

import logging
import math
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from .._base.containers import listing
from .._base.errors import EngineError
from . import checkpoints
from .run_files import list_checkpoints, newest_outline, read_outline

log = logging.getLogger("hookloop")

T = TypeVar("T")

_RULE = re.compile(r"(last|best)|(last|best|epoch):([1-9][0-9]{0,17})")
_ATTEMPTS = 30


def select(run_dir: Path, choice: str) -> list[Path]:
    """The files that `choice` stands for, newest first."""
    if not (rule := _RULE.fullmatch(choice)):
        for path in (Path(choice).expanduser(), run_dir / choice, run_dir / "checkpoints" / choice):
            if path.is_file():
                return [path]
        raise EngineError(
            f"there is no checkpoint {choice!r}; give last, best, epoch:N, last:N, best:N or a file"
        )
    paths = list_checkpoints(run_dir)
    if not (state := read_outline(paths[max(paths)]) if paths else {}):
        if (found := checkpoints.newest(run_dir, lazily=True)) is None:  # this says what is wrong with a file
            raise EngineError(f"there is no checkpoint in {run_dir}")
        state = found[1]
    if "directory" not in state:
        raise EngineError(f"the newest checkpoint in {run_dir} does not list the others; name a file")
    kept = [step for step in paths if step <= state["counters"]["global_train_step"]]
    steps = _steps(run_dir, state, kept, kind=rule[1] or rule[2], number=int(rule[3] or 1))
    return [paths[step] for step in sorted(steps, reverse=True)]


def default_choice(run_dir: Path) -> str:
    """What the commands take: `best` for a run that a plugin has finished, if it is kept, and else `last`."""
    if newest_outline(run_dir).get("finished"):
        try:
            select(run_dir, "best")
        except EngineError as error:
            log.warning("%s", error)
        else:
            return "best"
    return "last"


def leaves_out_weights(run_dir: Path, choice: str) -> bool:
    """Whether a chosen checkpoint lacks frozen weights, which the recipe then has to make."""
    paths = despite_pruning(run_dir, lambda: select(run_dir, choice))
    return any((read_outline(path) or newest_outline(run_dir)).get("frozen") for path in paths)


def replaces_weights(run_dir: Path) -> bool:
    """Whether a resume from this directory would replace all of the model's weights."""
    return bool(list_checkpoints(run_dir)) and not newest_outline(run_dir).get("frozen")


def despite_pruning(run_dir: Path, read: Callable[[], T]) -> T:
    """Call `read`, and again if it fails while a run that is training adds and removes checkpoints."""
    for _ in range(_ATTEMPTS):
        before = list_checkpoints(run_dir)
        try:
            return read()
        except EngineError:
            if list_checkpoints(run_dir) == before:
                raise
    return read()


def ranked(scores: dict[int, dict[str, float]], metric: str, mode: str) -> list[int]:
    """The steps with a finite value of the metric, best first. Of equals, the earlier comes first."""
    values = {step: _badness(each, metric, mode) for step, each in scores.items()}
    return sorted((step for step in values if values[step] < math.inf), key=lambda step: (values[step], step))


def _badness(scores: dict[str, float], metric: str, mode: str) -> float:
    value = scores.get(metric, math.nan)
    return (value if mode == "min" else -value) if math.isfinite(value) else math.inf


def _steps(run_dir: Path, state: dict[str, Any], kept: list[int], kind: str, number: int) -> list[int]:
    index = state["directory"]
    epochs = {epoch: step for epoch, step in index["epoch_ends"].items() if step in kept}
    gap = max([index["pruned"], *(step for step in index["epoch_ends"].values() if step not in kept)])
    last = [step for step in reversed(kept) if step > gap]
    best, gone = _best(state, kept)
    if kind == "epoch" and number in epochs:
        return [epochs[number]]
    if kind != "epoch" and len(steps := last if kind == "last" else best) >= number:
        return steps[:number]
    if kind == "best" and not best and not gone:
        raise EngineError(
            f"there is no best checkpoint in {run_dir}: none has a value of {index['metric']!r}"
        )
    problem = f"{kind}:{number} is not among the checkpoints in {run_dir}"
    if kind == "best" and gone:
        which = f"number {len(best) + 1}" if best else "the best"
        problem = f"{which} by {index['metric']} was {gone}, and its checkpoint is gone from {run_dir}"
    option = {"epoch": "keep_epochs", "last": "keep_last", "best": "keep_best"}[kind]
    raise EngineError(
        f"{problem}. It has the last {len(last)}, the best {len(best)} by {index['metric']}, "
        f"and those of the epochs {listing(sorted(epochs))}; checkpoints.{option} keeps more"
    )


def _best(state: dict[str, Any], kept: list[int]) -> tuple[list[int], str | None]:
    """The kept steps, best first, until one whose checkpoint is gone; and that one in words."""
    index, history = state["directory"], state["position"]["history"]
    metric, mode, scores = index["metric"], index["mode"], index["scores"]
    # Of equal scores, one that is kept comes first.
    steps = sorted(
        ranked(scores, metric, mode),
        key=lambda step: (_badness(scores[step], metric, mode), step not in kept),
    )
    # The history also has the epochs of an older format's run that has lost its metrics.jsonl.
    records = sorted(history, key=lambda record: _badness(record, metric, mode))
    for place, step in enumerate(steps):
        with suppress(IndexError):
            if _badness(records[place], metric, mode) < _badness(scores[step], metric, mode):
                return steps[:place], f"{records[place][metric]:.5g} in epoch {records[place]['epoch']}"
        if step not in kept:
            epoch = f" (epoch {scores[step]['epoch']})" if "epoch" in scores[step] else ""
            return steps[:place], f"{scores[step][metric]:.5g} at step {step}{epoch}"
    return steps, None
