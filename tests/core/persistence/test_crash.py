"""The command is killed at seeded random moments, and must end as if it never had been.

`KILLS=100 pytest -s tests/core/persistence/test_crash.py` is the long version.
"""

import os
import random
import signal
import time
from collections import Counter

import pytest
import torch

from command import checkpoints, engine, json_lines, launched, saved_step, wait_until, write_recipe

pytestmark = pytest.mark.slow

KILLS = int(os.environ.get("KILLS", "6"))
BATCHES = 15
FLAGS = (
    *("--plugin=amp", "--set=amp.dtype=float32", "--set=amp.scaler=true", "--set=amp.growth_interval=3"),
    *("--plugin=gradclip", "--set=gradclip.noise=0.01", "--set=gradclip.norm=1"),
    *("--set=checkpoints.every=2", f"--set=epochs={KILLS}", "--device=cpu"),
)
RECIPE = f"""
import random

import numpy as np


class Noisy(Dataset):
    def __len__(self):
        return {BATCHES} * 4

    def __getitem__(self, number):
        return torch.randn(3) + np.random.rand() + random.random() + number % 3


class Stall:
    '''Holds the run at a step, so that it cannot end before a late kill arrives.'''

    name = "stall"

    @hookimpl
    def pre_step(self, run, step):
        if step.mode == "train" and run.global_train_step >= float(os.environ.get("STALL", "inf")):
            print('stalled', flush=True)
            time.sleep(600)


def recipe():
    model = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 3))
    model.ballast = nn.Parameter(torch.rand(500_000), requires_grad=False)  # so that a save takes time
    return base(
        model=model,
        step=lambda model, batch: (model(batch) - batch).square().mean(),
        train_data=DataLoader(Noisy(), 4, shuffle=True),
        eval_data=[torch.randn(4, 3) for _ in range(3)],
        lr_scheduler=lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999),
        accumulate=2,
        eval_every=5,
        plugins=[Stall()],
    )
"""


def outcome(run_dir):
    state = torch.load(checkpoints(run_dir)[-1], weights_only=True)
    metrics = [line | {"remaining": None} for line in json_lines(run_dir / "metrics.jsonl")]
    return (state["model"], state["optimizers"][0]["state"]), (state["plugins"], state["counters"], metrics)


def kill_once(recipe, run_dir, flag, aim, after, delay, stall):
    """Start the command and kill it, `delay` seconds after it has saved step `after`. Says where it was."""
    log = run_dir.with_name("log")
    log.write_text("")
    with launched("run", recipe, *FLAGS, flag, "--run-dir", run_dir, log=log, STALL=str(stall)) as process:

        def said(words):
            return words in log.read_text()

        def saving():
            return any(run_dir.glob(f"checkpoints/.*.{process.pid}.tmp"))

        def once(condition):
            wait_until(lambda: condition() or said("stalled") or not process.is_alive(), pause=0.0005)

        once(lambda: said("amp:"))
        if aim != "resume":
            once(lambda: said("run directory") and saved_step(run_dir) >= after)
        if aim == "save":
            once(saving)
        time.sleep(delay)
        os.kill(process.pid, signal.SIGKILL)
        process.join()
        assert process.exitcode == -signal.SIGKILL and not said("not exact"), log.read_text()
        if saving():
            return "while writing a checkpoint"
        return "held" if said("stalled") else "in training" if said("run directory") else "while resuming"


@pytest.mark.timeout(240 + 10 * KILLS)
@pytest.mark.parametrize("background", [False, True])
def test_sigkill_at_any_moment_changes_nothing(tmp_path, background):
    flag = f"--set=checkpoints.background={background}"
    recipe, run_dir = write_recipe(tmp_path, RECIPE), tmp_path / "killed"
    chance, hits = random.Random(0), Counter()
    for kill in range(KILLS):  # one to an epoch, so that they spread over the run on any machine
        aim = ("train", "save", "train", "resume", "train", "save")[kill % 6]
        after = kill * BATCHES + chance.randint(-7, 4)
        delay = chance.uniform(0, 0.002 if aim == "save" else 0.02)
        hits[kill_once(recipe, run_dir, flag, aim, after, delay, stall=(kill + 1) * BATCHES - 1)] += 1

    killed_at = saved_step(run_dir)
    assert 0 < killed_at < KILLS * BATCHES
    engine("run", recipe, *FLAGS, flag, "--run-dir", run_dir)
    engine("run", recipe, *FLAGS, "--run-dir", tmp_path / "whole")
    (tensors, rest), (expected_tensors, expected_rest) = outcome(run_dir), outcome(tmp_path / "whole")
    torch.testing.assert_close(tensors, expected_tensors, rtol=0, atol=0)
    assert rest == expected_rest and not any(run_dir.glob("checkpoints/.*"))
    print(f"\n{KILLS} kills in the first {killed_at} of {KILLS * BATCHES} steps: {dict(hits)}")
