"""Bringing the training data back to where a checkpoint left it."""

from __future__ import annotations

import itertools
import logging
import time
from collections.abc import Generator, Iterator
from typing import Any

from torch.utils.data import DataLoader

from .._api.run import Run
from .._base import rng
from .._base.loaders import fingerprint, keeps_workers, knows_its_position
from .._base.torch_private import end_persistent_workers
from .feed import Feed
from .share import Division, Share

log = logging.getLogger("hookloop")

_SLOW_SECONDS = 2
_SLOW = """to resume, train_data is read again up to batch %d, which will take about %.0f s, and longer the \
further the epoch has got. Data that knows its own position is spared that:
    def state_dict(self): return {"position": self.position}
    def load_state_dict(self, state): self.position = state["position"]  # where __iter__ goes on"""


class Seek:
    """Goes to a saved position within an epoch: by the data's own state, or else by reading it again."""

    def __init__(self, run: Run, feed: Feed, data: Any, saved: dict[str, Any] | None) -> None:
        self._run, self._feed, self._data, self._saved = run, feed, data, saved
        self.share: Share | None = None
        self.last: Any = None

    def steps(self) -> Generator[None, None, None]:
        """Do the work, yielding often. A rank without a `saved` position has none to do."""
        run, feed, data, saved = self._run, self._feed, self._data, self._saved
        if saved is None:
            return
        if keeps_workers(data) and run.epoch == 1:
            end_persistent_workers(data)
        elif keeps_workers(data):
            _start_workers(feed, data)
        feed.tell(data, run.epoch)
        rng.restore(saved["origin"]["global"], run.device)
        rng.restore_own(saved["origin"]["own"], data)
        asked = _load_position(data, saved)
        if asked and isinstance(data, DataLoader) and data.num_workers:
            _warn_of_workers()
        if not asked:
            feed.streams.state = saved["origin"].get("shared")
        self.share = feed.resumed(data, division_of(saved), first=saved["index"] if asked else 0)
        if not asked:
            yield from self._replay(self.share, saved)
            self.share.take_checksum()  # the ranks have compared these batches before
        rng.restore_own(saved["own"], data)

    def _replay(self, batches: Iterator[Any], saved: dict[str, Any]) -> Iterator[None]:
        index, count, began, warned = saved["index"], 0, time.monotonic(), False
        for count, batch in enumerate(itertools.islice(batches, index + saved["exhausted"]), 1):
            self.last = batch
            if not warned and (seconds := time.monotonic() - began) > _SLOW_SECONDS:
                warned = True
                log.warning(_SLOW, index, seconds * index / count)
            yield
        if count != index:
            log.warning("the resume is not exact: train_data now ends elsewhere than at the saved position")
        elif saved["last"] not in (None, fingerprint(self.last)):
            log.warning(
                "the resume may not be exact: replayed, train_data gave another batch %d than before. "
                "That is harmless if only its augmentation differs; else give the data a state_dict",
                index,
            )


def division_of(saved: dict[str, Any] | None) -> Division:
    """How a saved pass was divided. The state of a pass that was not divided need not say so."""
    return Division(**(saved or {}).get("division", {}))


def after_epoch(run: Run, feed: Feed, data: Any, saved: dict[str, Any]) -> None:
    """Put the data into the state that it had when the saved epoch ended."""
    with rng.undisturbed(run.device):
        asked = _load_position(data, saved)
        if keeps_workers(data):
            _start_workers(feed, data)
        elif asked and isinstance(data, DataLoader):
            iter(data)  # restoring a finished pass draws a seed that the whole run never drew
    rng.restore_own(saved["own"], data)


def _load_position(data: Any, saved: dict[str, Any]) -> bool:
    if asked := knows_its_position(data) and saved["asked"] is not None:
        data.load_state_dict(saved["asked"])
    return asked


def _start_workers(feed: Feed, data: Any) -> None:
    feed.resumed(data, Division())  # only a loader's first pass draws its persistent workers' seed
    _warn_of_workers()


def _warn_of_workers() -> None:
    log.warning(
        "the random streams inside train_data's workers cannot be restored: the resume is exact only if "
        "the dataset draws no random numbers. hookloop.data.Batches seeds each item instead"
    )
