"""A seeded mix of features, and the recipe and the plugins that have them."""

import math
import random
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR, ReduceLROnPlateau
from torch.utils.data import DataLoader

from hookloop import Checkpoints, Engine, Mean, PiecewiseLinear, Recipe
from hookloop.data import Batches, Mix
from hookloop_amp import Amp
from hookloop_earlystop import EarlyStop
from hookloop_ema import Ema
from hookloop_gradclip import GradClip
from hookloop_microbatch import Microbatch

VOCABULARY = 7
CHOICES = {
    "turns": [False, False, True],
    "dropout": [0.0, 0.2],
    "buffer": [False, False, True],
    "frozen": [False, True],
    "tied": [False, False, True],
    "optimizer": ["sgd", "adamw", "two"],
    "schedule": [None, "function", "piecewise", "cosine", "plateau"],
    "accumulate": [1, 2, 3, "by epoch"],
    "eval_every": [None, 2, 3],
    "epochs": [2, 3],
    "max_updates": [None, None, 5, 9],
    "data": ["indexed", "augmented", "mix", "stream", "loader"],
    "order": ["default", "random", "sorted", "laplace"],
    "partition": [1, 1, 2],
    "score_every": [None, 1, 2],
    "bad_batch": [None, None, "nan", "none"],
    "ema": [False, True],
    "patience": [None, None, 2],
    "clip": [None, "norm", "noise"],
    "precision": [None, None, "float16", "bfloat16", "bf16"],
    "pieces": [None, None, "planned", "out of memory"],
    "save_every": [None, 3],
    "save_frozen": [False, True],
    "background": [False, True],
}
# What the hand-written loop does not have.
PLAIN = {"dropout": 0.0, "buffer": False, "precision": None, "patience": None, "max_updates": None}


def draw(seed, *, plain=False):
    chooser = random.Random(seed)
    chosen = {name: chooser.choice(values) for name, values in CHOICES.items()}
    if plain:
        chosen |= PLAIN | {
            "optimizer": chooser.choice(["sgd", "two"]),
            "clip": chooser.choice([None, "norm"]),
        }
        chosen |= {"schedule": chooser.choice([None, "cosine"]), "data": chooser.choice(["indexed", "mix"])}
    if chosen["schedule"] == "piecewise" and chosen["data"] == "stream":  # it needs to know the length
        chosen["data"] = "indexed"
    return SimpleNamespace(**chosen, seed=seed, items=chooser.randint(8, 16), plain=plain)


class Items:
    def __init__(self, count, seed, augmented=False):
        generator = np.random.default_rng(seed)
        self.texts = [generator.integers(1, VOCABULARY, generator.integers(2, 12)) for _ in range(count)]
        self.seed, self.augmented = seed, augmented

    def __len__(self):
        return len(self.texts)

    def __getitem__(self, index):
        text = self.texts[index]
        if self.augmented:
            text = np.concatenate([text, np.random.randint(1, VOCABULARY, random.randint(0, 3))])
        return {"x": text, "labels": (text * 3 + self.seed) % VOCABULARY, "seq_tag": f"{self.seed}-{index}"}


class Stream:
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return (self.items[index] for index in range(len(self.items)))


def collate(items):
    (batch,) = Batches(items, max_seqs=len(items))
    return {key: value for key, value in batch.items() if key not in ("seq_idx", "num_seqs")}


def train_data(mix):
    items = Items(mix.items, 1, augmented=mix.data in ("augmented", "loader"))
    if mix.data == "loader":
        return DataLoader(items, 3, shuffle=True, collate_fn=collate)
    if mix.data == "stream":
        return Batches(Stream(items), max_frames=30)
    if mix.data == "mix":
        items = Mix({"a": items, "b": Items(5, 2)}, {"a": 0.6, "b": 1.5})
    return Batches(items, max_frames=30, order=mix.order, partition=mix.partition, seed=3)


class Tagger(nn.Module):
    def __init__(self, mix):
        super().__init__()
        torch.manual_seed(mix.seed)
        self.embedding, self.dropout = nn.Embedding(VOCABULARY, 8), nn.Dropout(mix.dropout)
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))
        self.head, self.critic = nn.Linear(8, VOCABULARY), nn.Linear(VOCABULARY, 1)
        self.register_buffer("running", torch.zeros(()))
        self.mix = mix
        self.layers[0].requires_grad_(not mix.frozen)
        if mix.tied:
            self.head.weight = self.embedding.weight
        self.to(torch.float64 if mix.plain else torch.float32)

    def forward(self, text):
        hidden = self.embedding(text)
        for layer in self.layers:
            hidden = self.dropout(layer(hidden).tanh())
        if self.mix.buffer and self.training:
            self.running.mul_(0.9).add_(hidden.detach().float().mean() * 0.1)
        return self.head(hidden) + self.running.clone() * torch.arange(VOCABULARY)


