"""Choosing among a run's checkpoints, and the weights to use from one or from the average of several."""

from __future__ import annotations

import copy
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._base.containers import listing
from .._base.errors import EngineError
from . import checkpoints

CHOICES = "last, best, epoch:N, last:N, best:N or a checkpoint's file"
_RULE = re.compile(r"(last|best)|(last|best|epoch):([1-9][0-9]{0,17})")


def chosen(run_dir: Path, choice: str) -> Iterator[dict[str, Any]]:
    """The checkpoints that `choice` stands for, newest first, each read when its turn comes."""
    if not (rule := _RULE.fullmatch(choice)):
        for path in (Path(choice).expanduser(), run_dir / choice, run_dir / "checkpoints" / choice):
            if path.is_file():
                yield checkpoints.read(path)
                return
        raise EngineError(f"there is no checkpoint {choice!r}; give {CHOICES}")
    if (found := checkpoints.newest(run_dir)) is None:
        raise EngineError(f"there is no checkpoint in {run_dir}")
    newest, state = found
    paths = {step: path for step, path in checkpoints.listed(run_dir).items() if step <= newest}
    kind, number = rule[1] or rule[2], int(rule[3] or 1)
    steps = [newest] if (kind, number) == ("last", 1) else _steps(run_dir, state, list(paths), kind, number)
    if newest in steps:
        yield state
    del found, state
    for step in sorted(set(steps) - {newest}, reverse=True):
        yield checkpoints.read(paths[step])


def _steps(run_dir: Path, state: dict[str, Any], kept: list[int], kind: str, number: int) -> list[int]:
    if (index := state.get("directory")) is None:
        raise EngineError(f"the newest checkpoint in {run_dir} does not list the others; name a file")
    epochs = {epoch: step for epoch, step in index["epoch_ends"].items() if step in kept}
    gap = index.get("pruned", max(set(index["epoch_ends"].values()) - set(kept), default=-1))
    last, best = [step for step in reversed(kept) if step > gap], _best(state, kept)
    if kind == "epoch" and number in epochs:
        return [epochs[number]]
    if kind != "epoch" and len(steps := last if kind == "last" else best) >= number:
        return steps[:number]
    if kind == "best" and not checkpoints.ranked(index["scores"], index["metric"], index["mode"]):
        raise EngineError(
            f"there is no best checkpoint in {run_dir}: none has a value of {index['metric']!r}"
        )
    option = {"epoch": "keep_epochs", "last": "keep_last", "best": "keep_best"}[kind]
    raise EngineError(
        f"{kind}:{number} is not among the checkpoints in {run_dir}, which are the last {len(last)}, "
        f"the best {len(best)} by {index['metric']}, and those of the epochs {listing(sorted(epochs))}; "
        f"checkpoints.{option} keeps more"
    )


def _best(state: dict[str, Any], kept: list[int]) -> list[int]:
    """Best first, up to the first place that belongs to a checkpoint which is gone."""
    index = state["directory"]
    metric, sign = index["metric"], 1 if index["mode"] == "min" else -1
    seen = [sign * record.get(metric, math.nan) for record in state["position"]["history"]]
    best: list[int] = []
    for step in checkpoints.ranked(index["scores"], metric, index["mode"]):
        better = sum(-math.inf < value < sign * index["scores"][step][metric] for value in seen)
        # An evaluation within an epoch is not in the history, so only `keep_best` vouches for a place.
        if step not in kept or (
            best and (better > len(best) or len(best) >= index.get("keep_best", math.inf))
        ):
            break
        best.append(step)
    return best


def whole(run_dir: Path, choice: str) -> dict[str, Any]:
    """The one checkpoint that `choice` stands for, to go on from."""
    if (rule := _RULE.fullmatch(choice)) and rule[2] in ("last", "best") and rule[3] != "1":
        raise EngineError(
            f"the engine holds the average {choice}, which no optimizer state belongs to; "
            "to train from it, call load_weights and make a new engine"
        )
    state = checkpoints.assembled(next(chosen(run_dir, choice)))
    return {key: value for key, value in state.items() if key != "directory"}


def as_scored(state: dict[str, Any]) -> dict[str, Any]:
    """The checkpoint without optimizers, and with the scored weights in place of the trained ones."""
    state = checkpoints.assembled(state | {"optimizers": None})
    if state.get("scored") is None:
        return state
    model = copy.copy(state["model"])
    model.update(state["scored"])
    return state | {"model": model, "extra_parameters": state["scored_extra_parameters"]}


def weights(run_dir: Path, choice: str) -> dict[str, Any]:
    """The newest of the chosen checkpoints, without optimizers, and with the weights to use."""
    states = map(as_scored, chosen(run_dir, choice))
    newest: dict[str, Any] = next(states)
    sums: dict[str | int, Tensor] = {}
    own, count = _tensors(newest), 1
    for state in states:
        other, count = _tensors(state), count + 1
        if odd := [key for key in own | other if key not in own or _shape(other.get(key)) != own[key].shape]:
            raise EngineError(
                f"cannot average {choice}: not all of them have {listing(odd, most=5)}, in one shape"
            )
        for key, value in own.items():
            wide = torch.complex128 if value.is_complex() else torch.float64
            sums[key] = (sums[key] if key in sums else value.to(wide)) + other[key].to(wide)
    if count == 1:
        return newest
    for key, total in sums.items():
        holder = newest["extra_parameters" if isinstance(key, int) else "model"]
        holder[key] = (total / count).to(own[key].dtype)
    return newest | {"scored": {}}  # no plugin is to swap its own in for these


def _tensors(state: dict[str, Any]) -> dict[str | int, Tensor]:
    """Those to average. A pruning mask is not one of them."""
    model = state["model"]
    masks = {f"{name}_mask" for name in state["structure"].get("computed", ())}
    return {
        key: value
        for key, value in [*model.items(), *enumerate(state["extra_parameters"])]
        if isinstance(value, Tensor)
        and (value.is_floating_point() or value.is_complex())
        and key not in masks
    }


def _shape(tensor: Tensor | None) -> torch.Size | None:
    return None if tensor is None else tensor.shape
