"""`engine eval`, `engine forward` and `engine export`."""

import json
import os
import re
import resource
import shutil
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
    assert "own files" in refusal("forward", "run", "--out", "run/starts.jsonl")
    assert "own files" in refusal("export", "run", "--out", checkpoints("run")[0])
    assert "or name a folder" in refusal("export", "run", "--out", "out.bin")
    assert "no save_pretrained" in refusal("export", "run", "--out", "folder")
    assert "as 'text'" in refusal("forward", "run", "--out", "out.txt", status=1)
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
    assert os.stat(out).st_mode == os.stat("run/config.toml").st_mode
    model.load_state_dict(load(out))
    assert_same_weights(model, weights("run"))


def test_text_is_written_for_outside_scorers_and_test_data_only_when_named():
    code = """
    def recipe():
        held_out = [{"x": torch.ones(2, 3), "seq_tag": tag} for tag in ("utt 1", "utt2")]
        words = lambda model, batch: {"words": ["grüß\\ngott", ""], "y": model(batch["x"])}
        return base(forward=words, test_data=Batches(held_out))
    """
    trained(code)
    assert "test/" not in Path("run/metrics.jsonl").read_text() and list(scores("run")) == ["dev/loss"]
    assert list(scores("run", "--data", "test")) == ["test/loss"]
    assert "one word" in engine("forward", "run", "--data", "test", "--out", "hyp.txt").output
    assert Path("hyp.txt").read_text("utf-8") == "utt_1 grüß gott\nutt2 \n"


def test_a_finished_run_is_reopened_by_a_flag_and_knows_its_options():
    code = """
    class Enough:
        name = "enough"

        @hookimpl
        def report(self, run, event):
            if (event.kind, run.epoch) == ("epoch", 1):
                run.finish("lr {lr}, width {width}".format_map(run.settings))

    def recipe(lr: float = 0.01, width: int = 8):
        return base(lr, width, plugins=[Enough()])
    """
    trained(code, "--set", "lr=0.5")
    assert "has finished: lr 0.5, width 8" in engine("run", "--run-dir", "run").output
    assert len(checkpoints("run")) == 1
    engine("run", "--run-dir", "run", "--reopen")
    assert len(checkpoints("run")) == 2


def test_the_recipe_fills_a_folder_which_appears_whole():
    code = """
    def export(model, path):
        (path / "parts").mkdir()
        (path / "parts/bias.txt").write_text(str(model[0].bias.sum().item()))
        assert not model.training and "FAIL" not in os.listdir()

    def recipe(): return base(export=export)
    """
    trained(code)
    first, last = (torch.load(path)["model"]["0.bias"].sum().item() for path in checkpoints("run"))
    Path("FAIL").touch()
    engine("export", "run", "--out", "out/v1.0", status=1)
    assert not os.listdir("out")
    Path("FAIL").unlink()
    engine("export", "run", "--out", "out/v1.0")
    assert float(Path("out/v1.0/parts/bias.txt").read_text()) == last
    Path("out/v1.0/README").touch()
    assert (
        "README" in engine("export", "run", "--out", "out/v1.0", "--checkpoint", checkpoints("run")[0]).output
    )
    assert float(Path("out/v1.0/parts/bias.txt").read_text()) == first
    assert sorted(os.listdir("out/v1.0")) == ["README", "parts"]


@pytest.mark.slow
def test_an_average_without_its_frozen_weights_exports_what_from_pretrained_loads():
    code = """
    from transformers import GPT2Config, GPT2LMHeadModel

    def recipe():
        model = GPT2LMHeadModel(GPT2Config(vocab_size=20, n_positions=8, n_embd=8, n_layer=2, n_head=2))
        model.transformer.h[0].requires_grad_(False)
        data = [torch.arange(8)[None]]
        step = lambda model, ids: model(ids, labels=ids)
        return base(model=model, step=step, train_data=data, eval_data=data)
    """
    kind = trained(code, "--set", "checkpoints.frozen=false")["GPT2LMHeadModel"]
    assert not any(".h.0." in key for key in weights("run"))
    for out in "model", "model.pt":
        engine("export", "run", "--checkpoint", "last:2", "--out", out)
    model, ids = kind.from_pretrained("model"), torch.arange(8)[None]
    assert_same_weights(model, torch.load("model.pt"))
    expected = scores("run", "--checkpoint", "last:2")["dev/loss"]
    assert model(ids, labels=ids).loss.item() == pytest.approx(expected) != scores("run")["dev/loss"]


