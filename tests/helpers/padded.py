"""A causal model on padded text, with room for only so many frames."""

import math

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from hookloop import Engine, Mean, Recipe
from hookloop.data import Batches
from kit import Events

LENGTHS = [300, 9, 12, 30, 7, 280, 11, 25, 8, 140, 10, 31]
ITEMS = [{"text": np.random.default_rng(n).integers(1, 20, n), "seq_tag": str(n)} for n in LENGTHS]


def batch_of(items):
    """The same on every rank."""
    return {
        "text": nn.utils.rnn.pad_sequence(
            [torch.from_numpy(item["text"]) for item in items], batch_first=True
        ),
        "text_len": torch.tensor([len(item["text"]) for item in items]),
    }


class Language(nn.Module):
    """Memory runs out in the forward pass, or in backward between its two layers."""

    def __init__(self, room=math.inf, fails_in="forward", dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.dropout, self.head = nn.Embedding(20, 8), nn.Dropout(dropout), nn.Linear(8, 20)
        self.register_buffer("tokens", torch.zeros((), dtype=torch.int64))
        self.room, self.fails_in, self.shapes = room, fails_in, []

    def forward(self, text):
        hidden = self.dropout(self.embedding(text))
        if self.training:
            self.tokens += (text != 0).sum()
            self.shapes.append(tuple(text.shape))

        def fail(*gradient):
            raise torch.OutOfMemoryError("a made-up lack of memory")

        if text.numel() > self.room and self.fails_in == "forward":
            fail()
        if text.numel() > self.room and hidden.requires_grad:
            hidden.register_hook(fail)
        return self.head(hidden.cumsum(1).tanh())


def predict(model, batch):
    text = batch["text"]
    logits, targets = model(text)[:, :-1].float(), text[:, 1:]
    count = (targets != 0).sum()
    wrong = ((logits.argmax(-1) != targets) & (targets != 0)).sum()
    total = cross_entropy(logits.mT, targets, ignore_index=0, reduction="sum")
    return {"loss": Mean(total, count), "error": Mean(wrong, count)}


def train(model, *plugins, device="cpu", run_dir=None, **fields):
    """Returns the engine, with its `events` and its `history`."""
    defaults = {
        "step": predict,
        "optimizer": lambda model: torch.optim.SGD(model.parameters(), 0.5),
        "train_data": Batches(ITEMS * 3, max_seqs=12),
    }
    events = Events()
    engine = Engine(
        Recipe(model=model, **defaults | fields), plugins=[*plugins, events], device=device, run_dir=run_dir
    )
    engine.events, engine.history = events, engine.train()
    return engine
