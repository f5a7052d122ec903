"""Batches of many different lengths under amp, with and without cuDNN's attention.

Torch prefers that backend on an H100, and it is reported to build a kernel for each new shape. So each side
goes through the same shapes twice. The first epoch pays for any kernels, and the second does not.
"""

import math
import random
import sys
from typing import Any

import torch
from torch import Tensor, nn

from hookloop import Engine, Recipe
from hookloop_amp import Amp

from .._rounds import duration, ratio, show
from .._work import wall_time

SIDES = {"without cuDNN's attention": False, "as torch chooses": True}


def step(model: Any, batch: dict[str, Tensor]) -> Any:
    hidden = batch["frames"]
    for layer in model:
        hidden = layer(hidden, src_key_padding_mask=batch["padding"])
    return (hidden.float() - batch["frames"].roll(1, 1)).square().mean()


def batches(lengths: list[int], frames: int, width: int) -> list[dict[str, Tensor]]:
    """One batch of about `frames` frames for each length, with a tenth of padding in all rows but one."""
    generator, made = torch.Generator().manual_seed(0), []
    for length in lengths:
        padding = torch.zeros(rows := max(2, frames // length), length, dtype=torch.bool)
        padding[1:, length - length // 10 :] = True
        made.append({"frames": torch.randn(rows, length, width, generator=generator), "padding": padding})
    return made


def train(device: torch.device, width: int, data: list[Any], epochs: int) -> tuple[list[float], float]:
    """The seconds for a batch in each epoch, and the last epoch's loss."""
    torch.manual_seed(0)
    model = nn.ModuleList(
        nn.TransformerEncoderLayer(width, width // 64, 4 * width, 0.0, batch_first=True) for _ in range(4)
    )
    recipe = Recipe(model=model, step=step, train_data=data, epochs=epochs)
    engine = Engine(recipe, plugins=[Amp(dtype="bfloat16")], device=device)
    times, losses = [wall_time(device)], []
    for event in engine.steps():
        losses.append(event.metrics["loss"])
        if len(losses) % len(data) == 0:
            times.append(wall_time(device))
    seconds = [(times[n + 1] - times[n]) / len(data) for n in range(epochs)]
    return seconds, sum(losses[-len(data) :]) / len(data)


def backend(device: torch.device, width: int, data: list[Any]) -> str:
    """Which attention operator runs. This also loads the kernels that do not depend on a shape."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        train(device, width, data, 1)
    names = {event.name.removeprefix("aten::_") for event in profile.events() or ()}
    return ", ".join(sorted(n for n in names if n.startswith("scaled_dot") and not n.endswith("backward")))


def main(device: torch.device) -> None:
    shapes, longest, frames, width = (4, 40, 80, 64) if device.type == "cpu" else (40, 1500, 8000, 512)
    lengths = random.Random(0).sample(range(longest // 8, longest), shapes + 1)
    first, *data = batches(lengths, frames, width)
    results = {}
    for name, enabled in SIDES.items():
        torch.backends.cuda.enable_cudnn_sdp(enabled)
        results[name] = backend(device, width, [first]), *train(device, width, data, 2)
        print(f"{name}: done", flush=True)
    _, base, expected = next(iter(results.values()))
    rows = [
        [name, operator, *(f"{duration([t])}, {ratio([t], [b])}" for t, b in zip(times, base, strict=True))]
        for name, (operator, times, _) in results.items()
    ]
    show(f"A batch, of {shapes} with different lengths", ["", "operator", "new shapes", "known shapes"], rows)
    for name, (*_, loss) in results.items():
        if not math.isclose(loss, expected, rel_tol=0.03):
            sys.exit(f"{name}, the loss is {loss:.4g} and not {expected:.4g}")


if __name__ == "__main__":
    main(torch.empty(1, device=sys.argv[1]).device)
