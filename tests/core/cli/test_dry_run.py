"""What `--dry-run` and `--trace` say of padding and of turns."""

import re
from pathlib import Path

import pytest

from command import engine

RECIPE = """
import torch
from hookloop import Mean, Recipe

def step(model, batch):
    for name in "dg":
        values = model[name](batch["input_ids"]).sum(-1) * batch["attention_mask"]
        yield name, Mean(values.sum(), len(values))

def recipe(short: int = 100):
    mask = (torch.arange(400) < torch.tensor([[400], [short]])).long()
    model = torch.nn.ModuleDict({name: torch.nn.Embedding(2, 1) for name in "dg"})
    optimizers = {name: torch.optim.SGD(model[name].parameters()) for name in "dg"}
    data = [{"input_ids": mask, "attention_mask": mask}] * 3
    return Recipe(model=model, step=step, optimizer=optimizers, train_data=data)
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("gan_recipe.py").write_text(RECIPE)


@pytest.mark.parametrize(
    ("flags", "padding", "advised"),
    [
        ([], "37.5%", True),
        (["--set", "short=360"], "5.0%", False),
        (["--plugin", "microbatch"], "37.5%", False),
    ],
)
def test_a_dry_run_gives_the_padding_of_any_data_and_each_turns_loss(flags, padding, advised):
    text = engine("run", "gan_recipe.py", "--dry-run", *flags).stdout
    assert f"3 batches, {padding} padding" in text and ("--plugin microbatch" in text) == advised
    assert re.search(r"trial +d/loss \S+, g/loss \S+ over 2 updates", text)


def test_a_trace_has_rows_for_the_step_function_backward_and_the_optimizer():
    log = engine("run", "gan_recipe.py", "--trace", "--run-dir", "run").stderr
    rows = re.findall(r"(step function|backward|optimizer_step) +\((?:recipe|default \w+)\) +(\d+)", log)
    assert rows == [("step function", "3"), ("backward", "6"), ("optimizer_step", "6")]


def test_a_dry_run_spells_out_control_characters():
    Path("odd_recipe.py").write_text(
        RECIPE.replace("train_data=data", r"train_data=data, eval_data={'a\ab': data}")
    )
    assert r"a\x07b" in engine("run", "odd_recipe.py", "--dry-run").stdout


def test_a_dry_run_takes_a_monitor_and_lists_the_hooks_outside_an_update():
    Path("scored_recipe.py").write_text(
        RECIPE.replace("train_data=data", "train_data=data, eval_data=data, monitor='dev/g/loss'")
    )
    text = engine("run", "scored_recipe.py", "--dry-run", "--plugin", "ema", "--plugin", "earlystop").stdout
    assert "over 2 updates" in text and re.search(r"eval_ctx +ema", text)
