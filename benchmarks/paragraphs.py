"""DistilGPT2 on shuffled paragraphs of Python's documentation, whose batches are mostly padding."""

import copy
import logging
import random
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn

from hookloop import Engine, Mean, Recipe

from ._compare import Different
from ._rounds import alternate, duration, ratio, show
from ._work import now

Batch = dict[str, Tensor]
Train = Callable[[Any, list[Batch], torch.device], None]

BATCH, LONGEST = 16, 256
# Of the distance that training moves the weights. AdamW blows rounding up where a gradient is nearly 0.
TOLERANCE = 0.02


def adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), 1e-4, fused=True)


def hand_written(model: Any, batches: list[Batch], device: torch.device) -> None:
    optimizer = adamw(model.to(device))
    for batch in batches:
        optimizer.zero_grad()
        model(**{key: tensor.to(device) for key, tensor in batch.items()}).loss.backward()
        optimizer.step()


def step(model: Any, batch: Batch) -> Mean:
    count = (batch["labels"][:, 1:] != -100).sum()
    return Mean(model(**batch).loss * count, count)


def ours(model: Any, batches: list[Batch], device: torch.device, plugins: tuple[str, ...] = ()) -> None:
    recipe = Recipe(model=model, step=step, optimizer=adamw, train_data=batches)
    Engine(recipe, plugins=["progress", *plugins], device=device).train()


def trainer(model: Any, batches: list[Batch], device: torch.device) -> None:
    from transformers import PrinterCallback, Trainer, TrainingArguments

    class InOrder(Trainer):
        def get_train_dataloader(self) -> Any:
            return torch.utils.data.DataLoader(batches, batch_size=None)  # type: ignore[arg-type]

    with tempfile.TemporaryDirectory() as folder:
        quiet: Any = {"save_strategy": "no", "logging_strategy": "no", "report_to": [], "disable_tqdm": True}
        options = TrainingArguments(
            folder,
            num_train_epochs=1,
            max_grad_norm=0,
            lr_scheduler_type="constant",
            use_cpu=device.type == "cpu",
            **quiet,
        )
        peer = InOrder(model.to(device), options, train_dataset=batches, optimizers=(adamw(model), None))
        peer.remove_callback(PrinterCallback)
        # Or it would count each row's first label too, which is never predicted.
        peer.model_accepts_loss_kwargs = False
        peer.train()


def lightning(model: Any, batches: list[Batch], device: torch.device) -> None:
    from lightning import pytorch as pl

    class Module(pl.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def configure_optimizers(self) -> Any:
            return adamw(model)

        def training_step(self, batch: Batch) -> Any:
            return model(**batch).loss

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # its advice on workers and loggers
        peer = pl.Trainer(accelerator=device.type, devices=1, max_epochs=1, barebones=True)
        peer.fit(Module(), torch.utils.data.DataLoader(batches, batch_size=None))  # type: ignore[arg-type]


def pad(rows: list[list[int]]) -> Batch:
    labels = nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], True, -100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": (labels != -100).long(), "labels": labels}


def load(offline: bool, device: torch.device) -> tuple[Any, list[list[int]]]:
    """Offline, a model of the same shape with random weights, and four bytes to a token."""
    import transformers

    texts = sorted({" ".join(part.split()) for text in topics.values() for part in text.split("\n\n")})
    no_dropout: Any = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "use_cache": False}
    if offline:
        size: Any = {"n_embd": 24, "vocab_size": 256} if device.type == "cpu" else {}
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6, **size, **no_dropout))
        rows = [list(text.encode()[::4]) for text in texts]
    else:
        model = transformers.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2", **no_dropout)
        rows = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")(texts)["input_ids"]
    return model.train(), [row[:LONGEST] for row in rows if len(row) > 1]


def measure(train: Train, start: Any, batches: list[Batch], device: torch.device) -> tuple[float, Tensor]:
    """The seconds, and what training has added to a sample of the weights."""
    model, began = copy.deepcopy(start), now(device)
    train(model, batches, device)
    seconds = now(device) - began
    pairs = zip(model.parameters(), start.parameters(), strict=True)
    return seconds, torch.cat([(new.detach().cpu() - old.detach()).flatten()[::7] for new, old in pairs])


def compare(
    title: str, start: Any, sides: dict[str, tuple[Train, list[Batch]]], device: torch.device, rounds: int
) -> None:
    for train, batches in sides.values():  # imports and caches
        measure(train, start, [{key: each[:2, :8] for key, each in batches[0].items()}], device)
    results = alternate({n: partial(measure, t, start, b, device) for n, (t, b) in sides.items()}, rounds)
    baseline, rows = next(iter(sides)), []
    times = {name: [seconds for seconds, _ in each] for name, each in results.items()}
    for name, (_, batches) in sides.items():
        masks = [batch["attention_mask"] for batch in batches]
        padding = 1 - sum(int(mask.sum()) for mask in masks) / sum(mask.numel() for mask in masks)
        expected, verdict = results[baseline][0][1], "other batches"
        if batches is sides[baseline][1]:
            off = float((results[name][0][1] - expected).norm() / expected.norm())
            if not off <= TOLERANCE:
                raise Different(
                    f"{name} ends with other weights: they are off by {off:.2g} of what they moved"
                )
            verdict = f"within {off:.0e}" if off else "bit for bit"
        rows.append(
            [name, f"{padding:.0%}", duration(times[name]), ratio(times[name], times[baseline]), verdict]
        )
    show(f"{title}; {rounds} rounds", ["", "padding", "whole run", "ratio (range)", "weights"], rows)


def main(device: torch.device, rounds: int = 3, steps: int | None = None, offline: bool = False) -> None:
    steps = steps or (4 if device.type == "cpu" else 100)
    model, corpus = load(offline, device)
    rows = random.Random(0).sample(corpus, steps * BATCH)
    shuffled, ordered = (
        [pad(each[first : first + BATCH]) for first in range(0, len(each), BATCH)]
        for each in (rows, sorted(rows, key=len))
    )
    cutting = partial(ours, plugins=("microbatch",))
    sides: dict[str, tuple[Train, list[Batch]]] = {
        "hand-written": (hand_written, shuffled),
        "hookloop with microbatch": (cutting, shuffled),
        "hand-written, sorted by length": (hand_written, ordered),
    }
    if not offline:
        sides |= {"Transformers' Trainer": (trainer, shuffled), "Lightning": (lightning, shuffled)}
    compare(f"{steps} shuffled batches of {BATCH} paragraphs", model, sides, device, rounds)
    whole = sorted(corpus, key=len)
    firsts = random.Random(0).sample(range(0, len(whole) - BATCH, BATCH), steps)
    ordered = [pad(whole[first : first + BATCH]) for first in firsts]
    sides = {"hookloop": (ours, ordered), "hookloop with microbatch": (cutting, ordered)}
    compare(f"{steps} batches of all paragraphs ordered by length", model, sides, device, rounds)


if __name__ == "__main__":  # for `make check-gpu`, which downloads nothing
    import importlib.util
    import sys

    if not importlib.util.find_spec("transformers"):
        print("transformers is not installed")
        sys.exit(77)
    main(torch.device(sys.argv[1]), rounds=2, steps=4 if sys.argv[1] == "cpu" else 30, offline=True)
