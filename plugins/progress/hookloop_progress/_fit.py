"""What a batch costs: so much per batch, per padded frame, and per frame times length.

Early in a sorted epoch all batches look alike, and least squares turns a little noise, or a drift in
the machine's speed, into a wild forecast. So many mixtures of the three terms are weighed, each by how
common it is and how well it explains the timings, and the median one is taken.
"""

import statistics
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

# Each term's share of an epoch's time. Half of all models are taken to have none that grows with length.
_GROWTHS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.87, 0.93, 0.97, 0.99)
_FIXED, _GROWING = (each.ravel() for each in np.meshgrid(np.linspace(0, 1, 33) ** 2, (0, *_GROWTHS)))
_SHARES = np.column_stack([_FIXED * (1 - _GROWING), (1 - _FIXED) * (1 - _GROWING), _GROWING])
_COMMON = np.where(_GROWING == 0, len(_GROWTHS), 1.0)
_COMMON /= _COMMON.sum()
# The variance that the speed gains with each stretch, over that of the noise. It is large on a busy host.
_DRIFTS = np.array([[0.0], [0.3], [3.0], [100.0]])


def priced(work: Array, prices: Array) -> Array:
    """The seconds for each row of `work`, at each row of `prices`.

    Not with `@`: that wakes the threads of numpy's BLAS, which then spin for a tenth of a second on the
    cores that train, and slow the very steps that are being timed.
    """
    seconds: Array = np.einsum("...k,ik->...i", prices, work)
    return seconds


def fit_rate(batches: Sequence[float], seconds: Sequence[float]) -> float:
    """Seconds per batch, from stretches of so many batches that took so long."""
    kept = _recent(_usual([took / count for took, count in zip(seconds, batches, strict=True)]))
    return sum(seconds[i] for i in kept) / sum(batches[i] for i in kept)


def fit_prices(work: Array, seconds: Array, whole: Array, learnt: Array | None) -> Array:
    """Non-negative seconds per unit of each column of `work`, whose rows are stretches of batches.

    `whole` is the work of the entire pass, and `learnt` the prices that the pass before it ended with.
    """
    prices = _SHARES / whole
    slowness = np.log(seconds / priced(work, prices))
    rough = np.abs(slowness - np.median(slowness, axis=1, keepdims=True)).sum(axis=1).argmin()
    kept = _usual(np.exp(slowness[rough]).tolist())
    work, seconds = work[kept], seconds[kept]

    # Two more candidates: the first guess, and least squares, which wins only on very steady timings.
    guess, trust = (np.array([0.0, 1.0, 0.0]), 0.3) if learnt is None else (learnt, 10.0)
    exact = np.linalg.lstsq(work / whole / seconds[:, None], np.ones(len(kept)), rcond=None)[0]
    prices = np.vstack([prices, guess, exact.clip(1e-12) / whole])
    predicted = priced(work, prices)
    weights = np.append(_COMMON, [trust, 1e-4 * (len(kept) > 5)]) * _likelihoods(np.log(seconds / predicted))

    recent = _recent(list(range(len(kept))))
    prices *= seconds[recent].sum() / predicted[:, recent].sum(axis=1, keepdims=True)
    order = np.argsort((prices * whole).sum(axis=1))
    below = weights[order].cumsum()
    median: Array = prices[order[np.searchsorted(below, below[-1] / 2)]]
    return median


def _likelihoods(slowness: Array) -> Array:
    """For each row, how likely it is as noise of any size around a level that may drift."""
    # A Kalman filter for each drift, with variances in units of the noise's.
    level, doubt = slowness[:, 0], np.ones_like(_DRIFTS)
    misfit, spread = np.full((len(_DRIFTS), len(slowness)), 1e-12), np.zeros_like(_DRIFTS)
    for seen in slowness.T[1:]:
        surprise, variance = seen - level, doubt + _DRIFTS + 1
        misfit += surprise**2 / variance
        spread += np.log(variance)
        doubt = 1 - 1 / variance
        level = level + doubt * surprise
    logs = -((slowness.shape[1] - 1) * np.log(misfit) + spread) / 2
    likelihoods: Array = np.exp(logs - np.max(logs)).sum(axis=0)
    return likelihoods


def _usual(slowness: list[float]) -> list[int]:
    """All stretches but the warm-up and one slow one. Stalls that recur will go on, so they count."""
    middle = statistics.median_low(slowness)
    limit = 1.05 * middle + 5 * statistics.median_low(abs(each - middle) for each in slowness)
    first = next(i for i, each in enumerate(slowness) if each <= limit)
    kept = list(range(first, len(slowness)))
    if slowness[worst := max(kept, key=slowness.__getitem__)] > limit:
        kept.remove(worst)
    return kept


def _recent(stretches: list[int]) -> list[int]:
    """The later half, once that is enough to average over: a machine's speed drifts."""
    return stretches[-max(24, len(stretches) // 2) :]
