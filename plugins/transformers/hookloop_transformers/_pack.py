"""The plugin `pack`: its option and hooks."""

import logging
import math
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar

from hookloop import Run, Step, hookimpl

from ._check import require_same_numbers
from ._layout import cheapest_rows, find_spans, packed, refusal
from ._models import cache_off, pretrained_models

log = logging.getLogger("hookloop.pack")

# Attention takes as long as the rest of a layer in a row of about this many times the hidden size.
_ATTENTION_WIDTH = 8


@dataclass(kw_only=True, eq=False)
class Pack:
    """Lays a causal Transformers model's padded batch end to end in a few rows, with almost no padding."""

    name: ClassVar[str] = "pack"

    check: bool = field(
        default=True, metadata={"help": "check on one batch that packing leaves the step's numbers the same"}
    )

    def __post_init__(self) -> None:
        if not isinstance(self.check, bool):
            raise TypeError(f"pack: check must be true or false, not {self.check!r}")

    @hookimpl
    def setup(self, run: Run) -> None:
        self._models = pretrained_models(run.model, self.name)
        if not self._models:
            log.warning("pack: the recipe has no Transformers model, so nothing is packed; try microbatch")
            run.decline(self.run_ctx)
            return
        config: Any = self._models[0].config
        if getattr(config, "is_encoder_decoder", False):
            raise refusal("the model is an encoder-decoder, and only a causal language model can be packed")
        config = config.get_text_config()
        self._attention_width = _ATTENTION_WIDTH * getattr(config, "hidden_size", math.inf)
        # A router's loss averages over every position, so it would count the filling of uneven rows.
        self._one_row = getattr(config, "output_router_logits", False)
        # Some models count a chunk of attention, or the size of their mask, from the start of the row.
        limits = (getattr(config, key, None) for key in ("max_position_embeddings", "attention_chunk_size"))
        self._max_width = min(filter(None, limits), default=math.inf)
        self._checked = not self.check

    @hookimpl
    def run_ctx(self, run: Run, step: Step) -> AbstractContextManager[None] | None:
        return None if step.mode == "forward" else self._packing(run, step)

    @contextmanager
    def _packing(self, run: Run, step: Step) -> Iterator[None]:
        """Only the step function sees the packed batch. With a cache, its sequences would see each other."""
        batch = step.batch
        spans = find_spans(batch)
        with cache_off(self._models):
            if 0 < sum(span.length for span in spans) < batch["input_ids"].numel():
                self._checked = self._checked or require_same_numbers(run, self._models, batch, spans)
                rows = cheapest_rows(spans, self._attention_width, self._max_width)
                step.batch = packed(batch, [spans] if self._one_row else rows)
            try:
                yield
            finally:
                step.batch = batch

    @hookimpl(wrapper=True)
    def backward(self) -> Generator[None, object, object]:
        with cache_off(self._models):  # activation checkpointing may run a model again here
            return (yield)
