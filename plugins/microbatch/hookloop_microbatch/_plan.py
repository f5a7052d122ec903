"""The cheapest way to cut sequences into pieces."""

import math

import numpy as np
from numpy.typing import NDArray

WORTHWHILE = 0.9
"""A batch is cut only if that leaves at most this share of its cost."""


def cheapest(
    lengths: NDArray[np.int64], overhead: float, max_frames: float = math.inf, max_seqs: float = math.inf
) -> list[list[int]]:
    """Each piece's rows, the longest piece first. It costs `overhead`, and its frames with their padding.

    In an optimal cut each piece is a run of the sorted lengths, so dynamic programming finds it.
    A sequence beyond `max_frames` is a piece of its own.
    """
    order = np.argsort(-lengths, kind="stable")
    size = len(order)
    cost, end = np.zeros(size + 1), np.zeros(size, np.int64)  # of the sequences from each place on
    for start in reversed(range(size)):
        width = int(lengths[order[start]])
        most = int(max(1, min(size - start, max_seqs, max_frames / width)))
        choices = overhead + width * np.arange(1, most + 1) + cost[start + 1 : start + most + 1]
        best = most - 1 - int(choices[::-1].argmin())  # of equals, the largest piece
        cost[start], end[start] = choices[best], start + best + 1
    pieces, start = [], 0
    while start < size:
        pieces.append(sorted(order[start : end[start]].tolist()))
        start = int(end[start])
    return pieces
