"""What plugins can see and do: `pre_train`, `post_step`, the read-only run and its members."""

import logging

import pytest
import torch
from torch import nn

from hookloop import Engine, EngineError, Mean, Recipe, hookimpl
from kit import Events, Interrupt, Slope, descend, descent


class Listener:
    name = "listener"

    def __init__(self):
        self.heard = []


def test_pre_train_comes_once_for_each_start_after_the_resume_and_draws_nothing_away(tmp_path):
    class Begin(Listener):
        @hookimpl
        def pre_train(self, run):
            self.heard.append((run.updates, run.model.weight.item(), run.model.training, list(run.eval_sets)))
            torch.rand(())

    def noisy(*plugins, **fields):
        torch.manual_seed(0)
        return descend(
            [1] * 3, plugins, step=lambda m, b: m(b) + 0 * m(drawn.append(torch.rand(())) or b), **fields
        )

    begin, drawn = Begin(), []
    for plugins in [Interrupt(2)], [], []:
        noisy(begin, *plugins, run_dir=tmp_path, eval_data={"news": [1]})
    assert begin.heard == [(0, 0, True, ["news"]), (2, -2, True, ["news"])]
    resumed, drawn = drawn[:3], []
    noisy()
    assert resumed == drawn


def test_post_step_sees_each_turn_and_can_replace_its_result():
    class Double(Listener):
        @hookimpl
        def post_step(self, run, step):
            self.heard.append((step.mode, run.data_name, step.turn))
            step.result = Mean(2 * step.result.total, step.result.count)

    def step(model, batch):
        for name in "ab":
            yield name, Mean(model[name](batch), 1)

    model, double = nn.ModuleDict({"a": Slope(), "b": Slope()}), Double()
    optimizers = {name: torch.optim.SGD(part.parameters(), 1) for name, part in model.items()}
    recipe = Recipe(model=model, step=step, optimizer=optimizers, train_data=[3], eval_data={"news": [1]})
    (record,) = (engine := Engine(recipe, plugins=[double])).train()
    engine.evaluate([1])
    places = [("train", "train"), ("eval", "news"), ("eval", None)]
    assert double.heard == [(*place, turn) for place in places for turn in "ab"]
    assert (model["b"].weight.item(), record["news/a/loss"]) == (-6, -12)


def test_a_steps_generator_differs_by_batch_and_repeats_in_a_resume_and_in_each_evaluation(tmp_path):
    class Noise(Listener):
        @hookimpl
        def pre_step(self, step):
            self.heard.append((step.mode, torch.rand((), generator=step.generator("noise")).item()))

    fields = {"epochs": 2, "accumulate": 2, "eval_data": [1, 1]}
    descend([1] * 4, [whole := Noise()], **fields)
    parts = Noise()
    for plugins in [Interrupt(3)], []:
        descend([1] * 4, [parts, *plugins], run_dir=tmp_path, **fields)
    assert parts.heard == whole.heard and len(whole.heard) == 12 and len(set(whole.heard)) == 10


@pytest.mark.parametrize("name", ["optimizers", "model", "recipe", "updates", "epoch", "finished", "data"])
def test_the_run_is_read_only(name):
    run = descent([1]).run
    with pytest.raises(AttributeError, match=f"run.{name} is read-only"):
        setattr(run, name, getattr(run, name))


@pytest.mark.parametrize("hook", ["pre_train", "post_step", "post_save", "strategy"])
def test_a_method_that_is_named_like_any_hook_needs_the_decorator(hook):
    plugin = type("Plain", (), {"name": "plain", hook: lambda self: None})()
    with pytest.raises(EngineError, match="lacks @hookimpl"):
        descent([1], [plugin])


def test_the_trace_is_shown_loading_evaluation_scoring_and_saving(tmp_path):
    calls = []

    def trace(place, owner, function):
        return lambda *arguments: calls.append(place) or function(*arguments)

    fields = {"eval_data": [torch.ones(1)], "forward": lambda m, b: b, "score": lambda rows: {"n": len(rows)}}
    recipe = Recipe(model=Slope(), step=lambda m, b: m(b), train_data=[1], **fields)
    Engine(recipe, trace=trace, run_dir=tmp_path).train()
    assert set(calls) >= {"loading data", "step function", "evaluation", "scoring", "saving"}


def scored(run_dir=None, plugins=(), **fields):
    names = []
    fields |= {"forward": lambda m, b: b, "score": lambda rows, name: names.append(name) or {"far": 1}}
    engine = descent(
        [1] * 4, plugins, run_dir=run_dir, eval_data=[torch.ones(1)], monitor="dev/far", **fields
    )
    return engine, engine.train(), names


def test_score_runs_in_every_nth_evaluation_and_in_the_last_also_across_a_resume(tmp_path):
    engine, history, names = scored(epochs=7, score_every=3)
    assert [each["epoch"] for each in history if "dev/far" in each] == [3, 6, 7] and names == ["dev"] * 3
    engine.evaluate([torch.ones(1)])
    assert names[-1] is None
    scored(tmp_path, [Interrupt(18)], epochs=7, score_every=3)
    assert scored(tmp_path, epochs=7, score_every=3)[1] == history


def test_the_last_evaluation_is_scored_when_eval_every_has_made_it_already():
    _, history, names = scored(plugins=[events := Events()], eval_every=2, score_every=5)
    assert "dev/far" in history[-1] and names == ["dev"]
    assert ["dev/far" in each.metrics for each in events.all if each.kind == "eval"] == [False, False, True]


@pytest.mark.parametrize("eval_every", [None, 2])
def test_the_evaluation_at_which_a_plugin_finishes_the_run_is_scored(eval_every):
    fields = {"forward": lambda m, b: b, "score": lambda rows: {"far": 1}, "eval_data": [torch.ones(1)]}
    fields |= {"monitor": "dev/loss", "monitor_mode": "max", "eval_every": eval_every}
    engine = descent([1] * 4, ["earlystop", events := Events()], epochs=20, score_every=9, **fields)
    engine.train()
    assert engine.run.finished and engine.run.updates == 6 * (eval_every or 4)
    assert ["dev/far" in each.metrics for each in events.all if each.kind == "eval"] == [False] * 6 + [True]


def test_score_is_not_called_without_rows():
    engine = descent([1], forward=lambda m, b: None, score=lambda rows: {"wer": 0})
    with pytest.raises(EngineError, match="no rows"):
        engine.evaluate([1])


def test_a_models_package_turns_its_plugin_on(caplog):
    from transformers.pytorch_utils import Conv1D

    class Own(Conv1D):
        pass

    caplog.set_level(logging.INFO, "hookloop")
    recipe = Recipe(model=nn.Sequential(Own(2, 2)), step=lambda model, batch: None)
    assert Engine(recipe, without=["transformers"]).run.settings["plugins"] == [] and not caplog.text
    assert Engine(recipe).run.settings["plugins"] == ["transformers"]
    assert "--no-plugin transformers" in caplog.text
