"""Scores of a whole set, the monitor, and the weights that are scored."""

import json
from contextlib import contextmanager

import jiwer
import numpy as np
import pytest
import schedulefree
import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from command import checkpoints, json_lines
from hookloop import Checkpoints, Engine, EngineError, Recipe, hookimpl, load_weights
from hookloop.data import Batches
from kit import Events, Interrupt, Slope, assert_same_weights, cross_entropy, descent, network, points

SAID = ["the cat sat", "on", "a very long mat indeed", "ünd so"]
HEARD = ["the cat", "off", "a very long mat indeed", "ünd so on"]


def recognizer(**fields):
    items = [{"x": np.ones(len(text), np.float32), "seq_tag": str(n)} for n, text in enumerate(SAID)]
    defaults = {
        "step": lambda model, batch: model(batch.pop("x").sum()),
        "forward": lambda model, batch: {
            "text": [HEARD[int(tag)] for tag in batch["seq_tag"]],
            "size": batch["x_len"],
            "frames": batch.pop("x"),
        },
        "score": lambda rows: {"wer": jiwer.wer(SAID, [row["text"] for row in rows])},
        "train_data": Batches(items, max_seqs=3),
        "eval_data": {"dev/clean": Batches(items, max_seqs=3)},
    }
    return Recipe(model=Slope(), **defaults | fields)


def test_a_score_is_that_of_the_whole_set_and_its_rows_can_be_read(tmp_path):
    engine = Engine(recipe := recognizer(), plugins=["progress"], device="cpu", run_dir=tmp_path)
    assert engine.train()[0]["dev/clean/wer"] == 3 / 11
    assert engine.evaluate(iter(list(recipe.train_data)))["wer"] == 3 / 11
    (path,) = (tmp_path / "rows").iterdir()
    assert path.name == "dev%2Fclean.jsonl" and "ünd" in path.read_text("utf-8")
    assert json_lines(path)[1] == {"text": "off", "size": 2, "seq_tag": "1", "seq_idx": 1}


def test_a_score_leaves_the_random_streams_alone():
    engine = Engine(recognizer(score=lambda rows: {"a": torch.rand(()), "b": np.float32(1)}), device="cpu")
    before = torch.get_rng_state()
    scores = engine.evaluate(engine.run.recipe.train_data)
    assert torch.equal(before, torch.get_rng_state()) and set(map(type, scores.values())) == {float}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"score": lambda rows: 0.5}, "must return a mapping"),
        ({"score": lambda rows: {"wer": "low"}}, "score's 'wer' must be a scalar"),
        ({"score": lambda rows: {"loss": 1}}, "both give 'loss'"),
        ({"score": lambda rows, name, more: {}}, r"score\(rows, name\)"),
        ({"forward": lambda model, batch: batch["seq_tag"]}, 'or a mapping such as {"text"'),
        ({"forward": None}, "needs a `forward`"),
        ({"monitor": "dev/wer", "eval_data": None}, "eval_data, and the recipe has none"),
        ({"monitor_mode": "low"}, "monitor_mode"),
        ({"test_data": {"dev/clean": [1]}}, "would hide"),
        ({"monitor": "dev/wer", "monitor_mode": "max", "lr_scheduler": ReduceLROnPlateau}, "must be 'max'"),
    ],
)
def test_a_mistake_is_named(fields, message):
    with pytest.raises(EngineError, match=message):
        Engine(recognizer(**fields), device="cpu").train()


def peaked(model, batch):
    return {"loss": model(batch), "near": -(model(batch) + 3.25).abs()}


def test_the_plateau_follows_the_monitor():
    def plateau(optimizer):
        return ReduceLROnPlateau(optimizer, "max", factor=0.5, patience=0)

    fields = {"monitor": "dev/near", "monitor_mode": "max", "lr_scheduler": plateau}
    history = descent([1], step=peaked, eval_data=[1], epochs=5, **fields).train()
    assert [each["dev/loss"] for each in history] == [-1, -2, -3, -4, -4.5]


def test_a_misspelt_monitor_costs_no_training(tmp_path):
    fields = {"step": peaked, "eval_data": [1], "run_dir": tmp_path}
    with pytest.raises(EngineError, match="'near', and evaluation gave dev/loss, dev/near"):
        descent([1, 1], monitor="near", **fields).train()
    history = descent([1, 1], [events := Events()], monitor="dev/near", **fields).train()
    assert history[0]["dev/loss"] == -2 and not events.windows


class Doubling:
    name, entered = "doubling", 0

    @hookimpl
    @contextmanager
    def eval_ctx(self, run):
        self.entered += 1
        run.model.weight.data.mul_(2)
        try:
            yield
        finally:
            run.model.weight.data.div_(2)


