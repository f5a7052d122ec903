"""Training on the pieces that a plugin cuts batches into, and starting over when one does not fit."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from .._api.failures import is_out_of_memory, place
from .._api.run import Run, Step
from .._base import rng
from .._base.errors import EngineError
from .._plugins.manager import Plugins
from .._step.pieces import Cutter
from .._step.step_function import StepCall
from .seams import Strategy
from .window import Window

if TYPE_CHECKING:
    from .._api.hooks import Piece

log = logging.getLogger("hookloop")


class MicroBatches:
    def __init__(
        self, run: Run, plugins: Plugins, strategy: Strategy, undo_buffers: Callable[[], None]
    ) -> None:
        self._run, self._plugins, self._strategy, self._undo_buffers = run, plugins, strategy, undo_buffers
        self._cutters: dict[Step, Cutter] = {}
        self._too_large: list[Piece] = []
        """What the plugin has not been told yet."""

    def begin(self, step: Step) -> list[StepCall]:
        """A call for each of the batch's pieces. When the window starts over, `pre_step` is not repeated."""
        if step not in self._cutters:
            self._cutters[step] = Cutter.after_pre_step(self._run, self._plugins, step)
        cutter, calls = self._cutters[step], []
        told, self._too_large = self._too_large, []
        for piece in cutter.plan(told):
            batch, weight = cutter.cut(piece)
            calls.append(StepCall(self._run, self._plugins, replace(step, batch=batch), weight, piece))
        return calls or [StepCall(self._run, self._plugins, step)]

    def until_it_fits(self, accumulate: Callable[[Window], None], window: Window) -> None:
        """All ranks undo a turn together, so that they stay in step."""
        streams, failed = rng.capture(self._run.device), list["Piece"]()
        try:
            while too_large := self._strategy.out_of_memory(window, self._attempt(accumulate, window)):
                self._require_remedy(too_large, failed, window)
                failed += too_large
                self._too_large += too_large
                window.calls.clear()
                self._undo_buffers()
                rng.restore(streams, self._run.device)
                log.warning("out of memory in %s: starting it over in smaller pieces", self._place(window))
        finally:
            self._cutters.clear()

    def _attempt(self, accumulate: Callable[[Window], None], window: Window) -> Piece | None:
        """The piece that ran out of memory. Only when the exception has gone is its memory free."""
        window.running = None
        try:
            accumulate(window)
        except Exception as error:
            if not (window.running and window.running.piece) or not is_out_of_memory(error):
                raise
            return window.running.piece
        return None

    def _require_remedy(self, too_large: list[Piece], failed: list[Piece], window: Window) -> None:
        name, where = self._plugins.owner("split_batch"), self._place(window)
        if self._run._turns_taken:
            raise EngineError(
                f"out of memory in {where}, after a turn that has been applied and cannot be undone; "
                f"set {name}.max_frames or {name}.max_seqs, or make the batches smaller"
            )
        for piece in too_large:
            rows, widths = piece
            if len(rows) == 1 or failed.count(piece) > self._run.world_size * self._run.recipe.accumulate:
                raise EngineError(
                    f"out of memory in {where}, and plugin {name!r} cannot cut further than {len(rows)} "
                    f"sequence{'s' * (len(rows) > 1)} of {widths or 'their length'}; max_len or chunk "
                    "limits a single long sequence"
                )

    def _place(self, window: Window) -> str:
        self._run.global_train_step = window.first_step
        return place(self._run, window.last_step)
