"""`Mix`: several corpora as one dataset, each with its share of an epoch."""

import math
from bisect import bisect_right
from collections.abc import Mapping
from fractions import Fraction
from itertools import accumulate
from typing import Any

import numpy as np

from .._base.errors import EngineError, suggest
from .._base.loaders import set_epoch
from .._base.rng import derive_seed
from ._plan import Ints
from ._reading import is_indexable

_HEAVIEST = 1_000_000


class Mix:
    """A dataset for `Batches` made of several. Its items gain `corpus`, their dataset's name.

    Args:
        datasets: Indexable datasets by name.
        weights: By name, the passes over a corpus in one epoch, by default 1. A weight of 2 gives
            it twice, and 0.25 another quarter of it in each epoch.
    """

    def __init__(self, datasets: Mapping[str, Any], weights: Mapping[str, float] | None = None) -> None:
        if not isinstance(datasets, Mapping) or not datasets or not all(isinstance(n, str) for n in datasets):
            raise EngineError("Mix needs datasets by name, as in Mix({'news': news, 'books': books})")
        for name, dataset in datasets.items():
            if isinstance(dataset, Mix) or not is_indexable(dataset):
                raise EngineError(
                    f"the corpus {name!r} is a {'Mix' if isinstance(dataset, Mix) else 'stream'}; "
                    "Mix needs plain datasets with a length and indexing, such as lists"
                )
        self.corpora = Corpora(dict(datasets), _fractions({} if weights is None else weights, datasets))
        self._epoch = 1
        self._selected: Ints | None = None

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch, from 1, whose items `len` and indexing give. The datasets are told too."""
        self.corpora.set_epoch(epoch)
        self._epoch, self._selected = epoch, None

    def __len__(self) -> int:
        return len(self._selection())

    def __getitem__(self, index: int) -> Any:
        return self.corpora[int(self._selection()[index])]

    def _selection(self) -> Ints:
        if self._selected is None:
            self._selected = self.corpora.select(self._epoch, seed=0)
        return self._selected


def _fractions(weights: Mapping[str, Any], datasets: Mapping[str, Any]) -> dict[str, Fraction]:
    if not isinstance(weights, Mapping):
        raise EngineError(f"Mix needs weights by name, as in {{{next(iter(datasets))!r}: 2}}")
    for name, weight in weights.items():
        if name not in datasets:
            raise EngineError(f"weights names the unknown corpus {name!r}{suggest(str(name), datasets)}")
        if (
            isinstance(weight, bool)
            or not isinstance(weight, int | float | np.floating | np.integer | Fraction)
            or not 0 <= weight <= _HEAVIEST
        ):
            raise EngineError(f"weights[{name!r}] must be a number from 0 to {_HEAVIEST:,}, not {weight!r}")
    # As fractions, so that three thirds and ten tenths are a whole corpus.
    exact = {name: Fraction(float(weights.get(name, 1))).limit_denominator(10**7) for name in datasets}
    if not any(exact.values()):
        raise EngineError("all weights of the Mix are 0, so it would be empty")
    return exact


class Corpora:
    """The datasets of a `Mix`, end to end. `Batches` measures this, since it is the same in each epoch.

    Indices beyond the end wrap around. Each repetition of an item within an epoch thus has
    its own index, and with it its own random numbers.
    """

    def __init__(self, datasets: dict[str, Any], weights: dict[str, Fraction]) -> None:
        self._named, self._weights = list(datasets.items()), weights
        self.datasets = list(datasets.values())
        self._starts = self._count()

    def _count(self) -> list[int]:
        return list(accumulate(map(len, self.datasets), initial=0))

    def set_epoch(self, epoch: int) -> None:
        for dataset in self.datasets:
            set_epoch(dataset, epoch)
        self._starts = self._count()

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Any:
        index %= len(self)
        number = bisect_right(self._starts, index) - 1
        (name, dataset), index = self._named[number], index - self._starts[number]
        try:
            item = dataset[index]
        except Exception as error:
            error.add_note(f"in item {index} of the corpus {name!r}")
            raise
        return {**item, "corpus": name} if isinstance(item, Mapping) else item

    def select(self, epoch: int, seed: int) -> Ints:
        """The indices of one epoch, corpus by corpus."""
        parts = [np.zeros(0, np.int64)]
        for (name, dataset), start in zip(self._named, self._starts, strict=False):
            size, (passes, share) = len(dataset), divmod(self._weights[name], 1)
            if not size:
                continue
            rounds = np.arange(passes)[:, None] * len(self)
            parts.append((start + rounds + np.arange(size)).ravel())
            # The share is the next stretch of an endless series of shuffles, so it straddles two at most.
            first, stop = (math.floor(each * share * size) for each in (epoch - 1, epoch))
            for copy, cycle in enumerate(range(first // size, -(-stop // size)), passes):
                order = np.random.default_rng(derive_seed(seed, "corpus", name, cycle)).permutation(size)
                taken = order[max(first - cycle * size, 0) : stop - cycle * size]
                parts.append(start + copy * len(self) + np.sort(taken))
        return np.concatenate(parts)
