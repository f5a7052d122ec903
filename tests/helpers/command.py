"""Ways to run the command in tests, and a small recipe to run it on."""

import contextlib
import json
import multiprocessing
import os
import re
import signal
import sys
import textwrap
import time
from pathlib import Path
from unittest import mock

import torch
from click.testing import CliRunner

from hookloop.cli import main

RECIPE = """
import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from hookloop import Mean, Recipe, hookimpl
from hookloop.data import Batches


def items(count):
    generator = torch.Generator().manual_seed(count)
    return [{"x": torch.randn(2 + n % 5, 3, generator=generator), "seq_tag": f"seq{n}"} for n in range(count)]


def step(model, batch):
    return Mean((model(batch["x"]) - batch["x"]).square().sum(), batch["x_len"].sum())


def forward(model, batch):
    return {"y": model(batch["x"]), "y_len": batch["x_len"]}


def base(lr=0.01, width=8, **fields):
    defaults = dict(
        model=nn.Sequential(nn.Linear(3, width), nn.Dropout(0.2), nn.Linear(width, 3)),
        step=step,
        forward=forward,
        optimizer=lambda model: torch.optim.Adam(model.parameters(), lr),
        train_data=Batches(items(20), max_seqs=4, order="random"),
        eval_data=Batches(items(7), max_seqs=3),
        epochs=2,
    )
    return Recipe(**defaults | fields)


def recipe(lr: float = 0.01, width: int = 8):
    return base(lr, width)
"""


def write_recipe(folder, more="", name="tiny.py"):
    """The small recipe, followed by code that may redefine any part of it."""
    path = Path(folder, name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(RECIPE + textwrap.dedent(more), encoding="utf-8")
    return path


def engine(*args, status=0):
    """Run the command in this process."""
    with mock.patch.dict(os.environ), mock.patch.object(sys, "path", list(sys.path)):
        result = CliRunner().invoke(main, [str(arg) for arg in args], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def refusal(*args, status=2):
    """The one message that the command fails with."""
    output = engine(*args, status=status).output
    assert len(re.findall("(?m)^Error:", output)) == 1 and "Traceback" not in output, output
    return output[output.index("Error:") :]


def checkpoints(run_dir):
    return sorted(Path(run_dir).glob("checkpoints/step-*.pt"))


def saved_step(run_dir):
    return max((int(path.stem.removeprefix("step-")) for path in checkpoints(run_dir)), default=0)


def weights(run_dir):
    return torch.load(checkpoints(run_dir)[-1], weights_only=True)["model"]


def json_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def wait_until(condition, seconds=90, pause=0.02):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(pause)


@contextlib.contextmanager
def launched(*args, log, **env):
    """The command as a process and a group of its own, forked from one that has already imported torch."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo"])
    process = context.Process(target=_become_command, args=([str(arg) for arg in args], log, env))
    process.start()
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.join()


def _become_command(args, log, env):
    os.setsid()
    os.environ.update(env)
    multiprocessing.set_start_method("fork", force=True)
    with open(log, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    main(args)
