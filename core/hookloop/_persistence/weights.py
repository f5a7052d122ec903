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
from .._base.state_dicts import load_plain, misfits, plain_state
from . import archive, checkpoints

log = logging.getLogger("hookloop")


class Mismatch(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


def load_weights(model: nn.Module, path: str | os.PathLike[str], prefix: str = "") -> Mismatch:
    """Copy weights from a run directory, a checkpoint, or a state dict (.pt or .safetensors).

    `prefix` names one part, such as "encoder.". The file, the model or both may have it in their keys.
    Returns, and logs, the `missing_keys` and `unexpected_keys`.
    """
    own = plain_state(model)
    saved = {key if key in own else _unwrapped(key): value for key, value in _read(Path(path)).items()}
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
    if not (common := chosen.keys() & wanted):
        raise EngineError(
            f"no key of {path} fits the model{f' under the prefix {prefix!r}' if prefix else ''}: "
            f"it has {listing(list(saved), most=3)}, and the model {listing(list(own), most=3)}"
        )
    if problems := misfits(own, chosen):
        raise EngineError(f"{path} does not fit the model: {'; '.join(problems[:5])}")
    load_plain(model, {key: chosen[key] for key in common})
    loaded = {_identity(own[key]) for key in common}  # a file may hold tied weights only once
    missing = [key for key in own if key in wanted and _identity(own[key]) not in loaded]
    mismatch = Mismatch(missing, [key for key in chosen if key not in wanted])
    for name, keys in mismatch._asdict().items():
        if keys:
            log.warning("%s in %s: %s", name.replace("_", " "), path, listing(keys))
    return mismatch


def _identity(value: Any) -> object:
    return (value.data_ptr(), value.shape) if isinstance(value, Tensor) and not value.is_sparse else id(value)


def _unwrapped(key: str) -> str:
    return key.replace("_orig_mod.", "").removeprefix("module.")


def _read(path: Path) -> Mapping[str, Any]:
    if not path.exists():
        raise EngineError(f"there are no weights at {path}: no such file or folder")
    if path.suffix == ".safetensors":
        return _read_safetensors(path)
    content = checkpoints.find(path) if path.is_dir() else archive.read(path)
    if isinstance(content, Mapping) and isinstance(content.get("format"), int):
        checkpoints.check_format(content, path)
    for key in ("model", "state_dict"):  # where this engine and most others put them
        if isinstance(content, Mapping) and isinstance(content.get(key), Mapping):
            content = content[key]
    if not isinstance(content, Mapping) or not all(isinstance(key, str) for key in content):
        raise EngineError(f"{path} holds a {type(content).__name__}, not a state dict")
    return content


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
