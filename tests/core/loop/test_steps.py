"""An app that drives the loop: `Engine.steps`, `Engine.save`, pauses and interrupts."""

import dataclasses
import itertools
import json
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from hookloop import Checkpoints, Engine, EngineError, Recipe, hookimpl, load_weights
from hookloop.data import Batches
from kit import Events, Interrupt, Slope, apply, assert_same_weights, cross_entropy, descent, network, points


def classifier(*plugins, run_dir=None, checkpoints=None, **loader):
    """Dropout and shuffling draw from the global generator. An epoch has 6 windows."""
    data = DataLoader(points(), 4, shuffle=True, **loader)
    recipe = Recipe(
        model=network(batch_norm=True),
        step=cross_entropy,
        train_data=data,
        eval_data=DataLoader(points(), 8),
        epochs=2,
        schedule=lambda learning_rate, updates: learning_rate / (1 + updates),
    )
    options = {"run_dir": run_dir, "checkpoints": checkpoints or Checkpoints()}
    return Engine(recipe, plugins=plugins, device="cpu", **options)


def trained(**options):
    engine = classifier(**options)
    return engine.train(), engine.run.model


def saved_steps(run_dir):
    return sorted(int(path.stem[5:]) for path in run_dir.glob("checkpoints/*.pt"))


def draws():
    return random.random(), np.random.rand(), torch.rand(()).item()


