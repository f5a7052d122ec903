"""Passes over the training data, and getting back to a place in the middle of one."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader

from .._api.run import Run
from .._api.run_state import Pass, Requests, RunState
from .._base import rng
from .._base.errors import EngineError
from .._base.loaders import fingerprint, knows_its_position
from .._base.ranks import Ranks
from .._base.torch_private import current_pass
from .._base.weights_only import why_unsafe
from .._plugins.manager import Trace
from .feed import Feed
from .prepare import unless_stopped
from .seek import Seek, after_epoch, division_of
from .share import Division, Share, require_same_stream

log = logging.getLogger("hookloop")


class BatchSource:
    """Gives this rank's training batches, a window at a time, and saves and restores its position."""

    def __init__(
        self,
        run: Run,
        ranks: Ranks,
        live: RunState,
        feed: Feed,
        set_accumulate: Callable[[int], None],
        traced: Trace,
    ) -> None:
        self._run, self._ranks, self._feed, self._set_accumulate = run, ranks, feed, set_accumulate
        self._requests, self._iterating = live.requests, live.iterating
        self._next = traced("loading data", "(train_data)", next)
        self._data: Any = run.recipe.train_data
        self._stateful = knows_its_position(self._data)
        self.index = 0
        """The batches of this pass that have been trained on."""
        self._exhausted = False
        self._share: Share | None = None
        self._division = Division()
        """How the latest pass was divided among the ranks."""
        self._last: Any = None
        self._origin: dict[str, Any] = {}
        """The random streams as they were when this pass began."""
        self._saved: dict[str, Any] | None = None
        """The state to go on from, while there is no pass under way that would know better."""
        self._paused: tuple[object, dict[str, Any]] | None = None
        """A paused DataLoader's pass and generators, to tell whether the caller has iterated it meanwhile."""

    def prepare(self, epoch: int) -> None:
        """Let all the recipe's data do its long work for an epoch. May raise `Stopped`."""
        self._end_pause()
        sets: dict[str | None, Any] = {"train": self._run.recipe.train_data}
        self._feed.prepare(sets | dict(self._run.eval_sets), epoch, self._requests)
        self._set_accumulate(epoch)

    def start(self) -> None:
        """Begin the pass of `run.epoch`."""
        data: Any = self._run.recipe.train_data
        if data is not self._data:
            self._data, self._stateful, self._division = data, knows_its_position(data), Division()
        if (saved := self._saved) is not None:
            after_epoch(self._run, self._feed, self._data, saved)
            self._saved = None
        self._feed.tell(self._data, self._run.epoch)
        self.index, self._exhausted, self._last = 0, False, None
        self._origin = {
            "global": rng.capture(self._run.device),
            "own": rng.capture_own(self._data),
            "shared": self._feed.streams.state,
        }
        self._share = None  # so that the last pass's workers end first
        try:
            self._share = self._feed.for_training(self._data, self._division)
        except Exception as error:
            error.add_note(f"While starting to read train_data in epoch {self._run.epoch}.")
            raise
        self._division = self._share.division
        self._announce()

    def resume(self) -> None:
        """Get back to the saved position in the epoch. May raise `Stopped`."""
        if self._saved is None and self._share is None:
            self.start()
            return
        self._seek(self._ranks, self._requests)
        self._announce()

    def _seek(self, ranks: Ranks, requests: Requests) -> None:
        saved = self._saved
        if saved is not None and saved["exhausted"] and saved["asked"] is not None:
            saved = None  # the epoch only has to be closed
        seek = Seek(self._run, self._feed, self._data, saved)
        with rng.undisturbed(self._run.device):
            unless_stopped(requests, ranks, seek.steps())
        if saved is not None:
            self._share, self._last, self._origin = seek.share, seek.last, saved["origin"]
            self._saved, self._exhausted = None, saved["exhausted"]

    def _announce(self) -> None:
        size = self._share.length if self._share else self.index  # without one, the pass is over
        self._iterating.now = Pass("train", self._data, tuple(self._ranks.gather(size)))

    def take(self) -> list[Any]:
        """The batches of the next window: `accumulate` of them, or fewer at the end of the pass."""
        if self._paused:
            self._end_pause()
        if self._saved is not None and not self._exhausted:  # the data was iterated in a pause, on this rank
            self._seek(Ranks(), Requests())
        batches = [] if self._exhausted or self._share is None else self._read()
        if self._division.by == "stride":
            require_same_stream(self._share, self._ranks)
        return batches

    def _read(self) -> list[Any]:
        batches: list[Any] = []
        count = self._run.recipe.accumulate
        try:
            while len(batches) < count:
                batches.append(self._next(self._share))
        except StopIteration:
            pass
        except Exception as error:
            error.add_note(f"While loading batch {self.index + len(batches) + 1} of epoch {self._run.epoch}.")
            raise
        self._exhausted = len(batches) < count
        if batches:
            self._last = batches[-1]
        return batches

    def advance(self, count: int) -> None:
        """Record that so many of the batches that were taken are done with."""
        self.index += count

    @property
    def has_progressed(self) -> bool:
        return self.index > 0 or self._exhausted

    def refuse_empty_pass(self) -> None:
        if any(self._ranks.gather(self.index)):
            return
        if self._run.epoch == 1:
            raise EngineError("train_data is empty: it gave no batch")
        raise EngineError(
            f"train_data is exhausted: it gave no batch in epoch {self._run.epoch}. "
            "An iterator runs only once; give a list, a DataLoader or an object with __iter__"
        )

    def pause(self) -> None:
        """Keep the pass where it is while the caller's code runs, which may iterate the same loader."""
        if isinstance(self._data, DataLoader) and self._share is not None and not self._paused:
            self._paused = current_pass(self._data), rng.capture_own(self._data)

    def _end_pause(self) -> None:
        if paused := self._paused:
            self._paused = None
            rng.restore_own(paused[1], self._data)
            if current_pass(self._data) is not paused[0]:  # its workers have been sent back to the start
                self._let_go(self._position() | {"asked": None, "last": fingerprint(self._last)})

    def lend(self, data: Any) -> None:
        """`data` is about to be evaluated. If it is the training data, that may cost the pass its place."""
        if data is self._data:
            self._let_go(self.state_dict())

    def suspend(self, *, failed: bool) -> None:
        """Training has ended for now. The pass is kept, unless it may be broken or can be found again."""
        if failed:  # the data may be past a window that was not trained on
            self._end_pause()
            self._let_go(self._position() | {"exhausted": False, "asked": None, "last": None})
        elif self._must_let_go():
            self._let_go(self.state_dict())
        else:
            self.pause()

    def close(self) -> None:
        """Drop a pass that a stop has kept. The garbage collector would wait 5 s for each of its workers."""
        self._share = None

    def _must_let_go(self) -> bool:
        """Whether to end the pass and keep only its position.

        Workers stay alive only after a stop, which is likely to be continued. Data with a `state_dict` of its
        own is always let go, since the caller could move it without the engine noticing.
        """
        if hasattr(self._data, "set_data_context"):
            return not self._requests.stop
        return self._stateful or (bool(getattr(self._data, "num_workers", 0)) and not self._requests.stop)

    def _let_go(self, saved: dict[str, Any] | None) -> None:
        """End the pass, and with it any workers. A one-shot iterator is its own position, and is kept."""
        if self._share is not None and not self._share.is_one_shot:
            self._saved, self._share, self._last, self._paused = saved, None, None, None

    def state_dict(self) -> dict[str, Any] | None:
        if self._paused:
            self._end_pause()
            self.pause()
        if self._saved is not None or not self._origin:
            return self._saved
        can_ask = self._stateful and self._share is not None and self._share.is_where_the_data_is
        asked = self._data.state_dict() if can_ask else None
        if problem := asked is not None and why_unsafe(asked):
            log.warning("a checkpoint cannot hold train_data's state (%s); a resume will replay it", problem)
            self._stateful, asked = False, None
        return self._position() | {"asked": asked, "last": fingerprint(self._last)}

    def _position(self) -> dict[str, Any]:
        return {
            "index": self.index,
            "exhausted": self._exhausted,
            "origin": self._origin,
            "own": rng.capture_own(self._data),
            "division": self._division._asdict(),
        }

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        self._saved, self._share, self._origin, self._paused = state, None, {}, None
        self.index, self._exhausted = (state["index"], state["exhausted"]) if state else (0, False)
        self._division = division_of(state)

    def regroup(self, states: list[Any]) -> bool:
        """Load the states of another number of ranks. False if the data cannot divide the rest anew."""
        able = hasattr(self._data, "regroup_states") and all(each and each["asked"] for each in states)
        share = self._data.regroup_states([each["asked"] for each in states]) if able else None
        if not all(self._ranks.gather(share is not None)) or share is None:
            return False
        exhausted = all(each["exhausted"] for each in states)
        self.load_state_dict(states[0] | {"asked": share[0], "index": share[1], "exhausted": exhausted})
        return True
