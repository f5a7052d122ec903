"""Passes over the data, and getting back to a position in the middle of one."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, RandomSampler

from .._api.recipe import eval_sets
from .._api.run import Run
from .._base import rng
from .._base.errors import EngineError
from .._base.loaders import fingerprint, length, set_epoch
from .._base.ranks import Ranks
from .._base.torch_private import end_persistent_workers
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
        self._data = data
        self._stateful = hasattr(data, "state_dict") and hasattr(data, "load_state_dict")
        self._persistent = isinstance(data, DataLoader) and data.persistent_workers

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
        self._carry_over()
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
        try:
            batches = list(itertools.islice(self._iterator, count))
        except Exception as error:
            error.add_note(f"While loading batch {self.index + 1} of epoch {self._run.epoch}.")
            raise
        self._exhausted = len(batches) < count
        if batches:
            self._last = batches[-1]
        if not self._compared and self.index == 0:
            self._warn_of_duplicates(batches)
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

    def _warn_of_duplicates(self, batches: list[Any]) -> None:
        mark: Any = fingerprint(batches) or None
        if type(getattr(self._data, "sampler", None)) is RandomSampler and length(self._data.dataset):
            with rng.undisturbed(self._run.device, self._data):  # each rank shuffles in its own way
                rng.seed_all(0)
                mark = (len(self._data.dataset), fingerprint(self._data.dataset[0]))
        if set(self._ranks.gather(mark)) == {mark} and mark is not None:
            log.warning(
                "all ranks seem to get the same batches, so each does all the work; "
                "shard train_data with a DistributedSampler or hookloop.data.Batches"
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

    def resume(self) -> None:
        """Get back to the saved position in the epoch."""
        if self._saved is None and self._iterator is None:
            return self.start()
        self._compared = True
        if (saved := self._saved) is not None and not (saved["exhausted"] and saved["asked"] is not None):
            with rng.undisturbed(self._run.device):
                self._seek(saved)
            rng.restore_own(saved["own"], self._data)
            self._saved, self._exhausted = None, saved["exhausted"]
        return self._announce()

    def _seek(self, saved: dict[str, Any]) -> None:
        data, self._origin = self._data, saved["origin"]
        if self._persistent and self._run.epoch == 1:
            end_persistent_workers(data)
        elif self._persistent:
            self._start_workers()
        set_epoch(data, self._run.epoch)
        rng.restore(self._origin["global"], self._run.device)
        rng.restore_own(self._origin["own"], data)
        if self._stateful and saved["asked"] is not None:
            data.load_state_dict(saved["asked"])
            self._iterator = iter(data)
            if isinstance(data, DataLoader) and data.num_workers:
                self._warn_of_workers()
            return
        self._iterator, count = iter(data), 0
        for batch in itertools.islice(self._iterator, self.index + saved["exhausted"]):
            self._last, count = batch, count + 1
        if count != self.index:
            log.warning("the resume is not exact: train_data now ends elsewhere than at the saved position")
        elif saved["last"] not in (None, fingerprint(self._last)):
            log.warning(
                "the resume may not be exact: replayed, train_data gave another batch %d than before. "
                "That is harmless if only its augmentation differs; else give the data a state_dict",
                self.index,
            )

    def _carry_over(self) -> None:
        """After a resume, leave the data as the previous epoch left it."""
        saved, self._saved = self._saved, None
        if saved is None:
            return
        asked = self._stateful and saved["asked"] is not None
        with rng.undisturbed(self._run.device):
            if asked:
                self._data.load_state_dict(saved["asked"])
            if self._persistent:
                self._start_workers()
            elif asked and isinstance(self._data, DataLoader):
                iter(self._data)  # restoring a finished pass draws a seed that the whole run never drew
        rng.restore_own(saved["own"], self._data)

    def _start_workers(self) -> None:
        iter(self._data)  # only a loader's first pass draws its persistent workers' seed
        self._warn_of_workers()

    def _warn_of_workers(self) -> None:
        log.warning(
            "the random streams inside train_data's workers cannot be restored: the resume is exact only if "
            "the dataset draws no random numbers. hookloop.data.Batches seeds each item instead"
        )
