"""`engine runs`."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from command import checkpoints, engine, json_lines, launched, refusal, wait_until, write_recipe
from hookloop import Checkpoints, Engine, Recipe, hookimpl
from kit import Interrupt, Slope, apply, descent

RELEASED = Path(__file__).parents[2] / "formats" / "1"


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def listed(*folders):
    return json.loads(engine("runs", *folders, "--json").stdout)


def state(folder):
    (run,) = listed(folder)
    return run["state"], run["reason"]


def table(*folders):
    return [re.split("  +", line) for line in engine("runs", *folders).stdout.splitlines()]


def best(folder):
    return min(line["dev/loss"] for line in json_lines(f"{folder}/metrics.jsonl") if "dev/loss" in line)


def test_the_table_has_the_settings_that_differ():
    recipe = write_recipe(".")
    engine("run", recipe, "--run-dir", "runs/a")
    engine(
        "run", recipe, "--run-dir=runs/語\n", "--set=lr=0.02", "--plugin=gradclip", "--set=gradclip.norm=5"
    )
    scores = [f"{best(folder):.5g} (epoch 2)" for folder in ("runs/a", "runs/語\n")]
    assert table() == [
        ["run", "state", "epoch", "best dev/loss", "gradclip.norm", "lr", "plugins"],
        ["runs/a", "done", "2", scores[0], "-", "0.01", "progress"],
        ["runs/語\\n", "done", "2", scores[1], "5.0", "0.02", "gradclip,progress"],
    ]
    (run,) = listed("runs/a")
    assert (run["best"], run["step"], run["settings"]["width"]) == (best("runs/a"), 10, 8)


@pytest.mark.parametrize("limit", [{"epochs": 2}, {"max_updates": 5}, {"max_updates": 3}, {}])
def test_an_embedded_run_is_running_stopped_and_done(limit):
    first = descent([1, 1, 1], [Interrupt(2)], run_dir="run", **limit)
    with first.open():
        assert state("run") == ("running", None)
    first.train()
    assert state("run") == ("stopped", None)
    descent([1, 1, 1], run_dir="run", **limit).train()
    assert state("run") == ("done", None) and listed("run")[0]["best"] is None


def test_the_best_is_by_the_checkpoints_metric_whether_it_was_kept_or_not():
    def step(model, batch):
        return {"loss": model(batch), "near": 1 - (model.weight + 2).abs()}

    model, data = Slope(), [torch.ones(1)]
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    recipe = Recipe(model=model, step=step, optimizer=optimizer, train_data=data, eval_data=data, epochs=5)
    policy = Checkpoints(metric="dev/near", mode="max", keep_best=0)
    Engine(recipe, device="cpu", run_dir="near", checkpoints=policy).train()
    Engine(Recipe(model=Slope(), step=apply, train_data=data), device="cpu", run_dir="other").train()
    assert [row[3] for row in table("near", "other")] == ["best", "dev/near 1 (epoch 2)", "dev/loss -"]


def test_the_monitor_comes_before_the_checkpoints_metric_and_a_finished_run_is_done():
    class Enough:
        name = "enough"

        @hookimpl
        def report(self, run, event):
            if event.kind == "epoch" and run.epoch == 3:
                run.finish("enough")

    model, data = Slope(), [torch.ones(1)]
    fields = {"optimizer": torch.optim.SGD(model.parameters(), 1.0), "epochs": 9, "monitor_mode": "max"}
    recipe = Recipe(model=model, step=apply, train_data=data, eval_data=data, monitor="dev/loss", **fields)
    policy = Checkpoints(metric="train/loss")
    Engine(recipe, plugins=[Enough()], device="cpu", run_dir="run", checkpoints=policy).train()
    (run,) = listed("run")
    assert [run[key] for key in ("state", "reason", "epoch", "best", "best_epoch")] == [
        "done",
        "enough",
        3,
        -1,
        1,
    ]


def test_a_failed_run_is_done_once_it_has_been_mended():
    engine("run", write_recipe(".", "def step(model, batch): 1 / 0"), "--run-dir", "run", status=1)
    assert state("run") == ("failed", "ZeroDivisionError: division by zero")
    engine("run", write_recipe("."), "--run-dir", "run")
    assert state("run") == ("done", None)


@pytest.mark.slow
def test_a_run_that_trains_stops_and_is_killed():
    engine("run", write_recipe("."), "--run-dir", run := Path("run").absolute())
    for number, reason in [(signal.SIGKILL, "killed"), (signal.SIGTERM, "SIGTERM")]:
        entries = len(json_lines("run/starts.jsonl"))
        with launched("run", run, "--set", "epochs=1000000", log=run.with_name("log")) as process:
            wait_until(lambda: Path("run/starts.jsonl").read_text().count("\n") > entries)  # noqa: B023
            assert state("run") == ("running", None)
            os.kill(process.pid, number)
            process.join()
        assert state("run") == ("stopped", reason)
    assert "stopped by SIGTERM" in Path("run/log.txt").read_text()


def test_what_is_no_run_or_is_damaged_is_named_and_the_rest_is_listed():
    engine("run", write_recipe("."), "--run-dir", "runs/good")
    for name in ("config", "files"):
        shutil.copytree("runs/good", f"runs/{name}")
    Path("runs/config/config.toml").write_text(Path("runs/good/config.toml").read_text() + "=")
    checkpoints("runs/files")[-1].write_bytes(b"PK")
    with open("runs/files/metrics.jsonl", "ab") as file:
        file.write(b'[]\n\xff\n{"kind": "step", "st')
    Path("runs/plots").mkdir()
    result = engine("runs", "gone", "tiny.py", "runs", "--json")
    files, good = json.loads(result.stdout)
    assert files == good | {"run_dir": "runs/files"}
    assert [re.search("gone|tiny.py|runs/[a-z]+", line)[0] for line in result.stderr.splitlines()] == [
        "gone",
        "tiny.py",
        "runs/config",
        "runs/plots",
    ]
    assert "no run" in refusal("runs", "runs/plots")


def test_a_checkpoint_cannot_run_code():
    class Touches:
        def __reduce__(self):
            return os.mkdir, ("touched",)

    descent([1], run_dir="run").train()
    (path,) = checkpoints("run")
    torch.save(torch.load(path) | {"model": Touches()}, path)
    assert state("run") == ("done", None) and not Path("touched").exists()


@pytest.mark.slow
def test_released_runs_are_listed_without_torch_and_left_as_they_are():
    shutil.copytree(RELEASED, "old")
    before = sorted(Path("old").rglob("*"))
    Path("torch.py").write_text("raise SystemExit('torch was imported')")
    command = [sys.executable, "-m", "hookloop", "runs", "old/batches", "old/loader", "--json"]
    runs = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert [(run["state"], run["epoch"], run["step"], run["best"]) for run in runs] == [
        ("stopped", 2, 7, best(folder)) for folder in ("old/batches", "old/loader")
    ]
    assert runs[0]["settings"]["gradclip.noise"] == 0.01 and runs[0]["settings"]["gradclip.norm"] is None
    assert sorted(Path("old").rglob("*")) == before


def test_another_metric_can_be_compared_and_skips_are_counted():
    def step(model, batch):
        return {"loss": model(batch), "far": (model.weight + 2).abs()}

    descent([1, float("nan")], step=step, eval_data=[1], epochs=5, run_dir="run").train()
    assert table("run", "--metric", "dev/far") == [
        ["run", "state", "epoch", "skipped", "best dev/far"],
        ["run", "done", "5", "5", "0 (epoch 2)"],
    ]
    assert listed("run", "--metric=dev/far", "--mode=max")[0]["best"] == 3
    assert "did you mean 'dev/far'" in refusal("runs", "run", "--metric", "dev/fra")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("config.toml", b"\x81\x8d"),
        ("starts.jsonl", b'{"kind": "start", "step": 99, "settings": [1]}'),
        ("starts.jsonl", b"[" * 100_000),
        ("metrics.jsonl", b'{"kind": "epoch", "epoch": {}, "skipped": "many", "dev/loss": 0}'),
    ],
    ids=range(4),
)
def test_no_damage_to_one_run_hides_another(name, content):
    for folder in ("runs/bad", "runs/good"):
        descent([1], eval_data=[1], run_dir=folder).train()
    Path("runs/bad", name).write_bytes(content)
    assert table()[-1][:2] == ["runs/good", "done"]
