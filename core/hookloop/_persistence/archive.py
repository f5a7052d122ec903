"""One checkpoint file: what `torch.save` writes, with a checksum in the zip archive's comment.

Torch does not verify the archive's own checksums when it loads, and they leave its headers out.
"""

from __future__ import annotations

import errno
import os
import re
import time
import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from .._api.failures import is_out_of_memory
from .._base.atomic import replacing, sync
from .._base.errors import EngineError
from .._base.weights_only import reason

_SEAL = re.compile(rb"hookloop crc32 ([0-9a-f]{8})")
_SEAL_SIZE = 23
_PAUSES = (0.2, 1.0)  # seconds before a read is tried again
_PASSING = (errno.EIO, errno.ESTALE, errno.EAGAIN, errno.ETIMEDOUT)


class DamagedError(EngineError):
    """A file whose content is proved bad."""


def write(state: Any, path: Path) -> None:
    try:
        with replacing(path) as temporary, ThreadPoolExecutor(1) as beside:
            with temporary.open("wb") as file:
                torch.save(state, file)
                file.seek(-2, os.SEEK_END)  # an archive ends with the length of its comment
                file.write(_SEAL_SIZE.to_bytes(2, "little"))
            checksum = beside.submit(_checksum, temporary, temporary.stat().st_size)
            sync(temporary)
            with temporary.open("ab") as file:
                file.write(b"hookloop crc32 %08x" % checksum.result())
    except (OSError, RuntimeError) as error:
        if (cause := _os_error(error)) is None:
            raise
        raise EngineError(
            f"could not write {path}: {cause.strerror or cause}. The earlier checkpoints are whole; "
            "mend the cause and start again to go on from the last of them"
        ) from error


def _os_error(error: BaseException | None) -> OSError | None:
    """Torch and zipfile raise their own errors on top of the system's."""
    while error is not None and not isinstance(error, OSError):
        error = error.__context__
    return error


def read(path: Path, *, lazily: bool = False, verify: bool = True) -> Any:
    """The file's content, on the CPU. It cannot run code. `lazily` maps its tensors from the file."""
    for pause in _PAUSES:
        try:
            return _read(path, lazily, verify)
        except EngineError as error:
            if not isinstance(error.__cause__, OSError) or error.__cause__.errno not in _PASSING:
                raise
        time.sleep(pause)
    return _read(path, lazily, verify)


def _read(path: Path, lazily: bool, verify: bool) -> Any:
    verified = False
    try:
        with ThreadPoolExecutor(1) as beside:
            verdict = beside.submit(lambda: _verify(path) if verify else True)
            try:
                return torch.load(path, map_location="cpu", weights_only=True, mmap=lazily)
            finally:
                verified = verdict.result()
    except Exception as error:  # damage shows as any exception at all
        cause = _os_error(error)
        if cause and cause.errno not in (None, errno.EINVAL):  # a damaged archive leads to invalid seeks
            raise EngineError(f"cannot read {path}: {cause.strerror}; mend that and start again") from cause
        if is_out_of_memory(error):
            raise EngineError(f"cannot read {path}: there is not enough memory") from error
        raise (EngineError if verified else DamagedError)(f"{path} is unusable: {reason(error)}") from error


def _verify(path: Path) -> bool:
    """Raises for bad content. False if the file has no checksum to vouch for it."""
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
        try:
            archive = zipfile.ZipFile(path)
        except zipfile.BadZipFile as error:
            raise ValueError("it is cut short") from error
        with archive:
            if archive.comment or archive.testzip():
                raise ValueError("its checksum is wrong")
    return bool(seal)


def _checksum(path: Path, size: int) -> int:
    checksum, buffer = 0, memoryview(bytearray(1 << 20))
    with path.open("rb", buffering=0) as file:
        while size and (count := file.readinto(buffer[:size])):
            checksum = zlib.crc32(buffer[:count], checksum)
            size -= count
    return checksum
