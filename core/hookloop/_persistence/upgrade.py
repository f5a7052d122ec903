"""Turning a checkpoint of an older format into the present one, as it is read.

No other module knows of older formats. docs/checkpoint-format.md lists what each one lacks. This module
imports no torch, since `engine runs` upgrades checkpoints whose tensors it has not read.
"""

from __future__ import annotations

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from .._base.errors import EngineError

FORMAT = 3

State = dict[str, Any]


class DamagedError(EngineError):
    """A checkpoint file whose content is proved bad."""


def upgrade(state: Any, path: Path | None = None) -> State:
    """`state` in the present format. `path` is the file that it was read from, if there is one."""
    source = path or "the state"
    if not isinstance(state, dict) or not isinstance(state.get("format"), int):
        raise DamagedError(f"{source} is not a hookloop checkpoint; load_weights takes plain weights")
    if state["format"] > FORMAT:
        raise EngineError(
            f"{source} has format {state['format']}, and this hookloop reads up to {FORMAT}; upgrade it"
        )
    if not {"model", "structure", "position", "counters"} <= state.keys():
        raise DamagedError(f"{source} is not a whole checkpoint; load_weights takes plain weights")
    if state["format"] == 1:
        state = _from_format_1(state)
    if state["format"] == 2:
        state = _from_format_2(state, path)
    return state  # type: ignore[no-any-return]


def _from_format_1(state: State) -> State:
    added: State = {
        "format": 2,
        "scored": None,
        "scored_extra_parameters": None,
        "frozen": {},
        "finished": None,
        "empty_plugins": {},
        "idle_optimizer_state": [{} for _ in state["optimizers"]],
        "in_loop": False,
        "structure": _structure_from_format_1(state),
    }
    if index := state.get("directory"):
        # Format 1 does not say what it was told to keep, so every file that it may have kept stays.
        kept = {"keep_best": len(index["scores"]), "keep_epochs": list(index["epoch_ends"])}
        added["directory"] = index | kept | {"suspect": [], "pruned": -1, "settings": {}}
    return state | added


def _structure_from_format_1(state: State) -> State:
    """Format 1 has only resized buffers, and added groups in which a parameter outside the model is None."""
    structure, model = state["structure"], state["model"]
    tensors = {
        name: {
            "kind": "buffer",
            "shape": shape,
            "dtype": str(getattr(model[name], "dtype", "")).removeprefix("torch."),
            "tied_to": None,
        }
        for name, shape in structure["shapes"].items()
        if shape is not None and name in model
    }
    groups = [{n: group for n, group in each.items() if None not in group} for each in structure["groups"]]
    return {
        "requires_grad": structure["requires_grad"],
        "groups": groups,
        "group_counts": [max(each) + 1 if each else None for each in groups],
        "tensors": tensors,
        "computed": {},
        "modules": {},
        "modes": {},
    }


def _from_format_2(state: State, path: Path | None) -> State:
    scored = state["scored"] or {}
    added: State = {
        "format": 3,
        "optimizer_names": None,
        "parameter_names": None,
        "position": {
            "skips_by_turn": {},
            "reads_counts": False,
            **state["position"],
            "skipped": 0,
            "evaluations": 0,
            "was_scored": True,
            "examples": {"decided": True, "keys": None},  # batches weigh alike until the epoch has ended
            "step_makes_collectives": None,
        },
        "feed": {"seed": 0, "legacy": True, "streams": None},
        # A plugin that swaps weights in keeps them under the weights' names.
        "scored_by": [
            name for name, own in state["plugins"].items() if isinstance(own, dict) and own.keys() & scored
        ],
    }
    if index := state.get("directory"):
        step = state["counters"]["global_train_step"]
        added["directory"] = {
            "keep_epochs": index["settings"].get("checkpoints.keep_epochs", []),
            **index,
            "scores": _logged_evaluations(path, step) | index["scores"],
            "pinned": [],
            "branched_from": None,
        }
    return state | added


def _logged_evaluations(path: Path | None, until: int) -> dict[int, dict[str, float]]:
    """The scores in the run's metrics.jsonl. Older formats forget a step's scores along with its file."""
    scores = {}
    if path:
        with suppress(OSError), (path.parent.parent / "metrics.jsonl").open("rb") as file:
            for line in file:
                with suppress(ValueError, KeyError):
                    if line.startswith(b'{"kind": "eval"') and (entry := json.loads(line))["step"] <= until:
                        scores[entry["step"]] = {
                            key: value for key, value in entry.items() if "/" in key and value is not None
                        }
    return scores
