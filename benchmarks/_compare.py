"""Running contenders on the same work, and making sure that it was the same."""

import dataclasses
import math
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor, nn

from ._contenders import Contender
from ._rounds import alternate, duration, ratio, show
from ._work import Stopwatch, Work, now

# Of the distance that training moves the weights. Fused and unfused AdamW round differently.
TOLERANCE = 0.002
NOISE_TOLERANCE = 0.02


class Different(Exception):
    """A contender did not compute what the baseline did, so their times cannot be compared."""


@dataclasses.dataclass
class Result:
    seconds: float
    per_step: float | None
    moved: Tensor
    """What training added to the weights."""
    metrics: Mapping[str, float]


def measure(contender: Contender, work: Work) -> Result:
    torch.manual_seed(0)
    start = now(work.device)
    recipe = work.recipe()
    before = _weights(recipe.model)
    metrics = contender(work, recipe)
    seconds = now(work.device) - start
    per_step = recipe.train_data.per_step if isinstance(recipe.train_data, Stopwatch) else None
    return Result(seconds, per_step, _weights(recipe.model) - before, metrics)


def _weights(model: nn.Module) -> Tensor:
    return torch.cat([parameter.detach().cpu().flatten() for parameter in model.parameters()])


def compare(title: str, work: Work, contenders: Mapping[str, Contender], rounds: int) -> None:
    """Print each contender's time against that of the first."""
    # This first pass also pays for imports and caches.
    silent = {name: measure(each, dataclasses.replace(work, noise=0.0)) for name, each in contenders.items()}
    baseline = next(iter(contenders))
    verdicts = {name: _same(name, result, silent[baseline]) for name, result in silent.items()}
    results = alternate({name: partial(measure, each, work) for name, each in contenders.items()}, rounds)
    if work.noise:
        _same_noise({name: float((results[name][0].moved - silent[name].moved).norm()) for name in results})

    whole = {name: [result.seconds for result in each] for name, each in results.items()}
    steps = {name: [result.per_step or result.seconds for result in each] for name, each in results.items()}
    stepped = silent[baseline].per_step is not None
    rows = [
        [
            name,
            duration(steps[name]),
            ratio(steps[name], steps[baseline]) if name != baseline else "1",
            *([duration(whole[name])] if stepped else []),
            verdicts[name] if name != baseline else "",
        ]
        for name in contenders
    ]
    times = ["per step", "ratio (range)", "whole run"] if stepped else ["whole run", "ratio (range)"]
    show(
        f"{title}; {rounds} rounds", ["", *times, "weights without noise" if work.noise else "weights"], rows
    )


def _same(name: str, found: Result, expected: Result) -> str:
    distance = float((found.moved - expected.moved).norm() / expected.moved.norm())
    if not distance <= TOLERANCE:
        raise Different(f"{name} ends with other weights: they are off by {distance:.2g} of what they moved")
    for key, value in expected.metrics.items():
        if not math.isclose(found.metrics.get(key, math.nan), value, rel_tol=TOLERANCE):
            raise Different(f"{name} reports {key} as {found.metrics.get(key)}, not {value}")
    return f"within {distance:.0e}" if distance else "bit for bit"


def _same_noise(effects: Mapping[str, float]) -> None:
    """Each draws noise of its own, so the weights differ, but the noise moves them equally far."""
    expected = next(iter(effects.values()))
    for name, effect in effects.items():
        if not math.isclose(effect, expected, rel_tol=NOISE_TOLERANCE):
            raise Different(
                f"{name} adds other noise: it moves the weights by {effect:.3g}, not {expected:.3g}"
            )
