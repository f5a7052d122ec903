"""rows/SET.jsonl: what the latest score of a set was given, for people to read."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from .._base.atomic import remove_leftovers, replacing
from .._base.errors import EngineError


def write_rows(run_dir: Path, name: str, rows: list[dict[str, Any]]) -> None:
    safe = "".join(each if each.isalnum() else quote(each, safe="") for each in name)
    path = run_dir / "rows" / f"{safe}.jsonl"
    try:
        path.parent.mkdir(exist_ok=True)
        remove_leftovers(path.parent)
        with replacing(path) as temporary, temporary.open("w", 1 << 16, "utf-8", "backslashreplace") as file:
            file.writelines(json.dumps(_readable(row), ensure_ascii=False) + "\n" for row in rows)
    except OSError as error:
        raise EngineError(f"could not write {path}: {error.strerror}. The checkpoints are whole") from error


def _readable(row: dict[str, Any]) -> dict[str, Any]:
    """Its text and its scalars."""
    kept = {}
    for key, value in row.items():
        if isinstance(value, np.ndarray) and not value.ndim:
            value = value.item()
        words = isinstance(value, list | tuple) and all(isinstance(each, str) for each in value)
        if words or isinstance(value, str | int | float | None):
            kept[str(key)] = None if isinstance(value, float) and not math.isfinite(value) else value
    return kept
