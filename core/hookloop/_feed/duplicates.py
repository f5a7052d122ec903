"""Noticing training data that nobody has divided among the ranks."""

import logging
from typing import Any

from torch.utils.data import RandomSampler

from .._api.run import Run
from .._base import rng
from .._base.loaders import fingerprint, length
from .._base.ranks import Ranks

log = logging.getLogger("hookloop")


def warn_of_duplicates(run: Run, ranks: Ranks, data: Any, batches: list[Any]) -> None:
    mark: Any = fingerprint(batches) or None
    if type(getattr(data, "sampler", None)) is RandomSampler and length(data.dataset):
        with rng.undisturbed(run.device, data):  # each rank shuffles in its own way
            rng.seed_all(0)
            mark = (len(data.dataset), fingerprint(data.dataset[0]))
    if set(ranks.gather(mark)) == {mark} and mark is not None:
        log.warning(
            "all ranks seem to get the same batches, so each does all the work; "
            "shard train_data with a DistributedSampler or hookloop.data.Batches"
        )
