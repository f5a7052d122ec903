"""Keeping the ranks' collectives in step, whatever each rank has to do.

Two different collectives at once would make gloo abort and NCCL hang. So the ranks agree on every one of
FSDP's collectives beforehand, in rounds. In a round each rank sends its `Status` to all others.

- When all ranks begin a pass and expect the same collectives of it, that list becomes their *plan*. They make
  those without further rounds. This is the usual case.
- Any other collective is announced in a round of its own. A rank with nothing to do *follows*: it gathers the
  same block, or reduces zeros. Two different announcements in one round are an error.
- Every rank makes all collectives of a plan. One whose pass ends early follows the rest. One that needs
  another collective in the middle of the plan *fakes* the rest, with zeros. That does no harm if the others
  have left the plan too. The next round checks this, and it comes before any result is used.
"""

import enum
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch.utils.module_tracker import ModuleTracker

from hookloop import EngineError

from ._collectives import Collectives
from ._forecast import Forecast, Request
from ._model import ShardedModel


class Next(enum.IntEnum):
    """What a rank that needs no collective will do next. The ranks with the highest value go on together."""

    NOTHING = 0
    FORWARD = 1
    BACKWARD = 2
    USE_RESULT = 3


class Status(NamedTuple):
    """What a rank says in a round."""

    wants: Next | Request
    proposal: int
    """A hash of the collectives that it expects to need after that."""
    unused: int
    """How many collectives at the end of the last plan it did not need."""
    faked: bool
    """Whether it has faked those, and not followed them."""
    problem: str | None
    message: tuple[Any, ...]
    """The engine's message, if this round carries one."""


