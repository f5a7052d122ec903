"""What the loop's one read from the device costs, on a model that keeps it busy and on one that does not.

The check for non-finite values needs that read. `on_nonfinite="ignore"` goes without both, and the host can
then queue the next update while the device is still at work.
"""

import math
import sys
from functools import partial

import torch
from torch import nn

from hookloop import Engine, Recipe
from hookloop_gradclip import GradClip

from .. import precision
from .._rounds import alternate, duration, ratio, show
from .._work import Stopwatch

AMP, ROUNDS = precision.PRECISIONS["amp, bfloat16"], 3


def ours(reads: bool, _: object, model: nn.Module, data: Stopwatch, device: torch.device) -> float:
    recipe = Recipe(model=model, step=precision.step, optimizer=precision.adamw, train_data=data)
    if not reads:
        recipe.on_nonfinite = "ignore"
    engine = Engine(recipe, plugins=[*AMP.plugins(), GradClip(norm=1.0)], device=device)
    return float(engine.train()[-1]["train/loss"])


LOOPS = {
    "hand-written": precision.hand_written,
    "with the read": partial(ours, True),
    "without it": partial(ours, False),
}


def main(device: torch.device) -> None:
    steps = 2 if device.type == "cpu" else 100
    small = precision.Size(width=64, layers=1, sequences=2, length=16, steps=steps)
    rows = []
    for size in small, precision.size_for(device):
        sides = {name: partial(precision.measure, loop, AMP, size, device) for name, loop in LOOPS.items()}
        results = alternate(sides, ROUNDS)
        base, *times = ([result.seconds for result in each] for each in results.values())
        rows.append(
            [f"{size.layers} of width {size.width}", duration(base), *(ratio(t, base) for t in times)]
        )
        losses = {name: each[0].loss for name, each in results.items()}
        if not math.isclose(min(losses.values()), max(losses.values()), rel_tol=precision.TOLERANCE):
            sys.exit(f"the losses differ: {losses}")
    show(f"An update of a transformer under amp; {ROUNDS} rounds", ["layers", *LOOPS], rows)


if __name__ == "__main__":
    main(torch.empty(1, device=sys.argv[1]).device)
