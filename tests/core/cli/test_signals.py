"""Stopping the command by a signal or by its time limit."""

import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from command import engine, launched, saved_step, wait_until, weights, write_recipe
from kit import assert_same_weights

pytestmark = pytest.mark.slow

SIGNALLING = """
from collections import Counter
from multiprocessing import active_children

calls = Counter()


def reach(place):
    '''Signals the whole process group when the environment names this visit to the place.'''
    calls[place] += 1
    if os.environ.get("AT") == f"{place} {calls[place]}":
        Path(os.environ["PIDS"]).write_text(" ".join(str(child.pid) for child in active_children()))
        for number in os.environ["SIGNALS"].split():
            os.killpg(0, int(number))
            time.sleep(0.2)


class Saving:
    name = "saving"

    def state_dict(self):
        reach("save")
        return {}

    def load_state_dict(self, state):
        pass


def noting(model, batch):
    reach("step" if model.training else "eval")
    time.sleep(float(os.environ.get("SLOW", 0)))
    return (model(batch) - batch).square().mean()


def recipe(workers: int = 0, start: str | None = None, persistent: bool = False):
    reach("start")
    rows = torch.randn(40, 3)
    options = dict(num_workers=workers, multiprocessing_context=start, persistent_workers=persistent)
    loader = DataLoader(rows, 4, shuffle=True, **options)
    dev = list(rows.split(20))
    return base(step=noting, train_data=loader, eval_data=dev, accumulate=2, plugins=[Saving()])
"""


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    return write_recipe(tmp_path_factory.mktemp("recipe"), SIGNALLING, "signalling.py")


@pytest.fixture(scope="module")
def whole(recipe):
    engine("run", recipe, "--run-dir", recipe.with_name("whole"))
    return weights(recipe.with_name("whole"))


def has_ended(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout.strip()
    return state[:1] in ("", "Z")


def signalled(recipe, folder, at, numbers, *flags):
    """The exit status and the log, once the command and its workers have ended by themselves."""
    env = {
        "AT": at,
        "SIGNALS": " ".join(str(int(number)) for number in numbers),
        "PIDS": str(folder / "pids"),
    }
    with launched("run", recipe, "--run-dir", folder / "run", *flags, log=folder / "log", **env) as process:
        process.join(120)
        wait_until(lambda: all(map(has_ended, (folder / "pids").read_text().split())))
        return process.exitcode, (folder / "log").read_text()


@pytest.mark.parametrize(
    ("number", "at", "workers", "step"),
    [
        (signal.SIGTERM, "step 3", 2, 4),
        (signal.SIGINT, "step 1", 2, 2),
        (signal.SIGUSR1, "step 13", 2, 14),
        (signal.SIGTERM, "eval 1", 0, 10),
        (signal.SIGINT, "save 2", 0, 10),  # the first is the check at the start that the state can be saved
    ],
)
def test_a_signal_to_the_whole_group_loses_nothing(recipe, whole, tmp_path, number, at, workers, step):
    status, log = signalled(recipe, tmp_path, at, [number], "--set", f"workers={workers}")
    assert (status, saved_step(tmp_path / "run")) == (128 + number, step), log
    assert f"stopped by {number.name}" in log and "Traceback" not in log
    engine("run", "--run-dir", tmp_path / "run", "--set", "workers=0")
    assert_same_weights(weights(tmp_path / "run"), whole)


@pytest.mark.parametrize("option", ["start=spawn", "persistent=true"])
def test_other_kinds_of_workers_outlive_the_signal_but_not_the_run(recipe, tmp_path, option):
    status, log = signalled(recipe, tmp_path, "step 1", [signal.SIGTERM], "--set=workers=1", "--set", option)
    assert (status, saved_step(tmp_path / "run")) == (143, 2) and "Traceback" not in log, log


def test_a_second_sigint_quits_at_once_and_the_workers_follow(recipe, tmp_path):
    status, log = signalled(recipe, tmp_path, "step 3", [signal.SIGINT] * 2, "--set", "workers=2")
    assert (status, saved_step(tmp_path / "run")) == (130, 0) and "without saving" in log


def test_a_repeated_sigterm_still_saves(recipe, tmp_path):
    status, _ = signalled(recipe, tmp_path, "step 3", [signal.SIGTERM] * 2)
    assert (status, saved_step(tmp_path / "run")) == (143, 4)


def test_a_signal_during_start_up_exits_and_writes_nothing(recipe, tmp_path):
    status, log = signalled(recipe, tmp_path, "start 1", [signal.SIGUSR1])
    assert status == 138 and "before training began" in log and not (tmp_path / "run").exists()


def test_the_time_limit_stops_and_the_printed_command_finishes(recipe, whole, tmp_path, monkeypatch):
    (folder := tmp_path / "it's $HOME").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("SLOW", "0.1")
    log = engine("run", recipe, "--time-limit", "0.001s", status=143).stderr
    monkeypatch.delenv("SLOW")
    (run_dir,) = folder.glob("runs/*")
    assert "stopped by the time limit" in log and 0 < saved_step(run_dir) < 20
    command = log.splitlines()[-1]
    assert shlex.split(command)[0] == sys.executable
    subprocess.run(command, shell=True, cwd=tmp_path, check=True, timeout=120)
    assert_same_weights(weights(run_dir), whole)


def test_a_time_limit_that_is_not_reached_changes_nothing(recipe, whole, tmp_path):
    handler = signal.getsignal(signal.SIGTERM)
    engine("run", recipe, "--time-limit", "365-00:00:00", "--run-dir", tmp_path)
    assert_same_weights(weights(tmp_path), whole)
    assert signal.getsignal(signal.SIGTERM) is handler


def test_a_signal_during_forward_leaves_no_file(tmp_path):
    recipe = write_recipe(tmp_path, "def forward(model, batch): os.kill(os.getpid(), signal.SIGTERM)")
    engine("run", recipe, "--run-dir", tmp_path / "run")
    out = Path(tmp_path, "out", "dev.npz")
    with launched("forward", tmp_path / "run", "--out", out, log=tmp_path / "log") as process:
        process.join(120)
        assert process.exitcode == 143 and not os.listdir(out.parent)


def test_the_end_of_a_slurm_job_is_the_time_limit(recipe, whole, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time()) + 2))
    monkeypatch.setenv("SLOW", "0.15")
    assert "stopped by the time limit" in engine("run", recipe, "--run-dir", tmp_path, status=143).stderr
    monkeypatch.delenv("SLOW")
    monkeypatch.setenv("SLURM_JOB_END_TIME", "1000")  # it has passed, so the job was given longer
    engine("run", recipe, "--run-dir", tmp_path)
    assert_same_weights(weights(tmp_path), whole)
