"""What a trial run leaves behind: small enough to hold for any model, and to send between processes."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray


@dataclass(eq=False)
class Mark:
    """Stands for a value: a checksum tells whether two differ, and a sample by about how much."""

    checksum: int
    sample: NDArray[Any]
    zero: bool = False

    def distance(self, other: Self) -> float:
        if self.checksum == other.checksum:
            return 0.0
        if self.sample.shape != other.sample.shape or not self.sample.size:
            return np.inf
        with np.errstate(all="ignore"):
            share = np.linalg.norm(self.sample - other.sample) / (np.linalg.norm(self.sample) + 1e-30)
        return max(float(share), 1e-30) if np.isfinite(share) else np.inf


Marks = dict[str, Mark]


@dataclass
class Turn:
    name: str
    parts: dict[str, Marks] = field(default_factory=dict)
    """Its loss, its gradient and the weights after it."""
    skipped: bool = False


@dataclass
class Window:
    epoch: int
    clues: Marks
    """State that checkpoints do not hold, as the window found it. It may differ and do no harm."""
    parts: dict[str, Marks] = field(default_factory=dict)
    """The batch, the loss, the gradients and so on."""
    skipped: str | None = None
    turns: list[Turn] = field(default_factory=list)
    """The turns that gave a loss, if the step function yields."""


@dataclass
class Record:
    start: Marks = field(default_factory=dict)
    windows: list[Window] = field(default_factory=list)
    late_evaluation: Marks = field(default_factory=dict)
    """An evaluation that a stop had cut short, and that the resumed run began with."""
    stopped: bool = False
    """Whether the trial stopped the run, which leaves out the last evaluation."""
    warnings: list[str] = field(default_factory=list)
    device: str = "cpu"
    threads: int = 1
    trained: list[str] = field(default_factory=list)
    by_optimizer: list[list[str]] = field(default_factory=list)
    frozen: list[str] = field(default_factory=list)
    unowned: list[str] = field(default_factory=list)
    """Parameters that require a gradient and are in no optimizer."""
    strays: list[str] = field(default_factory=list)
    """Parameters that the loss depends on, and that are not even in the model."""

    def turns(self) -> list[Turn]:
        return [turn for window in self.windows for turn in window.turns]

    def never_applied(self) -> list[str]:
        """The names of turns that were skipped each time."""
        turns = self.turns()
        return sorted({each.name for each in turns} - {each.name for each in turns if not each.skipped})

    def extend(self, resumed: Self) -> None:
        if resumed.late_evaluation:
            self.windows[-1].parts["evaluation"] = resumed.late_evaluation
        self.windows += resumed.windows
        self.warnings = [warning for warning in resumed.warnings if warning not in self.warnings]
