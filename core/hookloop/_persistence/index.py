"""What a run directory knows of its files, and so which to keep. Each checkpoint has it under "directory"."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field
from typing import Any

from .._api.checkpoints import Checkpoints
from .selection import ranked


@dataclass
class Index:
    policy: Checkpoints
    metrics_bytes: int = 0
    scores: dict[int, dict[str, float]] = field(default_factory=dict)
    epoch_ends: dict[int, int] = field(default_factory=dict)
    suspect: list[int] = field(default_factory=list)
    """The steps that were saved while updates were being skipped, as they are after a divergence."""
    pruned: int = -1
    """The latest step whose checkpoint has been removed."""

    def best(self, more: dict[int, dict[str, float]]) -> list[int]:
        return ranked(self.scores | more, self.policy.metric, self.policy.mode)[: self.policy.keep_best]

    def add(self, state: dict[str, Any], scores: dict[str, float] | None) -> None:
        step, position = state["counters"]["global_train_step"], state["position"]
        if scores is not None:
            self.scores[step] = dict(scores)
        if position["epoch"] in ("cut", "done"):
            self.epoch_ends[state["counters"]["epoch"]] = step
        if (position["skips_in_a_row"] or position["skips_by_turn"]) and step not in self.suspect:
            self.suspect.append(step)

    def prune(self, steps: list[int], newest: int) -> list[int]:
        """Forget those of the steps that are not to be kept, and return them."""
        policy, sound = self.policy, [step for step in steps if step not in self.suspect]
        keep = {newest, *steps[-policy.keep_last :], *sound[-policy.keep_last :], *self.best({})}
        keep.update(step for epoch, step in self.epoch_ends.items() if epoch in policy.keep_epochs)
        self.scores = {step: scores for step, scores in self.scores.items() if step in keep}
        self.epoch_ends = {epoch: step for epoch, step in self.epoch_ends.items() if step in keep}
        self.suspect = [step for step in self.suspect if step in keep]
        surplus = [step for step in steps if step not in keep]
        self.pruned = max([self.pruned, *surplus])
        return surplus

    def state_dict(self) -> dict[str, Any]:
        options = {name: getattr(self.policy, name) for name in ("metric", "mode")}
        own = {name: copy.copy(value) for name, value in vars(self).items() if name != "policy"}
        return own | options | {"keep_best": int(self.policy.keep_best)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        fresh = vars(Index(self.policy))
        vars(self).update({name: state.get(name, default) for name, default in fresh.items()})
