"""Scores of a whole set, which the recipe computes from all its rows."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from .._api.recipe import score_takes_name
from .._api.run import Run
from .._base.containers import describe
from .._base.errors import EngineError
from .._base.numbers import scalar
from .._base.ranks import Ranks
from .._feed.share import Share
from .gather import Numbered, gather_in_memory

Rows = list[dict[str, Any]]


def score(
    run: Run,
    ranks: Ranks,
    own: list[Numbered],
    share: Share,
    name: str | None,
    keep: Callable[[str, Rows], None] | None,
) -> dict[str, float]:
    """Each rank gives its rows, and all get the scores. Only the first calls `keep` and the recipe."""
    rows = gather_in_memory(own, share, ranks)

    def compute() -> dict[str, float]:
        assert run.recipe.score
        if not rows:
            raise EngineError(
                "forward gave None for every batch, so there are no rows for the recipe's score"
            )
        if keep and name:  # first, so that they can be read if the score fails on them
            keep(name, rows)
        try:
            result = run.recipe.score(rows, *[name] * score_takes_name(run.recipe.score))
        except Exception as error:
            error.add_note(f"In the recipe's score, of {len(rows)} rows with the keys {list(rows[0])}.")
            raise
        if not isinstance(result, Mapping):
            raise EngineError(f'score must return a mapping such as {{"wer": 0.1}}, not {describe(result)}')
        return {str(key): _number(key, value) for key, value in result.items()}

    return ranks.on_first(compute)


def _number(key: object, value: Any) -> float:
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    number = scalar(value, f"score's {key!r}")
    return float(number.item() if isinstance(number, Tensor) else number)
