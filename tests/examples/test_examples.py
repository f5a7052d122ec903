"""A few steps of each example, on its real data."""

import dataclasses
import importlib
import math
import os
import sys
import wave
from itertools import islice
from pathlib import Path

import pytest
import torch

from hookloop import Engine
from kit import Events

pytestmark = pytest.mark.slow

PRECISIONS = pytest.mark.parametrize("plugins", [[], ["amp"], ["bf16"]], ids=["float32", "amp", "bf16"])


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def example(name, packages=""):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2] / "examples")
        module = importlib.import_module(name)
    if not all(Path(getattr(module, each, ".")).exists() for each in ("PATH", "TRANSCRIPTS")):
        unavailable(f"the data of examples/{name}.py is missing: apt-get install {packages}")
    return module


def speech():
    return example("speech", "asterisk-core-sounds-en-wav asterisk-core-sounds-en")


@pytest.fixture(scope="module")
def dictionary(tmp_path_factory):
    """Every sixtieth entry, which makes an epoch of some twenty steps."""
    lines = Path(example("cmudict", "pocketsphinx-en-us").PATH).read_text().splitlines()
    path = tmp_path_factory.mktemp("cmudict") / "some.dict"
    path.write_text("\n".join(lines[::60]))
    return str(path)


def train_briefly(recipe, plugins=(), **changes):
    """The engine, and the held-out loss before and after. Nothing may be skipped."""
    recipe = dataclasses.replace(recipe, **changes)
    engine = Engine(recipe, plugins=[*plugins, events := Events()], device="cpu")
    before = engine.evaluate(recipe.eval_data)["loss"]
    after = engine.train()[-1]["dev/loss"]
    assert engine.run.skipped == 0 and all(map(math.isfinite, events.values("loss")))
    return engine, before, after


@PRECISIONS
def test_cmudict_learns(dictionary, plugins):
    recipe = example("cmudict").recipe(dictionary, epochs=1)
    engine, before, after = train_briefly(recipe, plugins)
    assert after < 0.6 * before
    assert len(list(engine.forward(recipe.eval_data))) == len(recipe.eval_data.dataset)


def test_the_dictionary_is_read_with_or_without_stress(tmp_path):
    (path := tmp_path / "words").write_text(
        "cat K AE1 T # pet\ncat(2) K AA T\nw D AH B\n'em AH M\nox AA K S\n"
    )
    cmudict = example("cmudict", "pocketsphinx-en-us")
    names = {label: phone for phone, label in cmudict.PHONES.items()}
    found = {
        item["seq_tag"]: [names[n] for n in item["phones"]] for part in cmudict.load(path) for item in part
    }
    assert found == {"cat": ["K", "AE", "T"], "ox": ["AA", "K", "S"]}


def test_ctc_decoding_and_errors():
    ctc = example("ctc")
    logits = torch.eye(4)[torch.tensor([[1, 1, 0, 1, 2, 2], [0, 3, 3, 2, 1, 1]])]
    lengths = torch.tensor([6, 3])
    labels, counts = ctc.decode(logits, lengths)
    assert (counts.tolist(), labels[0, :3].tolist(), labels[1, 0]) == ([3, 1], [1, 1, 2], 3)
    error = ctc.scores(logits, lengths, torch.tensor([[1, 2], [1, 3]]), torch.tensor([2, 2]), True)["error"]
    assert (error.total, error.count) == (2, 4)
    assert ctc.edit_distance(list(b"kitten"), list(b"sitting")) == 3


@PRECISIONS
def test_speech_learns_and_decodes(plugins):
    module = speech()
    recipe = module.recipe(epochs=1)
    dev = list(islice(recipe.eval_data, 1))
    engine, before, after = train_briefly(recipe, plugins, max_updates=8, eval_data=dev)
    assert after < 0.6 * before
    heard = list(engine.forward(dev))
    assert [each["seq_tag"] for each in heard] == dev[0]["seq_tag"]
    assert all(set(map(chr, each["text"])) <= set(module.ALPHABET[1:]) for each in heard)


def test_a_recording_sounds_the_same_in_any_batch():
    recipe = speech().recipe()
    batch = next(iter(recipe.eval_data))
    together, lengths = recipe.model.eval()(batch["audio"], batch["audio_len"])
    alone, _ = recipe.model(batch["audio"][:1, : batch["audio_len"][0]], batch["audio_len"][:1])
    assert lengths[0] < lengths[-1]
    torch.testing.assert_close(alone[0], together[0, : lengths[0]], atol=1e-4, rtol=0)


@PRECISIONS
def test_the_gans_generator_and_critic_learn(plugins, monkeypatch):
    speech()
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, "gan", raising=False)  # the tests have a module of that name
        recipe = example("gan").recipe(epochs=3)
        del sys.modules["gan"]
    recipe = dataclasses.replace(recipe, train_data=list(islice(recipe.train_data, 15)))
    engine = Engine(recipe, plugins=plugins, device="cpu")
    before, history = engine.evaluate(recipe.eval_data), engine.train()
    assert engine.run.skipped == 0
    assert all(history[1][f"dev/{key}"] < 0.7 * before[key] for key in ("g/error", "d/loss"))
    assert [each["train/g/loss"] > each["train/g/error"] for each in history] == [False, False, True]


def test_a_recording_at_another_rate_is_refused(tmp_path):
    with wave.open(str(tmp_path / "hello.wav"), "w") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
    (tmp_path / "texts").write_bytes("hello: Hello.\r\n".encode("utf-8-sig"))
    with pytest.raises(ValueError, match=r"hello\.wav must be mono, with 16 bits at 8000 Hz"):
        speech().recipe(str(tmp_path), str(tmp_path / "texts"))