def test_the_steps_are_train_whatever_the_caller_does_between_them():
    history, model = trained()
    engine, kinds = classifier("progress", "earlystop"), []
    for event in engine.steps():
        kinds.append((event.kind, engine.run.updates))
        engine.evaluate(engine.run.recipe.train_data)
        next(iter(engine.run.recipe.train_data))
        engine.run.model.eval()(torch.randn(3, 5))
        draws()
    assert kinds == [("step", n) for n in range(1, 13)] and engine.done
    assert engine.train() == history
    assert_same_weights(engine.run.model, model)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_modes_do_not_reach_the_next_update_nor_the_engines_the_caller(mode):
    _, model = trained()
    steps = (engine := classifier()).steps()
    with mode():
        before = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")
        for _ in steps:
            assert (torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")) == before
    assert_same_weights(engine.run.model, model)


@pytest.mark.parametrize("leave", ["close", "break", "train", "save"])
@pytest.mark.parametrize("after", [4, 6, 12])
def test_leaving_saves_what_training_had_and_the_resume_is_exact(leave, after, tmp_path):
    history, model = trained()
    engine = classifier(events := Events(), run_dir=tmp_path / "run")
    steps = engine.steps()
    list(itertools.islice(steps, after))
    engine.run.model.eval()
    draws()
    if leave == "save":
        path = engine.save()
        assert not engine.run.model.training
        (tmp_path / "copy/checkpoints").mkdir(parents=True)
        (tmp_path / "copy/checkpoints" / path.name).write_bytes(path.read_bytes())
    elif leave == "train":
        assert engine.train() == history
    else:
        steps.close() if leave == "close" else (steps := None)
        assert saved_steps(tmp_path / "run")[-1] == after and events.all[-1].outcome == "stopped"
    resumed = classifier(run_dir=tmp_path / ("copy" if leave == "save" else "run"))
    assert resumed.train() == history
    assert_same_weights(resumed.run.model, model)


def test_closing_raises_what_the_save_raises(tmp_path):
    class Full:
        name = "full"

        @hookimpl
        def post_save(self):
            raise OSError("no space")

    next(steps := classifier(Full(), run_dir=tmp_path).steps())
    with pytest.raises(OSError, match="no space"):
        steps.close()


def test_nothing_is_read_ahead():
    queue = []
    recipe = Recipe(model=Slope(), step=apply, train_data=iter(queue.pop, None))
    recipe.optimizer = torch.optim.SGD(recipe.model.parameters(), 1)
    steps = Engine(recipe).steps()
    for gradient, weight in (1, -1), (10, -11):
        queue.append(gradient)
        next(steps)
        assert recipe.model.weight.item() == weight


@pytest.mark.parametrize("pause", ["steps", "stop", "max_updates"])
def test_a_pause_reads_nothing_again_and_the_caller_gets_fresh_random_numbers(pause):
    reads, ours, theirs = [], [], []

    class Counted:
        def __iter__(self):
            return (reads.append(number) or number for number in range(6))

    def step(model, batch):
        ours.extend(draws())
        if pause == "stop":
            engine.run.request_stop()
        return model(1.0)

    recipe = Recipe(model=Slope(), step=step, train_data=Counted(), epochs=1)
    steps = (engine := Engine(recipe)).steps() if pause == "steps" else None
    engine = engine if steps else Engine(recipe)
    for updates in range(1, 6):
        recipe.max_updates = updates if pause == "max_updates" else None
        next(steps) if steps else engine.train()
        theirs.extend(draws())
    assert reads == list(range(5)) and len(set(theirs)) == 15
    # A run that is done in one go leaves its streams to the caller, as a hand-written loop does.
    assert set(ours).isdisjoint(theirs) or pause == "max_updates"


@pytest.mark.slow
@pytest.mark.parametrize("how", ["evaluate", "iterate"])
def test_persistent_workers_keep_their_place_when_they_are_used_meanwhile(how):
    options = {"num_workers": 1, "persistent_workers": True}
    _, model = trained(**options)
    engine = classifier(**options)
    for _ in engine.steps():
        if engine.run.updates in (2, 9):
            data = engine.run.recipe.train_data
            engine.evaluate(data) if how == "evaluate" else next(iter(data))
    assert_same_weights(engine.run.model, model)


@pytest.mark.parametrize("how", ["evaluate", "iterate"])
def test_batches_keep_their_place_when_they_are_used_meanwhile(how):
    def order(meddle):
        data, seen = (
            Batches([{"x": torch.tensor([n + 0.0])} for n in range(8)], max_seqs=2, order="random"),
            [],
        )

        def step(model, batch):
            seen.extend(batch["x"].flatten().tolist() * model.training)
            return model(batch["x"])

        engine = Engine(Recipe(model=Slope(), step=step, train_data=data, epochs=2))
        for _ in engine.steps():
            if meddle:
                engine.evaluate(data) if how == "evaluate" else next(iter(data))
        return seen

    assert order(meddle=True) == order(meddle=False)


@pytest.mark.slow
def test_an_iterator_that_is_open_at_exit_saves_nothing_and_does_no_harm(tmp_path):
    code = f"""if True:
        from tests.core.loop.test_steps import *
        steps = classifier("progress", run_dir={str(tmp_path)!r}, num_workers=1).steps()
        next(steps)"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr, saved_steps(tmp_path)) == (0, "", [])


@pytest.mark.parametrize("background", [False, True])
def test_save_always_writes_what_is_in_memory(background, tmp_path):
    engine = classifier(run_dir=tmp_path, checkpoints=Checkpoints(background=background))
    assert engine.save().name == "step-0000000000.pt"
    for _ in itertools.islice(steps := engine.steps(), 2):
        assert engine.save().exists()
    history = engine.train()
    lines = (tmp_path / "metrics.jsonl").read_text()
    engine.run.model[0].bias.detach().fill_(7)
    load_weights(model := network(batch_norm=True), engine.save())
    assert model[0].bias[0] == 7 and steps.gi_frame is None
    # An engine that has not trained saves the run as it finds it, and not its own initial weights.
    load_weights(model, classifier(run_dir=tmp_path).save())
    assert model[0].bias[0] == 7 and (tmp_path / "metrics.jsonl").read_text() == lines
    assert classifier(run_dir=tmp_path).train() == history


def test_save_keeps_a_state_that_is_newer_than_the_directorys_and_refuses_an_older(tmp_path):
    ahead = classifier()
    older = ahead.state_dict()
    ahead.train()
    next(classifier(run_dir=tmp_path).steps())
    (engine := classifier(run_dir=tmp_path)).load_state_dict(ahead.state_dict())
    load_weights(model := network(batch_norm=True), engine.save())
    assert_same_weights(model, ahead.run.model)
    (engine := classifier(run_dir=tmp_path)).load_state_dict(older)
    with pytest.raises(EngineError, match="going back"):
        engine.save()


def test_save_keeps_the_work_before_an_error(tmp_path):
    def step(model, batch):
        if model.training and next(calls) == 9:
            raise ValueError
        return cross_entropy(model, batch)

    calls, recipe = itertools.count(1), dataclasses.replace(classifier().run.recipe, step=step)
    with pytest.raises(ValueError):
        (engine := Engine(recipe, device="cpu", run_dir=tmp_path)).train()
    assert engine.save().name == "step-0000000008.pt"
    classifier(run_dir=tmp_path).train()
    lines = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert [line["step"] for line in lines if line["kind"] == "step"] == list(range(1, 13))


def test_an_iterator_keeps_the_lock_when_it_outlasts_open(tmp_path):
    with (engine := classifier(run_dir=tmp_path)).open():
        next(steps := engine.steps())
    with pytest.raises(EngineError, match="in use"):
        classifier(run_dir=tmp_path).train()
    steps.close()
    assert len(list(classifier(run_dir=tmp_path).steps())) == 11


def test_closing_saves_an_edit_that_was_made_after_a_save_in_inference_mode(tmp_path):
    engine = classifier(run_dir=tmp_path, checkpoints=Checkpoints(background=True))
    next(steps := engine.steps())
    with torch.inference_mode():
        engine.save()
    engine.run.model[0].bias.detach().fill_(7)
    steps.close()
    load_weights(model := network(batch_norm=True), tmp_path)
    assert model[0].bias[0] == 7


def test_a_resumed_run_can_be_evaluated_before_its_first_step(tmp_path):
    next(classifier(run_dir=tmp_path).steps())
    steps = (engine := classifier(run_dir=tmp_path)).steps()
    engine.evaluate(engine.run.recipe.eval_data)
    assert len(list(steps)) == 11


def test_a_branch_made_by_load_does_not_write_into_the_other_runs_tracker(tmp_path):
    class Tracker:
        name, tracker = "tracker", True

        def __init__(self, run_id):
            self.run_id = run_id

        def state_dict(self):
            return {"id": self.run_id}

        def load_state_dict(self, state):
            self.run_id = state["id"]

    next(classifier(Tracker("main"), run_dir=tmp_path / "main").steps())
    for name in "branch", "main":
        engine = classifier(tracker := Tracker("branch"), run_dir=tmp_path / name)
        engine.load(tmp_path / "main")
        engine.train()
        assert tracker.run_id == name


def test_save_needs_a_run_directory_and_a_hook_has_to_ask(tmp_path):
    with pytest.raises(EngineError, match="run_dir"):
        classifier().save()
    engine = descent([1], step=lambda model, batch: engine.save(), run_dir=tmp_path)
    with pytest.raises(EngineError, match="request_save"):
        engine.train()


def test_a_save_can_be_requested(tmp_path):
    def step(model, batch, run):
        if run.updates == 2:
            run.request_save()
        return model(batch)

    descent([1] * 5, step=step, run_dir=tmp_path).train()
    assert saved_steps(tmp_path) == [3, 5]


@pytest.mark.parametrize(("error", "calls"), [(KeyboardInterrupt, 7), (ValueError, 9)])
def test_an_interrupt_keeps_the_work_since_the_checkpoint_and_an_error_does_not(error, calls, tmp_path):
    seen = []

    def step(model, batch):
        seen.append(batch)
        if len(seen) == 6:
            raise error
        return model(batch)

    engine = descent([1] * 3, step=step, epochs=2, run_dir=tmp_path)
    with pytest.raises(error):
        engine.train()
    engine.train()
    assert (len(seen), engine.run.model.weight.item()) == (calls, -6)
    lines = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert [line["step"] for line in lines if line["kind"] == "step"] == [1, 2, 3, 4, 5, 6]


def test_after_an_interrupt_a_checkpoint_of_another_job_still_wins(tmp_path):
    def step(model, batch):
        if model.weight.item() == -4:
            raise KeyboardInterrupt
        return model(batch)

    engine = descent([1] * 3, step=step, epochs=3, run_dir=tmp_path)
    with pytest.raises(KeyboardInterrupt):
        engine.train()
    descent([2] * 3, [Interrupt(4)], epochs=3, run_dir=tmp_path).train()
    engine.train()
    assert engine.run.model.weight.item() == -3 - 8 - 2
