"""Starting a model from weights that were trained elsewhere."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._base.containers import listing
from .._base.errors import EngineError
from .._base.modes import restoring_modes
from .._base.shards import local_shard
from .._base.state_dicts import load_plain, misfits, plain_state
from . import archive, checkpoints, choice
from .frozen import require_same

log = logging.getLogger("hookloop")


class Mismatch(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class _Frozen(NamedTuple):
    """In place of a weight that the checkpoint leaves out."""

    fingerprint: dict[str, Any]


def load_weights(
    model: nn.Module,
    path: str | os.PathLike[str],
    prefix: str = "",
    checkpoint: str | os.PathLike[str] = "last",
) -> Mismatch:
    """Copy weights from a run directory, a checkpoint, or a state dict (.pt or .safetensors).

    `prefix` names one part, such as "encoder.". The file, the model or both may have it in their keys.
    `checkpoint` chooses in a run directory: last, best, epoch:20, a file, or the averages best:3 and last:5.
    Returns, and logs, the `missing_keys` and `unexpected_keys`.
    """
    own = plain_state(model)
    weights, of_training = _read(Path(path), os.fspath(checkpoint))
    saved = {key if key in own else _unwrapped(key): value for key, value in weights.items()}
    wanted = set(own)
    if prefix:
        prefix = prefix.removesuffix(".") + "."
        part = {key: value for key, value in saved.items() if key.startswith(prefix)}
        inside = {key for key in own if key.startswith(prefix)}
        readings = [
            (part, inside),
            ({key.removeprefix(prefix): value for key, value in part.items()}, wanted),
            ({prefix + key: value for key, value in saved.items()}, inside),
        ]
        chosen, wanted = max(readings, key=lambda reading: len(reading[0].keys() & reading[1]))
    else:
        chosen = saved
    chosen = _with_masks_applied(chosen, own)
    if not (common := chosen.keys() & wanted):
        raise EngineError(
            f"no key of {path} fits the model{f' under the prefix {prefix!r}' if prefix else ''}: "
            f"it has {listing(list(saved), most=3)}, and the model {listing(list(own), most=3)}"
        )
    if problems := misfits(own, chosen):
        raise EngineError(f"{path} does not fit the model: {'; '.join(problems[:5])}")
    frozen = {key: chosen[key].fingerprint for key in common if isinstance(chosen[key], _Frozen)}
    with restoring_modes(model):
        if of_training and not model.training:  # an adapter may have merged itself into its base
            model.train()
        require_same(own, frozen)
        load_plain(model, {key: chosen[key] for key in common - frozen.keys()})
    loaded = {_identity(own[key]) for key in common}  # a file may hold tied weights only once
    missing = [key for key in own if key in wanted and _identity(own[key]) not in loaded]
    mismatch = Mismatch(missing, [key for key in chosen if key not in wanted])
    for name, keys in mismatch._asdict().items():
        if keys:
            log.warning("%s in %s: %s", name.replace("_", " "), path, listing(keys))
    return mismatch


def _with_masks_applied(weights: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """Pruned weights, for a model that is not pruned."""
    weights = dict(weights)
    for key in own.keys() - weights.keys():
        if all(isinstance(weights.get(f"{key}_{part}"), Tensor) for part in ("orig", "mask")):
            weights[key] = weights.pop(f"{key}_orig") * weights.pop(f"{key}_mask")
    return weights


def _identity(value: Any) -> object:
    value = local_shard(value)[0]
    dense = isinstance(value, Tensor) and not value.is_sparse and not nn.parameter.is_lazy(value)
    return (value.data_ptr(), value.shape) if dense else id(value)


def _unwrapped(key: str) -> str:
    return key.replace("_orig_mod.", "").removeprefix("module.")


def _read(path: Path, checkpoint: str) -> tuple[Mapping[str, Any], bool]:
    """The weights, and whether they are a checkpoint's."""
    if not path.exists():
        raise EngineError(f"there are no weights at {path}: no such file or folder")
    if checkpoint != "last" and not path.is_dir():
        raise EngineError(f"checkpoint={checkpoint!r} chooses in a run directory, and {path} is a file")
    if path.suffix == ".safetensors":
        return _read_safetensors(path), False
    content = choice.weights(path, checkpoint) if path.is_dir() else archive.read(path)
    if isinstance(content, Mapping) and isinstance(content.get("format"), int):
        checkpoints.check_format(content, path)
        if "structure" in content:
            state = (
                dict(content) if path.is_dir() else choice.as_scored(checkpoints.checked(dict(content), path))
            )
            frozen = {key: _Frozen(mark) for key, mark in state.get("frozen", {}).items()}
            return {**state["model"], **frozen}, True
    for key in ("model", "state_dict"):  # where this engine and most others put them
        if isinstance(content, Mapping) and isinstance(content.get(key), Mapping):
            content = content[key]
    if not isinstance(content, Mapping) or not all(isinstance(key, str) for key in content):
        raise EngineError(f"{path} holds a {type(content).__name__}, not a state dict")
    return content, False


def _read_safetensors(path: Path) -> Mapping[str, Any]:
    try:
        from safetensors import SafetensorError
        from safetensors.torch import load_file
    except ImportError:
        raise EngineError(f"reading {path} needs safetensors: pip install safetensors") from None
    try:
        return load_file(path)
    except (SafetensorError, OSError) as error:
        raise EngineError(f"{path} is unusable: {error}") from error
