"""Run directories of each released format still open whole. Never write those in formats/ anew."""

import json
import runpy
import shutil
from pathlib import Path

import pytest
import torch
from pytest import approx

from command import checkpoints, engine, json_lines
from hookloop import Engine, load_weights, map_tensors
from hookloop_amp import Amp
from kit import assert_same_weights

RUNS = sorted(path.parent for path in Path(__file__).parents[2].glob("formats/*/*/config.toml"))


@pytest.fixture(params=RUNS, ids=lambda path: f"{path.parent.name}-{path.name}")
def run_dir(request, tmp_path):
    return shutil.copytree(request.param.parent, tmp_path / "copy") / request.param.name


def recipe(run_dir):
    return runpy.run_path(run_dir.parent / "recipe.py")["recipe"](batches=run_dir.name == "batches")


def test_the_format_that_is_written_has_run_directories_here():
    written = Engine(recipe(RUNS[0])).state_dict()["format"]
    assert {int(path.parent.name) for path in RUNS} == set(range(1, written + 1))


def test_all_state_is_taken_up(run_dir):
    saved = torch.load(checkpoints(run_dir)[-1], weights_only=True)
    precision = "bf16" if run_dir.name == "batches" else Amp(dtype="float32", scaler=True)
    fresh = Engine(recipe(run_dir), plugins=["progress", precision], device="cpu")
    fresh.load_state_dict(saved)
    found, expected = map_tensors(lambda each: (each.dtype, each.tolist()), (fresh.state_dict(), saved))
    for key in ("model", "plugins", "counters", "position", "ranks"):  # a later format may add to each
        assert {name: found[key][name] for name in saved[key]} == expected[key] and saved[key], key
    # Torch's versions differ in the options that they add to these two.
    assert found["optimizers"][0]["state"] == expected["optimizers"][0]["state"]
    assert found["schedulers"][0].items() >= expected["schedulers"][0].items()


def test_the_run_goes_on_where_it_was(run_dir):
    before = json_lines(run_dir / "metrics.jsonl")
    assert "not exact" not in engine("run", run_dir).output
    lines = json_lines(run_dir / "metrics.jsonl")
    steps = [line for line in lines if line["kind"] == "step"]
    assert lines[: len(before)] == before and [line["step"] for line in steps] == list(range(1, 11))
    assert [line["lr"] for line in steps] == approx([0.001 / 2**n for n in range(10)])
    # A mean of the data alone, so the same in both epochs only if each item was used once.
    first, second = (line["train/level"] for line in lines if line["kind"] == "epoch")
    assert second == approx(first)


def test_its_weights_can_be_had(run_dir, tmp_path):
    saved = torch.load(checkpoints(run_dir)[-1], weights_only=True)["model"]
    engine("export", run_dir, "--out", tmp_path / "weights.pt")
    assert_same_weights(torch.load(tmp_path / "weights.pt"), saved)
    assert load_weights(recipe(run_dir).model, run_dir) == ([], [])
    assert "dev/loss" in engine("eval", run_dir, "--checkpoint", "best").stdout


def test_it_branches_with_a_new_rate_and_keeps_its_best(run_dir, tmp_path):
    source = (run_dir.parent / "recipe.py").read_text()
    (run_dir.parent / "recipe.py").write_text(source.replace("optimizer, 0.5", "optimizer, 0.25"))
    engine("run", "--from", run_dir, "--run-dir", tmp_path / "branch")
    rates = [line["lr"] for line in json_lines(tmp_path / "branch/metrics.jsonl") if line["kind"] == "step"]
    assert rates[6:] == approx([0.001 / 2**6, *(0.001 / 4**n for n in range(7, 10))])
    scores = [
        line["dev/loss"] for line in json_lines(tmp_path / "branch/metrics.jsonl") if "dev/loss" in line
    ]
    best = json.loads(engine("eval", tmp_path / "branch", "--checkpoint", "best").stdout)
    assert best["dev/loss"] == approx(min(scores), rel=0.01)
