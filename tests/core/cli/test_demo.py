"""The bundled demo."""

import itertools
import math

import pytest
import torch

from command import engine, json_lines
from hookloop import _demo

PLUGINS = ("amp", "bf16", "gradclip", "progress")


@pytest.mark.slow
def test_one_epoch_with_the_core_alone_learns_the_text(tmp_path):
    engine("run", "--no-plugin", "progress", "--run-dir", tmp_path)
    last = json_lines(tmp_path / "metrics.jsonl")[-1]
    assert last["epoch"] == 1 and 1.5 < last["dev/bits"] < 2.8
    assert last["dev/loss"] == pytest.approx(last["dev/bits"] * math.log(2))

    engine("forward", tmp_path, "--out", tmp_path / "dev.jsonl")
    nats = [value for result in json_lines(tmp_path / "dev.jsonl") for value in result["nats"]]
    assert sum(nats) / len(nats) == pytest.approx(last["dev/loss"], rel=1e-4)


def test_the_model_sees_only_the_past():
    model, text = _demo.recipe(width=8).model, torch.randint(1, 50, (1, 30))
    changed = text.clone()
    changed[0, 20] += 1
    differs = (_demo.surprise(model, text) != _demo.surprise(model, changed))[0]
    assert not differs[:20].any() and differs[20:23].all()


@pytest.fixture(scope="module")
def excerpt():
    train, dev, symbols = _demo.pieces()
    return train[:40], dev[:4], symbols


@pytest.mark.slow
@pytest.mark.parametrize("on", list(itertools.product([False, True], repeat=4)), ids=str)
def test_it_learns_with_every_combination_of_plugins(tmp_path, monkeypatch, excerpt, on):
    monkeypatch.setattr(_demo, "pieces", lambda: excerpt)
    flags = [f"--{'plugin' if used else 'no-plugin'}={name}" for name, used in zip(PLUGINS, on, strict=True)]
    engine("run", *flags, "--set=width=16", "--set=max_frames=500", "--set=lr=0.03", "--run-dir", tmp_path)
    lines = json_lines(tmp_path / "metrics.jsonl")
    assert lines[-1]["dev/loss"] < lines[0]["loss"] - 0.5
