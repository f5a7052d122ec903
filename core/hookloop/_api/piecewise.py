"""A schedule that interpolates between rates at given epochs."""

import math
from collections.abc import Mapping

import numpy as np

from .._base.errors import EngineError


class PiecewiseLinear:
    """A `schedule` that needs no total number of steps.

    `points` maps `epoch_continuous` to a factor of the optimizer's rate. Between them the
    factor is interpolated, and beyond them it stays level.
    """

    def __init__(self, points: Mapping[float, float]) -> None:
        if not points or not all(math.isfinite(x) and 0 <= y < math.inf for x, y in points.items()):
            raise EngineError(f"PiecewiseLinear needs finite epochs with factors of 0 or more, not {points}")
        self._epochs, self._factors = np.array(sorted(points.items()), dtype=float).T.copy()

    def __call__(self, *, learning_rate: float, epoch_continuous: float | None) -> float:
        if epoch_continuous is None:
            raise EngineError(
                "PiecewiseLinear needs epoch_continuous, and the length of the training data is unknown: "
                "give the data a __len__, put seq_idx and num_seqs in its batches, or schedule by `updates`"
            )
        return learning_rate * float(np.interp(epoch_continuous, self._epochs, self._factors))
