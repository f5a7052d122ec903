"""A stopped run ends as an uninterrupted one does."""

import itertools
import json
import logging
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset, IterableDataset

from hookloop import Checkpoints, Engine, EngineError, PiecewiseLinear, Recipe, hookimpl, map_tensors
from hookloop.data import Batches
from hookloop_amp import Amp
from hookloop_gradclip import GradClip
from kit import (
    Events,
    Interrupt,
    Slope,
    assert_same_weights,
    cross_entropy,
    descend,
    descent,
    network,
    points,
)


class Augmented(Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        inputs, label = points()[index]
        return inputs + 0.1 * (torch.randn(5) + random.random() + np.random.rand()), label


class SelfShuffling:
    def __init__(self):
        self.generator = np.random.default_rng(5)

    def __iter__(self):
        return (points()[part] for part in np.split(self.generator.permutation(20), 5))


class Stream(IterableDataset):
    def __iter__(self):
        return iter(points(20))


class Counting:
    """Keeps its own position, and a count that runs on from epoch to epoch."""

    def __init__(self):
        self.place = self.served = 0

    def __iter__(self):
        while self.place < 5:
            self.place, self.served = self.place + 1, self.served + 1
            yield points()[self.served : self.served + 4]
        self.place = 0

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def stateful(**options):
    module = pytest.importorskip("torchdata.stateful_dataloader")
    return module.StatefulDataLoader(points(20), 4, shuffle=True, **options)


DATA = {
    "shuffled": lambda: DataLoader(points(20), 4, shuffle=True),
    "own generator": lambda: DataLoader(
        points(20), 4, shuffle=True, generator=torch.Generator().manual_seed(2)
    ),
    "augmented": lambda: DataLoader(Augmented(), 4, shuffle=True),
    "self-shuffling": SelfShuffling,
    "stream": lambda: DataLoader(Stream(), 4),
    "counting": Counting,
    "stateful": stateful,
    "batches": lambda: Batches([{"x": x, "y": y} for x, y in points(20)], max_seqs=4, order="random"),
}
WORKERS = {
    "workers": lambda: DataLoader(Augmented(), 4, shuffle=True, num_workers=2),
    "persistent": lambda: DataLoader(points(20), 4, shuffle=True, num_workers=1, persistent_workers=True),
    "stateful workers": lambda: stateful(num_workers=1),
}


def noisy(model, batch):
    batch = (batch["x"], batch["y"]) if isinstance(batch, dict) else batch
    return cross_entropy(model, batch) * (1 + random.random() + np.random.randn() / 10)


def build(run_dir=None, plugins=(), data="shuffled", checkpoints=None, seed=0, **fields):
    """Five batches an epoch, in three windows."""
    random.seed(0)
    np.random.seed(0)
    model = network(batch_norm=True)
    defaults = {"step": noisy, "epochs": 2, "accumulate": 2, "train_data": (DATA | WORKERS)[data]()}
    recipe = Recipe(model=model, **defaults | {"eval_data": DATA["shuffled"]()} | fields)
    return Engine(
        recipe,
        plugins=plugins,
        device="cpu",
        run_dir=run_dir,
        checkpoints=checkpoints or Checkpoints(),
        seed=seed,
    )


def assert_ends_alike(engine, whole):
    assert engine.train() == whole.train()
    assert_same_weights(engine.run.model, whole.run.model)


def finished(*args, **options):
    engine = build(*args, **options)
    engine.train()
    return engine


class StopAt:
    """Stops at the first event of a kind and mode."""

    name = "stop_at"

    def __init__(self, kind, mode):
        self.when = kind, mode

    @hookimpl
    def report(self, run, event):
        if (event.kind, event.mode) == self.when:
            run.request_stop()


def stops(*windows):
    return [
        *map(Interrupt, windows),
        StopAt("step", "eval"),
        StopAt("eval", "eval"),
        StopAt("epoch", "train"),
    ]


@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_stop_anywhere_is_resumed_exactly(tmp_path, data, accumulate):
    options = {"data": data, "accumulate": accumulate}
    whole = finished(tmp_path / "whole", **options)
    for number, stop in enumerate(stops(1, 3, 4, 5, 6)):
        finished(tmp_path / str(number), [stop], **options)
        assert_ends_alike(build(tmp_path / str(number), **options), whole)
        assert (tmp_path / str(number) / "metrics.jsonl").read_text() == (
            tmp_path / "whole/metrics.jsonl"
        ).read_text()


@pytest.mark.slow
@pytest.mark.parametrize("data", WORKERS)
def test_loaders_with_workers_are_resumed_exactly(tmp_path, data):
    whole = finished(data=data)
    for number, stop in enumerate([Interrupt(1), Interrupt(3), Interrupt(4), StopAt("epoch", "train")]):
        finished(tmp_path / str(number), [stop], data=data)
        assert_ends_alike(build(tmp_path / str(number), data=data), whole)


@pytest.mark.parametrize("data", DATA)
def test_a_stop_after_every_window_changes_nothing(tmp_path, data):
    for _ in range(6):
        finished(tmp_path, [Interrupt(1)], data=data)
    assert_ends_alike(build(tmp_path, data=data), finished(data=data))


@pytest.mark.parametrize(
    "fields",
    [
        {"schedule": PiecewiseLinear({0: 0.1, 1: 9, 2: 0})},
        {"lr_scheduler": lambda each: lr_scheduler.OneCycleLR(each, 0.1, total_steps=7)},
        {"lr_scheduler": lambda each: lr_scheduler.LambdaLR(each, lambda step: np.cos(step / 9))},
        {"lr_scheduler": lambda each: lr_scheduler.ReduceLROnPlateau(each, patience=0, threshold=0.9)},
    ],
)
def test_rates_plugins_and_evaluations_are_resumed(tmp_path, fields):
    def plugins():
        return [Amp(dtype="float16", init_scale=2.0**18, growth_interval=2), GradClip(noise=0.01), "progress"]

    whole = finished(None, plugins(), eval_every=2, **fields)
    assert whole.run.skipped and whole.run.updates
    for number, stop in enumerate(stops(2, 3, 5)):
        finished(tmp_path / str(number), [*plugins(), stop], eval_every=2, **fields)
        assert_ends_alike(build(tmp_path / str(number), plugins(), eval_every=2, **fields), whole)


@pytest.mark.parametrize("data", ["shuffled", "counting", "stateful", "batches"])
def test_the_same_engine_goes_on_and_so_does_its_state_in_another(data):
    whole = finished(data=data)
    for stop in Interrupt(2), Interrupt(3), Interrupt(4):
        engine = finished(None, [stop], data=data)
        state = engine.state_dict()
        torch.rand(9)
        assert_ends_alike(engine, whole)
        other = build(data=data)
        other.load_state_dict(state)
        assert_ends_alike(other, whole)


def test_state_taken_in_a_report_hook_is_complete():
    states, fields = [], {"eval_every": 2, "lr_scheduler": lambda each: lr_scheduler.ExponentialLR(each, 0.5)}

    class Snapshots:
        name = "snapshots"

        @hookimpl
        def report(self, event):
            if event.mode == "train" or event.kind == "eval":
                states.append(whole.state_dict())

    whole = build(None, [Snapshots()], **fields)
    history = whole.train()
    for state in states[:]:
        other = build(**fields)
        other.load_state_dict(state)
        assert other.train() == history
        assert_same_weights(other.run.model, whole.run.model)


def test_a_one_shot_iterator_goes_on_in_memory_and_is_replayed_from_disk(tmp_path):
    engine = descent([1], [Interrupt(1)], train_data=iter([1, 10, 100]))
    engine.train()
    engine.train()
    descend([1], [Interrupt(1)], train_data=iter([1, 10, 100]), run_dir=tmp_path)
    assert (
        descend([1], train_data=iter([1, 10, 100]), run_dir=tmp_path) == [engine.run.model.weight] == [-111]
    )


def test_a_second_train_with_a_run_directory_goes_on_from_memory(tmp_path):
    engine = descent([1], [Interrupt(1)], train_data=iter([1, 10, 100]), run_dir=tmp_path)
    engine.train()
    engine.run.optimizers[0].param_groups[0]["lr"] = 2
    engine.train()
    assert engine.run.model.weight.item() == -221


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
@pytest.mark.parametrize("failing", [4, 8], ids=["before the first save", "after it"])
def test_after_an_exception_the_same_engine_counts_each_batch_once(tmp_path, error, failing):
    calls = itertools.count(1)

    def step(model, batch):
        if next(calls) == failing:
            raise error
        return model(batch)

    fields = {"gradients": [1, 2, 4, 8], "accumulate": 2, "epochs": 2}
    engine = descent(step=step, run_dir=tmp_path, **fields)
    with pytest.raises(error):
        engine.train()
    assert_ends_alike(engine, descent(run_dir=tmp_path / "whole", **fields))
    assert (tmp_path / "metrics.jsonl").read_text() == (tmp_path / "whole/metrics.jsonl").read_text()


class Thaw:
    """Unfreezes the first layer, once, and keeps no state."""

    name = "thaw"

    @hookimpl
    def setup(self, run):
        run.model[0].requires_grad_(False)

    @hookimpl
    def pre_step(self, run, step):
        if step.mode == "train" and run.global_train_step == 2:
            run.model[0].requires_grad_(True)
            optimizer = run.optimizers[0]
            if len(optimizer.param_groups[0]["params"]) == 2:
                named = "param_names" in optimizer.param_groups[0]
                layer = list(run.model[0].named_parameters("0") if named else run.model[0].parameters())
                optimizer.add_param_group({"params": layer, "lr": 0.1})


@pytest.mark.parametrize(
    "trained", [lambda m: m.parameters(), lambda m: m[4].parameters(), lambda m: m[4].named_parameters()]
)
@pytest.mark.parametrize("plugins", [[], ["bf16"]])
def test_a_layer_that_was_unfrozen_stays_so(tmp_path, trained, plugins):
    plugins, fields = [Thaw(), *plugins], {"optimizer": lambda model: torch.optim.Adam(trained(model))}
    whole = finished(None, plugins, **fields)
    finished(tmp_path, [*plugins, Interrupt(4)], **fields)
    assert_ends_alike(build(tmp_path, plugins, **fields), whole)


def test_a_buffer_may_grow_in_training_but_not_in_the_recipe(tmp_path):
    def step(model, batch):
        model.seen = torch.cat([model.seen, batch])
        return model(batch)

    def seen(*plugins, table=2):
        model = Slope()
        model.register_buffer("seen", torch.zeros(0))
        model.register_buffer("table", torch.zeros(table))
        recipe = Recipe(model=model, step=step, train_data=torch.arange(3.0)[:, None])
        Engine(recipe, plugins=plugins, device="cpu", run_dir=tmp_path).train()
        return model.seen.tolist()

    assert (seen(Interrupt(2)), seen()) == ([0, 1], [0, 1, 2])
    with pytest.raises(EngineError, match=r"table is \[2\] and the model's \[3\]"):
        seen(table=3)


def test_a_crash_and_a_torn_line_leave_each_step_once(tmp_path):
    class Crash(Events):
        @hookimpl
        def pre_step(self):
            assert len(self.windows) < 5

    whole = finished(tmp_path / "whole")
    with pytest.raises(AssertionError):
        finished(tmp_path, [Crash()], checkpoints=Checkpoints(every=4))
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"kind": "st')
    assert_ends_alike(build(tmp_path), whole)
    assert (tmp_path / "metrics.jsonl").read_text() == (tmp_path / "whole/metrics.jsonl").read_text()


def test_metrics_are_strict_json(tmp_path):
    def step(model, batch):
        return {"loss": model(batch), "kind": 1.0, 'é"\n': 2.0}

    history = descent([1, float("nan")], step=step, eval_data=[2], run_dir=tmp_path).train()
    lines = [json.loads(line, parse_constant=pytest.fail) for line in (tmp_path / "metrics.jsonl").open()]
    assert lines[1] == {
        "kind": "step",
        "step": 2,
        "epoch": 1,
        "skipped": "non-finite loss",
        "loss": None,
        "lr": 1,
        "train/kind": 1,
        'é"\n': 2,
    }
    assert [line["kind"] for line in lines] == ["step", "step", "eval", "epoch"]
    assert lines[-1] == {"kind": "epoch", **history[0]}


def test_a_finished_run_does_nothing_and_says_so(tmp_path, caplog):
    whole, events = finished(tmp_path), Events()
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    assert_ends_alike(build(tmp_path, [events]), whole)
    assert not events.windows and "already finished" in caplog.text
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*.*")}


@pytest.mark.parametrize(
    ("first", "then"),
    [({"epochs": 1}, {"epochs": 3}), *(({"max_updates": n}, {"max_updates": 5}) for n in (2, 3))],
)
def test_raising_a_limit_goes_on_as_if_it_had_been_there(tmp_path, first, then, caplog):
    whole = finished(tmp_path / "whole", **then)
    finished(tmp_path, **first)
    assert_ends_alike(build(tmp_path, **then), whole)
    assert f"{next(iter(then))} changed from" in caplog.text
    epochs = [json.loads(line) for line in (tmp_path / "metrics.jsonl").open() if '"kind": "epoch"' in line]
    assert epochs == [{"kind": "epoch", **record} for record in whole.train()]


def test_another_model_is_refused(tmp_path, caplog):
    descend([1], run_dir=tmp_path)
    with pytest.raises(EngineError, match=r"weight is \[1\] and the model's \[2\]"):
        descend([(1, 1)], run_dir=tmp_path, rate=2)
    assert "going on" not in caplog.text


def test_a_new_plugin_starts_fresh_and_a_missing_one_has_to_be_dropped(tmp_path):
    finished(tmp_path, [Interrupt(1)])
    finished(tmp_path, [Interrupt(1), Amp(dtype="float32", scaler=True)])
    with pytest.raises(EngineError, match="--no-plugin amp"):
        finished(tmp_path)
    engine = Engine(build().run.recipe, without=["amp"], device="cpu", run_dir=tmp_path)
    assert len(engine.train()) == 2


def test_parameters_outside_the_model_are_saved(tmp_path):
    def temperature(*plugins):
        extra = nn.Parameter(torch.zeros(()))
        optimizer = lambda model: torch.optim.SGD([model.weight, extra], 1)  # noqa: E731
        descend([1] * 3, plugins, step=lambda m, b: m(b) + extra, optimizer=optimizer, run_dir=tmp_path)
        return extra.item()

    assert (temperature(Interrupt(2)), temperature()) == (-2, -3)


@pytest.mark.parametrize(
    ("data", "warning"), [([1, 2, 3], None), ([1, 5, 3], "may not be exact"), ([1], "not exact")]
)
def test_a_replay_that_differs_is_reported(tmp_path, caplog, data, warning):
    descend([1, 2, 3], [Interrupt(2)], run_dir=tmp_path)
    with caplog.at_level(logging.WARNING):
        descend(data, run_dir=tmp_path)
    assert warning in caplog.text if warning else not caplog.text


@pytest.mark.slow
def test_persistent_workers_are_reported(tmp_path, caplog):
    finished(tmp_path, [Interrupt(4)], data="persistent")
    finished(tmp_path, data="persistent")
    assert "workers cannot be restored" in caplog.text


def test_evaluating_a_run_directory_uses_its_weights_and_writes_nothing(tmp_path):
    descend([1, 1], run_dir=tmp_path)
    assert descent([1], run_dir=tmp_path).evaluate([1]) == {"loss": -2}
    assert (
        descent([1], run_dir=tmp_path / "new").evaluate([1]) == {"loss": 0}
        and not (tmp_path / "new").exists()
    )


@pytest.mark.cuda
def test_dropout_on_cuda_is_resumed_exactly(tmp_path):
    def trained(run_dir, *plugins):
        recipe = Recipe(model=network(), step=cross_entropy, train_data=DATA["shuffled"](), epochs=2)
        Engine(recipe, plugins=plugins, device="cuda", run_dir=run_dir).train()
        return recipe.model

    trained(tmp_path, Interrupt(7))
    assert_same_weights(trained(tmp_path), trained(None))


@pytest.mark.cuda
def test_a_state_that_was_mapped_to_the_gpu_loads():
    engine = build()
    engine.load_state_dict(map_tensors(torch.Tensor.cuda, finished(None, [Interrupt(2)]).state_dict()))
    assert len(engine.train()) == 2


@pytest.mark.cuda
def test_the_dropout_inside_an_rnn_is_reported_on_cuda(caplog):
    engine = Engine(Recipe(model=nn.LSTM(1, 1, 2, dropout=0.5), step=noisy), device="cuda")
    engine.load_state_dict(engine.state_dict())
    assert "cuDNN" in caplog.text
