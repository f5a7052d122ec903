"""The CMUdict example from end to end: reading the dictionary, batching, training and evaluation."""

import importlib
import sys
from pathlib import Path

import torch

from ._compare import compare
from ._contenders import everyone
from ._work import Work


def main(device: torch.device, rounds: int = 3, path: str | None = None) -> None:
    sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
    example = importlib.import_module("cmudict")
    if not Path(path := path or example.PATH).exists():
        print("Left out, for want of its data: apt-get install pocketsphinx-en-us")
        return
    work = Work(lambda: example.recipe(path, epochs=1), device, norm=5.0)
    compare("CMUdict with CTC, one epoch and its evaluation", work, everyone(), rounds)
