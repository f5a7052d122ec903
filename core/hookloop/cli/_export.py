"""Writing a run's weights: as one file, or as the folder that the recipe or the model fills."""

from __future__ import annotations

import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch

from .._api.recipe import Recipe
from .._base.atomic import sync
from .._base.containers import listing
from .._base.errors import EngineError
from .._base.state_dicts import on_cpu
from ._console import BadSetting, logger
from ._output import writing


def write_file(weights: dict[str, Any], out: Path) -> None:
    weights = on_cpu(weights)
    with writing(out) as temporary:
        if out.suffix.lower() == ".safetensors":
            _save_safetensors(weights, temporary)
        else:
            with temporary.open("wb") as file:
                torch.save(weights, file)


def write_folder(recipe: Recipe, out: Path) -> None:
    """Nothing appears until all is written. In a folder that exists, files of the same names are replaced."""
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
    try:
        for name in files:
            sync(folder / name)
        if not out.exists():
            folder.rename(out)
            return
        for name in files:
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).replace(out / name)
        written = {name.parts[0] for name in files}
        if others := sorted(p.name for p in out.iterdir() if p.name not in written and p != folder.parent):
            logger.warning("%s also holds %s, which are not from this export", out, listing(others, most=5))
    except OSError as error:
        raise EngineError(f"cannot write {out}: {error}") from None


def _save_safetensors(weights: dict[str, Any], path: Path) -> None:
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    tensors, storages = {}, set()
    for key, value in weights.items():
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
            raise EngineError(f"safetensors holds only dense tensors, which {key} is not; export to .pt")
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
