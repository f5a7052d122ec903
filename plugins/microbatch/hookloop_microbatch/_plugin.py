"""The plugin: its options and hooks."""

import logging
import math
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import nn

from hookloop import Run, Step, hookimpl

from ._check import Metrics, require_additive, require_means
from ._padding import Labels, Padding, Piece
from ._plan import WORTHWHILE, cheapest

log = logging.getLogger("hookloop.microbatch")

_CPU_OVERHEAD, _ACCELERATOR_OVERHEAD = 128, 4096
_BATCH_NORMS = (
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm),
    *(nn.LazyBatchNorm1d, nn.LazyBatchNorm2d, nn.LazyBatchNorm3d),
)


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
        default=(), metadata={"help": "further keys to trim, whose padding is not one constant value"}
    )
    check: bool = field(
        default=True, metadata={"help": "check on one batch that its pieces add up to the whole"}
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
        """The most frames of a piece, once memory has run out: half of what did not fit."""

    @hookimpl
    def setup(self, run: Run) -> None:
        default = _CPU_OVERHEAD if run.device.type == "cpu" else _ACCELERATOR_OVERHEAD
        self._overhead = default if self.overhead is None else self.overhead
        self._labels = _kind_of_labels(run.model)
        self._norms = {
            name: each for name, each in run.model.named_modules() if isinstance(each, _BATCH_NORMS)
        }
        self._is_packed = "pack" in run.settings["plugins"]
        self._limit, self._checked = None, not self.check
        self._warned: set[str] = set()

    @hookimpl
    def split_batch(self, run: Run, step: Step, cutter: Any) -> list[Piece] | None:
        for rows, widths in cutter.too_large:
            half = len(rows) * max(widths.values(), default=1) // 2
            self._limit = min(half, self._limit or half)
        padding = Padding(step.batch, cutter.on_host, self.trim, self._labels)

        def evaluate(piece: Piece) -> Metrics | None:
            with torch.compiler.set_stance("force_eager"):  # one call is not worth a compilation
                return cutter.evaluate(piece, padding.size)  # type: ignore[no-any-return]

        if not padding.has_lengths and run.rank == 0:
            self._warn_once(
                "microbatch: the batch has no <key>_len and no attention_mask, so nothing is trimmed"
                + (" and each sequence counts as one frame" if padding.size else ", and it cannot be cut")
            )
        if not padding.size:
            return None
        whole = [padding.whole(list(range(padding.size)))]
        if (pieces := self._pieces(padding, self._overhead)) is None:
            return whole
        if not self._checked:
            fitting = min(padding.size, self.max_seqs or math.inf, self._max_frames / padding.width)
            self._checked = require_additive(evaluate, padding, max(int(fitting), min(padding.size, 2)))
        norm = next((name for name, each in self._norms.items() if each.training), None)
        if norm is None and not self._is_packed:
            return pieces
        # A cut would change what BatchNorm sees, or undo the packing's one call. So cut only to fit.
        if self._fits(padding):
            return whole
        if norm is not None:
            self._warn_once(
                f"microbatch: a batch is cut to fit, so the BatchNorm {norm!r} takes its statistics from "
                "each piece; make the batches smaller to avoid that"
            )
        return self._pieces(padding, overhead=padding.size * padding.width)

    @hookimpl(wrapper=True)  # so it sees the result after other plugins have given it a count
    def post_step(self, step: Step) -> Generator[None, object, object]:
        """Refuse a bare loss at the first batch, and not at a later one that is the first to be cut."""
        outcome = yield
        require_means(step.result if isinstance(step.result, Mapping) else {"loss": step.result})
        return outcome

    @property
    def _max_frames(self) -> float:
        return min(self.max_frames or math.inf, self._limit or math.inf)

    def _fits(self, padding: Padding) -> bool:
        return padding.size * padding.width <= self._max_frames and padding.size <= (
            self.max_seqs or math.inf
        )

    def _pieces(self, padding: Padding, overhead: int) -> list[Piece] | None:
        """The cheapest pieces. None for a batch that fits, and has too little padding to be worth cutting."""
        fits, worthwhile = self._fits(padding), WORTHWHILE * (padding.size * padding.width + overhead)
        if fits and padding.least_frames + overhead > worthwhile:
            return None
        groups = cheapest(padding.lengths, overhead, self._max_frames, self.max_seqs or math.inf)
        cost = sum(overhead + len(rows) * padding.lengths[rows].max() for rows in groups)
        return None if fits and cost > worthwhile else [padding.piece(rows) for rows in groups]

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning("%s", message)

    def state_dict(self) -> dict[str, Any]:
        return {} if self._limit is None else {"limit": self._limit}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._limit = state.get("limit")


def _kind_of_labels(model: nn.Module) -> Labels:
    """Some Transformers models' labels are not aligned with their input, even when they have its width."""
    modules = list(model.modules())
    if any(type(module).__name__.endswith("ForSequenceClassification") for module in modules):
        return "classes"
    configs = (getattr(module, "config", None) for module in modules)
    return "decoder" if any(getattr(each, "is_encoder_decoder", False) is True for each in configs) else "any"
