"""Whether a window of two parts of a batch gives that batch's gradient, as accumulation and ranks assume."""

import math
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from . import _padding
from ._bench import BATCH_NORM, Bench, Measurement, Picker, distance, dot
from ._cutting import cut, is_batch_first, size_of
from ._finding import Finding, Verdict, listing, percent

_DROPOUT = (*[getattr(nn, name) for name in dir(nn) if "Dropout" in name], nn.MultiheadAttention, nn.RNNBase)
_USE_MEAN = "Return Mean(total, count): the loss summed over tokens or examples, and their number."


def check(bench: Bench, batches: list[Any]) -> Finding:
    usable = [(batch, size) for batch in batches if (size := size_of(batch)) >= 2][:3]
    if not usable:
        return Finding(Verdict.UNCHECKED, "No batch has two examples along its first dimension.")
    switch_off = _calming(bench, usable[0][0])
    padding = _padding.effect(bench, batches, switch_off)
    trials = [(batch, size // 2, size // 2 * 2) for batch, size in usable]
    trials += [(batch, max(size // 4, 1), size) for batch, size in usable if size > 2][:1]
    errors = []
    for batch, at, end in trials:
        split = _Split(bench, batch, at, end, switch_off)
        if split.error <= split.tolerance:
            errors.append(split.error)
        elif split.error > split.tolerance:  # and not NaN
            return _explain(split)
    if not errors:
        return Finding(Verdict.UNCHECKED, "The first batches give no gradient that is finite and not zero.")
    if padding and padding.verdict is Verdict.FAULT:
        return Finding(Verdict.FAULT, *padding.lines, _USE_MEAN)

    agrees = f"agrees to {max(errors):.1g}, which is rounding."
    lines = [f"It {agrees}"]
    if reasons := _training_noise(bench, usable[0][0]):
        lines = [
            f"In training it differs, since {' and '.join(reasons)}.",
            f"With that held still it {agrees}",
        ]
    notes = padding.lines if padding else []
    return Finding(Verdict.EXPECTED if reasons or notes else Verdict.OK, *lines, *notes)


def _training_noise(bench: Bench, batch: Any) -> list[str]:
    reasons = []
    if bench.measure([batch], switch_off=lambda module: False).random:
        reasons.append("dropout or other noise is drawn afresh")
    if norms := [name for name, each in _batch_norms(bench).items() if each.training]:
        reasons.append(f"BatchNorm ({listing(norms, 3)}) takes its statistics from each part")
    return reasons


def _calming(bench: Bench, batch: Any) -> Picker:
    """Which modules to put in eval mode: all, unless the model then gives no loss, as detectors do."""
    with suppress(Exception):  # whatever else is wrong will come up again
        if bench.measure([batch], switch_off=lambda module: True).gradient:
            return lambda module: True
    return lambda module: isinstance(module, (*_DROPOUT, *BATCH_NORM))


def _batch_norms(bench: Bench) -> dict[str, nn.Module]:
    return {name: each for name, each in bench.recipe.model.named_modules() if isinstance(each, BATCH_NORM)}


class _Split:
    """The first `end` examples of a batch: whole, and as a window of two parts that meet `at`."""

    def __init__(self, bench: Bench, batch: Any, at: int, end: int, switch_off: Picker) -> None:
        self.bench, self.batch, self.at, self.end, self._switch_off = bench, batch, at, end, switch_off
        self.trim = False
        try:
            self.whole, self.window = self.measure((0, end)), self.measure((0, at), (at, end))
        except Exception:  # the step may take the longest length for the padded one
            self.trim = True
            self.whole, self.window = self.measure((0, end)), self.measure((0, at), (at, end))
        self.error = self.off_by(self.window.gradient)
        self.tolerance = self.whole.tolerance

    def measure(self, *spans: tuple[int, int]) -> Measurement:
        parts = [cut(self.batch, *span, trim=self.trim) for span in spans]
        return self.bench.measure(parts, switch_off=self._switch_off)

    def off_by(self, gradient: dict[str, Tensor]) -> float:
        norm = distance(self.whole.gradient, {})
        return distance(gradient, self.whole.gradient) / norm if norm else math.nan

    @cached_property
    def _parts(self) -> list[dict[str, Tensor]]:
        return [self.measure(span).gradient for span in ((0, self.at), (self.at, self.end))]

    def is_made_with(self, first: float, second: float) -> bool:
        """Whether these factors make the whole gradient out of the parts' own."""
        one, other = self._parts
        zero = torch.zeros(())
        mixed = {name: first * one.get(name, zero) + second * other.get(name, zero) for name in one | other}
        return self.off_by(mixed) < min(self.tolerance, self.error / 4)

    def best_factors(self) -> list[float]:
        gram = [[dot(one, other) for other in self._parts] for one in self._parts]
        along = [dot(part, self.whole.gradient) for part in self._parts]
        return [float(each) for each in np.linalg.lstsq(gram, along, rcond=1e-10)[0]]

    def __str__(self) -> str:
        found, whole = self.window.gradient, self.whole.gradient
        gaps = {name: float((found.get(name, 0) - each).double().norm()) for name, each in whole.items()}
        return (
            f"With {self.end} examples as {self.at} + {self.end - self.at}, the gradient differs by "
            f"{percent(self.error)}, most in {max(gaps, key=gaps.__getitem__)}, and the loss is "
            f"{self.window.loss:.5g} instead of {self.whole.loss:.5g}."
        )


def _explain(split: _Split) -> Finding:
    share = split.at / split.end
    if split.is_made_with(1, 1):
        return Finding(Verdict.FAULT, str(split), "Likely cause: the loss is a sum with no count.", _USE_MEAN)
    if split.is_made_with(share / 2, (1 - share) / 2):
        cause = "Likely cause: the total of the Mean is already a mean."
        return Finding(Verdict.FAULT, str(split), cause, _USE_MEAN)
    if split.is_made_with(*split.best_factors()):
        return Finding(
            Verdict.FAULT,
            str(split),
            "Likely cause: a mean that should be a Mean, or a Mean with the wrong total or count. "
            "Accumulation, ranks and epoch means then weigh batches wrongly.",
            _USE_MEAN,
        )
    return _explain_mixing(split)


def _explain_mixing(split: _Split) -> Finding:
    """The finding for a split in which no weighing of the parts' gradients gives the whole one."""
    if split.whole.random:
        cause = "The step draws random numbers even in eval mode, and they would hide a fault."
        return Finding(Verdict.UNCHECKED, str(split), cause, "Switch them off when model.training is false.")
    if any(each.running_mean is None for each in _batch_norms(split.bench).values()):
        cause = "BatchNorm without running statistics takes them from each part."
        return Finding(Verdict.EXPECTED, str(split), cause)
    if split.trim:
        return Finding(Verdict.EXPECTED, str(split), "The parts have less padding, and the model sees it.")
    if not is_batch_first(split.batch):
        return Finding(Verdict.UNCHECKED, "The batch's tensors share no first dimension to cut along.")
    if split.off_by(split.measure((0, split.end)).gradient) > split.tolerance:
        return Finding(Verdict.UNCHECKED, "Even the whole batch gives another gradient each time.")
    modules = split.bench.recipe.model.named_modules()
    if time_first := [name for name, each in modules if getattr(each, "batch_first", None) is False]:
        return Finding(
            Verdict.FAULT,
            str(split),
            f"Likely cause: batch_first is False in {listing(time_first, 3)}, so the batch's first dimension "
            "is taken for time.",
            "If your batches do have time first, this is no fault: the split went along the wrong dimension.",
        )
    return Finding(
        Verdict.FAULT,
        str(split),
        "Likely cause: examples affect each other (a statistic, a softmax or attention over the first "
        "dimension, or a batch that is not batch-first), or the loss adds terms that have different counts.",
        "If that is meant, as in a contrastive loss, accumulation and ranks do not equal a larger batch.",
    )
