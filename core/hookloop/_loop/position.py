"""Where the loop is, beyond the run's counters."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from .._api.metrics import Sums


@dataclass
class Position:
    epoch: Literal["new", "open", "cut", "done"] = "new"
    """The state of `run.epoch`. One that `max_updates` has cut can be taken up again."""
    windows: int = 0
    evaluated_at: int = 0
    """The number of windows at the last evaluation, which gave `scores`."""
    scores: dict[str, float] = field(default_factory=dict)
    sums: Sums = field(default_factory=Sums)
    """Of this epoch's applied updates."""
    history: list[dict[str, Any]] = field(default_factory=list)

    def state_dict(self) -> dict[str, Any]:
        return vars(self) | {"sums": self.sums.plain()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update({name: state[name] for name in vars(self)}, sums=Sums(state["sums"]))
