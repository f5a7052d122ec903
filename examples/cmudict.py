"""From spelling to pronunciation, with CTC.

    apt-get install pocketsphinx-en-us
    engine run examples/cmudict.py [--set path=FILE] [--plugin amp | --plugin bf16]

The data is the CMU Pronouncing Dictionary, copyright Carnegie Mellon University, under a BSD-style licence.
Without Debian's package, take cmudict.dict from https://github.com/cmusphinx/cmudict.
"""

import re
import zlib
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

import ctc
from hookloop import Mean, Recipe
from hookloop.data import Batches

PATH = "/usr/share/pocketsphinx/model/en-us/cmudict-en-us.dict"
VOWELS = "AA AE AH AO AW AY EH ER EY IH IY OW OY UH UW"
CONSONANTS = "B CH D DH F G HH JH K L M N NG P R S SH T TH V W Y Z ZH"
PHONES = {phone: label for label, phone in enumerate(f"{VOWELS} {CONSONANTS}".split(), ctc.BLANK + 1)}


def load(path: str = PATH) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """The training words and, by checksum, a twentieth held out."""
    train: list[dict[str, Any]] = []
    dev: list[dict[str, Any]] = []
    text = Path(path).read_text("utf-8-sig")
    for word, spoken in re.findall(r"^([a-z]+) ([A-Z0-2 ]+)", text, re.MULTILINE):
        phones = [PHONES[phone.rstrip("012")] for phone in spoken.split()]
        # CTC needs a frame for each phone and one between repeats; the model gives two for each letter.
        if len(phones) + sum(a == b for a, b in pairwise(phones)) <= 2 * len(word):
            letters = np.array([ord(letter) - ord("a") for letter in word])
            item = {"letters": letters, "phones": np.array(phones), "seq_tag": word}
            (train if zlib.crc32(word.encode()) % 20 else dev).append(item)
    return train, dev


def batches(items: list[dict[str, Any]], order: str = "laplace") -> Batches:
    return Batches(items, max_frames={"letters": 1000}, max_seqs=200, order=order)


class Model(nn.Module):
    def __init__(self, width: int = 96) -> None:
        super().__init__()
        self.embedding = nn.Embedding(26, width)
        self.body = ctc.Convolutions(width, kernel=3)
        self.output = nn.Linear(width, 2 * (len(PHONES) + 1))

    def forward(self, letters: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.output(self.body(self.embedding(letters), lengths))
        return logits.reshape(len(letters), -1, len(PHONES) + 1), 2 * lengths


def step(model: nn.Module, batch: dict[str, Any]) -> dict[str, Mean]:
    logits, lengths = model(batch["letters"], batch["letters_len"])
    return ctc.scores(logits, lengths, batch["phones"], batch["phones_len"], error=not model.training)


def forward(model: nn.Module, batch: dict[str, Any]) -> dict[str, Tensor]:
    phones, lengths = ctc.decode(*model(batch["letters"], batch["letters_len"]))
    return {"phones": phones, "phones_len": lengths}


def recipe(path: str = PATH, epochs: int = 2, lr: float = 0.003) -> Recipe:
    train, dev = load(path)
    return ctc.make_recipe(Model(), step, forward, batches(train), batches(dev, "sorted"), epochs, lr)
