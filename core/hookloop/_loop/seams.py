"""What the loop asks of the rest. Each class is the protocol, and what happens without anything else."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from .window import Window

if TYPE_CHECKING:
    from .._api.hooks import Piece

Snapshot = Callable[[], dict[str, Any]]


class Strategy:
    """How ranks share a window. A single process has nobody to share with."""

    def start(self) -> None:
        """Training is about to begin or go on."""

    def before_backward(self, window: Window) -> None:
        """A batch's or a piece's result has joined the window, whether or not it has a loss."""

    def reduce(self, window: Window) -> None:
        """Leave the gradients of the turn's mean, and tell the window its turn and its size on all ranks."""
        window.normalize(window.count)

    def gradients_changed(self, window: Window) -> None:
        """A transform has run."""
        window.log.norm = None

    def out_of_memory(self, window: Window, piece: Piece | None) -> list[Piece]:
        """The pieces that did not fit, on any rank. One that has such a piece has not called `reduce`."""
        return [piece] if piece else []

    def agree(self, window: Window) -> None:
        """Make the window's sums, norm and vetoes those of all ranks."""

    def sync_buffers(self) -> None:
        """The window's turns have been applied or skipped."""

    def end_window(self, stop: bool, save: bool) -> tuple[bool, bool]:
        """Whether all ranks stop, and whether they save, given what this one would do."""
        return stop, save


class CheckpointStore:
    """Where snapshots of the run go. Without a run directory, none is ever taken."""

    def is_due(self, windows: int) -> bool:
        return False

    def is_best(self, step: int, scores: dict[str, float]) -> bool:
        return False

    def save(self, snapshot: Snapshot, scores: dict[str, float] | None = None) -> None:
        """Keep what `snapshot()` gives, unless that is empty. All ranks call this together."""


class Stateful(Protocol):
    """A part that saves and loads itself."""

    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> None: ...