def test_what_was_scored_is_loaded_and_what_was_trained_is_resumed(tmp_path):
    def engine(epochs):
        return descent([1], [Doubling()], eval_data=[1, 1], epochs=epochs, run_dir=tmp_path)

    assert [each["dev/loss"] for each in engine(2).train()] == [-2, -4]
    for path, choice, expected in (
        (tmp_path, "last", -4),
        (tmp_path, "last:2", -3),
        (checkpoints(tmp_path)[0], "last", -2),
    ):
        load_weights(model := Slope(), path, checkpoint=choice)
        assert model.weight.item() == expected
    again = engine(3)
    assert again.evaluate([1]) == {"loss": -4} and again.state_dict()["model"]["weight"].item() == -2
    again.load(tmp_path, "last:2")
    assert again.evaluate([1]) == {"loss": -3}
    assert again.train()[-1]["dev/loss"] == again.evaluate([1])["loss"] == -6


def test_a_pass_of_forward_enters_once_and_leaves_for_training():
    engine = descent([1], [doubling := Doubling()], start=3, forward=lambda model, batch: model.weight * 1)
    assert [row["output"] for row in engine.forward([1, 1, 1])] == [6, 6, 6] and doubling.entered == 1
    waiting = engine.forward([1, 1])
    assert next(waiting)["output"] == 6 and engine.state_dict()["model"]["weight"].item() == 3
    engine.train()
    assert [row["output"] for row in waiting] == [4] and engine.run.model.weight.item() == 2


@pytest.mark.parametrize("kind", ["AdamWScheduleFree", "SGDScheduleFree", "RAdamScheduleFree"])
def test_a_schedule_free_optimizer_is_scored_at_its_average(tmp_path, kind):
    def make(model):
        return getattr(schedulefree, kind)(model.parameters(), lr=0.05)

    def engine(*plugins):
        recipe = Recipe(
            model=network(), step=cross_entropy, optimizer=make, train_data=data, eval_data=data, epochs=3
        )
        return Engine(
            recipe, plugins=plugins, device="cpu", run_dir=tmp_path, checkpoints=Checkpoints(every=2)
        )

    data, expected = [points()[:8]] * 3, network()
    (optimizer := make(expected)).train()
    for batch in data * 3:
        optimizer.zero_grad()
        cross_entropy(expected, batch).backward()
        optimizer.step()

    engine(Interrupt(4)).train()
    history = (resumed := engine()).train()
    assert_same_weights(resumed.run.model, expected)
    optimizer.eval()
    load_weights(model := network(), tmp_path)
    assert_same_weights(model, expected)
    loss = cross_entropy(expected.eval(), data[0]).item()
    assert history[-1]["dev/loss"] == engine().evaluate(data)["loss"] == pytest.approx(loss)


class Finishing(Events):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind

    @hookimpl(specname="report")
    def finish(self, run, event):
        if event.kind == self.kind and run.global_train_step == 2:
            run.finish("good enough")

    @hookimpl
    def post_save(self, run):
        if self.kind == "save" and run.global_train_step == 2:
            run.finish("good enough")


@pytest.mark.parametrize("kind", ["step", "eval", "epoch", "save"])
def test_a_finished_run_stays_so_until_it_is_reopened(tmp_path, caplog, kind):
    fields = {"eval_data": [1], "epochs": 3, "run_dir": tmp_path}
    first = descent([1, 1], [plugin := Finishing(kind)], **fields)
    first.train()
    assert plugin.all[-1].outcome == "done"
    for engine in first, descent([1, 1], **fields):
        engine.train()
        assert (engine.run.updates, engine.run.finished, engine.done) == (2, "good enough", True)
    assert caplog.text.count("has finished: good enough") == 2
    descent([1, 1], [Interrupt(1)], **fields).train(reopen=True)
    assert descent([1, 1], **fields).train()[-1]["dev/loss"] == -6


def test_the_end_says_how_it_came():
    engine = descent(
        [1, 1], [events := Interrupt(1)], forward=lambda model, batch: torch.ones(1) / (1 / batch)
    )
    engine.train()
    engine.train()
    next(engine.forward([1, 1]))
    with pytest.raises(ZeroDivisionError):
        list(engine.forward([0]))
    assert [each.outcome for each in events.all if each.outcome] == ["stopped", "done", "stopped", "failed"]


def test_settings_are_flat_and_fit_for_json(tmp_path):
    class Tracker:
        name = "tracker"

        def __init__(self, path, limits, hidden):
            self.path, self.limits = path, limits

        @hookimpl
        def setup(self, run):
            self.seen = json.loads(json.dumps(run.settings, allow_nan=False))

    tracker = Tracker(tmp_path, {"high": float("inf"), "low": np.int64(2)}, "hidden")
    recipe = descent([1], epochs=3).run.recipe
    Engine(recipe, plugins=[tracker, "gradclip"], device="cpu", run_dir=tmp_path, settings={"lr": 0.1})
    expected = {"epochs": 3, "lr": 0.1, "gradclip.norm": None, "checkpoints.keep_last": 2, "optimizer": "SGD"}
    expected |= {"tracker.path": str(tmp_path), "tracker.limits.high": "inf", "tracker.limits.low": 2}
    assert tracker.seen.items() >= expected.items() and "tracker.hidden" not in tracker.seen
