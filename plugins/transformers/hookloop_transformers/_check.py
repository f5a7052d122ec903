"""Checking, on a few short sequences, that a step gives the same numbers packed and padded."""

import math
import random
from collections.abc import Generator, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hookloop import Mean, Run

from ._layout import IGNORED, Span, last_labelled, packed, padded, refusal
from ._models import eval_flags

# The sample's lengths differ, so that a mean over rows differs from a mean over tokens.
_SHARES, _LONGEST = (1, 0.6, 0.3), 32
# What rounding may change, as a share of a number.
_FLOAT32, _TF32, _SIXTEEN_BITS = 1e-4, 2e-3, 2e-2


@dataclass
class Outcome:
    """What one call of the step gave."""

    numbers: dict[str, float]
    states: list[Tensor]
    """The last hidden states of each backbone that ran."""


def require_same_numbers(run: Run, models: list[nn.Module], batch: Any, spans: list[Span]) -> bool:
    """Refuse a step or a model whose numbers packing would change. False if this batch cannot tell."""
    if not (sample := _sample(batch, spans)):
        return False
    one_row, changed = packed(batch, [sample]), packed(batch, [sample])
    first = sample[0].length
    changed["input_ids"][0, :first] = (changed["input_ids"][0, :first] - 1).abs()
    with _leaving_no_trace(run, models) as tolerance:
        with _refusing_errors("in eval mode on three short sequences, so packing cannot be checked"):
            apart = _call(run, models, padded(batch, sample))
        with _refusing_errors("on a packed batch, which has other rows and no attention_mask"):
            together, after_others = _call(run, models, one_row), _call(run, models, changed)
        is_shifted = _ignores_first_label(run, models, batch, sample[0])

    # Experts round differently when other tokens join their matrix products. Other layers do not.
    has_experts = any("expert" in name for name, _ in run.model.named_parameters())
    for alone, joined, other in zip(apart.states, together.states, after_others.states, strict=False):
        if _differ(joined[0, first:], other[0, first:], tolerance if has_experts else 1e-5):
            raise refusal(
                "the sequences of a packed row affect each other. The step must pass position_ids to the "
                "model, as model(**batch) does, with no cache, and the model must keep them apart by those"
            )
        expected = torch.cat([row[: span.length] for row, span in zip(alone, sample, strict=False)])
        if _differ(joined[0], expected, 5 * tolerance):
            raise refusal("the model does not number a packed sequence's positions as it does a padded one's")
    if not is_shifted:
        raise refusal("the loss does not shift its labels, as a causal language model's does, or is random")
    if not all(map(math.isfinite, apart.numbers.values())):
        return False
    for key, expected_number in apart.numbers.items():
        found = together.numbers.get(key, math.nan)
        allowed = 1e-6 if key.endswith("count") else tolerance
        # In 16 bits, rounding can change a prediction, and with it an accuracy.
        may_flip = allowed == _SIXTEEN_BITS and not key.endswith("loss")
        least = allowed / 100 if not may_flip else 1 if expected_number.is_integer() else 0.1
        if not math.isclose(found, expected_number, rel_tol=allowed, abs_tol=least):
            raise refusal(
                f"the step's {key} is {found:.6g} on packed sequences and {expected_number:.6g} on padded "
                "ones, so it goes by rows, reads the padding or draws random numbers"
            )
    return True


@contextmanager
def _refusing_errors(where: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise refusal(f"the step fails {where}: {error!r}") from error


def _ignores_first_label(run: Run, models: list[nn.Module], batch: Any, span: Span) -> bool:
    """Whether the loss ignores a sequence's first label, which packing drops."""
    if batch.get("shift_labels") is not None:
        return True
    losses = []
    for label in IGNORED, int(batch["labels"][span.row, span.start + span.length - 1]):
        two_tokens = padded(batch, [Span(span.row, span.start, 2)])
        two_tokens["labels"][0, 0], two_tokens["labels"][0, 1] = label, IGNORED
        with suppress(Exception):  # a step need not work without labels
            losses.append(_call(run, models, two_tokens).numbers.get("loss", 0.0))
    return len(losses) < 2 or bool(np.isclose(losses[0], losses[1], equal_nan=True))


def _sample(batch: Any, spans: list[Span]) -> list[Span]:
    """Short stretches that end with a sequence's last label. Empty if no sequence has a label to predict."""
    ends = last_labelled(batch)
    usable = [span for span in spans if ends[span.row] - span.start > 1]
    usable.sort(key=lambda span: span.start - ends[span.row])
    sample = []
    for span, share in zip(usable * len(_SHARES), _SHARES, strict=False):
        length = max(2, int(share * min(_LONGEST, ends[span.row] - span.start)))
        sample.append(Span(span.row, ends[span.row] - length, length))
    return sample


def _differ(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    if found.shape != expected.shape:
        return True
    return bool((found.float() - expected.float()).norm() > tolerance * expected.float().norm())


def _call(run: Run, models: list[nn.Module], batch: dict[str, Any]) -> Outcome:
    states: list[Tensor] = []

    def keep(module: nn.Module, args: Any, output: Any) -> None:
        if isinstance(state := getattr(output, "last_hidden_state", None), Tensor):
            states.append(state)

    with ExitStack() as stack:
        for model in models:
            stack.enter_context(model.register_forward_hook(keep))
        result = run.recipe.step(run.model, batch)
        turns = list(result) if isinstance(result, Generator) else [("", result)]
    numbers: dict[str, float] = {}
    for turn, result in turns:
        for key, value in (result if isinstance(result, Mapping) else {"loss": result}).items():
            name = f"{turn}/{key}".lstrip("/")
            if isinstance(value, Mean):
                numbers |= {name: float(value.total), f"{name}'s count": float(value.count)}
            elif isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1):
                numbers[name] = float(value)
    return Outcome(numbers, states)


@contextmanager
def _leaving_no_trace(run: Run, models: list[nn.Module]) -> Iterator[float]:
    """Run without dropout, gradients or compilation, and restore the generators. Yields the tolerance."""
    kind = run.device.type
    narrow = any(parameter.element_size() < 4 for parameter in run.model.parameters()) or any(
        "flash" in str(getattr(model.config, "_attn_implementation", "")) for model in models
    )
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(torch.random.fork_rng([] if kind == "cpu" else [run.device], device_type=kind))
        stack.enter_context(eval_flags(run.model))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.callback(torch.clear_autocast_cache)  # weights that were cast here have no gradient
        if not narrow:  # float32 shows smaller differences
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield _SIXTEEN_BITS if narrow else _FLOAT32 if kind == "cpu" else _TF32