class Lockstep:
    """One rank's side of the protocol that this module describes."""

    def __init__(
        self, model: ShardedModel, send: Callable[[Any], list[Any]], users_collectives: Callable[[], int]
    ) -> None:
        self._model, self._send, self._users_collectives = model, send, users_collectives
        self.collectives = Collectives(model, self._before_collective)
        self.doing = Next.NOTHING
        self._forecast, self._tracker = Forecast(), ModuleTracker()
        self._users_so_far = 0
        self._agreed: list[Request] = []
        """The last plan."""
        self._plan: deque[Request] = deque()
        """The part of it that is still to be made."""
        self._had_plan = False
        """Whether the last pass had one."""
        self._problem: str | None = None

    @contextmanager
    def making_pass(self, doing: Next, kind: Hashable) -> Iterator[None]:
        """The context of a forward or backward pass. Passes of one `kind` are expected to be alike."""
        self._forecast.begin((doing, kind))
        self._had_plan = False
        try:
            self.take_turn(doing)
            self.doing, self._users_so_far = doing, self._users_collectives()
            yield
            self._note_users_collectives()
        finally:
            self.doing = Next.NOTHING
            self._forecast.end()

    def take_turn(self, wants: Next | Request) -> None:
        """Follow the other ranks' collectives until this rank may do what it wants."""
        while True:
            wanted = [each.wants for each in self._round(wants)]
            requests = [each for each in wanted if isinstance(each, Request)]
            if wants == (requests[0] if requests else max(wanted)):
                return

    def wait(self) -> None:
        """Follow the other ranks' collectives until none has any left to make."""
        if self.doing:
            self._forecast.note(None)
        self.take_turn(Next.NOTHING)

    def gather(self, value: Any) -> list[Any]:
        """Each rank's value. It travels with the first round, and again if a rank was still at work."""
        if self.doing:
            self._forecast.note(None)
        while True:
            everyone = self._round(Next.NOTHING, (value,))
            if all(each.message for each in everyone):
                return [each.message[0] for each in everyone]
            if any(each.wants != Next.NOTHING for each in everyone):
                self.take_turn(Next.NOTHING)

    def verify_pass(self) -> None:
        """Make sure that no rank has faked a gather of the last pass, before its result is handed out."""
        if self._had_plan:
            self.take_turn(Next.USE_RESULT)

    def fail(self, problem: str) -> None:
        """Say that this rank can no longer use FSDP. In the next round, all ranks raise `problem`."""
        self._problem = problem

    def _before_collective(self, request: Request) -> None:
        if self.doing is Next.FORWARD and self._tracker.is_bw:
            raise EngineError(
                "shard: the step takes a gradient through a block, as a gradient penalty does, and FSDP "
                "frees the parameters after any backward; use replicas for this recipe"
            )
        if self.doing:
            self._note_users_collectives()
            self._forecast.note(request)
        if self._plan and self._plan[0] == request:
            self._plan.popleft()
        else:
            self.take_turn(request)

    def _note_users_collectives(self) -> None:
        if (count := self._users_collectives()) != self._users_so_far:
            self._users_so_far = count
            self._forecast.note(None)

    def _round(self, wants: Next | Request, message: tuple[Any, ...] = ()) -> list[Status]:
        unused, faked = self._finish_plan(fake=bool(self.doing or self._problem))
        proposal, problem, self._problem = self._forecast.ahead(), self._problem, None
        mine = Status(wants, hash(tuple(proposal)), unused, faked, problem, message)
        everyone: list[Status] = self._send(mine)
        self._require_agreement(everyone)
        request = next((each.wants for each in everyone if isinstance(each.wants, Request)), wants)
        if isinstance(request, Request) and request != wants:
            self.collectives.follow(request)
        elif wants != Next.NOTHING and all(each[:2] == mine[:2] for each in everyone):
            self._agreed, self._plan = proposal, deque(proposal)
            self._had_plan = self._had_plan or bool(proposal)
        return everyone

    def _finish_plan(self, fake: bool) -> tuple[int, bool]:
        """Make what is left of the plan. Returns how many collectives that was, and if they were faked."""
        unused = len(self._plan)
        while self._plan:
            (self.collectives.fake if fake else self.collectives.follow)(self._plan.popleft())
        return unused, fake and unused > 0

    def _require_agreement(self, everyone: list[Status]) -> None:
        if problem := next((each.problem for each in everyone if each.problem), None):
            raise EngineError(problem)
        ranks = range(len(everyone))
        if fakers := [rank for rank in ranks if everyone[rank].faked]:
            faker = max(fakers, key=lambda rank: everyone[rank].unused)
            other = min(ranks, key=lambda rank: everyone[rank].unused)
            if everyone[other].unused < (unused := everyone[faker].unused):
                raise self._different_paths({faker: everyone[faker].wants, other: self._agreed[-unused]})
        requests = {rank: each.wants for rank, each in enumerate(everyone) if isinstance(each.wants, Request)}
        first = min(requests, default=0)
        for rank, request in requests.items():
            if request != requests[first]:
                raise self._different_paths({first: requests[first], rank: request})

    def _different_paths(self, wants: dict[int, Next | Request]) -> EngineError:
        """The error for two ranks that want different things."""
        needs = {rank: self._in_words(wants[rank]) for rank in sorted(wants)}
        if len(set(needs.values())) == 1:
            return EngineError(
                f"shard: the ranks train different parameters; each {needs.popitem()[1]}, but not the same "
                "ones. Freeze and unfreeze in `report`, which runs on all ranks"
            )
        doings = ", while ".join(f"rank {rank} {need}" for rank, need in needs.items())
        return EngineError(
            f"shard: the ranks took different paths through the blocks: {doings}. "
            "Every rank must call and train the same blocks in the same order; draw a random choice from "
            "run.generator, or name in shard.blocks only modules that every batch goes through"
        )

    def _in_words(self, wants: Next | Request) -> str:
        if not isinstance(wants, Request):
            return "calls run.gather"
        return f"{'has gradients for' if wants.gradients else 'needs'} {self._model.units[wants.unit].name}"
