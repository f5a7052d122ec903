"""Long work that data does before an epoch, such as measuring lengths, in a way that hears a stop.

Data opts in with a generator `_hookloop_prepare(epoch, path)`, which yields often. It may keep its
results at `path`, which is None without a run directory.
"""

from __future__ import annotations

import time
from collections.abc import Generator, Iterator
from contextlib import closing
from urllib.parse import quote

from .._api.run import Run
from .._api.run_state import Requests, Stopped
from .._base import rng
from .._base.ranks import Ranks

_ROUND_SECONDS = 0.1  # between two agreements of the ranks on whether to go on


def unless_stopped(requests: Requests, ranks: Ranks, work: Generator[None, None, None]) -> None:
    """Run through `work` on every rank. Raises `Stopped` when a stop on any of them comes first."""
    with closing(work):
        while True:
            states = ranks.gather((_one_round(requests, work), requests.stop))
            if all(done for done, _ in states):
                return
            if any(stop for _, stop in states):
                raise Stopped


def _one_round(requests: Requests, work: Iterator[None]) -> bool:
    """Whether the work is done."""
    until = time.monotonic() + _ROUND_SECONDS
    return not any(requests.stop or time.monotonic() > until for _ in work)


def preparations(run: Run, epoch: int) -> Generator[None, None, None]:
    """The work that the recipe's data has to do before an epoch."""
    for name, data in {"train": run.recipe.train_data, **run.eval_sets}.items():
        if not hasattr(type(data), "_hookloop_prepare"):
            continue
        path = run.run_dir and run.run_dir / "lengths" / f"{quote(str(name), safe='', errors='replace')}.npz"
        with rng.undisturbed(run.device):  # a resumed run prepares where a whole one does not
            yield from data._hookloop_prepare(epoch, path)  # type: ignore[union-attr]
