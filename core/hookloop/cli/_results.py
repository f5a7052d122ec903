"""Writing `forward`'s results in constant memory."""

from __future__ import annotations

import json
import tempfile
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from ._console import logger
from ._core import EngineError, Spool, jsonable

Result = dict[str, Any]


def write_jsonl(results: Iterable[Result], path: Path) -> int:
    count = 0
    with path.open("w", encoding="ascii") as file:
        for result in results:
            file.write(json.dumps(jsonable(result)) + "\n")
            count += 1
    return count


def write_npz(results: Iterable[Result], path: Path) -> int:
    """Entries are `NUMBER/KEY`. A `seq_tag` is a value like any other, and never part of a name."""
    count = 0
    with tempfile.TemporaryFile(dir=path.parent) as index, zipfile.ZipFile(path, "w") as archive:
        archive.filelist = Spool(index)  # type: ignore[assignment]  # zipfile keeps 500 bytes an entry
        for result in results:
            for key, value in result.items():
                array = np.asarray(value)
                name = f"{count}/{quote(str(key), safe='')}.npy"
                with archive.open(name, "w", force_zip64=array.nbytes > 2**30) as entry:
                    np.save(entry, array.astype(str) if array.dtype.hasobject else array, allow_pickle=False)
            archive.NameToInfo.clear()
            count += 1
    return count


def write_txt(results: Iterable[Result], path: Path) -> int:
    """A line for each sequence, as Kaldi's and most other scorers read it: its tag, a space and its text."""
    count, altered = 0, 0
    with path.open("w", encoding="utf-8", errors="surrogateescape") as file:
        for result in results:
            tag = str(jsonable(result.get("seq_tag", result.get("seq_idx", count))))
            word = "_".join(tag.split()) or "_"
            file.write(f"{word} {' '.join(_text(result).splitlines())}\n")
            count, altered = count + 1, altered + (word != tag)
    if altered:
        logger.warning(
            "a line's tag has to be one word, so %d have an underscore for their white space", altered
        )
    return count


def _text(result: Result) -> str:
    texts = {key: value for key, value in result.items() if isinstance(value, str) and key != "seq_tag"}
    if "text" not in texts and len(texts) != 1:
        raise EngineError(
            f"a .txt file needs forward to give a list of strings as 'text', and it gives {list(result)}"
        )
    return texts.get("text", next(iter(texts.values())))
