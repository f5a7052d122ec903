"""Passes over the data, and getting back to a position in the middle of one."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from typing import Any

from .._api.recipe import eval_sets
from .._api.run import Run
from .._base import rng
from .._base.errors import EngineError
from .._base.loaders import fingerprint, knows_its_position, length, set_epoch
from .._base.ranks import Ranks
from .._base.weights_only import why_unsafe

log = logging.getLogger("hookloop")


class BatchSource:
    """This rank's training batches. It never reads ahead, so its position is that of the data."""

    def __init__(self, run: Run, ranks: Ranks) -> None:
        self._run, self._ranks = run, ranks
        self._use(run.recipe.train_data)
        self.index = 0
        """Batches of this pass that have been trained on."""
        self._exhausted = False
        self._iterator: Iterator[Any] | None = None
        self._last: Any = None
        self._origin: dict[str, Any] = {}
        self._saved: dict[str, Any] | None = None
        """The state to go on from, while there is no pass under way that would know better."""
        self._compared = ranks.world_size == 1

    def _use(self, data: Any) -> None:
        self._data, self._stateful = data, knows_its_position(data)

    def prepare(self, epoch: int) -> bool:
        """Let the data do its long work for an epoch. False when a stop cuts that short."""
        sets = {"train": self._run.recipe.train_data, **eval_sets(self._run.recipe)}
        sets = {name: data for name, data in sets.items() if hasattr(type(data), "_hookloop_prepare")}
        if not sets and self._ranks.world_size == 1:
            return True
        from .prepare import prepare_data

        return prepare_data(self._run, self._ranks, sets, epoch)

    def start(self) -> None:
        if self._run.recipe.train_data is not self._data:
            self._use(self._run.recipe.train_data)
        if (saved := self._saved) is not None:
            from .seek import after_epoch

            after_epoch(self._run, self._data, saved)
            self._saved = None
        set_epoch(self._data, self._run.epoch)
        self.index, self._exhausted, self._last = 0, False, None
        self._announce()
        self._origin = {"global": rng.capture(self._run.device), "own": rng.capture_own(self._data)}
        self._iterator = iter(self._data)

    def _announce(self) -> None:
        self._run.data = self._data
        self._run.data_lengths = self._ranks.gather(length(self._data))

    def take(self, count: int) -> list[Any]:
        if self._exhausted or self._iterator is None:
            return []
        batches: list[Any] = []
        try:
            while len(batches) < count:
                batches.append(next(self._iterator))
        except StopIteration:
            pass
        except Exception as error:
            error.add_note(f"While loading batch {self.index + len(batches) + 1} of epoch {self._run.epoch}.")
            raise
        self._exhausted = len(batches) < count
        if batches:
            self._last = batches[-1]
        if not self._compared and self.index == 0:
            from .duplicates import warn_of_duplicates

            warn_of_duplicates(self._run, self._ranks, self._data, batches)
        self._compared = True
        return batches

    def advance(self, count: int) -> None:
        """So many of the batches that were taken have been trained on."""
        self.index += count

    @property
    def under_way(self) -> bool:
        return self.index > 0 or self._exhausted

    def require_batches(self) -> None:
        if any(self._ranks.gather(self.index)):
            return
        if self._run.epoch == 1:
            raise EngineError("train_data is empty: it gave no batch")
        raise EngineError(
            f"train_data is exhausted: it gave no batch in epoch {self._run.epoch}. "
            "An iterator runs only once; give a list, a DataLoader or an object with __iter__"
        )

    def state_dict(self) -> dict[str, Any] | None:
        if self._saved is not None or not self._origin:
            return self._saved
        asked = self._data.state_dict() if self._stateful else None
        if problem := asked is not None and why_unsafe(asked):
            log.warning("a checkpoint cannot hold train_data's state (%s); a resume will replay it", problem)
            self._stateful, asked = False, None
        return self._position() | {"asked": asked, "last": fingerprint(self._last)}

    def _position(self) -> dict[str, Any]:
        own = rng.capture_own(self._data)
        return {"index": self.index, "exhausted": self._exhausted, "origin": self._origin, "own": own}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        self._saved, self._iterator, self._origin = state, None, {}
        self.index, self._exhausted = (state["index"], state["exhausted"]) if state else (0, False)

    def regroup(self, states: list[Any]) -> bool:
        """Load the states of another number of ranks. False if the data cannot share out the rest anew.

        Data that can has `_hookloop_regroup(its states)`: this rank's state and its batches done, or None.
        """
        able = hasattr(type(self._data), "_hookloop_regroup") and all(
            each and each["asked"] for each in states
        )
        share = self._data._hookloop_regroup([each["asked"] for each in states]) if able else None
        if not all(self._ranks.gather(share is not None)) or share is None:
            return False
        exhausted = all(each["exhausted"] for each in states)
        self.load_state_dict(states[0] | {"asked": share[0], "index": share[1], "exhausted": exhausted})
        return True

    def suspend(self, *, failed: bool) -> None:
        """Let go of the pass, and with it of any workers, keeping what it takes to go on."""
        if self._iterator is None or self._iterator is self._data:  # a one-shot iterator is its own position
            return
        if failed:  # the data may be past a window that was not trained on, or broken
            self._saved = self._position() | {"exhausted": False, "asked": None, "last": None}
        else:
            self._saved = self.state_dict()
        self._iterator = self._last = None

    def resume(self) -> bool:
        """Get back to the saved position in the epoch. False when a stop cuts that short."""
        if self._saved is None and self._iterator is None:
            self.start()
            return True
        from .seek import Seek

        saved, self._compared = self._saved, True
        if saved is not None and saved["exhausted"] and saved["asked"] is not None:
            saved = None  # the epoch only has to be closed
        seek = Seek(self._run, self._data, saved)
        if not seek.run(self._ranks):
            return False
        if saved is not None:
            self._iterator, self._last, self._origin = seek.iterator, seek.last, saved["origin"]
            self._saved, self._exhausted = None, saved["exhausted"]
        self._announce()
        return True
