"""Which checkpoints stay when a run's options change, and what `best` then gives."""

import shutil
from contextlib import nullcontext

import pytest

from command import checkpoints
from hookloop import Checkpoints, Engine, EngineError, load_weights
from kit import Slope, descent


def step(model, batch):
    """The weight is minus the number of steps. dev/loss is best after two, and dev/wer after four."""
    weight = model(batch)
    return weight if model.training else {"loss": (weight + 2.1).abs(), "wer": (weight + 4.1).abs()}


def build(run_dir, epochs, batches=1, policy=None, **fields):
    recipe = descent([1] * batches, step=step, eval_data=[1], epochs=epochs, **fields).run.recipe
    return Engine(recipe, device="cpu", run_dir=run_dir, checkpoints=Checkpoints(**policy or {}))


def steps(run_dir):
    return [int(path.stem[5:]) for path in checkpoints(run_dir)]


def step_of(run_dir, choice):
    load_weights(model := Slope(), run_dir, checkpoint=choice)
    return -model.weight.item()


@pytest.mark.parametrize(
    ("before", "after", "kept", "spare"),
    [
        ({"keep_epochs": [3, 8]}, {}, [2, 3, 8], [3]),
        ({"keep_epochs": [3]}, {"keep_epochs": [3, 9]}, [2, 3, 9], []),
        ({"keep_best": 3}, {}, [1, 2, 3], [1, 3]),
        ({}, {"keep_best": 0}, [2], [2]),
        ({}, {"mode": "max"}, [2], [2]),
        ({}, {"metric": "dev/wre"}, [2], [2]),
        ({"keep_last": 4}, {}, [2], []),
    ],
)
def test_what_the_old_options_kept_stays_and_is_named_once(tmp_path, caplog, before, after, kept, spare):
    build(tmp_path, 8, policy=before).train()
    for epochs in (10, 12):
        build(tmp_path, epochs, policy=after).train()
    assert steps(tmp_path) == [*kept, 11, 12]
    notes = [text.partition("need them: ")[2] for text in caplog.messages if "may remove" in text]
    assert notes == [", ".join(f"{tmp_path}/checkpoints/step-{n:010}.pt" for n in spare)] * bool(spare)


def test_a_misspelt_monitor_costs_no_checkpoint(tmp_path):
    build(tmp_path, 8).train()
    with pytest.raises(EngineError, match="monitor is 'dev/los'"):
        build(tmp_path, 10, monitor="dev/los").train()
    build(tmp_path, 10).train()
    assert step_of(tmp_path, "best") == 2


@pytest.mark.parametrize("layout", [{"epochs": 8}, {"epochs": 1, "batches": 8, "eval_every": 1}])
def test_best_is_the_best_or_says_which_one_is_gone(tmp_path, layout):
    build(tmp_path / "none", **layout, policy={"keep_best": 0}).train()
    with pytest.raises(EngineError, match=r"the best by dev/loss was 0.1 at step 2.* is gone"):
        step_of(tmp_path / "none", "best")
    build(tmp_path / "other", **layout).train()
    build(tmp_path / "other", **layout | {"epochs": 9}, monitor="dev/wer").train()
    with pytest.raises(EngineError, match=r"the best by dev/wer was 0.1 at step 4.* is gone"):
        step_of(tmp_path / "other", "best")


def test_a_best_file_that_is_moved_away_gives_up_its_place_and_can_come_back(tmp_path):
    build(tmp_path, 2).train()
    best = checkpoints(tmp_path)[1]
    build(tmp_path, 3).train()
    moved = shutil.move(best, tmp_path / "shipped.pt")
    build(tmp_path, 8).train()
    assert steps(tmp_path) == [3, 7, 8]
    shutil.move(moved, best)
    assert step_of(tmp_path, "best:2") == 2.5


def test_unscored_evaluations_are_passed_over(tmp_path, caplog):
    scored = {"forward": lambda model, batch: model.weight, "score_every": 3, "monitor": "dev/far"}
    build(tmp_path, 10, score=lambda rows: {"far": abs(float(rows[0]["output"]) + 5)}, **scored).train()
    assert step_of(tmp_path, "best") == 6 and not caplog.text


@pytest.mark.parametrize("is_open", [False, True])
def test_going_back_within_a_directory_is_refused(tmp_path, is_open):
    build(tmp_path / "run", 8).train()
    engine = build(tmp_path / "run", 9)
    with (
        pytest.raises(EngineError, match=r"holds step 2.*branch"),
        engine.open() if is_open else nullcontext(),
    ):
        engine.load(tmp_path / "run", "best")
        engine.train()
    assert steps(tmp_path / "run") == [2, 7, 8]
    engine.load(tmp_path / "run")
    assert len(engine.train()) == 9

    branch = build(tmp_path / "branch", 3)
    branch.load(tmp_path / "run", "best")
    assert len(branch.train()) == 3 and step_of(tmp_path / "branch", "last") == 3
