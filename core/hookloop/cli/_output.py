"""Writing the command's own files: a config, results, exported weights."""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Iterator
from pathlib import Path

from ._console import BadSetting
from ._core import EngineError, replacing, run_files

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextlib.contextmanager
def writing(path: Path, *, private: bool = False) -> Iterator[Path]:
    """Yield a file that becomes `path` when it is whole. A `private` one is readable by its owner alone."""
    with contextlib.ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary = stack.enter_context(replacing(path))
            temporary.unlink(missing_ok=True)
            temporary.touch(0o600 if private else 0o666)
        except OSError as error:
            raise EngineError(f"cannot write {path}: {error}") from None
        try:
            yield temporary
            stack.close()
        except (OSError, RuntimeError) as error:
            # Torch's writer raises its own error on top. Other errors are the user's, whose code runs here.
            cause = error if isinstance(error, OSError) else error.__context__
            if isinstance(cause, OSError) and cause.errno in _NO_ROOM:
                raise EngineError(f"cannot write {path}: {cause.strerror}") from None
            raise


def refuse_run_file(path: Path) -> None:
    """Keep an output from replacing what a run has written for itself."""
    if run_files.is_run_file(path):
        raise BadSetting(f"{path} is among a run's own files; choose another --out")
