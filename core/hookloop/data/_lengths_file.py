"""The lengths of a dataset's items in the run directory, so that a restart need not read them again."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .._base.atomic import remove_leftovers, replacing
from ._plan import Ints

log = logging.getLogger("hookloop.data")


@dataclass
class LengthsFile:
    """A cache of measured lengths. If it cannot be read or written, the data is just measured again."""

    path: Path
    writes: bool

    def load(self, epoch: int) -> tuple[str, Ints] | None:
        """A description of the data that was measured, and a row of lengths for each item so far."""
        try:
            with self.path.open("rb") as file, np.load(file) as saved:
                return (str(saved["subject"]), saved["lengths"]) if saved["epoch"] == epoch else None
        except FileNotFoundError:
            return None
        except Exception as error:  # zipfile and numpy have many names for damage
            log.warning("cannot use %s, so the lengths are measured again: %s", self.path, error)
            return None

    def save(self, epoch: int, subject: str, lengths: Ints) -> None:
        if not self.writes:
            return
        narrow = lengths.astype(np.min_scalar_type(lengths.max(initial=0)))
        try:
            self.path.parent.mkdir(exist_ok=True)
            remove_leftovers(self.path.parent)
            with replacing(self.path) as temporary, temporary.open("wb") as file:
                np.savez(file, epoch=epoch, subject=subject, lengths=narrow)
        except OSError as error:
            self.writes = False
            log.warning("cannot write %s, so a restart will measure the lengths again: %s", self.path, error)

    def discard(self) -> None:
        with suppress(OSError):
            self.path.unlink()
