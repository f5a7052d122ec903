"""Reading what a choice such as `best` or `last:5` names: a whole checkpoint, or only its weights."""

from __future__ import annotations

import copy
import logging
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._base.containers import listing
from .._base.errors import EngineError
from . import checkpoints
from .selection import despite_pruning, select

log = logging.getLogger("hookloop")

State = dict[str, Any]


def whole(run_dir: Path, choice: str) -> State:
    """The one checkpoint that `choice` stands for, to go on from."""

    def read() -> State:
        if choice != "last" and len(select(run_dir, choice)) > 1:
            raise EngineError(
                f"the engine holds the average {choice}, which no optimizer state belongs to; "
                "to train from it, call load_weights and make a new engine"
            )
        return checkpoints.assembled(next(_states(run_dir, choice)))

    return {key: value for key, value in despite_pruning(run_dir, read).items() if key != "directory"}


def weights(run_dir: Path, choice: str, without: Collection[str] = ()) -> State:
    """The newest of the chosen checkpoints, without optimizers, and with the weights to use as its model.

    Those are the scored weights, averaged if several checkpoints are chosen. `without` names plugins
    whose weights are not wanted.
    """
    state, steps = despite_pruning(
        run_dir, lambda: _average((as_scored(each, without) for each in _states(run_dir, choice)), choice)
    )
    which = f"the average of the steps {listing(steps[::-1])}"
    if len(steps) == 1:
        which = f"step {steps[0]}, in epoch {state['counters']['epoch']}"
    log.info("taking checkpoint %s of %s: %s", choice, run_dir, which)
    return state


def as_scored(state: State, without: Collection[str] = ()) -> State:
    """The checkpoint without optimizers, and with the scored weights in place of the trained ones."""
    if not set(state["scored_by"]).isdisjoint(without):
        if not set(state["scored_by"]) <= set(without):
            raise EngineError(
                f"the scored weights come from {' and '.join(state['scored_by'])} together, "
                "and the checkpoint does not hold what one of them alone would give"
            )
        state = state | {"scored": None, "scored_extra_parameters": None}
    state = checkpoints.assembled(state | {"optimizers": None})
    if state["scored"] is None:
        return state
    model = copy.copy(state["model"])
    model.update(state["scored"])
    return state | {"model": model, "extra_parameters": state["scored_extra_parameters"]}


def _states(run_dir: Path, choice: str) -> Iterator[State]:
    """The chosen checkpoints, newest first, each read when its turn comes."""
    if choice in ("last", "last:1") and (found := checkpoints.newest(run_dir)):
        yield found[1]
        return
    paths = select(run_dir, choice)
    with ExitStack() as stack:
        try:  # all at once, since an open file can be read after the run has pruned it
            files = [stack.enter_context(path.open("rb")) for path in paths]
        except OSError as error:
            raise EngineError(f"cannot read {error.filename}: {error.strerror}") from error
        for path, file in zip(paths, files, strict=True):
            yield checkpoints.read(path, opened=file)


def _average(states: Iterator[State], choice: str) -> tuple[State, list[int]]:
    """The first state with the mean of all states' floating-point weights, and their steps."""
    newest = next(states)
    own, frozen = _averaged_tensors(newest), dict(newest["frozen"])
    steps, sums = [newest["counters"]["global_train_step"]], dict(own)
    present, left_out = Counter(own.keys()), Counter(frozen.keys())
    for state in states:
        steps.append(state["counters"]["global_train_step"])
        for key, mark in state["frozen"].items():
            left_out[key] += frozen.setdefault(key, mark) == mark
        for key, value in _averaged_tensors(state).items():
            if key not in sums or sums[key].shape == value.shape:
                sums[key] = _wide(value) + sums.get(key, 0)
                present[key] += 1
    if (count := len(steps)) == 1:
        return newest, steps
    if odd := [key for key in sums if present[key] + left_out[key] != count]:
        raise EngineError(
            f"cannot average {choice}: not all of them have {listing(odd, most=5)}, in one shape"
        )
    frozen = {key: mark for key, mark in frozen.items() if key in sums or key in newest["frozen"]}
    for key, total in sums.items():
        if left_out[key]:  # only the recipe has the value from before its thaw: see `thawed_averages`
            frozen[key] = frozen[key] | {"share": left_out[key] / count, "rest": _wide(total) / count}
            newest["model"].pop(key, None)
        else:
            holder = newest["extra_parameters" if isinstance(key, int) else "model"]
            holder[key] = (total / count).to(own[key].dtype)
    # "scored" is not None, so that no plugin swaps its own weights in for these.
    return newest | {"scored": {}, "frozen": frozen}, steps


def _averaged_tensors(state: State) -> dict[str | int, Tensor]:
    """The tensors that an average takes in: neither a pruning mask, nor a quantized weight."""
    masks = {f"{name}_mask" for name in state["structure"]["computed"]}
    return {
        key: value
        for key, value in [*state["model"].items(), *enumerate(state["extra_parameters"])]
        if type(value) in (Tensor, torch.nn.Parameter)
        and (value.is_floating_point() or value.is_complex())
        and key not in masks
    }


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)
