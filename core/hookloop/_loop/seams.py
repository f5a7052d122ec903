"""What the loop asks of the rest. Each class is both a protocol and what a single, unsaved run does."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol

from .._api.hooks import Piece
from .turn import Reading, Tally

_UNWATCHED = nullcontext()


class UnevenWindow(Exception):
    """Raised on all ranks if they have unequal numbers of batches for a step that makes collectives."""


class Decision(NamedTuple):
    """What is to happen after a window: as one rank would have it, or as all have agreed."""

    stop: bool
    save: bool
    epoch_continuous: float | None


class Strategy:
    """How ranks share a window. The loop calls these methods in this order, on all ranks together."""

    def start(self) -> None:
        """Training is about to begin, or to go on."""

    def before_window(self, first_index: int, batches: int) -> None:
        """This rank has so many batches for the next window. May raise `UnevenWindow`."""

    def watching_collectives(self) -> AbstractContextManager[object]:
        """A context around a turn's forward and backward passes and `reduce`. May raise `UnevenWindow`."""
        return _UNWATCHED

    def before_backward(self, tally: Tally, share: float, is_last: bool) -> float | None:
        """A call with `share` of its batch has returned. May give the count that all ranks divide for."""
        return None

    def reduce(self, tally: Tally) -> Tally:
        """Leave the sum over all ranks in each `grad`, and return the tally of all ranks."""
        return tally

    def out_of_memory(self, piece: Piece | None) -> list[Piece]:
        """The pieces that did not fit on any rank. A rank that has such a piece has not called `reduce`."""
        return [piece] if piece else []

    def agree(self, reading: Reading) -> list[Reading]:
        """Every rank's reading of the turn."""
        return [reading]

    def sync_buffers(self) -> None:
        """Make the model's buffers equal on all ranks, once the window's turns are over."""

    def decide(self, own: Decision) -> Decision:
        """The decision of all ranks, given this one's."""
        return own

    def state_dict(self) -> dict[str, Any]:
        return {"step_makes_collectives": None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A single process has no use for what several have found out."""


class CheckpointStore:
    """Where checkpoints go. Without a run directory, none is ever made."""

    def is_due(self, windows: int) -> bool:
        """Whether to save after so many windows."""
        return False

    def is_best(self, step: int, scores: dict[str, float]) -> bool:
        """Whether a checkpoint with these scores would be kept as one of the best."""
        return False

    def save(self, scores: dict[str, float] | None = None) -> None:
        """Save the run as it is now. All ranks call this together."""


class Stateful(Protocol):
    """A part that saves and loads itself."""

    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> None: ...
