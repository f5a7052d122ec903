"""How far the loss and the gradients under amp or bf16 are from float32, and in which modules."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from ._bench import BATCH_NORM, Bench, Measurement, distance
from ._finding import Finding, Verdict, listing, percent

# bfloat16 keeps 8 bits, so each operation is off by up to 0.4%. These are far beyond what that adds up to.
_MOST_IN_LOSS, _MOST_IN_GRADIENT, _MOST_IN_OUTPUT = 0.05, 0.3, 0.1
_NEGLIGIBLE = 1e-4  # of the whole gradient: that of a bias before a normalisation is nothing but rounding
_MARGIN = 3  # low precision rounds the activations as well as the weights
_CLOSE = "The modules' outputs are close, so it arises in the loss or in backward."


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
    with _rounded(bench.recipe.model):
        control = bench.measure([batch], switch_off=_is_random)
    sensitivity = distance(control.gradient, exact.gradient) / norm
    low = bench.measure([batch], switch_off=_is_random, low=True)
    astray = _first_astray(low, exact, control)
    under = f"Under {' and '.join(bench.precision)}"
    if not low.finite:
        what = "gradient" if math.isfinite(low.loss) else "loss"
        return Finding(Verdict.FAULT, f"{under} the {what} is not finite.", astray or _CLOSE, _advice(bench))

    in_loss = abs(low.loss - exact.loss) / max(abs(exact.loss), 0.1)
    in_gradient = distance(low.gradient, exact.gradient) / norm
    if not in_loss and not in_gradient:
        return Finding(Verdict.OK, f"{under} nothing changes: no operation seems to run in low precision.")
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
    elif in_loss <= _MOST_IN_LOSS and in_gradient <= _MARGIN * sensitivity and not astray:
        cause = (
            f"The model is that sensitive, as deep ReLU networks are at first: in float32 its gradient "
            f"moves by {percent(sensitivity)} when the weights are merely rounded to bfloat16."
        )
        return Finding(Verdict.EXPECTED, *lines, cause)
    elif exact.random:
        cause = "The step draws random numbers even in eval mode, and they may differ between dtypes."
        return Finding(Verdict.UNCHECKED, *lines, astray, cause)
    return Finding(Verdict.FAULT, *lines, astray or _CLOSE, _advice(bench))


@contextmanager
def _rounded(model: nn.Module) -> Iterator[None]:
    weights = {each: each.data for each in model.parameters() if each.is_floating_point()}
    for weight, exact in weights.items():
        weight.data = exact.bfloat16().to(exact.dtype)
    try:
        yield
    finally:
        for weight, exact in weights.items():
            weight.data = exact


def _is_random(module: nn.Module) -> bool:
    """Whether to put a module in eval mode. Any but BatchNorm may apply dropout, which differs by dtype."""
    return not isinstance(module, BATCH_NORM)


def _by_module(gradient: dict[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in gradient.items():
        modules[name.rpartition(".")[0] or name][name] = tensor
    return modules


def _first_astray(low: Measurement, exact: Measurement, control: Measurement) -> str:
    for name in low.outputs:
        error = _output_error(name, low, exact)
        if not math.isfinite(error):
            return f"First difference: the output of {name} is not finite."
        if error > max(_MOST_IN_OUTPUT, _MARGIN * _output_error(name, control, exact)):
            return f"First difference: the output of {name} is off by {percent(error)}."
    return ""


def _output_error(name: str, measured: Measurement, exact: Measurement) -> float:
    found, wanted = measured.outputs.get(name), exact.outputs.get(name)
    if found is None or wanted is None or wanted.shape != found.shape:
        return 0.0
    found, wanted = found[wanted.isfinite()].double(), wanted[wanted.isfinite()].double()  # masks hold -inf
    return float((found - wanted).norm()) / (float(wanted.norm()) or 1.0)


def _advice(bench: Bench) -> str:
    remedy = "Compute that part in float32, with autocast switched off; float16 also needs the scaler."
    if "bf16" in bench.precision:
        remedy = "Keep that module or its input in float32, with bf16.keep_modules or bf16.keep_inputs."
    return f"Likely cause: values beyond the dtype's range, or a small difference of large ones. {remedy}"
