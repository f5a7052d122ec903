"""How the ranks go through an evaluation's batches together."""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Callable, Iterator
from typing import Any

from .._api.run_state import Stopped
from .._base.ranks import Ranks

_ROUND = 16  # batches between two agreements of the ranks on whether to go on


def in_rounds(
    batches: Iterator[Any], ranks: Ranks, stop: Callable[[], bool], idle: Callable[[], None]
) -> Iterator[tuple[Any, bool]]:
    """This rank's batches, each with whether it counts. Raises `Stopped` if `stop()` is true on any rank.

    A step function that makes collectives has to be called equally often on all ranks. So a rank that has
    run out repeats its last batch, which then does not count. Whether the step makes any shows only after
    the first batch, so a rank without any borrows one; it calls `idle` if none can be sent to it.
    """
    before = ranks.users_collectives()
    spare: list[Any] = []
    for number in itertools.count():
        own = list(itertools.islice(batches, 1))
        states = ranks.gather((bool(own), stop(), ranks.users_collectives() != before))
        have_batch, stops, made_collectives = zip(*states, strict=True)
        if not any(have_batch):
            return
        if any(stops):
            raise Stopped
        if number == 0 and not all(have_batch):
            spare = _borrowed(own if ranks.rank == have_batch.index(True) else [], ranks)
        spare = own or spare
        if number and not any(made_collectives):
            more = itertools.islice(batches, _ROUND - 1 if own and ranks.world_size > 1 else 0)
            yield from ((batch, True) for batch in itertools.chain(own, more))
        elif spare:
            yield spare[0], bool(own)
        else:
            idle()


def _borrowed(offer: list[Any], ranks: Ranks) -> list[Any]:
    """The batch that one of the ranks offers, or none if it cannot be pickled."""
    try:
        message = pickle.dumps(offer)
    except (pickle.PicklingError, TypeError, AttributeError):
        message = pickle.dumps([])
    return [batch for each in ranks.gather(message) for batch in pickle.loads(each)]
