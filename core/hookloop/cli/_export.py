"""Writing a run's weights: as one file, or as the folder that the recipe or the model fills."""

from __future__ import annotations

import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch

from .. import Recipe
from ._console import BadSetting, logger
from ._core import EngineError, run_files, sync
from ._output import refuse_run_file, writing

# A loader may prefer such a file to the export's own: `from_pretrained` applies any adapter that it finds.
_MODEL_FILES = re.compile(
    r"(adapter_)?config\.json|.*\.(index\.json|safetensors|bin|pth?|ckpt|onnx|gguf|h5|msgpack|npz)",
    re.IGNORECASE,
)


def write_file(weights: dict[str, Any], out: Path) -> None:
    with writing(out) as temporary:
        if out.suffix.lower() == ".safetensors":
            _save_safetensors(weights, temporary)
        else:
            with temporary.open("wb") as file:
                torch.save(weights, file)


def write_folder(recipe: Recipe, out: Path) -> None:
    """Let the recipe or the model fill a scratch folder, and move its files to `out` once all are written."""
    if recipe.export is None and not hasattr(recipe.model, "save_pretrained"):
        raise BadSetting(
            f"{out} names a folder, and the model has no save_pretrained to fill it with; "
            "give the recipe an export(model, path), or name a .pt or .safetensors file"
        )
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        place = out if out.is_dir() else out.parent  # on the same file system
        scratch = Path(tempfile.mkdtemp(".tmp", f".{out.name}.", place))
    except OSError as error:
        raise EngineError(f"cannot write {out}: {error}") from None
    try:
        (folder := scratch / out.name).mkdir()
        model: Any = recipe.model.eval()
        if recipe.export:
            recipe.export(model, folder)
        else:
            model.save_pretrained(folder)
        _move(folder, out)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _move(folder: Path, out: Path) -> None:
    if not (files := [path.relative_to(folder) for path in folder.rglob("*") if path.is_file()]):
        raise EngineError("the recipe's export(model, path) has written nothing into path")
    for name in files:
        refuse_run_file(out / name)
    try:
        others = _other_files(out, files)
        for name in files:
            sync(folder / name)
        if not out.exists():
            folder.rename(out)
            return
        for name in files:
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).replace(out / name)
        if others:
            logger.info("%s also holds files that are not from this export: %s", out, ", ".join(others[:5]))
    except OSError as error:
        raise EngineError(f"cannot write {out}: {error}") from None


def _other_files(out: Path, files: list[Path]) -> list[str]:
    """The files that would stay beside the new ones. Those of another model are refused."""
    folders = {(out / name).parent for name in files} | {out}
    present = {path.relative_to(out) for folder in folders for path in folder.glob("*") if path.is_file()}
    others = sorted(str(name) for name in present - set(files) if not run_files.is_run_file(out / name))
    if stale := [name for name in others if _MODEL_FILES.fullmatch(Path(name).name)]:
        raise EngineError(
            f"{out} holds files of another model, which this export would not replace and a loader could "
            f"mix with it: {', '.join(stale[:5])}. Remove them, or choose another --out"
        )
    return others


def _save_safetensors(weights: dict[str, Any], path: Path) -> None:
    from safetensors import SafetensorError  # noqa: PLC0415 (an optional dependency)
    from safetensors.torch import save_file  # noqa: PLC0415

    tensors, storages = {}, set()
    for key, value in weights.items():
        if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.layout != torch.strided:
            raise EngineError(
                f"safetensors holds only plain, dense tensors, which {key} is not; export to .pt"
            )
        # The format cannot share memory. A copy under each name lets a tied model load strictly.
        storage = value.untyped_storage().data_ptr()
        tensors[key] = (value.clone() if storage in storages else value).contiguous()
        storages.add(storage)
    mode = path.stat().st_mode
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except (SafetensorError, KeyError) as error:  # a full disk, or a dtype that the format lacks
        raise EngineError(f"safetensors could not write the weights: {error}") from None
    path.chmod(mode)  # safetensors makes a file that only its owner can read
