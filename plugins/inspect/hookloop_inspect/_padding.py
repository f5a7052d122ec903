"""Whether the same examples give the same gradient with less padding, as a smaller batch would have."""

from contextlib import suppress
from typing import Any

from ._bench import Bench, Measurement, Picker, distance, dot
from ._cutting import cut, less_padded, size_of
from ._finding import Finding, Verdict, percent


def effect(bench: Bench, batches: list[Any], switch_off: Picker) -> Finding | None:
    """The finding on padding. None if the batches have none, or if the step fails without it."""
    with suppress(Exception):
        for batch in batches:
            size = size_of(batch)
            for part in (cut(batch, 0, size // 2), cut(batch, size // 2, size)) if size > 1 else ():
                if (shorter := less_padded(part, batches)) is not None:
                    return _judge(*[bench.measure([each], switch_off=switch_off) for each in (part, shorter)])
    return None


def _judge(padded: Measurement, shorter: Measurement) -> Finding | None:
    norm = distance(padded.gradient, {})
    if not (norm and padded.finite and shorter.finite):
        return None
    error = distance(shorter.gradient, padded.gradient) / norm
    if error <= padded.tolerance:
        return Finding(Verdict.OK)
    if padded.random:  # noise of another shape is other noise
        return None
    found = f"With less padding, the same examples give a gradient that differs by {percent(error)}"
    factor = dot(shorter.gradient, padded.gradient) / norm**2
    scaled = {name: factor * each for name, each in padded.gradient.items()}
    if distance(shorter.gradient, scaled) / norm < min(padded.tolerance, error / 4):
        return Finding(Verdict.FAULT, f"{found}.", "Likely cause: the count includes the padding.")
    return Finding(Verdict.EXPECTED, f"{found}: the model or the loss sees the padding.")
