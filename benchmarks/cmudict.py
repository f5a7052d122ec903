"""The CMUdict example from end to end: reading the dictionary, batching, training and evaluation."""

import dataclasses
import importlib
import sys
from pathlib import Path

import torch

from hookloop import Recipe

from ._compare import compare
from ._contenders import everyone
from ._work import Work


def main(device: torch.device, rounds: int = 3, words: int | None = None) -> None:
    sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
    example = importlib.import_module("cmudict")
    if not Path(example.PATH).exists():
        print("Left out, for want of its data: apt-get install pocketsphinx-en-us")
        return

    def recipe() -> Recipe:
        whole: Recipe = example.recipe(epochs=1)
        if words is None:
            return whole
        train, dev = (example.batches(items[:words]) for items in example.load())
        return dataclasses.replace(whole, train_data=train, eval_data=dev)

    compare(
        "CMUdict with CTC, one epoch and its evaluation", Work(recipe, device, norm=5.0), everyone(), rounds
    )
