"""Calling the recipe's function for one batch, and saying where an exception came from."""

from __future__ import annotations

import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from types import GeneratorType
from typing import TYPE_CHECKING, Any

import torch

from .._api.run import Run, Step
from .._base.containers import describe
from .._base.errors import EngineError
from .manager import Plugins

if TYPE_CHECKING:
    from .._api.hooks import Piece
    from .turns import Turns

END = "(no more turns)"


def call_in_context(function: Callable[[Any, Any], Any], run: Run, plugins: Plugins, step: Step) -> Any:
    if not plugins.run_ctx:
        return function(run.model, step.batch)
    with ExitStack() as stack:
        for context in plugins.run_ctx(run=run, step=step):
            if not hasattr(context, "__enter__"):
                raise EngineError(f"a plugin's run_ctx returned {context!r}, which is not a context manager")
            stack.enter_context(context)
        return function(run.model, step.batch)
    return None  # a context has swallowed an exception, which leaves the batch out


class StepCall:
    """The recipe's step on one batch, or on a piece that is `weight` of one, taken turn by turn."""

    __slots__ = ("_plugins", "_run", "_turns", "piece", "step", "weight")

    def __init__(
        self, run: Run, plugins: Plugins, step: Step, weight: float = 1, piece: Piece | None = None
    ) -> None:
        self._run, self._plugins, self.step, self.weight = run, plugins, step, weight
        self.piece = piece
        self._turns: Turns | None = None

    def next_turn(self) -> tuple[str | None, Any]:
        """Its name and its result. A plain step has one, named None; after a generator's last comes `END`."""
        self.step._log.turn = None
        turn: tuple[str | None, Any] | None = call_in_context(
            self._advance, self._run, self._plugins, self.step
        )
        if self.piece and self.weight != 1 and turn:
            from .pieces import require_weighable

            require_weighable(self._run, turn[1])
        return turn or (END if self._turns else None, None)

    def _advance(self, model: Any, batch: Any) -> tuple[str | None, Any] | None:
        if self._turns is None:
            result = self._run.recipe.step(model, batch)
            if not isinstance(result, GeneratorType):
                return None, result
            from .turns import Turns

            self._turns = Turns(result, self._run, training=self.step.mode == "train")
        return self._turns.advance()

    def all_turns(self) -> Iterator[tuple[str | None, Any]]:
        """For when no update comes between them."""
        while (turn := self.next_turn())[0] != END:
            yield turn
            if turn[0] is None:
                return


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    # The CPU's and MPS's allocators raise a plain RuntimeError.
    return isinstance(error, RuntimeError) and any(
        words in str(error) for words in ("out of memory", "can't allocate memory")
    )


def place(run: Run, step: Step) -> str:
    if step.mode == "train":
        where = f"epoch {run.epoch}, step {run.global_train_step + 1}"
    else:
        where = f"{'evaluation' if step.mode == 'eval' else 'forward'}, batch {step.index + 1}"
        if run.global_train_step:
            where += f", after step {run.global_train_step} in epoch {run.epoch}"
    return f"{where} on rank {run.rank}" if run.world_size > 1 else where


def note_batch(error: BaseException, run: Run, step: Step) -> None:
    error.add_note(f"In {place(run, step)}. The batch: {describe(step.batch)}")
    if step.mode == "train" and is_out_of_memory(error):
        error.add_note(
            "Out of memory. Lower max_frames, max_seqs or the batch size, and raise accumulate by the same "
            "factor to keep the update as it is; max_len or chunk limits a single long sequence."
        )
    elif step.turn and re.search("a second time|inplace operation", str(error)):
        error.add_note(
            f"In the turn {step.turn!r}. An earlier turn has used up its graph and changed its weights: "
            "detach what that turn does not train, and run its model again after the yield."
        )
    elif run.device.type != "cpu":
        functions = [frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)]
        if "pack_padded_sequence" in functions and "CPU" in str(error):
            error.add_note('Lengths move to the device with the batch. Pack by batch["<key>_len"].cpu().')
        elif re.search(r"(same|one) device", str(error)):
            error.add_note(
                f"The model and the batch are on {run.device}. Give any other tensor to the model with "
                "register_buffer, or make it with the batch's device."
            )


def note_position(error: BaseException, run: Run) -> None:
    """For what has failed between batches: an optimizer, a schedule, a hook or a loader."""
    if not isinstance(error, EngineError | KeyboardInterrupt | SystemExit) and not hasattr(
        error, "__notes__"
    ):
        rank = f" on rank {run.rank}" if run.world_size > 1 else ""
        error.add_note(f"In epoch {run.epoch}, after step {run.global_train_step}{rank}.")
