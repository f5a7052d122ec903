"""Starting a window over in smaller pieces when one of its pieces runs out of memory."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypeVar

from .._api.failures import training_place
from .._api.hooks import Piece
from .._api.run import Run
from .._base import rng
from .._base.errors import EngineError
from .call import DoesNotFit

log = logging.getLogger("hookloop")

T = TypeVar("T")


class Restartable(Protocol):
    """What a retry needs of a window."""

    turns_taken: int

    def start_over(self, too_large: list[Piece]) -> None: ...


W = TypeVar("W", bound=Restartable)


@dataclass
class Retry:
    """Repeats an attempt until all pieces fit. All ranks start over together, so that they stay in step."""

    run: Run
    cutting_plugin: str | None
    """The owner of the hook `split_batch`. Without one there are no pieces, and nothing is retried."""
    agree: Callable[[Piece | None], list[Piece]]
    """Takes this rank's piece that did not fit, and gives those of all ranks."""
    undo_buffers: Callable[[], None]

    def until_it_fits(self, attempt: Callable[[W], T], window: W) -> T:
        if not self.cutting_plugin:
            return attempt(window)
        streams, where, failed = rng.capture(self.run.device), training_place(self.run), list[Piece]()
        while True:
            piece = None
            try:
                result = attempt(window)
            except DoesNotFit as error:  # the attempt's memory is free only once this block is left
                piece = error.piece
            if not (too_large := self.agree(piece)):
                return result
            self._require_remedy(too_large, failed, window.turns_taken, where)
            failed += too_large
            window.start_over(too_large)
            self.undo_buffers()
            rng.restore(streams, self.run.device)
            log.warning("out of memory in %s: starting it over in smaller pieces", where)

    def _require_remedy(self, too_large: list[Piece], failed: list[Piece], turns: int, where: str) -> None:
        name = self.cutting_plugin
        if turns:
            raise EngineError(
                f"out of memory in {where}, after a turn that has been applied and cannot be undone; "
                f"set {name}.max_frames or {name}.max_seqs, or make the batches smaller"
            )
        for piece in too_large:
            rows, widths = piece
            if len(rows) == 1 or failed.count(piece) > self.run.world_size * self.run.recipe.accumulate:
                raise EngineError(
                    f"out of memory in {where}, and plugin {name!r} cannot cut further than {len(rows)} "
                    f"sequence{'s' * (len(rows) > 1)} of {widths or 'their length'}; max_len or chunk "
                    "limits a single long sequence"
                )
