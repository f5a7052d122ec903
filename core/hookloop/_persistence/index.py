"""Which of a run directory's checkpoints to keep. Each checkpoint has this index under "directory"."""

from __future__ import annotations

import copy
from collections.abc import Collection
from typing import Any

from .._api.checkpoints import Checkpoints
from .selection import ranked

_SAVED = ("metrics_bytes", "scores", "epoch_ends", "suspect", "pruned", "pinned", "branched_from")


class Index:
    """What is known of each step at which the run was evaluated or saved, whether or not its file is left."""

    def __init__(self, policy: Checkpoints) -> None:
        self.policy = policy
        self.metrics_bytes = 0
        """The size of metrics.jsonl that a resume cuts it back to."""
        self.scores: dict[int, dict[str, float]] = {}
        self.epoch_ends: dict[int, int] = {}
        """The last step of each epoch."""
        self.suspect: list[int] = []
        """The steps that were saved while updates were being skipped, as they are after a divergence."""
        self.pruned = -1
        """The latest step whose checkpoint has been removed."""
        self.pinned: list[int] = []
        """The steps that earlier options of the run have kept, and that are never removed."""
        self.branched_from: dict[str, Any] | None = None

    def best(self, steps: Collection[int]) -> list[int]:
        """Those of the steps that are to be kept as the best."""
        return _best(self.scores, steps, self.policy.metric, self.policy.mode, self.policy.keep_best)

    def add(self, state: dict[str, Any], scores: dict[str, float] | None) -> None:
        """Note a checkpoint that is about to be saved."""
        step, position = state["counters"]["global_train_step"], state["position"]
        if scores is not None:
            self.scores[step] = dict(scores)
        if position["epoch"] in ("cut", "done"):
            self.epoch_ends[state["counters"]["epoch"]] = step
        if (position["skips_in_a_row"] or position["skips_by_turn"]) and step not in self.suspect:
            self.suspect.append(step)

    def prune(self, steps: list[int]) -> list[int]:
        """Of the steps that have a file, oldest first, return those whose file is to be removed."""
        keep = self._wanted(steps).union(self.pinned)
        self.suspect = [step for step in self.suspect if step in keep]
        surplus = [step for step in steps if step not in keep]
        self.pruned = max([self.pruned, *surplus])
        return surplus

    def _wanted(self, steps: list[int]) -> set[int]:
        """The steps that the present options keep."""
        policy, sound = self.policy, [step for step in steps if step not in self.suspect]
        epochs = [step for epoch, step in self.epoch_ends.items() if epoch in policy.keep_epochs]
        return {*steps[-policy.keep_last :], *sound[-policy.keep_last :], *self.best(steps), *epochs}

    def state_dict(self) -> dict[str, Any]:
        policy = self.policy
        return {name: copy.copy(getattr(self, name)) for name in _SAVED} | {
            "metric": policy.metric,
            "mode": policy.mode,
            "keep_best": int(policy.keep_best),
            "keep_epochs": sorted(map(int, policy.keep_epochs)),
        }

    def resume(self, state: dict[str, Any], steps: list[int]) -> list[int]:
        """Go on from a checkpoint's index, and pin what its options have kept if they have changed.

        Returns those of the newly pinned steps that the present options would not keep.
        """
        for name in _SAVED:
            setattr(self, name, state[name])
        own, kept = self.state_dict(), []
        if any(state[option] != own[option] for option in ("metric", "mode", "keep_best")):
            kept += _best(self.scores, steps, state["metric"], state["mode"], state["keep_best"])
        dropped = set(state["keep_epochs"]) - set(own["keep_epochs"])
        kept += [step for epoch, step in self.epoch_ends.items() if epoch in dropped and step in steps]
        new = set(kept) - set(self.pinned)
        self.pinned = sorted(new.union(self.pinned))
        return sorted(new - self._wanted(steps))


def _best(
    scores: dict[int, dict[str, float]], steps: Collection[int], metric: str, mode: str, count: int
) -> list[int]:
    return ranked({step: scores[step] for step in steps if step in scores}, metric, mode)[:count]
