"""rows/SET.jsonl: the rows that the latest score of a set was given, for people to read."""

from __future__ import annotations

import json
import zlib
from pathlib import Path
from typing import Any
from urllib.parse import quote

from .._base.atomic import remove_leftovers, replacing
from .._base.errors import EngineError
from .._base.jsonable import jsonable

_LONGEST_NAME = 200  # bytes; file systems allow 255, and a temporary file's name is longer


def rows_file_name(name: str) -> str:
    """The file for a set's rows, whatever characters its name has and however long it is."""
    safe = "".join(each if each.isalnum() else quote(each, safe="", errors="replace") for each in name)
    if len(data := safe.encode()) > _LONGEST_NAME:
        safe = f"{data[: _LONGEST_NAME - 9].decode(errors='ignore')}-{zlib.crc32(data):08x}"
    return f"{safe}.jsonl"


def write_rows(run_dir: Path, name: str, rows: list[dict[str, Any]]) -> None:
    """Write each row's text and scalars. Arrays are left out, since they may be large."""
    path = run_dir / "rows" / rows_file_name(name)
    try:
        path.parent.mkdir(exist_ok=True)
        remove_leftovers(path.parent)
        with replacing(path) as temporary, temporary.open("w", 1 << 16, "utf-8", "backslashreplace") as file:
            for row in rows:
                readable = {key: value for key, value in row.items() if _is_readable(value)}
                file.write(json.dumps(jsonable(readable), ensure_ascii=False) + "\n")
    except OSError as error:
        raise EngineError(f"could not write {path}: {error.strerror}. The checkpoints are whole") from error


def _is_readable(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(isinstance(each, str) for each in value)
    return isinstance(value, str | int | float | None) or getattr(value, "ndim", None) == 0
