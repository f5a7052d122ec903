"""One checkpoint file: what `torch.save` writes, with a checksum in the zip archive's comment.

Torch does not verify the archive's own checksums when it loads, and they leave its headers out.
"""

from __future__ import annotations

import os
import re
import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from .._base.atomic import replacing, sync
from .._base.errors import EngineError
from .._base.state_dicts import on_cpu
from .._base.weights_only import reason

_SEAL = re.compile(rb"hookloop crc32 ([0-9a-f]{8})")
_SEAL_SIZE = 23


class DamagedError(EngineError):
    """A file that cannot be trusted."""


def write(state: dict[str, Any], path: Path) -> None:
    try:
        with replacing(path) as temporary, ThreadPoolExecutor(1) as beside:
            with temporary.open("wb") as file:
                torch.save(on_cpu(state), file)
                file.seek(-2, os.SEEK_END)  # an archive ends with the length of its comment
                file.write(_SEAL_SIZE.to_bytes(2, "little"))
            checksum = beside.submit(_checksum, temporary, temporary.stat().st_size)
            sync(temporary)
            with temporary.open("ab") as file:
                file.write(b"hookloop crc32 %08x" % checksum.result())
    except (OSError, RuntimeError) as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, OSError):  # torch's writer raises its own error on top
            cause = cause.__context__
        if not isinstance(cause, OSError):
            raise
        raise EngineError(
            f"could not write {path}: {cause.strerror or cause}. The earlier checkpoints are whole; "
            "mend the cause and start again to go on from the last of them"
        ) from error


def read(path: Path) -> Any:
    """The file's content, on the CPU. It cannot run code."""
    try:
        with ThreadPoolExecutor(1) as beside:
            verdict = beside.submit(_verify, path)
            try:
                return torch.load(path, map_location="cpu", weights_only=True)
            finally:
                verdict.result()
    except MemoryError:
        raise
    except Exception as error:  # damage shows as any exception at all
        raise DamagedError(f"{path} is unusable: {reason(error)}") from error


def _verify(path: Path) -> None:
    size = path.stat().st_size
    with path.open("rb") as file:
        is_archive = file.read(2) == b"PK"
        file.seek(max(size - _SEAL_SIZE, 0))
        seal = _SEAL.fullmatch(file.read())
    if seal:
        if int(seal[1], 16) != _checksum(path, size - _SEAL_SIZE):
            raise ValueError("its checksum is wrong")
    elif not size:
        raise ValueError("it is empty")
    elif is_archive:  # written by plain torch, or cut short
        if not zipfile.is_zipfile(path):
            raise ValueError("it is cut short")
        with zipfile.ZipFile(path) as archive:
            if archive.comment or archive.testzip():
                raise ValueError("its checksum is wrong")


def _checksum(path: Path, size: int) -> int:
    checksum, buffer = 0, memoryview(bytearray(1 << 20))
    with path.open("rb", buffering=0) as file:
        while size and (count := file.readinto(buffer[:size])):
            checksum = zlib.crc32(buffer[:count], checksum)
            size -= count
    return checksum
