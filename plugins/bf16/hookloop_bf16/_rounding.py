"""Moving between float32 and 16 bits without a bias.

A bfloat16 is the upper half of a float32, so most of this is integer arithmetic on bit patterns.
Functions work on many tensors at once, through a `Span` that holds them side by side.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

NARROW = (torch.bfloat16, torch.float16)

_HALF = 1 << 15
_PERIOD = 4096


class Span:
    """Float32 tensors of the given shapes in one block of memory, also seen as their bit patterns."""

    def __init__(self, memory: Tensor, shapes: Sequence[torch.Size]) -> None:
        self._shapes = shapes
        self._sizes = [shape.numel() for shape in shapes]
        self.memory = memory
        self.flat = memory[: sum(self._sizes)]
        self.flat_bits = self.flat.view(torch.int32)
        self.values = self._cut(self.flat)
        self._bits: list[Tensor] | None = None

    @property
    def bits(self) -> list[Tensor]:
        if self._bits is None:
            self._bits = self._cut(self.flat_bits)
        return self._bits

    def _cut(self, flat: Tensor) -> list[Tensor]:
        parts = flat.split_with_sizes(self._sizes)
        return [part.view(shape) for part, shape in zip(parts, self._shapes, strict=True)]


def allocate(size: int, device: torch.device) -> Tensor:
    """Memory for a span: whole periods of the noise, so that adding it is one broadcast."""
    return torch.empty(math.ceil(size / _PERIOD) * _PERIOD, dtype=torch.float32, device=device)


class Dither:
    """Stochastic rounding to bfloat16.

    A random number for each element would cost more than the whole update. Rounding is unbiased
    as long as each element's is uniform and new at each update, so neighbours far apart may share one.
    """

    def __init__(self, generator: torch.Generator) -> None:
        noise = torch.randint(
            1 << 16, [_PERIOD], generator=generator, dtype=torch.int32, device=generator.device
        )
        self._noise = noise.repeat(2)
        self._offset = 0

    def round(self, span: Span, targets: list[Tensor]) -> None:
        """Round the span into the targets. Its contents are lost."""
        self._offset = (self._offset + 1361) % _PERIOD
        periods = span.memory.view(torch.int32).view(-1, _PERIOD)[: math.ceil(len(span.flat) / _PERIOD)]
        periods.add_(self._noise[self._offset : self._offset + _PERIOD])
        _truncate(span, targets)


def _truncate(span: Span, targets: list[Tensor]) -> None:
    span.flat_bits.bitwise_right_shift_(16)
    torch._foreach_copy_([target.view(torch.int16) for target in targets], span.bits)


def residual_dtype(weight: Tensor) -> torch.dtype:
    """bfloat16 keeps the 16 bits that it lacks, exactly. float16 keeps the difference."""
    return torch.int16 if weight.dtype is torch.bfloat16 else torch.bfloat16


def remainder(exact: Tensor, weight: Tensor) -> Tensor:
    """The residual of a weight that is `exact` rounded to nearest."""
    if weight.dtype is torch.bfloat16:
        return (exact.float().view(torch.int32) - weight.float().view(torch.int32)).clamp_(-_HALF, _HALF - 1)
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
