"""Calling the recipe's function for one batch."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from types import GeneratorType
from typing import TYPE_CHECKING, Any

from .._api.run import Run, Step
from .._base.errors import EngineError
from .._plugins.manager import Plugins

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
