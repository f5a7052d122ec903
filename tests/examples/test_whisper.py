"""The way of examples/whisper.py from training to a shipped model, on a few recordings."""

import json
import os
import signal

import pytest
import torch

from command import checkpoints, engine, json_lines, launched, wait_until
from tests.examples.test_examples import example, unavailable

pytestmark = pytest.mark.network

TRAIN, DEV = ["activated", "added", "auth-thankyou", "goodbye"], ["simul-call-limit-reached", "vm-msgsaved"]


def test_it_survives_a_sigterm_stops_early_and_ships_what_it_scored(tmp_path):
    whisper = example("whisper", "asterisk-core-sounds-en-wav asterisk-core-sounds-en")
    texts, run = whisper.read_prompts(whisper.TRANSCRIPTS), tmp_path / "run"
    (few := tmp_path / "few.txt").write_text("".join(f"{tag}: {texts[tag]}\n" for tag in TRAIN + DEV))
    try:
        recipe = whisper.recipe(str(few), seconds=4)
    except OSError as error:
        unavailable(f"Whisper could not be downloaded: {error}")

    # No gain is large enough, so that the run ends after three evaluations.
    settings = [f"transcripts={few}", "seconds=4", "earlystop.patience=2", "earlystop.min_delta=1000"]
    settings += ["checkpoints.frozen=false", "checkpoints.keep_best=2"]
    flags = [f"--set={each}" for each in settings] + ["--device=cpu", f"--run-dir={run}"]
    with launched("run", whisper.__file__, *flags, log=tmp_path / "log") as process:
        wait_until(lambda: checkpoints(run) or not process.is_alive(), seconds=200)
        os.kill(process.pid, signal.SIGTERM)
        process.join()
        assert process.exitcode == 143, (tmp_path / "log").read_text()
    assert ": dev/wer has not improved" in engine("run", run).stderr
    epochs = [line for line in json_lines(run / "metrics.jsonl") if line["kind"] == "epoch"]
    assert len(epochs) == 3 and epochs[-1]["train/loss"] < epochs[0]["train/loss"]
    assert max(path.stat().st_size for path in checkpoints(run)) < 3e6  # the model has 150 MB

    scores = json.loads(engine("eval", run, "--checkpoint=best:2").stdout)
    assert all(scores["dev/loss"] != pytest.approx(epoch["dev/loss"], rel=1e-3) for epoch in epochs)
    engine("export", run, "--checkpoint=best:2", "--out", tmp_path / "shipped")
    model = whisper.WhisperForConditionalGeneration.from_pretrained(tmp_path / "shipped")
    processor = whisper.WhisperProcessor.from_pretrained(tmp_path / "shipped")
    batch = whisper.collate(processor, list(recipe.eval_data.dataset))
    with torch.no_grad():
        loss, heard = whisper.step(model, batch), recipe.forward(model, batch)
    rows = [{"text": text, "said": said} for text, said in zip(heard["text"], batch["said"], strict=True)]
    assert len(rows) == len(DEV) and recipe.score(rows)["wer"] == scores["dev/wer"]
    assert loss.item() == pytest.approx(scores["dev/loss"], rel=1e-4)
