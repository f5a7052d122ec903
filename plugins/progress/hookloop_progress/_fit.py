"""What a batch costs: so much per batch, per padded frame, and per frame times length.

Early in a sorted epoch all batches look alike, and a free fit of three terms turns a little noise
into a wild forecast. So each subset of the terms is fitted, and a term has to earn its place.
"""

import statistics
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

# Columns: batches, frames, frames x length, and the mixture of them that was expected.
# Each candidate has a handicap, in units of log likelihood.
_CANDIDATES = {
    (0, 0, 0, 1): 0.0,
    (1, 0, 0, 0): 1.0,
    (0, 1, 0, 0): 0.5,
    (0, 0, 1, 0): 4.0,
    (1, 1, 0, 0): 1.0,
    (0, 1, 1, 0): 4.0,
    (1, 0, 1, 0): 6.0,
    (1, 1, 1, 0): 5.0,
}
_USED = np.array(list(_CANDIDATES), dtype=np.float64)
_HANDICAP = np.array(list(_CANDIDATES.values()))
# An unused term gets the equation "x = 0", and terms that move together still have a solution.
_RIDGE = np.eye(4) * (1 - _USED + 1e-12)[:, None, :]


def fit_rate(batches: Sequence[float], seconds: Sequence[float]) -> float:
    """Seconds per batch, from stretches of so many batches that took so long."""
    kept = _recent(_usual([took / count for took, count in zip(seconds, batches, strict=True)]))
    return sum(seconds[i] for i in kept) / sum(batches[i] for i in kept)


def fit_prices(work: Array, seconds: Array, expected: Array) -> Array:
    """Non-negative seconds per unit of each column of `work`, whose rows are stretches of batches."""
    # Noise grows with the duration. Measured against its own duration, a slow step cannot pull far.
    rough = _best(work, seconds, seconds, expected)
    kept = _usual((seconds / (work @ rough)).tolist())
    prices = _best(work[kept], seconds[kept], work[kept] @ rough, expected)
    recent = _recent(kept)
    return prices * float(seconds[recent].sum() / (work[recent] @ prices).sum())


def _best(work: Array, seconds: Array, noise: Array, expected: Array) -> Array:
    terms = np.column_stack([work, work @ expected]) / noise[:, None]
    norms = np.linalg.norm(terms, axis=0)
    terms, target = terms / norms, seconds / noise
    gram = terms.T @ terms * _USED[:, None, :] * _USED[:, :, None] + _RIDGE
    fits = np.linalg.solve(gram, (target @ terms * _USED)[..., None])[..., 0]
    misfit = np.square(fits @ terms.T - target).mean(axis=1) + 1e-12
    spare = len(seconds) - _USED.sum(axis=1)
    score = max(len(seconds) - 3, 0) / 2 * np.log(misfit) + _HANDICAP
    score[1:][((fits < 0).any(axis=1) | (spare < 2))[1:]] = np.inf
    best: Array = fits[score.argmin()] / norms
    return best[:3] + expected * float(best[3])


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
