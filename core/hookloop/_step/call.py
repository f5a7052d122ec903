"""Calling the recipe's function for one batch, or for one piece of a batch."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from types import GeneratorType
from typing import Any

from .._api.failures import is_out_of_memory, note_batch
from .._api.hooks import Piece
from .._api.run import Run, Step
from .._api.step_log import StepLog
from .._base.errors import EngineError
from .._plugins.manager import Hooks
from .results import require_weighable
from .turns import END, Turns


def call_in_context(function: Callable[[Any, Any], Any], run: Run, hooks: Hooks, step: Step) -> Any:
    """Call `function(model, batch)` inside the context managers that the hook `run_ctx` gives."""
    if not (contexts := hooks.run_ctx(run=run, step=step)):
        return function(run.model, step.batch)
    with ExitStack() as stack:
        for context in contexts:
            if not hasattr(context, "__enter__"):
                raise EngineError(f"a plugin's run_ctx returned {context!r}, which is not a context manager")
            stack.enter_context(context)
        return function(run.model, step.batch)
    return None  # a context has swallowed an exception, which leaves the batch out


class DoesNotFit(Exception):
    """A piece of a batch has run out of memory, and its window can be tried again in smaller pieces."""

    def __init__(self, piece: Piece) -> None:
        self.piece = piece


class StepCall:
    """The recipe's step function on one batch or one piece, taken turn by turn."""

    __slots__ = ("_hooks", "_log", "_run", "_turns", "examples", "piece", "share", "step")

    def __init__(
        self,
        run: Run,
        hooks: Hooks,
        step: Step,
        log: StepLog,
        examples: float = 1,
        share: float = 1,
        piece: Piece | None = None,
    ) -> None:
        self._run, self._hooks, self._log = run, hooks, log
        self._turns: Turns | None = None
        self.step, self.piece = step, piece
        self.examples = examples
        """The count of a bare scalar in the result."""
        self.share = share
        """The fraction of its batch's rows that a piece has."""

    def advance(self) -> tuple[str | None, Any]:
        """The next turn's name and result.

        A plain step function has one turn, named None. After a generator's last turn, the name is `END`.
        """
        run, step = self._run, self.step
        self._log.name_turn(None)
        turn: tuple[str | None, Any] | None = call_in_context(self._call, run, self._hooks, step)
        if turn is None:
            return END if self._turns else None, None
        name, step.result = turn
        self._log.name_turn(name)
        self._hooks.post_step(run=run, step=step)
        result, step.result = step.result, None  # or its logits would lie in memory until the window ends
        if self.piece and self.share != 1:
            require_weighable(run, result)
        return name, result

    def _call(self, model: Any, batch: Any) -> tuple[str | None, Any] | None:
        if self._turns is None:
            result = self._run.recipe.step(model, batch)
            if not isinstance(result, GeneratorType):
                return None, result
            self._turns = Turns(result, self._run.optimizer_names, training=self.step.mode == "train")
        return self._turns.advance()

    def all_turns(self) -> Iterator[tuple[str | None, Any]]:
        """Every turn's name and result, for when no update comes between them."""
        while (turn := self.advance())[0] != END:
            yield turn
            if turn[0] is None:
                return

    def __enter__(self) -> None:
        """Around the forward and backward pass in training, to say which batch an exception came from."""

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None or not isinstance(error, Exception):
            return
        if self.piece and is_out_of_memory(error):
            raise DoesNotFit(self.piece)
        note_batch(error, self._run, self.step)
