"""Fine-tuning a pretrained language model, with an ordinary DataLoader whose padding is cut away.

    pip install transformers
    apt-get install asterisk-core-sounds-en
    engine run examples/finetune.py [--set path=FILE] [--set pretrained=NAME_OR_FOLDER]

The model is Hugging Face's DistilGPT2 (Apache 2.0), downloaded on first use. The data is any text file with
one example on each line; by default the texts of Asterisk's English telephone prompts (CC BY-SA 3.0).
"""

import gzip
import re
import zlib
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from hookloop import Mean, PiecewiseLinear, Recipe
from hookloop_gradclip import GradClip

PATH = "/usr/share/doc/asterisk-core-sounds-en/core-sounds-en.txt.gz"


def load(path: str) -> tuple[list[str], list[str]]:
    """The distinct lines, without a leading `name: `: those to train on, and a tenth held out."""
    raw = Path(path).read_bytes()
    text = (gzip.decompress(raw) if path.endswith(".gz") else raw).decode("utf-8-sig")
    lines = {" ".join(re.sub(r"^[\w/-]+: ", "", line).split()) for line in text.splitlines()} - {""}
    dev = {line for line in lines if zlib.crc32(line.lower().encode()) % 10 == 0}
    return sorted(lines - dev), sorted(dev)


def collate(tokenizer: Any, lines: list[str]) -> Any:
    framed = [f"{tokenizer.eos_token}{line}{tokenizer.eos_token}" for line in lines]
    return tokenizer(framed, padding=True, truncation=True, max_length=48, return_tensors="pt")


def step(model: nn.Module, batch: Any) -> Mean:
    real = batch["attention_mask"][:, 1:].bool()
    logits = model(**batch).logits[:, :-1][real]
    # The model's own loss is a mean over one call, which would make a token of a short piece weigh more.
    # Given the sum and the count, the engine divides once, by the tokens of all a batch's pieces.
    total = nn.functional.cross_entropy(logits.float(), batch["input_ids"][:, 1:][real], reduction="sum")
    return Mean(total, real.sum())


def recipe(
    path: str = PATH, pretrained: str = "distilbert/distilgpt2", epochs: int = 1, lr: float = 1e-4
) -> Recipe:
    train, dev = load(path)
    tokenizer = AutoTokenizer.from_pretrained(pretrained, padding_side="right")
    tokenizer.pad_token = tokenizer.eos_token
    loader: Any = partial(DataLoader, batch_size=16, collate_fn=partial(collate, tokenizer))
    return Recipe(
        model=AutoModelForCausalLM.from_pretrained(pretrained, use_cache=False),
        step=step,
        train_data=loader(train, shuffle=True),
        eval_data=loader(dev),
        epochs=epochs,
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr, weight_decay=0.01, fused=True),
        schedule=PiecewiseLinear({0: 0.1, epochs / 10: 1.0, epochs: 0.01}),
        plugins=["microbatch", "progress", GradClip(norm=1.0)],
    )
