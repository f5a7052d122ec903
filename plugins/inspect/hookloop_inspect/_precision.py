"""How far the loss and the gradients under amp or bf16 are from float32, and in which modules."""

import math
from collections import defaultdict
from typing import Any

from torch import Tensor, nn

from ._bench import BATCH_NORM, Bench, Measurement, distance
from ._finding import Finding, Verdict, listing, percent

# bfloat16 keeps 8 bits, so each operation is off by up to 0.4%. These are far beyond what that adds up to.
_MOST_IN_LOSS, _MOST_IN_GRADIENT, _MOST_IN_OUTPUT = 0.05, 0.3, 0.1
_NEGLIGIBLE = 1e-4  # of the whole gradient: that of a bias before a normalisation is nothing but rounding


def check(bench: Bench, batches: list[Any]) -> Finding:
    if not bench.precision:
        return Finding(Verdict.OK, "Neither amp nor bf16 is on.")
    for batch in batches:
        exact = bench.measure([batch], switch_off=_is_random)
        if exact.finite and (norm := distance(exact.gradient, {})):
            break
    else:
        return Finding(
            Verdict.UNCHECKED, "In float32, the first batches give no gradient that is finite and not zero."
        )
    low = bench.measure([batch], switch_off=_is_random, low=True)
    under = f"Under {' and '.join(bench.precision)}"
    if not low.finite:
        what = "gradient" if math.isfinite(low.loss) else "loss"
        return Finding(
            Verdict.FAULT, f"{under} the {what} is not finite.", _first_astray(low, exact), _advice(bench)
        )

    in_loss = abs(low.loss - exact.loss) / max(abs(exact.loss), 0.1)
    in_gradient = distance(low.gradient, exact.gradient) / norm
    ours, theirs = _by_module(low.gradient), _by_module(exact.gradient)
    sizes = {name: size for name in theirs if (size := distance(theirs[name], {})) > _NEGLIGIBLE * norm}
    errors = {name: distance(ours[name], theirs[name]) / size for name, size in sizes.items()}
    furthest = sorted(errors, key=errors.__getitem__, reverse=True)[:3]
    lines = [
        f"{under} the loss is {low.loss:.5g} against {exact.loss:.5g}, "
        f"and the gradient differs by {percent(in_gradient)}.",
        f"Furthest: {', '.join(f'{name} ({percent(errors[name])})' for name in furthest)}.",
    ]
    if vanished := [name for name in sizes if not distance(ours[name], {})]:
        lines.append(f"The gradient has become zero in {listing(vanished)}.")
    elif in_loss <= _MOST_IN_LOSS and in_gradient <= _MOST_IN_GRADIENT:
        return Finding(Verdict.EXPECTED, *lines, "That is the rounding of low precision.")
    elif exact.random:
        return Finding(
            Verdict.EXPECTED, *lines, "The step draws random numbers, which differ between dtypes."
        )
    return Finding(Verdict.FAULT, *lines, _first_astray(low, exact), _advice(bench))


def _is_random(module: nn.Module) -> bool:
    """Dropout's masks depend on the dtype, and any module may apply it. BatchNorm stays as in training."""
    return not isinstance(module, BATCH_NORM)


def _by_module(gradient: dict[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in gradient.items():
        modules[name.rpartition(".")[0] or name][name] = tensor
    return modules


def _first_astray(low: Measurement, exact: Measurement) -> str:
    for name, found in low.outputs.items():
        if (wanted := exact.outputs.get(name)) is None or wanted.shape != found.shape:
            continue
        found, wanted = found[wanted.isfinite()], wanted[wanted.isfinite()]  # masks hold infinities
        if not found.isfinite().all():
            return f"First difference: the output of {name} is not finite."
        if (size := float(wanted.norm())) and (
            error := float((found - wanted).norm()) / size
        ) > _MOST_IN_OUTPUT:
            return f"First difference: the output of {name} is off by {percent(error)}."
    return "The modules' outputs are close, so it arises in the loss or in backward."


def _advice(bench: Bench) -> str:
    remedy = "Compute that part in float32, with autocast switched off; float16 also needs the scaler."
    if "bf16" in bench.precision:
        remedy = "Keep that module or its input in float32, with bf16.keep_modules or bf16.keep_inputs."
    return f"Likely cause: values beyond the dtype's range, or a small difference of large ones. {remedy}"
