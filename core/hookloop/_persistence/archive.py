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
from typing import Any, BinaryIO

import torch

from .._api.failures import is_out_of_memory
from .._base.atomic import replacing, sync
from .._base.errors import EngineError
from .._base.weights_only import reason
from .upgrade import DamagedError

_SEAL = re.compile(rb"hookloop crc32 ([0-9a-f]{8})")
_SEAL_SIZE = 23
_PAUSES = (0.2, 1.0)  # seconds before a read is tried again
_TRANSIENT = (errno.EIO, errno.ESTALE, errno.EAGAIN, errno.ETIMEDOUT)


def write(state: Any, path: Path) -> None:
    """Save `state` with its checksum. The file appears whole, or not at all."""
    try:
        with replacing(path) as temporary, ThreadPoolExecutor(1) as beside:
            with temporary.open("wb") as file:
                torch.save(state, file)
                file.seek(-2, os.SEEK_END)  # an archive ends with the length of its comment
                file.write(_SEAL_SIZE.to_bytes(2, "little"))
            checksum = beside.submit(_checksum_of, temporary)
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
    """The operating system's error, on top of which torch and zipfile raise their own."""
    while error is not None and not isinstance(error, OSError):
        error = error.__context__
    return error


def read(path: Path, *, lazily: bool = False, verify: bool = True, opened: BinaryIO | None = None) -> Any:
    """The file's content, on the CPU. Reading cannot run code.

    `lazily` maps the tensors from the file. `opened` is the file if it is open already, which lets it be
    read even though it has been deleted since.
    """
    for pause in _PAUSES:
        try:
            return _read(path, lazily, verify, opened)
        except EngineError as error:
            if not isinstance(error.__cause__, OSError) or error.__cause__.errno not in _TRANSIENT:
                raise
        time.sleep(pause)
    return _read(path, lazily, verify, opened)


def _read(path: Path, lazily: bool, verify: bool, opened: BinaryIO | None) -> Any:
    verified = False
    try:
        if opened:
            verified = _verify(opened)
            opened.seek(0)
            return torch.load(opened, map_location="cpu", weights_only=True)
        with path.open("rb") as file, ThreadPoolExecutor(1) as beside:
            verdict = beside.submit(lambda: _verify(file) if verify else True)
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
        if not verified:
            raise DamagedError(f"{path} is unusable: {reason(error)}") from error
        raise EngineError(  # such as a quantized weight, whose package tells torch that it is safe
            f"{path} is intact, but {reason(error)}. Import the package that defines that first; "
            "engine export does so if it is given --recipe RUN_DIR"
        ) from error


def _verify(file: BinaryIO) -> bool:
    """Raise if the content is bad. Returns whether the file has our checksum."""
    size = file.seek(0, os.SEEK_END)
    file.seek(max(size - _SEAL_SIZE, 0))
    seal = _SEAL.fullmatch(file.read())
    file.seek(0)
    if seal:
        if int(seal[1], 16) != _checksum(file, size - _SEAL_SIZE):
            raise ValueError("its checksum is wrong")
    elif not size:
        raise ValueError("it is empty")
    elif file.read(2) == b"PK":  # a zip archive that plain torch has written, or that is cut short
        try:
            archive = zipfile.ZipFile(file)
        except zipfile.BadZipFile as error:
            raise ValueError("it is cut short") from error
        with archive:
            if archive.comment or archive.testzip():
                raise ValueError("its checksum is wrong")
    return bool(seal)


def _checksum_of(path: Path) -> int:
    with path.open("rb") as file:
        return _checksum(file, path.stat().st_size)


def _checksum(file: Any, size: int) -> int:
    """The CRC-32 of the next `size` bytes."""
    checksum, buffer = 0, memoryview(bytearray(1 << 20))
    while size and (count := file.readinto(buffer[:size])):
        checksum = zlib.crc32(buffer[:count], checksum)
        size -= count
    return checksum
