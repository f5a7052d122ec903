"""A window: the `accumulate` batches that make one update."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from .._api.failures import note_batch
from .._api.hooks import Piece
from .._api.metrics import Metrics, Sums
from .._api.run import Event, Run, Step
from .._api.step_log import StepLog
from .._optim.gradients import Gradients
from .._step.call import StepCall
from .._step.examples import ExampleCounter
from .._step.prepared import PreparedBatch, Preparer
from .turn import Turn


class WindowResult(NamedTuple):
    """What a window adds to the run."""

    batches: int
    batches_on_all_ranks: int
    learnt: Sums
    """The sums of the turns that were applied. Empty if none was."""
    skips: int
    event: Event

    @property
    def applied(self) -> bool:
        """Whether any turn has changed the weights."""
        return bool(self.learnt)


class Window:
    """This rank's batches for one update, and the turns that have been taken on them."""

    def __init__(
        self,
        run: Run,
        preparer: Preparer,
        examples: ExampleCounter,
        gradients: Gradients,
        too_large: list[Piece],
        batches: list[Any],
        first_index: int,
    ) -> None:
        self._run, self._preparer, self._examples = run, preparer, examples
        self._too_large = too_large
        """The pieces that did not fit on any rank, until `split_batch` has been told. Windows share it."""
        self._prepared: dict[Step, PreparedBatch] = {}
        self._calls: dict[Step, list[StepCall]] = {}
        self.log = log = StepLog(gradients.norm)
        self.first_index = first_index
        self.steps = [
            Step("train", index, batch, log, run) for index, batch in enumerate(batches, first_index)
        ]
        self.last_step = self.steps[-1] if batches else Step("train", first_index, None, log, run)
        """The step that gradient transforms and `optimizer_step` get, also on a rank without a batch."""
        self.turns: list[Turn] = []
        self.batches_done = self.turns_taken = 0

    def calls(self) -> Iterator[tuple[StepCall, bool]]:
        """A call of the step function for each batch or piece, and whether it is the window's last.

        Each batch is prepared when it is first reached. Later turns go on with the same calls.
        """
        if not self.steps:
            self._examples.decide([])
        before = self.batches_done
        for number, step in enumerate(self.steps):
            self.batches_done = number
            calls = self._calls.get(step) or self._begin(step)
            for call in calls:
                yield call, step is self.last_step and call is calls[-1]
        self.batches_done = max(before, self.batches_done)  # an optimizer's closure runs the window again

    def _begin(self, step: Step) -> list[StepCall]:
        told, self._too_large[:] = self._too_large[:], []
        try:
            if step not in self._prepared:
                self._prepared[step] = self._preparer.prepare(step, self.log, self._examples)
            calls = self._calls[step] = list(self._preparer.calls(self._prepared[step], told))
        except Exception as error:
            note_batch(error, self._run, step)
            raise
        return calls

    def start_over(self, too_large: list[Piece]) -> None:
        """Have the batches cut anew. They do not go through `pre_step` again."""
        self._too_large += too_large
        self._calls.clear()

    def add(self, turn: Turn) -> None:
        """Take in a turn whose gradients are ready."""
        self.turns.append(turn)
        self.batches_done = turn.batches_on_all_ranks

    def end_turn(self) -> None:
        self.turns_taken += 1

    def result(self) -> WindowResult:
        """The outcome of the turns so far. If an exception has cut the window short, that is not all."""
        reported = learnt = Sums()
        skips, batches = [], 0
        for turn in self.turns:
            sums, batches = turn.sums.of_turn(turn.name), turn.batches_on_all_ranks
            reported = reported.plus(sums)
            if turn.skip:
                skips.append(str(turn.skip))
            elif turn.stepped:
                learnt = learnt.plus(sums)
        event = Event("step", "train", Metrics(reported, self.log.values), "; ".join(skips) or None)
        return WindowResult(len(self.steps), batches, learnt, len(skips), event)
