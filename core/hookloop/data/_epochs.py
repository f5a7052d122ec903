"""Telling a dataset its epoch, when several `Batches` may share that dataset."""

from typing import Any, ClassVar

from .._base.loaders import outermost, set_epoch
from ._mix import Mix


class DatasetEpoch:
    """Calls `set_epoch` for one `Batches`, and notices when another has changed the epoch since."""

    _epochs: ClassVar[dict[int, int]] = {}
    """By `id`, the epoch that a dataset was last told."""
    calls: ClassVar[int] = 0
    """The calls of `set` on all instances. It spares a look at every corpus of a `Mix` after every batch."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._told: list[int] = []
        self._checked_at = (0, 0)

    def set(self, epoch: int, legacy: bool) -> None:
        dataset = self._dataset
        if not legacy or hasattr(dataset, "set_epoch"):
            set_epoch(dataset, epoch)
        datasets = dataset.corpora.datasets if isinstance(dataset, Mix) else [dataset]
        self._told = [id(part) for each in datasets for part in outermost(each, "set_epoch")]
        self._epochs.update(dict.fromkeys(self._told, epoch))
        DatasetEpoch.calls += 1

    def restore(self, epoch: int, legacy: bool) -> None:
        """Set the epoch again if a dataset has been told another."""
        if self._checked_at != (self.calls, epoch) and any(self._epochs[key] != epoch for key in self._told):
            self.set(epoch, legacy)
        self._checked_at = (self.calls, epoch)
