"""`engine run --from`."""

import shutil
from pathlib import Path

import pytest
import torch

from command import checkpoints, engine, json_lines, refusal, weights, write_recipe
from kit import assert_same_weights

MAIN = ["--set=lr=0.05", "--set=epochs=4", "--set=checkpoints.keep_epochs=1,2", "--plugin=ema"]


@pytest.fixture(autouse=True)
def main(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    engine("run", write_recipe("."), "--run-dir=main", *MAIN)


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def epochs(folder):
    return [line for line in json_lines(f"{folder}/metrics.jsonl") if line["kind"] == "epoch"]


def test_a_branch_without_a_change_is_the_run_itself_which_stays_as_it_is():
    before = files("main")
    engine("run", "--from=main", "--checkpoint=epoch:2", "--run-dir=branch")
    assert_same_weights(weights("branch"), weights("main"))
    assert epochs("branch") == epochs("main") and files("main") == before


def test_the_same_command_resumes_the_branch_even_without_its_source():
    command = ["run", "--from=main", "--checkpoint=epoch:1", "--run-dir=branch", "--set=lr=0.01"]
    assert "lr was 0.05 and is now 0.01" in engine(*command, "--set=epochs=2").stderr
    assert "already holds a branch from epoch:1" in refusal(*command, "--checkpoint=epoch:2")
    shutil.rmtree("main")
    engine(*command, "--set=epochs=3")
    steps = [line for line in json_lines("branch/metrics.jsonl") if line["kind"] == "step"]
    assert [line["lr"] for line in steps] == [0.05] * 5 + [0.01] * 10


def test_a_branch_of_a_finished_run_starts_from_its_best_and_is_not_finished():
    flags = ["--plugin=earlystop", "--set=earlystop.patience=1", "--set=monitor=dev/loss"]
    engine("run", "tiny.py", "--run-dir=early", *flags, "--set=monitor_mode=max", "--set=epochs=9")
    assert "checkpoint best" in engine("run", "--from=early", "--run-dir=a", "--set=epochs=1").stderr
    engine("run", "--from=early", "--checkpoint=last", "--run-dir=b", "--no-plugin=earlystop")
    assert [len(epochs(name)) for name in ("early", "a", "b")] == [2, 1, 9]
    assert engine("eval", "b", "--checkpoint=best").stdout == engine("eval", "early").stdout
    assert engine("eval", "a").stdout == engine("eval", "early").stdout


def test_a_branch_that_names_another_recipe_keeps_the_runs_settings():
    write_recipe(".", name="copy.py")
    engine("run", "copy.py", "--from=main", "--checkpoint=epoch:2", "--run-dir=branch")
    assert epochs("branch") == epochs("main") and "copy.py" in Path("branch/config.toml").read_text()


def test_a_run_without_a_config_branches_with_its_recipe_named():
    Path("main/config.toml").unlink()
    assert "name its recipe" in refusal("run", "--from=main", "--run-dir=branch")
    engine("run", "tiny.py", "--from=main", "--run-dir=branch", *MAIN, "--set=epochs=5")
    assert torch.load(checkpoints("branch")[-1])["optimizers"][0]["state"][0]["step"] == 25


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--from main --run-dir main", 2, "of its own"),
        ("--from nowhere --run-dir branch", 2, "no checkpoint in"),
        ("--from main --run-dir branch --checkpoint last:2", 1, "average"),
        ("--from main --run-dir branch --checkpoint epoch:9", 1, "keep_epochs"),
        ("--from main --run-dir branch --set lrr=1", 2, "did you mean 'lr'"),
        ("main --checkpoint epoch:1", 2, "--from"),
    ],
)
def test_a_branch_that_cannot_be_made_leaves_nothing(flags, status, message):
    assert message in refusal("run", *flags.split(), status=status) and not Path("branch").exists()


def test_another_run_is_not_taken_for_the_branch():
    engine("run", "tiny.py", "--run-dir=other")
    assert "holds another run" in refusal("run", "--from=main", "--run-dir=other")
