"""A first guess at how a frame's cost grows with length, from the graphs of a few training steps."""

import math

from torch import Tensor, nn

from ._graph import attention_ratio

_APART = 1.5  # the lengths that are read; so there are few, and rounding does not hide a trend


class Attention:
    def __init__(self) -> None:
        self.growth: float | None = None
        """Attention's work over the other layers', for each frame of length."""
        self.readable = True
        self._ratios: dict[float, float] = {}  # by length

    def weigh(self, length: float, loss: Tensor, model: nn.Module) -> None:
        ratios = self._ratios
        if ratios and min(ratios) / _APART < length < max(ratios) * _APART:
            return
        try:
            ratio = attention_ratio(loss, model)
        except Exception:  # shapes are no public part of torch's graph, and the timings can do alone
            ratio = None
        if ratio is None:
            self.readable = False
            return
        self.growth = ratio / length
        if ratios:
            # Attention over chunks, a long prefix or audio of a fixed size does not keep up with length.
            near = min(ratios, key=lambda each: abs(each - length))
            if math.log(ratio / ratios[near], length / near) < 0.5:
                self.growth = None
        ratios[length] = ratio
