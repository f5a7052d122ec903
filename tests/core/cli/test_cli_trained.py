"""`engine eval`, `engine forward` and `engine export`."""

import json
import os
import resource
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from command import checkpoints, engine, json_lines, refusal, weights, write_recipe
from hookloop.cli._results import write_jsonl, write_npz
from kit import assert_same_weights

TAGS = ["../../escape", "/etc/same", "/etc/same", "", "é\n\u2028\\", "0/y"]


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def trained(code="", *flags):
    """Train into run/, and give the recipe's names."""
    recipe, scope = write_recipe(".", code), {}
    engine("run", recipe, "--run-dir", "run", *flags)
    exec(recipe.read_text(encoding="utf-8"), scope)
    return scope


def scores(*args):
    return json.loads(engine("eval", *args).stdout)


def test_eval_gives_the_last_or_the_best_scores_from_any_directory(monkeypatch):
    Path("rates.txt").write_text("0.05 0.05 50")
    code = """
    def recipe(width: int = 8):
        rates = Path("rates.txt").read_text().split()
        return base(width=width, epochs=3, schedule=lambda epoch: float(rates[epoch - 1]))
    """
    trained(code, "--set", "width=5")
    losses = [line["dev/loss"] for line in json_lines("run/metrics.jsonl") if line["kind"] == "epoch"]
    before = {path: path.read_bytes() for path in Path("run").rglob("*.*")}
    with monkeypatch.context() as moved:
        moved.chdir("run")
        assert scores(".") == {"dev/loss": losses[-1]}
        assert scores(".", "--checkpoint", "best") == {"dev/loss": min(losses)} != {"dev/loss": losses[-1]}
    assert {path: path.read_bytes() for path in Path("run").rglob("*.*")} == before


def test_eval_takes_plugins_and_a_choice_of_data():
    code = "def recipe(): return base(eval_data={name: Batches(items(3), max_seqs=2) for name in ('a', 'b')})"
    trained(code, "--set", "checkpoints.metric=a/loss")
    exact, rounded = scores("run"), scores("run", "--plugin", "bf16", "--data", "b")
    assert list(exact) == ["a/loss", "b/loss"] and list(rounded) == ["b/loss"]
    assert (
        rounded["b/loss"] == pytest.approx(exact["b/loss"], rel=0.05) and rounded["b/loss"] != exact["b/loss"]
    )
    assert list(scores("run", "--data", "train")) == ["train/loss"]
    assert "did you mean 'train'?" in refusal("eval", "run", "--data", "trian")
    assert "--data a or --data b" in refusal("forward", "run", "--out", "out.npz")


def test_a_run_without_a_config_needs_its_recipe_named():
    trained()
    expected = scores("run")
    os.remove("run/config.toml")
    assert "--recipe" in refusal("eval", "run")
    assert scores("run", "--recipe", "tiny.py") == expected


@pytest.mark.parametrize("out", ["new/out.npz", "new/out.jsonl"])
def test_forward_writes_each_sequence_without_padding_whatever_its_tag(out):
    code = f"""
    dev = [item | {{"seq_tag": tag}} for item, tag in zip(items(6), {TAGS!r})]
    def recipe(): return base(eval_data=Batches(dev, max_seqs=4))
    """
    scope = trained(code)
    engine("forward", "run", "--out", out)
    if out.endswith(".npz"):
        with np.load(out) as file:
            assert all(name.split("/")[0].isdigit() and name.count("/") == 1 for name in file)
            results = [{key: file[f"{n}/{key}"].tolist() for key in ("y", "seq_tag")} for n in range(6)]
            assert "6/y" not in file
    else:
        results = json_lines(out)
    model = scope["recipe"]().model.eval()
    model.load_state_dict(weights("run"))
    assert [result["seq_tag"] for result in results] == TAGS and os.listdir("new") == [Path(out).name]
    for result, item in zip(results, scope["dev"], strict=True):
        torch.testing.assert_close(torch.tensor(result["y"]), model(item["x"]))


def test_a_failed_forward_leaves_the_old_file_whole():
    trained("def forward(model, batch): return batch['x'] if batch['seq_idx'][0] == 0 else 1 / 0")
    Path("out").mkdir()
    Path("out/a.jsonl").write_text("old")
    assert "ZeroDivisionError" in engine("forward", "run", "--out", "out/a.jsonl", status=1).stderr
    assert {path.name: path.read_text() for path in Path("out").iterdir()} == {"a.jsonl": "old"}


@pytest.mark.parametrize("out", ["out.npz", "out.jsonl", "out.pt", "out.safetensors"])
def test_a_disk_without_room_is_one_message_and_leaves_no_file(out):
    trained()
    command = "forward" if out.endswith(("npz", "jsonl")) else "export"
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        message = refusal(command, "run", "--out", f"out/{out}", status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "File too large" in message and not os.listdir("out")


def test_a_bad_output_is_refused():
    trained()
    assert ".npz or .jsonl" in refusal("forward", "run", "--out", "out.csv")
    assert "own files" in refusal("forward", "run", "--out", "run/metrics.jsonl")
    assert "own files" in refusal("export", "run", "--out", checkpoints("run")[0])
    assert "cannot write" in refusal("export", "run", "--out", "tiny.py/out.pt", status=1)
    assert "checkpoint" in refusal("export", ".", "--out", "out.pt", status=1)


@pytest.mark.parametrize("write", [write_npz, write_jsonl])
def test_writing_takes_constant_memory(write):
    def peak(count):
        tracemalloc.start()
        try:
            write(({"y": np.ones(3), "seq_tag": str(n)} for n in range(count)), Path("out"))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(1500) < peak(150) + 300_000  # an index in memory would take over a megabyte


def test_odd_values_are_written_as_strict_json_and_without_pickles():
    result = {
        "a/b": np.array([np.nan, -np.inf, 1]),
        "z": np.array(1j),
        "seq_tag": Path("x"),
        "seq_idx": np.int64(2),
    }
    write_jsonl([result], Path("out.jsonl"))
    assert json_lines("out.jsonl") == [{"a/b": [None, None, 1], "z": [0, 1], "seq_tag": "x", "seq_idx": 2}]
    write_npz([result], Path("out.npz"))
    with zipfile.ZipFile("out.npz") as archive, np.load("out.npz") as file:
        assert archive.testzip() is None and file["0/seq_tag"] == "x" and file["0/a%2Fb"][1] == -np.inf


@pytest.mark.parametrize("out", ["weights.pt", "weights.safetensors"])
def test_export_loads_strictly_with_tied_weights(out):
    load = torch.load if out.endswith(".pt") else pytest.importorskip("safetensors.torch").load_file
    code = """
    def recipe():
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
        model[1].weight = model[0].weight
        model.register_buffer("turned", torch.rand(2, 3).T)
        return base(model=model)
    """
    model = trained(code)["recipe"]().model
    engine("export", "run", "--out", out)
    model.load_state_dict(load(out))
    assert_same_weights(model, weights("run"))