def tagging(model, batch):
    mix, logits, real = model.mix, model(batch["x"]), batch["labels"] != -100
    total = nn.functional.cross_entropy(logits.double().mT, batch["labels"], reduction="sum")
    if mix.turns:
        total = total - 0.1 * (model.critic(logits.softmax(-1))[..., 0] * real).sum()
    if model.training and "1-3" in batch["seq_tag"]:
        if mix.bad_batch == "none" and not mix.pieces:
            return None
        total = total * math.nan if mix.bad_batch == "nan" else total
    return Mean(total, real.sum())


def criticism(model, batch):
    verdicts, real = model.critic(model(batch["x"]).softmax(-1).detach())[..., 0], batch["labels"] != -100
    return Mean(((verdicts - 1).square() * real).sum(), real.sum())


def step_function(mix):
    def need_memory(model, batch):
        if (
            mix.pieces == "out of memory"
            and model.training
            and len(batch["x"]) > 1
            and batch["x"].numel() > 18
        ):
            raise torch.OutOfMemoryError("out of memory")

    def plain(model, batch):
        need_memory(model, batch)
        return tagging(model, batch)

    def turns(model, batch):
        need_memory(model, batch)
        yield "d", criticism(model, batch)
        yield "g", tagging(model, batch)

    return turns if mix.turns else plain


def optimizers(model):
    def one(parameters):
        if model.mix.optimizer == "adamw":
            return torch.optim.AdamW(parameters, 0.02)
        return torch.optim.SGD(parameters, 0.1, 0.9)

    rest = [each for name, each in model.named_parameters() if not name.startswith("critic")]
    if model.mix.turns:
        return {"d": one(list(model.critic.parameters())), "g": one(rest)}
    return [one(rest[:2]), one(rest[2:])] if model.mix.optimizer == "two" else [one(rest)]


def window_size(mix, epoch):
    return 1 + epoch % 2 if mix.accumulate == "by epoch" else mix.accumulate


def monitor(mix):
    return "dev/wrong" if mix.score_every else "dev/g/loss" if mix.turns else "dev/loss"


def recipe(mix):
    random.seed(1)
    np.random.seed(1)
    fields = {
        None: {},
        "function": {
            "schedule": lambda learning_rate, updates, epoch: learning_rate / (0.1 * updates + epoch)
        },
        "piecewise": {"schedule": PiecewiseLinear({0: 0.2, 1: 1, 4: 0.1})},
        "cosine": {"lr_scheduler": lambda optimizer: CosineAnnealingLR(optimizer, 30)},
        "plateau": {"lr_scheduler": lambda optimizer: ReduceLROnPlateau(optimizer, factor=0.5, patience=0)},
    }[mix.schedule]
    if mix.score_every:
        fields["forward"] = lambda model, batch: (model(batch["x"]).argmax(-1) != batch["labels"]).sum(1)
        fields["score"] = lambda rows: {"wrong": sum(row["output"] for row in rows)}
    return Recipe(
        model=Tagger(mix),
        step=step_function(mix),
        optimizer=optimizers,
        train_data=train_data(mix),
        eval_data=Batches(Items(4, 1), max_frames=30),
        accumulate=lambda epoch: window_size(mix, epoch),
        monitor=monitor(mix),
        score_every=mix.score_every or 1,
        **{name: getattr(mix, name) for name in ("eval_every", "epochs", "max_updates")},
        **fields,
    )


def engine(mix, run_dir, *added):
    plugins = [*added, "progress", *[Ema(decay=0.7)] * mix.ema]
    if mix.patience:
        plugins.append(EarlyStop(mix.patience))
    if mix.clip:
        plugins.append(GradClip(norm=0.3) if mix.clip == "norm" else GradClip(noise=0.01, value=0.2, norm=1))
    if mix.precision:
        plugins.append("bf16" if mix.precision == "bf16" else Amp(dtype=mix.precision, growth_interval=3))
    if mix.pieces:
        plugins.append(Microbatch(overhead=1 if mix.pieces == "planned" else 50))
    policy = Checkpoints(every=mix.save_every, frozen=mix.save_frozen, background=mix.background)
    return Engine(recipe(mix), plugins=plugins, device="cpu", run_dir=run_dir, checkpoints=policy)
