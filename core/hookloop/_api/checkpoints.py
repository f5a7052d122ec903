"""Which checkpoints a run directory gets and keeps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from .._base.errors import EngineError, require_int, suggest


@dataclass(frozen=True)
class Checkpoints:
    """When to save a checkpoint, besides at each epoch's end and at a stop, and which ones to keep."""

    every: int | None = None
    """Save after every so many windows."""
    minutes: float | None = 10
    """Save when so many minutes have passed since the last save."""
    keep_last: int = 2
    keep_best: int = 1
    keep_epochs: Sequence[int] = ()
    metric: str = "dev/loss"
    mode: Literal["min", "max"] = "min"
    frozen: bool = True
    """False leaves out the parameters that have never been trained, and keeps their checksums."""
    background: bool = False
    """Write while training goes on, from a copy in the host's memory."""

    def __post_init__(self) -> None:
        require_int("checkpoints.every", self.every, 1, optional=True)
        require_int("checkpoints.keep_last", self.keep_last, 1)
        require_int("checkpoints.keep_best", self.keep_best, 0)
        if not isinstance(self.keep_epochs, Sequence | set | frozenset):
            raise EngineError(f"checkpoints.keep_epochs must be a list of epochs, not {self.keep_epochs!r}")
        for epoch in self.keep_epochs:
            require_int("each of checkpoints.keep_epochs", epoch, 1)
        if self.minutes is not None and not (isinstance(self.minutes, int | float) and self.minutes > 0):
            raise EngineError(f"checkpoints.minutes must be more than 0, or None, not {self.minutes!r}")
        for name in ("frozen", "background"):
            if not isinstance(getattr(self, name), bool):
                raise EngineError(f"checkpoints.{name} must be true or false, not {getattr(self, name)!r}")
        if self.mode not in ("min", "max"):
            raise EngineError(
                f"unknown checkpoints.mode {self.mode!r}{suggest(str(self.mode), ['min', 'max'])}"
            )
