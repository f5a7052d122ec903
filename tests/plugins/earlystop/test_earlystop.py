"""When it finishes a run, and what a resume makes of its count."""

import json
import math

import pytest
from torch.optim import SGD

from command import engine as command
from command import json_lines, write_recipe
from hookloop import Engine, EngineError, Recipe
from hookloop.testing import check_plugin
from hookloop_earlystop import EarlyStop
from kit import Interrupt, Slope


def engine(values, *plugins, run_dir=None, device="cpu", **fields):
    """dev/value and dev/loss go through `values`, one for each update."""

    def step(model, batch):
        if model.training:
            return model(1.0)
        return dict.fromkeys(["loss", "value"], values[made.run.updates - 1])

    defaults = {"train_data": [0], "eval_data": [0], "epochs": len(values), "monitor": "dev/value"}
    recipe = Recipe(model=Slope(), step=step, **defaults | fields)
    made = Engine(recipe, plugins=plugins, device=device, run_dir=run_dir)
    return made


@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize(
    ("values", "min_delta", "epochs"),
    [
        ([5, 4, 4, 4, 1], 0, 4),
        ([5, 6, 4, 6, 5, 1], 0, 5),
        ([5, 4, 3, 2, 3], 0, None),
        ([5, 4.5, 4, 1], 1, 3),
        ([5, 4.25, 3.5, 3, 3, 1], 1, 5),  # small gains add up
        ([math.nan, 5, -math.inf, math.nan, 1], 0, 4),
        ([math.nan, math.nan, 1], 0, 2),
    ],
)
def test_it_finishes_after_its_patience(values, min_delta, epochs, mode):
    values = values if mode == "min" else [-value for value in values]
    made = engine(values, EarlyStop(2, min_delta), monitor_mode=mode)
    assert len(made.train()) == (epochs or len(values))
    assert "dev/value" in made.run.finished if epochs else made.run.finished is None


def test_evaluations_within_an_epoch_count_and_the_callers_do_not(accelerator):
    fields = {"train_data": [0] * 9, "epochs": 1, "eval_every": 2, "device": accelerator}
    made = engine([9, 1] + [5] * 7, EarlyStop(2), Interrupt(3), **fields)
    made.train()
    for _ in range(3):
        made.evaluate([0])
    made.train()
    assert made.run.updates == 6
    assert made.run.finished == "dev/value has not improved on 1 (step 2) in 2 evaluations"


@pytest.mark.parametrize("stop", [1, 2, 3, 4])
def test_a_resume_keeps_the_count_and_a_reopened_run_starts_it_again(stop, tmp_path):
    values = [5, 1, 2, 3, 4, 2, 2, 2, 0]
    engine(values, EarlyStop(3), Interrupt(stop), run_dir=tmp_path).train()
    for _ in range(2):
        assert len(engine(values, EarlyStop(3), run_dir=tmp_path).train()) == 5
    assert len(engine(values, EarlyStop(3), run_dir=tmp_path).train(reopen=True)) == 8


@pytest.mark.parametrize(("monitor", "epochs"), [("dev/wer", 9), ("dev/value", 3)])
def test_evaluations_without_the_monitor_are_passed_over(monitor, epochs):
    fields = {
        "forward": lambda model, batch: model.weight,
        "score": lambda rows: {"wer": 1},
        "score_every": 3,
    }
    assert len(engine([1] * 20, EarlyStop(2), monitor=monitor, **fields).train()) == epochs


def test_another_monitor_starts_anew(tmp_path):
    values = [1, 9, 8, 7, 6]
    engine(values, EarlyStop(2), run_dir=tmp_path, epochs=2).train()
    assert len(engine(values, EarlyStop(2), run_dir=tmp_path, monitor="dev/loss").train()) == 5


@pytest.mark.parametrize(("sets", "name"), [([0], "dev"), ({"a": [0], "dev": [0]}, "dev"), ({"a": [0]}, "a")])
def test_without_a_monitor_it_goes_by_the_loss(sets, name):
    made = engine([1, 2, 3], EarlyStop(1), monitor=None, eval_data=sets)
    assert len(made.train()) == 2 and made.run.finished.startswith(f"{name}/loss")


def test_a_step_with_turns_needs_a_monitor():
    def step(model, batch):
        yield "d", model(batch)

    def build(monitor):
        fields = {"train_data": [1.0], "eval_data": [-1.0], "epochs": 9, "monitor": monitor}
        recipe = Recipe(model=Slope(), step=step, optimizer=lambda m: {"d": SGD(m.parameters())}, **fields)
        return Engine(recipe, plugins=[EarlyStop(2)], device="cpu")

    assert len(build("dev/d/loss").train()) == 3
    with pytest.raises(EngineError, match="monitor to one of dev/d/loss"):
        build(None).train()


def test_a_recipe_that_never_evaluates_gets_a_warning(caplog):
    assert len(engine([1, 2, 3], EarlyStop(1), monitor=None, eval_data=None).train()) == 3
    assert "does nothing without eval_data" in caplog.text


@pytest.mark.parametrize(
    "options",
    [{"patience": 0}, {"patience": 1.5}, {"patience": True}, {"min_delta": -1}, {"min_delta": math.nan}],
)
def test_a_bad_option_is_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        EarlyStop(**options)


def test_the_command_leaves_a_finished_run_alone_until_it_is_reopened(tmp_path):
    flags = (
        "--plugin=earlystop",
        "--set=earlystop.patience=1",
        "--set=earlystop.min_delta=9",
        "--set=epochs=9",
    )
    for said in (": dev/loss has not improved", "--reopen"):
        assert said in command("run", write_recipe(tmp_path), *flags, "--run-dir", tmp_path / "run").stderr
    (run,) = json.loads(command("runs", tmp_path / "run", "--json").stdout)
    assert (run["state"], run["epoch"]) == ("done", 2) and "dev/loss" in run["reason"]
    command("run", tmp_path / "run", "--reopen")
    assert [entry["epoch"] for entry in json_lines(tmp_path / "run/starts.jsonl")] == [1, 2, 2, 3]


@pytest.mark.slow
def test_it_conforms_on_two_ranks():
    assert check_plugin(EarlyStop(), observer=True, ranks=True) == {}
