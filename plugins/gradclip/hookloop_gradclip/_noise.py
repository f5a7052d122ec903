"""Normal noise cut at two standard deviations, by the inverse of its distribution function.

`trunc_normal_` draws again until no value is outside, which takes many times as long.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hookloop import local_shard

# Where erfinv(x) * sqrt(2) is 2, less enough that float32's rounding stays inside.
_EDGE = math.erf(math.sqrt(2)) - 2e-7

# Numbers drawn at a time: on a CPU they stay in the cache, and elsewhere kernel launches are few.
_CPU_BUCKET, _DEVICE_BUCKET = 2**16, 2**24


class _Slice(NamedTuple):
    """Some rows of a gradient."""

    size: int
    rows: Tensor
    """The rows among them that this rank holds."""
    skipped: int
    """The number of the slice's elements that come before this rank's rows."""

    def own(self, noise: Tensor) -> Tensor:
        if (count := self.rows.numel()) < self.size:
            noise = noise[self.skipped : self.skipped + count]
        return noise.view(self.rows.shape)


def add_noise(gradients: list[Tensor], deviation: float, generator: torch.Generator) -> None:
    """Add noise in place. A rank draws for all rows, so that shards get the noise that one process would."""
    draw = _sampler(generator)
    for bucket in _buckets(gradients, _CPU_BUCKET if generator.device.type == "cpu" else _DEVICE_BUCKET):
        sizes = [each.size for each in bucket]
        parts = draw(sum(sizes)).split_with_sizes(sizes)
        noise = [each.own(part) for each, part in zip(bucket, parts, strict=True)]
        torch._foreach_add_([each.rows for each in bucket], noise, alpha=deviation * math.sqrt(2))


def _sampler(generator: torch.Generator) -> Callable[[int], Tensor]:
    """Draws erfinv of a uniform number. Always float32: bfloat16 would leave only a few hundred values."""
    device = generator.device
    if device.type != "cpu":
        return lambda size: (
            torch.empty(size, dtype=torch.float32, device=device)
            .uniform_(-_EDGE, _EDGE, generator=generator)
            .erfinv_()
        )
    # On a CPU, 16 of numpy's random bits and a look-up take a third of the time.
    bits = np.random.SFC64(generator.initial_seed())

    def draw(size: int) -> Tensor:
        places = bits.random_raw((size + 3) // 4).view(np.uint16)[:size]
        return torch.from_numpy(_quantiles().take(places, mode="wrap"))

    return draw


@functools.cache
def _quantiles() -> NDArray[np.float32]:
    """The middles of 65,536 equally likely intervals."""
    middles = (torch.arange(2**16, dtype=torch.float64, device="cpu") + 0.5) / 2**15 - 1
    return (middles * _EDGE).erfinv().float().numpy()


def _buckets(gradients: list[Tensor], size: int) -> Iterator[list[_Slice]]:
    """Views of the gradients, with small ones gathered and large ones split by rows."""
    bucket: list[_Slice] = []
    filled = 0
    for gradient in gradients:
        for each in _slices(gradient, size):
            if bucket and filled + each.size > size:
                yield bucket
                bucket, filled = [], 0
            bucket.append(each)
            filled += each.size
    if bucket:
        yield bucket


def _slices(gradient: Tensor, size: int) -> Iterator[_Slice]:
    held, offset = local_shard(gradient)
    if (count := gradient.numel()) <= size:
        yield _Slice(count, held, offset)
        return
    rows = gradient.shape[0]
    width, height = count // rows, math.ceil(rows / math.ceil(count / size))
    first = offset // width
    for start in range(0, rows, height):
        stop = min(start + height, rows)
        own = held[max(start - first, 0) : max(stop - first, 0)]
        yield _Slice((stop - start) * width, own, max(first - start, 0) * width)
