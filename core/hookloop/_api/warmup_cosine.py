"""The schedule that fine-tuning usually takes: a linear warm-up, then a cosine decay."""

import math
from dataclasses import dataclass
from numbers import Real

from .._base.errors import EngineError


@dataclass(frozen=True)
class WarmupCosine:
    """A `schedule` over the share of the run that is done, so it needs no total number of steps.

    The rate rises in a line from 0 to the optimizer's rate during the first `warmup` of the run, and then
    falls along a cosine to `final` times that rate.
    """

    warmup: float = 0.03
    final: float = 0.0

    def __post_init__(self) -> None:
        for name, meaning in ("warmup", "a share of the run"), ("final", "a share of the rate"):
            value = getattr(self, name)
            if not isinstance(value, Real) or not 0 <= float(value) <= 1:
                raise EngineError(f"WarmupCosine's {name} is {meaning}, from 0 to 1, not {value!r}")

    def __call__(self, *, learning_rate: float, fraction: float) -> float:
        if fraction < self.warmup or self.warmup == 1:
            return learning_rate * fraction / self.warmup
        cosine = (1 + math.cos(math.pi * (fraction - self.warmup) / (1 - self.warmup))) / 2
        return learning_rate * (self.final + (1 - self.final) * cosine)
