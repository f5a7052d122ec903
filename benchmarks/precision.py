"""Each precision beside a hand-written loop with the same settings, on a model that fills a GPU."""

import math
import statistics
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hookloop import Engine, Recipe
from hookloop_amp import Amp
from hookloop_bf16 import Bf16
from hookloop_gradclip import GradClip

from ._compare import Different
from ._rounds import alternate, duration, ratio, show
from ._work import Stopwatch

SYMBOLS, SCALE = 256, 1024.0
TOLERANCE = 0.03


@dataclass(frozen=True)
class Precision:
    autocast: torch.dtype | None = None
    weights: torch.dtype = torch.float32
    compensated: bool = False
    """The hand-written loop has nothing like it, so this one ends with another loss."""

    def plugins(self) -> list[Any]:
        if self.autocast:
            return [Amp(dtype=self.autocast, init_scale=SCALE)]
        if self.weights is torch.float32:
            return []
        return [Bf16(update="compensated" if self.compensated else "nearest")]


PRECISIONS = {
    "float32": Precision(),
    "amp, bfloat16": Precision(autocast=torch.bfloat16),
    "amp, float16": Precision(autocast=torch.float16),
    "bf16, nearest": Precision(weights=torch.bfloat16),
    "bf16, compensated": Precision(weights=torch.bfloat16, compensated=True),
}


@dataclass(frozen=True)
class Size:
    width: int
    layers: int
    sequences: int
    length: int
    steps: int = 5


@dataclass
class Result:
    seconds: float
    loss: float
    peak: int


def size_for(device: torch.device) -> Size:
    properties = getattr(torch.get_device_module(device), "get_device_properties", None)
    if properties is None:
        return Size(width=64, layers=2, sequences=2, length=32)
    gigabytes = properties(device).total_memory // 10**9
    return Size(width=1024, layers=12, sequences=max(1, min(16, gigabytes // 2)), length=512)


def step(model: nn.Module, text: Tensor) -> Tensor:
    """Copying the input is learnt within a few steps, so the loss tells whether the updates were right."""
    return nn.functional.cross_entropy(model(text).flatten(0, 1).float(), text.flatten())


def build(size: Size, device: torch.device) -> tuple[nn.Module, Stopwatch]:
    torch.manual_seed(0)
    batches = list(torch.randint(SYMBOLS, (4, size.sequences, size.length)))
    width, heads = size.width, max(1, size.width // 64)
    with device:
        layers = [
            nn.TransformerEncoderLayer(width, heads, 4 * width, 0.0, batch_first=True, norm_first=True)
            for _ in range(size.layers)
        ]
        ends = nn.Embedding(SYMBOLS, width), nn.LayerNorm(width), nn.Linear(width, SYMBOLS)
    return nn.Sequential(ends[0], *layers, *ends[1:]), Stopwatch(batches, size.steps, device)


def adamw(model: nn.Module) -> torch.optim.AdamW:
    width = next(model.parameters()).shape[1]
    return torch.optim.AdamW(model.parameters(), 0.1 / width, fused=True)


def hand_written(precision: Precision, model: nn.Module, data: Stopwatch, device: torch.device) -> float:
    optimizer = adamw(model.to(precision.weights))
    scaler = torch.amp.GradScaler(device.type, SCALE, enabled=precision.autocast is torch.float16)
    losses = []
    for text in data:
        optimizer.zero_grad()
        with torch.autocast(device.type, precision.autocast, enabled=precision.autocast is not None):
            loss = step(model, text.to(device, non_blocking=True))
        torch.autograd.backward(scaler.scale(loss))
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.detach())
    return float(torch.stack(losses).mean())


def ours(precision: Precision, model: nn.Module, data: Stopwatch, device: torch.device) -> float:
    recipe = Recipe(model=model, step=step, optimizer=adamw, train_data=data)
    plugins = [*precision.plugins(), GradClip(norm=1.0), "progress"]
    return float(Engine(recipe, plugins=plugins, device=device).train()[-1]["train/loss"])


def measure(train: Any, precision: Precision, size: Size, device: torch.device) -> Result:
    backend = torch.get_device_module(device)
    if counts := hasattr(backend, "max_memory_allocated"):
        backend.reset_peak_memory_stats(device)
    model, data = build(size, device)
    loss = train(precision, model, data, device)
    return Result(data.per_step, loss, backend.max_memory_allocated(device) if counts else 0)


def main(device: torch.device, rounds: int = 3, size: Size | None = None) -> None:
    size = size or size_for(device)
    rows, failures = [], []
    for name, precision in PRECISIONS.items():
        sides = {
            train.__name__: partial(measure, train, precision, size, device) for train in (hand_written, ours)
        }
        try:
            plain, found = alternate(sides, rounds).values()
        except Exception as error:  # a card may lack one precision, and the others still count
            failures.append(f"{name}: {type(error).__name__}: {error}")
            continue
        times = [[result.seconds for result in side] for side in (plain, found)]
        losses = [statistics.median(result.loss for result in side) for side in (plain, found)]
        peaks = f"{plain[-1].peak / 1e9:.2f}, {found[-1].peak / 1e9:.2f} GB" if found[-1].peak else ""
        rows.append(
            [name, *map(duration, times), ratio(*times[::-1]), "{:.3f}, {:.3f}".format(*losses), peaks]
        )
        if not (precision.compensated or math.isclose(*losses, rel_tol=TOLERANCE)):
            failures.append(f"{name}: hookloop's mean loss is {losses[1]:.4f}, not {losses[0]:.4f}")
    tokens = size.sequences * size.length
    show(
        f"A transformer, {size.layers} layers of width {size.width}, {tokens} tokens a step; {rounds} rounds",
        ["", "hand-written", "hookloop", "ratio (range)", "mean losses", "peak memory"],
        rows,
    )
    if failures:
        raise Different("; ".join(failures))
