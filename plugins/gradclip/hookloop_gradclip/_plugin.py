"""The plugin: its options and its transforms."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar

from torch import nn

from hookloop import Run, Stage, Step, hookimpl

from ._clip import clip_norm, clip_value
from ._gradients import dense, entries
from ._noise import add_noise

_MOST_NOISE = 1e38  # draws reach twice the deviation


@dataclass(kw_only=True, eq=False)
class GradClip:
    """Gradient noise, then clipping by value, then clipping by global norm. 0 turns one off."""

    name: ClassVar[str] = "gradclip"

    noise: float | None = field(
        default=None, metadata={"help": "standard deviation of the added noise, a normal cut at two of them"}
    )
    value: float | None = field(default=None, metadata={"help": "the largest magnitude of any one entry"})
    norm: float | None = field(
        default=None, metadata={"help": "the largest L2 norm of all gradients; 1.0 if no option is given"}
    )

    def __post_init__(self) -> None:
        for option in ("noise", "value", "norm"):
            if (limit := getattr(self, option)) is None:
                continue
            if isinstance(limit, bool) or not hasattr(limit, "__float__"):
                raise TypeError(f"gradclip: {option} must be a number, not {limit!r}")
            if not 0 <= limit < math.inf:
                raise ValueError(
                    f"gradclip: {option} must be finite and not negative (0 turns it off), not {limit!r}"
                )
            setattr(self, option, float(limit))
        if self.noise and self.noise > _MOST_NOISE:
            raise ValueError(
                f"gradclip: noise must be at most {_MOST_NOISE:g}, near float32's limit, not {self.noise}"
            )

    @hookimpl
    def grad_transforms(self, run: Run) -> list[tuple[Stage, Callable[[Step, list[nn.Parameter]], None]]]:
        # The default is not written to the field: a copy with another option set would keep it.
        norm = 1.0 if self.noise is self.value is self.norm is None else self.norm
        transforms: list[tuple[Stage, Callable[[Step, list[nn.Parameter]], None]]] = []
        if self.noise:
            transforms.append((Stage.NOISE, partial(_add_noise, run, self.noise)))
        if self.value:
            transforms.append((Stage.CLIP_VALUE, partial(_clip_value, self.value)))
        if norm:
            transforms.append((Stage.CLIP_NORM, partial(_clip_norm, norm)))
        else:
            # With everything off it only looks, which even an optimizer with a closure allows.
            transforms.append((Stage.CLIP_NORM if transforms else Stage.INSPECT, _log_norm))
        return transforms


def _add_noise(run: Run, deviation: float, step: Step, parameters: list[nn.Parameter]) -> None:
    add_noise(dense(parameters), deviation, run.generator("gradclip"))


def _clip_value(limit: float, step: Step, parameters: list[nn.Parameter]) -> None:
    clip_value(entries(parameters), limit)


def _clip_norm(limit: float, step: Step, parameters: list[nn.Parameter]) -> None:
    norm = step.grad_norm()
    step.log("grad_norm", norm)
    clip_norm(parameters, norm, limit)


def _log_norm(step: Step, parameters: list[nn.Parameter]) -> None:
    step.log("grad_norm", step.grad_norm())
