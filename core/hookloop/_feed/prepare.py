"""Slow work on the data, such as measuring lengths or seeking, done so that a stop is heard."""

from __future__ import annotations

import time
from collections.abc import Generator, Iterator
from contextlib import closing
from pathlib import Path
from urllib.parse import quote

from .._api.run_state import Requests, Stopped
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
    """Work for a short while, and return whether the work is done."""
    until = time.monotonic() + _ROUND_SECONDS
    return not any(requests.stop or time.monotonic() > until for _ in work)


def lengths_path(run_dir: Path | None, name: str | None) -> Path | None:
    """Where the set with this name may cache its results."""
    if run_dir is None or name is None:
        return None
    return run_dir / "lengths" / f"{quote(str(name), safe='', errors='replace')[:200]}.npz"
