"""Whose weights are in the model."""

from __future__ import annotations

from pathlib import Path
from typing import Literal, NamedTuple


class Loaded(NamedTuple):
    """A checkpoint of which only what inference needs has been loaded."""

    run_dir: Path
    checkpoint: str
    is_scored: bool
    """Whether the model now holds the weights that were scored, such as a moving average."""


Origin = Literal["recipe", "training", "other"] | Loaded
"""Where the weights come from.

- "recipe": they are as the engine was built. A checkpoint in the run directory replaces them on first use.
- "training": this engine has trained or resumed them, and can go on from memory.
- "other": from `load_state_dict` or from training that failed. They are evaluated as they are, and training
  goes back to the run directory's checkpoint if there is one.
"""


class WeightsOrigin:
    """The one record of where the model's weights come from."""

    def __init__(self) -> None:
        self.now: Origin = "recipe"

    @property
    def loaded(self) -> Loaded | None:
        return self.now if isinstance(self.now, Loaded) else None

    def set(self, origin: Origin) -> None:
        self.now = origin
