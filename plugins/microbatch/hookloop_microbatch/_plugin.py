"""The plugin: its options and hooks."""

import contextlib
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn

from hookloop import Run, Step, hookimpl

from ._check import Metrics, require_additive, require_means
from ._padding import Padding, Piece
from ._plan import WORTHWHILE, cheapest

log = logging.getLogger("hookloop.microbatch")

_CPU_OVERHEAD, _ACCELERATOR_OVERHEAD = 128, 4096


@dataclass(kw_only=True, eq=False)
class Microbatch:
    """Cuts padded batches into pieces of similar length, and into smaller ones when memory runs out."""

    name: ClassVar[str] = "microbatch"

    max_frames: int | None = field(
        default=None, metadata={"help": "the most frames of a piece, with padding"}
    )
    max_seqs: int | None = field(default=None, metadata={"help": "the most sequences of a piece"})
    overhead: int | None = field(
        default=None,
        metadata={"help": "a piece's fixed cost, in frames; by default 128 on a CPU and 4096 elsewhere"},
    )
    trim: Sequence[str] = field(
        default=(), metadata={"help": "batch keys that go by frame, whatever they hold beyond the lengths"}
    )
    check: bool = field(
        default=True, metadata={"help": "make sure on one batch that its pieces add up to it"}
    )

    def __post_init__(self) -> None:
        for option, least in ("max_frames", 1), ("max_seqs", 1), ("overhead", 0):
            if (value := getattr(self, option)) is None:
                continue
            if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
                raise ValueError(
                    f"microbatch: {option} must be a whole number of at least {least}, not {value!r}"
                )
        self.trim = (self.trim,) if isinstance(self.trim, str) else tuple(self.trim)
        self._limit: int | None = None
        """The frames that are thought to fit, since memory ran out."""

    @hookimpl
    def setup(self, run: Run) -> None:
        default = _CPU_OVERHEAD if run.device.type == "cpu" else _ACCELERATOR_OVERHEAD
        self._overhead = default if self.overhead is None else self.overhead
        self._own_labels = any(map(_has_own_labels, run.model.modules()))
        self._limit, self._first, self._checked, self._trained = None, True, not self.check, False

    @hookimpl
    def split_batch(self, run: Run, step: Step, cutter: Any) -> list[Piece] | None:
        for rows, widths in cutter.too_large:
            half = len(rows) * max(widths.values(), default=1) // 2
            self._limit = min(half, self._limit or half)
        padding = Padding(step.batch, cutter.on_host, self.trim, self._own_labels)

        def evaluate(piece: Piece) -> Metrics | None:
            with torch.compiler.set_stance("force_eager"):  # one call is not worth a compilation
                return cutter.evaluate(piece, padding.size)  # type: ignore[no-any-return]

        if self._first:
            self._first = False
            self._look_at_first(run, padding, evaluate)
        if not padding.size:
            return None
        every = list(range(padding.size))
        if (pieces := self._pieces(padding)) is None:
            return [padding.whole(every)]
        if not self._checked:
            fitting = min(padding.size, self.max_seqs or math.inf, self._max_frames / padding.width)
            most = max(int(fitting), min(padding.size, 2))
            self._checked = require_additive(evaluate, padding, lambda rows: self._cut(padding, rows), most)
        if step.mode == "train" and len(pieces) > 1 and not self._trained:
            self._trained = True
            _warn_of_batch_norm(run.model)
        return pieces

    @property
    def _max_frames(self) -> float:
        return min(self.max_frames or math.inf, self._limit or math.inf)

    def _cut(self, padding: Padding, rows: list[int]) -> list[list[int]]:
        groups = cheapest(padding.lengths[rows], self._overhead, self._max_frames, self.max_seqs or math.inf)
        return [np.take(rows, group).tolist() for group in groups]

    def _pieces(self, padding: Padding) -> list[Piece] | None:
        """None for a batch that fits, and has too little padding to be worth cutting."""
        frames = padding.size * padding.width
        fits = frames <= self._max_frames and padding.size <= (self.max_seqs or math.inf)
        worthwhile = WORTHWHILE * (frames + self._overhead)
        if fits and padding.least_frames + self._overhead > worthwhile:
            return None
        groups = self._cut(padding, list(range(padding.size)))
        cost = sum(self._overhead + len(rows) * padding.lengths[rows].max() for rows in groups)
        return None if fits and cost > worthwhile else [padding.piece(rows) for rows in groups]

    def _look_at_first(self, run: Run, padding: Padding, evaluate: Any) -> None:
        """A bare scalar is refused now, and not at some later batch that is the first to be cut."""
        if not padding.has_lengths and run.rank == 0:
            log.warning(
                "microbatch: the batch has no <key>_len and no attention_mask, so nothing is trimmed%s",
                " and each sequence counts as one frame" if padding.size else ", and its rows cannot be told",
            )
        metrics = None
        if padding.size:
            with contextlib.suppress(Exception):  # if it matters, the step or the check will say so
                metrics = evaluate(padding.whole(list(range(min(padding.size, 2)))))
        require_means(metrics or {})

    def state_dict(self) -> dict[str, Any]:
        return {} if self._limit is None else {"limit": self._limit}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._limit = state.get("limit")


def _has_own_labels(module: nn.Module) -> bool:
    """Whether it is a Hugging Face model whose labels do not go by frame, whatever their width."""
    translates = getattr(getattr(module, "config", None), "is_encoder_decoder", False) is True
    return translates or type(module).__name__.endswith("ForSequenceClassification")


def _warn_of_batch_norm(model: nn.Module) -> None:
    kinds = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm
    if names := [
        name for name, module in model.named_modules() if isinstance(module, kinds) and module.training
    ]:
        log.warning(
            "microbatch: the BatchNorm %r takes its statistics from each piece, so the update is not the "
            "whole batch's",
            names[0],
        )