COUNTING = """
def recipe(files: list[str] = ["model.bin"]):
    \"""The bias counts the epochs, and dev/loss is lowest after the second.\"""
    model = nn.Linear(1, 1)
    nn.init.zeros_(model.bias)
    return Recipe(
        model=model,
        step=lambda model, batch: -model.bias.sum() if model.training else (model.bias.sum() - 2).abs(),
        forward=lambda model, batch: {"text": [f"{batch} {model.bias.item():g}"]},
        score=lambda rows, name: {f"rows of {len(name)}": len(rows)},
        export=lambda model, path: [(path / name).write_text("new") for name in files],
        optimizer=torch.optim.SGD(model.parameters(), 1),
        train_data=[0],
        eval_data=[0],
        test_data={"é" * 200: [1, 2], "metrics": [3]},
        epochs=4,
    )
"""


def exported(*flags):
    engine("export", "run", "--out", "out.pt", *flags)
    return torch.load("out.pt")["bias"].item()


def test_a_run_that_a_plugin_has_finished_ships_its_best_and_the_log_says_which():
    trained(COUNTING, "--plugin=earlystop", "--set=earlystop.patience=2", "--set=epochs=9")
    assert (exported(), exported("--checkpoint=last"), scores("run")["dev/loss"]) == (2, 4, 0)
    assert re.search("taking checkpoint best .* epoch 2", engine("forward", "run", "--out=hyp.txt").stderr)
    checkpoints("run")[0].unlink()
    log = engine("eval", "run").stderr
    assert "was 0 at step 2 (epoch 2), and its checkpoint is gone" in log and "taking checkpoint last" in log


def test_no_plugin_gives_the_weights_without_that_plugin_and_no_other():
    trained(COUNTING, "--plugin=ema", "--plugin=earlystop", "--set=checkpoints.keep_epochs=4")
    average = exported()
    assert average < 4 and exported("--no-plugin=earlystop") == exported("--set=ema.decay=0.5") == average
    assert exported("--no-plugin=ema") == exported("--no-plugin=ema", "--set=epochs=4") == 4
    assert exported("--no-plugin=ema", "--checkpoint=last:2") == 3.5
    assert scores("run", "--no-plugin=ema")["dev/loss"] == 2
    engine("run", "run", "--no-plugin=ema", "--set=epochs=5")
    assert scores("run", "--checkpoint=epoch:4")["dev/loss"] == pytest.approx(average - 2)
    for flag in ("--plugin=emma", "--no-plugin=emma", "--set=emma=1"):
        assert "emma" in refusal("export", "run", "--out=out.pt", flag)


def test_eval_scores_several_sets_and_writes_their_rows():
    trained(COUNTING)
    found = scores("run", "--data=dev", f"--data={'é' * 200}", "--out=results")
    assert (found["dev/rows of 3"], found[f"{'é' * 200}/rows of 200"]) == (1, 2)
    texts = [[row["text"] for row in json_lines(path)] for path in sorted(Path("results").iterdir())]
    assert texts == [["0 4"], ["1 4", "2 4"]]


def test_eval_writes_rows_for_a_recipe_without_a_score():
    trained()
    assert scores("run", "--out=results") == scores("run")
    engine("forward", "run", "--out=all.jsonl")
    assert json_lines("results/dev.jsonl") == json_lines("all.jsonl")


def test_no_output_replaces_a_file_of_any_run():
    trained(COUNTING)
    shutil.copytree("run", "other")
    Path("link").symlink_to("other")
    before = {path: path.read_bytes() for name in ("run", "other") for path in Path(name).rglob("*.*")}
    for command in (
        "export run --out run --set files=config.toml",
        "export run --out other/checkpoints",
        "export run --out other/checkpoints/step-0000000009.pt",
        "forward run --out link/log.txt",
        "forward run --out run/rows/dev.jsonl",
        "eval run --data metrics --out other",
    ):
        assert "own files" in refusal(*command.split())
    assert before == {
        path: path.read_bytes() for name in ("run", "other") for path in Path(name).rglob("*.*")
    }


def test_an_export_is_not_mixed_with_another_models_files():
    trained(COUNTING)
    for _ in range(2):
        engine("export", "run", "--out=out", "--set=files=adapter_config.json,adapter_model.safetensors")
    assert "adapter_config.json, adapter_model" in refusal("export", "run", "--out=out", status=1)
    assert sorted(os.listdir("out")) == ["adapter_config.json", "adapter_model.safetensors"]
