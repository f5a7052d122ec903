"""`load_weights`: starting a model from weights that were trained elsewhere."""

from __future__ import annotations

import fnmatch
import logging
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._base.containers import listing
from .._base.errors import EngineError
from .._base.modes import restoring_modes
from .._base.shards import local_shard
from .._base.state_dicts import load_plain, misfits, plain_state
from . import archive, checkpoints, choice
from .frozen import require_same, thawed_averages

log = logging.getLogger("hookloop")


class Mismatch(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class _LeftOut(NamedTuple):
    """Stands for a frozen weight that the checkpoint leaves out."""

    mark: dict[str, Any]


def load_weights(
    model: nn.Module,
    path: str | os.PathLike[str],
    prefix: str = "",
    checkpoint: str | os.PathLike[str] = "last",
    *,
    rename: Mapping[str, str] | None = None,
    skip: str | Iterable[str] = (),
) -> Mismatch:
    """Copy weights from a run directory, a checkpoint, or a state dict (.pt or .safetensors).

    `prefix` names one part, such as "encoder.". The file, the model or both may have it in their keys.
    `checkpoint` chooses in a run directory: last, best, epoch:20, a file, or the averages best:3 and last:5.
    `rename` replaces prefixes of the file's keys, as in {"body.": "encoder."}.
    `skip` has patterns of the model's keys to leave as they are, such as "head.*".
    Returns, and logs, the `missing_keys` and `unexpected_keys`.
    """
    own, path = plain_state(model), Path(path).expanduser()
    saved, is_checkpoint = _read(path, os.fspath(checkpoint))
    saved = _renamed(saved, rename or {}, own, path)
    prefix = prefix and prefix.removesuffix(".") + "."
    offered, wanted = _part(saved, own, prefix)
    offered = _with_masks_applied(offered, own)
    skipped = _skipped([skip] if isinstance(skip, str) else list(skip), own, offered)
    offered, wanted = {key: offered[key] for key in offered if key not in skipped}, wanted - skipped

    common = offered.keys() & wanted
    loaded = {_identity(own[key]) for key in common}  # a file may hold tied weights only once
    missing = [key for key in own if key in wanted and _identity(own[key]) not in loaded]
    unexpected = [key for key in offered if key not in wanted]
    if not common or (2 * len(missing) > len(wanted) and 2 * len(unexpected) > len(offered)):
        raise EngineError(
            f"{f'only {len(common)} of the {len(offered)} keys' if common else 'no key'} of {path} would fit "
            f"the model{f' under the prefix {prefix!r}' if prefix else ''}: the file has "
            f"{listing(unexpected or list(saved), most=3)}, and the model "
            f"{listing(missing or list(own), most=3)}. "
            "Give rename={'old.': 'new.'} if the names differ, and prefix= or skip= to load only a part"
        )
    if problems := misfits(own, offered):
        raise EngineError(
            f"{path} does not fit the model: {'; '.join(problems[:5])}. skip= leaves keys as they are"
        )

    frozen = {key: offered[key].mark for key in common if isinstance(offered[key], _LeftOut)}
    with restoring_modes(model):
        if is_checkpoint and not model.training:  # an adapter may have merged itself into its base
            model.train()
        require_same(own, frozen)
        load_plain(
            model, {key: offered[key] for key in common - frozen.keys()} | thawed_averages(own, frozen)
        )
    log.info("loaded %d of the model's %d tensors from %s", len(wanted) - len(missing), len(own), path)
    for name, keys in ("missing", missing), ("unexpected", unexpected):
        if keys:
            log.warning("%s keys in %s: %s", name, path, listing(keys))
    return Mismatch(missing, unexpected)


def _renamed(
    saved: Mapping[str, Any], rename: Mapping[str, str], own: dict[str, Any], path: Path
) -> dict[str, Any]:
    """The file's weights under the model's keys. The longest matching prefix of `rename` applies."""
    if not isinstance(rename, Mapping) or not all(
        isinstance(each, str) for each in [*rename, *rename.values()]
    ):
        raise EngineError(f"rename must map prefixes to prefixes, as in {{'old.': 'new.'}}, not {rename!r}")
    plain, renamed, unused = {}, {}, set(rename)
    for key, value in saved.items():
        unwrapped = key.replace("_orig_mod.", "").removeprefix("module.")
        matches = [(old, name) for old in rename for name in (key, unwrapped) if name.startswith(old)]
        if not matches:
            plain[key if key in own else unwrapped] = value
            continue
        old, name = max(matches, key=lambda match: (len(match[0]), match[1] == unwrapped))
        unused -= {each for each, _ in matches}
        if (new := rename[old] + name.removeprefix(old)) in renamed:
            raise EngineError(f"rename gives two keys of {path} the name {new!r}")
        renamed[new] = value
    if unused:
        raise EngineError(
            f"rename has {min(unused)!r}, which begins no key of {path}: {listing(list(saved), most=3)}"
        )
    return plain | renamed


def _part(saved: dict[str, Any], own: dict[str, Any], prefix: str) -> tuple[dict[str, Any], set[str]]:
    """The file's weights and the model's keys that `prefix` picks, on whichever side it fits best."""
    if not prefix:
        return saved, set(own)
    part = {key: value for key, value in saved.items() if key.startswith(prefix)}
    inside = {key for key in own if key.startswith(prefix)}
    readings = [
        (part, inside),
        ({key.removeprefix(prefix): value for key, value in part.items()}, set(own)),
        ({prefix + key: value for key, value in saved.items()}, inside),
    ]
    return max(readings, key=lambda reading: len(reading[0].keys() & reading[1]))


def _skipped(patterns: list[str], own: dict[str, Any], offered: dict[str, Any]) -> set[str]:
    """The keys that the patterns match, or whose module they match, and the keys that are tied to those."""
    keys: set[str] = set()
    for pattern in patterns:
        spellings = str(pattern), f"{str(pattern).removesuffix('.')}.*"
        found = {key for each in spellings for key in own | offered if fnmatch.fnmatchcase(key, each)}
        if not found:
            raise EngineError(
                f"skip has {pattern!r}, which matches no key of the model: {listing(list(own), most=5)}"
            )
        keys |= found
    tied = {_identity(own[key]) for key in keys & own.keys()}
    return keys | {key for key in own if _identity(own[key]) in tied}


def _with_masks_applied(weights: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """Turn the pairs that `torch.nn.utils.prune` has left into plain weights, where the model has those."""
    weights = dict(weights)
    for key in own.keys() - weights.keys():
        if all(isinstance(weights.get(f"{key}_{part}"), Tensor) for part in ("orig", "mask")):
            weights[key] = weights.pop(f"{key}_orig") * weights.pop(f"{key}_mask")
    return weights


def _identity(value: Any) -> object:
    """Equal for tied weights. A tensor without memory of its own, such as a quantized one, has no twin."""
    rows = local_shard(value)[0]
    dense = type(rows) in (Tensor, nn.Parameter) and not rows.is_sparse
    return (rows.data_ptr(), rows.shape) if dense and rows.data_ptr() else id(value)


def _read(path: Path, checkpoint: str) -> tuple[Mapping[str, Any], bool]:
    """The weights, and whether they come from one of our checkpoints."""
    if not path.exists():
        raise EngineError(f"there are no weights at {path}: no such file or folder")
    if path.is_dir():
        return _of_checkpoint(choice.weights(path, checkpoint)), True
    if checkpoint != "last":
        raise EngineError(f"checkpoint={checkpoint!r} chooses in a run directory, and {path} is a file")
    content = _read_safetensors(path) if path.suffix == ".safetensors" else archive.read(path)
    if isinstance(content, dict) and isinstance(content.get("format"), int) and "structure" in content:
        return _of_checkpoint(choice.as_scored(checkpoints.checked(content, path))), True
    for key in ("model", "state_dict"):  # where most trainers put them
        if isinstance(content, Mapping) and isinstance(content.get(key), Mapping):
            content = content[key]
    if not isinstance(content, Mapping) or not all(isinstance(key, str) for key in content):
        raise EngineError(f"{path} holds a {type(content).__name__}, not a state dict")
    return content, False


def _of_checkpoint(state: dict[str, Any]) -> dict[str, Any]:
    return {**state["model"], **{key: _LeftOut(mark) for key, mark in state["frozen"].items()}}


def _read_safetensors(path: Path) -> Mapping[str, Any]:
    try:
        from safetensors import SafetensorError  # noqa: PLC0415 (an optional dependency)
        from safetensors.torch import load_file  # noqa: PLC0415
    except ImportError:
        raise EngineError(f"reading {path} needs safetensors: pip install safetensors") from None
    try:
        return load_file(path)
    except (SafetensorError, OSError) as error:
        raise EngineError(f"{path} is unusable: {error}") from error
