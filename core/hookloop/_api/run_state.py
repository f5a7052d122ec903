"""The parts of a run that change while it trains. `Run` shows them to plugins, and cannot write to them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol


class WindowUnderWay(Protocol):
    """How far the update that is being made has got."""

    batches_done: int
    turns_taken: int


@dataclass(slots=True)
class Counters:
    """How far training has got, in whole windows. The loop moves them."""

    epoch: int = 1
    global_train_step: int = 0
    updates: int = 0
    skipped: int = 0
    window: WindowUnderWay | None = None


@dataclass(slots=True)
class Requests:
    """What plugins, apps and signal handlers have asked of the engine."""

    stop: bool = False
    save: bool = False
    finished: str | None = None
    """The reason for which the run was ended for good."""
    declined: list[object] = field(default_factory=list)
    """The hook methods that their plugins have switched off."""


class Stopped(Exception):
    """Raised on all ranks together when they have agreed to stop. The loop catches it, and saves."""


class Pass(NamedTuple):
    """One pass over some data."""

    name: str | None = None
    data: Any = None
    lengths: tuple[int | None, ...] = ()
    """The data's `len` on each rank."""


@dataclass(slots=True)
class Iterating:
    """The pass that is under way. The batch source and the evaluator announce theirs here."""

    now: Pass = Pass()  # noqa: RUF009 (it is immutable)


@dataclass(frozen=True, slots=True)
class RunState:
    """All of the above. The wiring hands each to the parts that write it."""

    counters: Counters = field(default_factory=Counters)
    requests: Requests = field(default_factory=Requests)
    iterating: Iterating = field(default_factory=Iterating)
