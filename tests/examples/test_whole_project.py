"""One project of two stages through the command, on the recorded prompts of examples/speech.py."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch

from command import checkpoints, engine, json_lines, weights
from tests.examples.test_examples import speech

pytestmark = pytest.mark.slow

RECIPE = """
import torch

import ctc
import speech
from hookloop import Recipe, load_weights

VOWELS = torch.tensor([0] + [1 if letter in "aeiou" else 2 for letter in speech.ALPHABET[1:]])


def data(recordings, part):
    short = [(name, text) for name, text in recordings.prompts if len(text) < 25]
    return speech.Recordings(recordings.folder, dict(short[part])).batches("laplace", 0)


def letters(lr: float = 0.003, epochs: int = 2, model=None, **fields):
    train, dev = speech.recordings(speech.PATH, speech.TRANSCRIPTS)
    train_data = data(train, slice(60))
    defaults = dict(
        model=model or speech.Model(width=16),
        step=speech.step,
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr),
        lr_scheduler=lambda each: torch.optim.lr_scheduler.CosineAnnealingLR(each, 4 * epochs),
        train_data=train_data,
        eval_data=data(dev, slice(8)),
        test_data=data(dev, slice(8, 14)),
        epochs=epochs,
    )
    return Recipe(**defaults | fields)


def vowels(start: str, epochs: int = 2):
    "A new vocabulary: whether each letter is a vowel."
    model = speech.Model(width=16)
    model.output = torch.nn.Linear(16, 3)

    def forward(model, batch):
        labels, lengths = ctc.decode(*model(batch["audio"], batch["audio_len"]))
        return {"text": ["".join("_VC"[each] for each in row[:n]) for row, n in zip(labels, lengths)]}

    return letters(
        0.01,
        epochs,
        model,
        init=lambda model: load_weights(model, start, skip=["output.*"]),
        step=lambda model, batch: speech.step(model, batch | {"text": VOWELS[batch["text"]]}),
        forward=forward,
        score=lambda rows, name: {"utterances": len(rows)},
    )
"""


def lines(run_dir, kind):
    return [line for line in json_lines(f"{run_dir}/metrics.jsonl") if line["kind"] == kind]


def cosine(rate, total, updates):
    return [rate * (1 + math.cos(math.pi * update / total)) / 2 for update in updates]


def test_a_project_is_retuned_extended_branched_and_taken_to_a_second_stage(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(speech().__file__).parent)
    monkeypatch.chdir(tmp_path)
    Path("project.py").write_text(RECIPE)

    def rates(run_dir, command):
        """The updates that the command makes, and their rates."""
        engine("run", *command.split())
        first = json_lines(f"{run_dir}/starts.jsonl")[-2]["step"]
        steps = lines(run_dir, "step")[first:]
        assert steps
        return range(first, first + len(steps)), pytest.approx([line["lr"] for line in steps])

    # Train, lower the rate, and extend.
    updates, used = rates(
        "one", "project.py:letters --run-dir one --set max_updates=5 --set checkpoints.keep_epochs=1"
    )
    assert used == cosine(0.003, 8, updates)
    updates, used = rates("one", "one --set lr=0.002 --set max_updates=none")
    assert used == cosine(0.002, 8, updates)
    updates, used = rates("one", "one --set epochs=4 --set checkpoints.keep_epochs=[]")
    assert used == cosine(0.002, 16, updates)
    losses = [line["dev/loss"] for line in lines("one", "epoch")]
    assert len(losses) == 4 and losses[-1] < losses[0]

    # Branch from the first epoch, which only the earlier options have kept.
    before = {path: path.read_bytes() for path in checkpoints("one")}
    updates, used = rates(
        "fast", "--from one --checkpoint epoch:1 --run-dir fast --set lr=0.01 --set epochs=3"
    )
    assert used == cosine(0.01, 12, updates) and lines("fast", "epoch")[0] == lines("one", "epoch")[0]
    assert before == {path: path.read_bytes() for path in checkpoints("one")}

    # A second stage with a new vocabulary and a frozen encoder, which outlives the first.
    first_stage = weights("fast")
    freeze = "--plugin freeze --set freeze.modules=halve,body --set freeze.epochs=3"
    engine("run", *f"project.py:vowels --run-dir two --set start=fast {freeze}".split())
    for name in ("one", "fast"):
        shutil.rmtree(name)

    def encoder_is_the_first_stages():
        return all(
            value.equal(first_stage[key]) for key, value in weights("two").items() if "output" not in key
        )

    engine("run", "two", "--set", "epochs=3")
    assert encoder_is_the_first_stages()
    engine("run", "two", "--set", "epochs=4")
    assert not encoder_is_the_first_stages()
    losses = [line["dev/loss"] for line in lines("two", "epoch")]
    assert losses[-1] < losses[0]

    # Score the test set, and export.
    flags = ["--checkpoint=best", "--data=dev", "--data=test", "--out=results"]
    scores = json.loads(engine("eval", "two", *flags).stdout)
    assert scores["dev/loss"] == min(losses)
    assert scores["test/utterances"] == len({row["seq_tag"] for row in json_lines("results/test.jsonl")}) == 6
    engine("export", "two", "--out", "vowels.pt")
    torch.testing.assert_close(torch.load("vowels.pt"), weights("two"), rtol=0, atol=0)
    assert weights("two")["output.bias"].shape == (3,)
