"""Long work that data does before an epoch, such as measuring lengths, in a way that hears a stop.

Data opts in with a generator `_hookloop_prepare(epoch, path)`, which yields often. It may keep its
results at `path`, which is None without a run directory.
"""

from __future__ import annotations

import time
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any
from urllib.parse import quote

from .._api.run import Run
from .._base import rng
from .._base.ranks import Ranks

_ROUND_SECONDS = 0.1  # between two agreements of the ranks on whether to go on


def prepare_data(run: Run, ranks: Ranks, sets: dict[str, Any], epoch: int) -> bool:
    """False when a stop cuts it short. All ranks call this together."""
    return unless_stopped(run, ranks, _work(run, sets, epoch))


def unless_stopped(run: Run, ranks: Ranks, work: Generator[None, None, None]) -> bool:
    """Run through `work` on every rank. False when a stop on any of them comes first."""
    with closing(work):
        while True:
            states = ranks.gather((_one_round(run, work), run._stopping))
            if all(done for done, _ in states):
                return True
            if any(stop for _, stop in states):
                return False


def _one_round(run: Run, work: Iterator[None]) -> bool:
    """Whether the work is done."""
    until = time.monotonic() + _ROUND_SECONDS
    return not any(run._stopping or time.monotonic() > until for _ in work)


def _work(run: Run, sets: dict[str, Any], epoch: int) -> Generator[None, None, None]:
    for name, data in sets.items():
        path = run.run_dir and run.run_dir / "lengths" / f"{quote(str(name), safe='', errors='replace')}.npz"
        with rng.undisturbed(run.device):  # a resumed run prepares where a whole one does not
            yield from data._hookloop_prepare(epoch, path)
