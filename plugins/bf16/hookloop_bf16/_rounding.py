"""Moving between float32 and 16 bits without a bias.

A bfloat16 is the upper half of a float32, so most of this is integer arithmetic on bit patterns.
Functions work on many tensors at once, through a `Span` that holds them side by side.
"""

import itertools
import math
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

Shapes = tuple[torch.Size, ...]

NARROW = (torch.bfloat16, torch.float16)

_PERIOD = 4096
# torch would turn a Python number into a tensor at every call.
_SIXTEEN, _HALF = (torch.tensor(number, dtype=torch.int32, device="cpu") for number in (16, 1 << 15))


class Span:
    """Float32 tensors of the given shapes in one block of memory, also seen as their bit patterns."""

    def __init__(self, memory: Tensor, shapes: Sequence[torch.Size]) -> None:
        self._memory, self._shapes = memory, shapes
        self._sizes = [shape.numel() for shape in shapes]
        self.flat = memory[: sum(self._sizes)]
        self.flat_bits = self.flat.view(torch.int32)
        self.values = self._cut(self.flat)

    @cached_property
    def bits(self) -> list[Tensor]:
        return self._cut(self.flat_bits)

    @cached_property
    def periods(self) -> Tensor:
        """The bits in rows as long as the noise, so that adding it is one broadcast."""
        return self._memory.view(torch.int32).view(-1, _PERIOD)[: math.ceil(self.flat.numel() / _PERIOD)]

    def _cut(self, flat: Tensor) -> list[Tensor]:
        parts = flat.split_with_sizes(self._sizes)
        return [part.view(shape) for part, shape in zip(parts, self._shapes, strict=True)]


def allocate(size: int, device: torch.device) -> Tensor:
    """Allocate the memory for a span."""
    return torch.empty(math.ceil(size / _PERIOD) * _PERIOD, dtype=torch.float32, device=device)


class Scratch:
    """Memory that the buckets of one update share. Buckets of the same shapes share its views too."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._size, self._device = size, device
        self._memory: dict[str, Tensor] = {}
        self._spans: dict[tuple[str, Shapes], Span] = {}

    def span(self, name: str, shapes: Shapes) -> Span:
        if (span := self._spans.get((name, shapes))) is not None:
            return span
        if (size := sum(shape.numel() for shape in shapes)) > self._size:  # a tensor that may not be cut
            self._size, self._memory, self._spans = size, {}, {}
        if name not in self._memory:
            self._memory[name] = allocate(self._size, self._device)
        span = self._spans[name, shapes] = Span(self._memory[name], shapes)
        return span


class Dither:
    """Stochastic rounding to bfloat16.

    A random number for each element would cost more than the whole update. Rounding is unbiased
    as long as each element's is uniform and new at each update, so elements far apart may share one.
    """

    def __init__(self, generator: torch.Generator) -> None:
        noise = torch.empty(_PERIOD + 6, dtype=torch.int32, device=generator.device)
        noise.random_(1 << 16, generator=generator)
        # Taken in turns, so that an element's two moments are not rounded the same way.
        self._noises = itertools.cycle(noise.unfold(0, _PERIOD, 1).unbind())

    def round(self, span: Span, targets: list[Tensor]) -> None:
        """Round the span into the targets. Its contents are lost."""
        span.periods.add_(next(self._noises))
        _truncate(span, targets)


def _truncate(span: Span, targets: list[Tensor]) -> None:
    span.flat_bits.bitwise_right_shift_(_SIXTEEN)
    torch._foreach_copy_([target.view(torch.int16) for target in targets], span.bits)


def residual_dtype(weight: Tensor) -> torch.dtype:
    """A residual's dtype. For bfloat16 it holds the 16 missing bits, and for float16 the difference."""
    return torch.int16 if weight.dtype is torch.bfloat16 else torch.bfloat16


def remainder(exact: Tensor, weight: Tensor) -> Tensor:
    """The residual of a weight that is `exact` rounded to nearest."""
    if weight.dtype is torch.bfloat16:
        return (exact.float().view(torch.int32) - weight.float().view(torch.int32)).clamp_(
            -(2**15), 2**15 - 1
        )
    return (exact.float() - weight).nan_to_num_(0, 0, 0)


def join(weights: list[Tensor], residuals: list[Tensor], exact: Span, spare: Span) -> None:
    """Put weights plus residuals into `exact`."""
    torch._foreach_copy_(exact.values, weights)
    if weights[0].dtype is torch.bfloat16:
        torch._foreach_copy_(spare.bits, residuals)
        exact.flat_bits.add_(spare.flat_bits)
        # When the user has set a weight to zero, as pruning does, a step down from it wraps around to NaN.
        exact.flat.nan_to_num_(0, math.inf, -math.inf)
    else:
        torch._foreach_copy_(spare.values, residuals)
        exact.flat.add_(spare.flat)


def split(exact: Span, spare: Span, weights: list[Tensor], residuals: list[Tensor], dither: Dither) -> None:
    """The reverse of `join`: weights rounded to nearest, and what that leaves."""
    if weights[0].dtype is torch.bfloat16:
        torch._foreach_copy_(residuals, exact.bits)  # the lower half, which reads as signed
        exact.flat_bits.add_(_HALF)
        _truncate(exact, weights)
    else:
        torch._foreach_copy_(weights, exact.values)
        torch._foreach_copy_(spare.values, weights)
        exact.flat.sub_(spare.flat).nan_to_num_(0, 0, 0)
        dither.round(exact, residuals)
