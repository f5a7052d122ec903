"""The evaluations that training makes of the recipe's `eval_data`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from .._api.run import Event, Run
from .._api.run_state import Requests
from .._base.errors import EngineError
from .._optim.schedule import Schedule
from .._plugins.manager import Hooks

Evaluate = Callable[[Iterable[Any], str, bool], dict[str, float]]
"""Takes a set, its name, and whether to run the recipe's `score`."""


class Validation:
    """Knows when an evaluation is due and when it is scored, and tells the schedule and plugins of it."""

    def __init__(
        self,
        run: Run,
        requests: Requests,
        hooks: Hooks,
        schedule: Schedule,
        evaluate: Evaluate,
        save: Callable[[], None],
    ) -> None:
        self._run, self._requests, self._hooks, self._schedule = run, requests, hooks, schedule
        self._evaluate_set, self._save = evaluate, save
        self._unseen_monitor = run.recipe.monitor
        self._evaluations = 0
        self._evaluated_at = 0
        """The number of windows at the latest evaluation."""
        self._scores: dict[str, float] = {}
        self._was_scored = True

    def is_due(self, windows: int) -> bool:
        """Whether `eval_every` asks for an evaluation after so many windows, and it has not been made."""
        every = self._run.recipe.eval_every
        return bool(every and windows % every == 0 and self._evaluated_at != windows)

    def evaluate(self, windows: int, *, is_last: bool) -> dict[str, float]:
        """The metrics of all sets after so many windows. After a stop, a resume starts this again."""
        recipe, is_new = self._run.recipe, self._evaluated_at < windows
        if not is_new and (self._was_scored or not is_last):
            return self._scores
        scored = not recipe.score or is_last or (self._evaluations + 1) % recipe.score_every == 0
        sets, scores = self._run.eval_sets, dict[str, float]()
        for name, data in sets.items():
            scores |= {f"{name}/{key}": mean for key, mean in self._evaluate_set(data, name, scored).items()}
        if sets and scored:
            self._require_monitor(scores)
        self._scores, self._evaluated_at, self._was_scored = scores, windows, scored
        if is_new:
            self._evaluations += 1
            self._schedule.evaluated(scores)
        if sets:
            self._hooks.report(run=self._run, event=Event("eval", "eval", dict(scores)))
            if not scored and any(self._run.gather(self._run.finished)):  # that report has made it the last
                self._requests.stop = False  # or the stop would cut the scoring short
                scores = self.evaluate(windows, is_last=True)
                self._requests.stop = True
        return scores

    def _require_monitor(self, scores: dict[str, float]) -> None:
        if self._unseen_monitor and self._unseen_monitor not in scores:
            self._save()  # so that a misspelling costs no training
            raise EngineError(f"monitor is {self._unseen_monitor!r}, and evaluation gave {', '.join(scores)}")
        self._unseen_monitor = None

    def state_dict(self) -> dict[str, Any]:
        return {
            "evaluations": self._evaluations,
            "evaluated_at": self._evaluated_at,
            "scores": self._scores,
            "was_scored": self._was_scored,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._evaluations, self._evaluated_at = state["evaluations"], state["evaluated_at"]
        self._scores, self._was_scored = state["scores"], state["was_scored"]
