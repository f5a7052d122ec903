"""Writing the command's own files: a config, results, exported weights."""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Iterator
from pathlib import Path

from .._base.atomic import replacing
from .._base.errors import EngineError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[Path]:
    """A file that becomes `path` only when it is whole. Trouble with the disk is one message."""
    with contextlib.ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary = stack.enter_context(replacing(path))
            temporary.touch()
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
