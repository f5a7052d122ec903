"""The cheapest way to cut a batch's sequences into pieces."""

import math

import numpy as np
from numpy.typing import NDArray

WORTHWHILE = 0.9
"""A batch is cut only if that leaves at most this share of its cost."""

# The numbers of rows that are tried for a piece: all up to 128, then steps of 2%. Trying every number
# would take time quadratic in the batch.
_SIZES = np.unique(np.concatenate([np.arange(1, 128), 128 * 1.02 ** np.arange(900)]).astype(np.int64))


def cheapest(
    lengths: NDArray[np.int64], overhead: float, max_frames: float = math.inf, max_seqs: float = math.inf
) -> list[list[int]]:
    """The rows of each piece, the longest piece first. A piece costs `overhead` plus its padded frames.

    In an optimal cut each piece is a run of the sorted lengths, so dynamic programming finds it.
    A sequence longer than `max_frames` is a piece of its own.
    """
    order = np.argsort(-lengths, kind="stable")
    size, widths = len(order), lengths[order]
    mosts = np.minimum(np.arange(size, 0, -1), np.minimum(max_seqs, max_frames / widths)).clip(1).astype(int)
    tried = np.searchsorted(_SIZES, mosts)
    cost, end = np.zeros(size + 1), np.zeros(size, np.int64)  # of the sequences from each place on
    for start in reversed(range(size)):
        sizes = _SIZES[tried[start] :: -1].copy()  # of equally cheap pieces, the largest comes first
        sizes[0] = mosts[start]
        choices = widths[start] * sizes + cost[start:][sizes]
        best = choices.argmin()
        cost[start], end[start] = overhead + choices[best], start + sizes[best]
    pieces, start = [], 0
    while start < size:
        pieces.append(sorted(order[start : end[start]].tolist()))
        start = int(end[start])
    return pieces
