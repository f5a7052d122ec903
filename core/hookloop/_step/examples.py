"""The number of examples in a batch, which is the count of a bare scalar that the step function returns."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor

from .._base.containers import named_parts
from .._base.ranks import Ranks

Keys = list[Any]
"""The keys and indices that lead from a batch to one of its tensors."""


class ExampleCounter:
    """Counts examples along the first axis that a batch's tensors share.

    The first batch of a pass decides whether they share one, and which tensor tells. A later batch may
    share one by chance, and its weight would then be out of all proportion.
    """

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._decided = False
        self._keys: Keys | None = None
        """None if all batches weigh alike."""

    def start_pass(self) -> None:
        self._decided, self._keys = False, None

    def decide(self, batches: list[Any]) -> None:
        """Go by the first of `batches`, once in a pass. A rank without a batch calls this too."""
        if self._decided:
            return
        own = [_telling_tensor(batch) for batch in batches[:1]]
        found = [keys for each in self._ranks.gather(own) for keys in each]
        self._decided = True
        self._keys = (own or found)[0] if found and None not in found else None

    def count(self, batch: Any) -> int:
        if not self._decided:
            self.decide([batch])
        if self._keys is None:
            return 1
        try:
            node = batch
            for key in self._keys:
                node = node[key] if type(node) in (dict, list, tuple) else (named_parts(node) or node)[key]
            return int(node.shape[0])
        except (LookupError, TypeError, AttributeError, RuntimeError):  # this batch is built differently
            return next((rows for _, rows in _first_axes(batch, [])), 1)

    def state_dict(self) -> dict[str, Any]:
        return {"examples": {"decided": self._decided, "keys": self._keys}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._decided, self._keys = state["examples"]["decided"], state["examples"]["keys"]


def _telling_tensor(batch: Any) -> Keys | None:
    """The way to the batch's first tensor, if all its tensors have as many rows as that one."""
    axes = list(_first_axes(batch, []))
    return axes[0][0] if len({rows for _, rows in axes}) == 1 else None


def _first_axes(node: Any, keys: Keys) -> Iterator[tuple[Keys, int]]:
    if isinstance(node, Tensor | np.ndarray):
        if node.ndim:
            yield keys, node.size(0) if isinstance(node, Tensor) else len(node)
    elif (parts := named_parts(node)) is not None:
        for key, part in parts.items():  # a checkpoint can hold only plain keys
            yield from _first_axes(part, [*keys, key if type(key) in (str, int) else str(key)])
    elif isinstance(node, list | tuple):
        for number, item in enumerate(node):
            yield from _first_axes(item, [*keys, number])
