"""One update after another, against loops written by hand."""

import logging
import random
import signal
import weakref
from functools import wraps
from unittest import mock

import numpy as np
import pytest
import torch
from pytest import approx
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import DataLoader, DistributedSampler

from hookloop import Engine, EngineError, Mean, Recipe, hookimpl
from kit import Events, Slope, apply, assert_same_weights, cross_entropy, descend, descent, network, points


def loader():
    return DataLoader(points(), 5, shuffle=True)


def two_optimizers(model):
    return [
        torch.optim.SGD(model[0].parameters(), 0.1, momentum=0.9),
        torch.optim.Adam(model[1:].parameters()),
    ]


@pytest.mark.parametrize(
    ("given", "by_hand"),
    [
        (None, lambda model: [torch.optim.AdamW(model.parameters(), fused=True)]),
        (two_optimizers, two_optimizers),
    ],
)
def test_it_equals_a_hand_written_loop(given, by_hand):
    expected, losses, sizes = network(batch_norm=True), [], []
    optimizers = by_hand(expected)
    for _ in range(2):
        for batch in loader():
            expected.zero_grad()
            loss = cross_entropy(expected, batch)
            loss.backward()
            losses.append(loss.item())
            sizes.append(len(batch[0]))
            for optimizer in optimizers:
                optimizer.step()
    model, events = network(batch_norm=True), Events()
    recipe = Recipe(model=model, step=cross_entropy, optimizer=given, train_data=loader(), epochs=2)
    history = Engine(recipe, plugins=[events], device="cpu").train()
    assert_same_weights(model, expected)
    assert events.values("loss") == losses
    totals = [loss * size for loss, size in zip(losses, sizes, strict=True)]
    means = [sum(totals[:5]) / sum(sizes[:5]), sum(totals[5:]) / sum(sizes[5:])]
    assert history == [{"epoch": n + 1, "train/loss": means[n]} for n in range(2)]


@pytest.mark.parametrize("accumulate", [1, 2])
def test_lbfgs_equals_a_hand_written_closure(accumulate):
    batches = list(DataLoader(points(), 6))
    expected = network(dropout=0)
    optimizer = torch.optim.LBFGS(expected.parameters(), max_iter=4, line_search_fn="strong_wolfe")
    for first in range(0, 4, accumulate):

        def closure(window=batches[first : first + accumulate]):
            optimizer.zero_grad()
            losses = [cross_entropy(expected, batch) / accumulate for batch in window]
            for loss in losses:
                loss.backward()
            return sum(loss.item() for loss in losses)

        optimizer.step(closure)
    model = network(dropout=0)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")
    recipe = Recipe(
        model=model, step=cross_entropy, optimizer=optimizer, train_data=batches, accumulate=accumulate
    )
    Engine(recipe, device="cpu").train()
    assert_same_weights(model, expected)


def test_lbfgs_works_beside_another_optimizer():
    model = nn.ModuleList([Slope(), Slope()])
    recipe = Recipe(
        model=model,
        step=lambda model, batch: (model[0](batch) - 2) ** 2 + model[1](batch),
        optimizer=[torch.optim.LBFGS(model[0].parameters()), torch.optim.SGD(model[1].parameters(), 0.5)],
        train_data=[torch.ones(1)],
    )
    Engine(recipe, device="cpu").train()
    assert [part.weight.item() for part in model] == approx([2, -0.5], abs=1e-4)


def test_lbfgs_is_refused_beside_clipping():
    with pytest.raises(EngineError, match=r"LBFGS.*gradclip.*CLIP_NORM"):
        descent([1], ["gradclip"], optimizer=lambda model: torch.optim.LBFGS(model.parameters()))


def test_stale_gradients_are_cleared():
    engine = descent([1, 1])
    engine.run.model.weight.grad = torch.tensor([100.0])
    engine.train()
    assert engine.run.model.weight.item() == -2


def test_a_group_added_inside_a_window_is_divided_in_that_window():
    late = Slope()

    class Thaw:
        name = "thaw"

        @hookimpl
        def pre_step(self, run, step):
            if step.index == 0:
                run.optimizers[0].add_param_group({"params": late.parameters()})

    descend([1] * 3, [Thaw()], step=lambda model, batch: model(batch) + late(batch), accumulate=3)
    assert late.weight.item() == approx(-1)


def test_a_group_added_during_training_is_cleared_and_divided():
    model = nn.ModuleList([Slope(), Slope()])
    late = Slope()

    class Thaw:
        name = "thaw"

        @hookimpl
        def report(self, run, event):
            if event.kind == "step" and run.updates == 1:
                late.zero_grad()
                run.optimizers[0].add_param_group({"params": late.parameters()})

    recipe = Recipe(
        model=model,
        step=lambda model, batch: model[0](batch) + late(batch),
        optimizer=torch.optim.SGD(model.parameters(), 1),
        train_data=[torch.ones(1)] * 9,
        accumulate=3,
    )
    Engine(recipe, plugins=[Thaw()], device="cpu").train()
    assert late.weight.item() == approx(-2)


@pytest.mark.parametrize(
    ("fields", "updates", "epochs"),
    [
        ({}, 3, 1),
        ({"epochs": 2}, 6, 2),
        ({"max_updates": 7}, 7, 3),
        ({"max_updates": 6}, 6, 2),
        ({"epochs": 2, "max_updates": 4}, 4, 2),
        ({"epochs": 1, "max_updates": 9}, 3, 1),
    ],
)
def test_training_ends_at_the_first_limit(fields, updates, epochs):
    engine = descent([1, 1, 1], eval_data=[torch.ones(1)], **fields)
    history = engine.train()
    assert (engine.run.updates, len(history), history[-1]["dev/loss"]) == (updates, epochs, -updates)


def test_events_come_in_order_and_an_evaluation_is_not_repeated():
    events = Events()
    descend([1] * 4, [events], eval_data={"a": [torch.ones(1)], "b": [2 * torch.ones(1)]}, eval_every=2)
    half = ["step train"] * 2 + ["step eval"] * 2 + ["eval eval"]
    assert [f"{event.kind} {event.mode}" for event in events.all] == half * 2 + ["epoch train", "end train"]
    assert events.all[-2].metrics == {"epoch": 1, "train/loss": -1.5, "a/loss": -4, "b/loss": -8}


def test_other_scalars_are_reported_and_the_rest_is_ignored():
    def step(model, batch):
        return {
            "loss": model(batch),
            "error": Mean(batch[0], 4),
            "n": np.float32(2),
            "logits": batch,
            "tag": "x",
        }

    assert descent([1, 3], step=step).train() == [
        {"epoch": 1, "train/loss": -1.5, "train/error": 0.5, "train/n": 2}
    ]


@pytest.mark.slow
def test_a_hugging_face_output_is_a_result():
    outputs = pytest.importorskip("transformers.modeling_outputs")
    assert descend([2], step=lambda m, b: outputs.CausalLMOutput(loss=m(b), logits=b.reshape(1, 1))) == [-2]


def test_a_model_in_eval_mode_is_trained_and_a_frozen_part_stays_frozen():
    def flags_in(model):
        seen = []
        step = lambda model, batch: seen.append((model.training, model[1].training))  # noqa: E731
        Engine(Recipe(model=model, step=step, train_data=[0]), device="cpu").train()
        return seen

    frozen = network(batch_norm=True)
    frozen[1].eval()
    assert flags_in(network(batch_norm=True).eval()) == [(True, True)]
    assert flags_in(frozen) == [(True, False)]


def test_a_sampler_is_told_the_epoch():
    sampler = DistributedSampler(points(), num_replicas=1, rank=0)
    for data in (
        DataLoader(points(), 8, sampler=sampler),
        DataLoader(points(), batch_sampler=torch.utils.data.BatchSampler(sampler, 8, False)),
    ):
        sampler.set_epoch(0)
        Engine(Recipe(model=network(), step=cross_entropy, train_data=data, epochs=2), device="cpu").train()
        assert sampler.epoch == 2


def test_an_embedded_engine_leaves_no_trace(tmp_path, monkeypatch, capfd):
    def outside():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        streams = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        return handlers, streams, torch.is_grad_enabled(), list(logging.getLogger().handlers)

    monkeypatch.chdir(tmp_path)
    with torch.no_grad():
        before = outside()
        assert descend([1, float("nan")], eval_data=[torch.ones(1)]) == [-1]
        assert outside() == before
    assert not list(tmp_path.iterdir()) and capfd.readouterr() == ("", "")


def test_a_users_exception_keeps_its_type_and_gains_its_place():
    def step(model, batch):
        return model(1) if batch["x"].ndim == 1 else {}["oops"]

    data = [{"x": torch.ones(1)}, {"x": torch.ones(2, 3).long(), "seq_tag": ["a/1", "{b}"]}]
    events = Events()
    with pytest.raises(KeyError) as caught:
        descend([1], [events], step=step, train_data=data)
    assert caught.value.__notes__ == [
        "In epoch 1, step 2. The batch: {x: int64[2, 3], seq_tag: ['a/1', '{b}']}"
    ]
    assert events.all[-1].kind == "end"


def test_an_exception_between_batches_gains_its_place_too():
    with pytest.raises(ZeroDivisionError) as caught:
        descend([1, 1], schedule=lambda updates: 1 / (1 - updates))
    assert caught.value.__notes__ == ["In epoch 1, after step 1."]


@pytest.mark.slow
def test_a_loader_with_one_position_cannot_be_evaluated_in_mid_epoch():
    data = DataLoader([1.0, 2.0], num_workers=1, persistent_workers=True)
    with pytest.raises(EngineError, match="'dev' is train_data itself"):
        descend([1], train_data=data, eval_data=data, eval_every=1)


def test_running_out_of_memory_in_training_says_what_to_lower():
    with pytest.raises(RuntimeError, match=r"(?s)float32\[2\].*Lower max_frames"):
        descend([(1, 2)], step=lambda model, batch: torch.empty(2**60))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"step": lambda m, b: m.weight * b}, r"loss must be a scalar, not float32\[2\]"),
        ({"step": lambda m, b: (m(b), 2)}, r"loss must be a scalar.*Mean\(total, count\)"),
        ({"step": lambda batch: 0}, r"as step\(model, batch\): too many"),
        ({"forward": lambda m, b, beam: 0}, r"as forward\(model, batch\): missing.*'beam'"),
        ({"optimizer": lambda: 0}, r"as optimizer\(model\)"),
        ({"lr_scheduler": torch.optim.lr_scheduler.StepLR}, r"as lr_scheduler\(optimizer\).*'step_size'"),
        ({"step": lambda m, b: Mean(m(b), b)}, "count of the step function's loss must be a scalar"),
        ({"step": lambda m, b: Mean(m(b), -1)}, "0 or more"),
        ({"step": lambda m, b: {"Loss": m(b)}}, r"no 'loss'.*Loss"),
        ({"step": lambda m, b: m(b).item()}, "does not depend on a trainable parameter"),
        ({"step": lambda m, b: None, "max_updates": 1}, "never be reached"),
        ({"step": None}, "step must be a function"),
        ({"train_data": None}, "no train_data"),
        ({"train_data": []}, "train_data is empty"),
        ({"train_data": iter([])}, "train_data is empty"),
        ({"train_data": 3}, "iterable of batches"),
        ({"train_data": iter([torch.ones(2)]), "epochs": 2}, r"exhausted.*epoch 2"),
        ({"train_data": (n for n in [1]), "epochs": 2}, "is a generator"),
        ({"eval_data": {"test": []}}, "'test' is empty"),
        ({"eval_data": iter([torch.ones(2)]), "epochs": 2}, r"'dev'.*exhausted"),
        ({"eval_data": {"train": [1]}}, "another name"),
        ({"eval_every": 2}, "needs eval_data"),
        ({"accumulate": 0}, "accumulate must be a whole number of at least 1"),
        ({"epochs": 1.5}, "epochs must be a whole number"),
        ({"on_nonfinite": "skipp"}, "did you mean 'skip'"),
        ({"optimizer": torch.optim.SGD}, "is a class"),
        ({"optimizer": lambda m: None}, "must be a torch optimizer"),
        ({"optimizer": torch.optim.SGD(Slope().parameters())}, "another model"),
        ({"optimizer": lambda m: [torch.optim.SGD(m.parameters()) for _ in "ab"]}, r"overlap.*'weight'"),
    ],
)
def test_bad_input_is_named(fields, message):
    with pytest.raises(EngineError, match=message):
        descend([(1, 2)], **fields)


@pytest.mark.parametrize(
    ("device", "message"), [("cuda:99", "not available"), ("cdua", "did you mean 'cuda'")]
)
def test_a_bad_device_is_named(device, message):
    with pytest.raises(EngineError, match=message):
        Engine(Recipe(model=Slope(), step=apply), device=device)


@pytest.mark.cuda
def test_parameters_outside_the_model_move_to_the_device():
    model, outside = Slope(2), Slope(2)
    optimizer = torch.optim.SGD([model.weight, outside.weight], 1)
    data = [torch.ones(2)]
    Engine(
        Recipe(model=model, step=lambda m, b: m(b) + outside(b), optimizer=optimizer, train_data=data)
    ).train()
    assert outside.weight.is_cuda and outside.weight.tolist() == [-1, -1]


@pytest.mark.cuda
def test_cuda_is_chosen_and_equals_a_hand_written_loop():
    expected = network().cuda()
    optimizer = torch.optim.AdamW(expected.parameters(), fused=True)
    for batch in loader():
        optimizer.zero_grad()
        cross_entropy(expected, [part.cuda() for part in batch]).backward()
        optimizer.step()
    model = network()
    Engine(Recipe(model=model, step=cross_entropy, train_data=loader())).train()
    assert_same_weights(model, expected)


@pytest.mark.parametrize(
    "register",
    [
        torch.optim.Optimizer.register_step_pre_hook,
        torch.optim.Optimizer.register_step_post_hook,
        lambda _, hook: register_optimizer_step_pre_hook(hook),
        lambda _, hook: register_optimizer_step_post_hook(hook),
        lambda optimizer, hook: mock.patch.object(optimizer, "step", hook),
        lambda optimizer, hook: mock.patch.object(type(optimizer), "step", wraps(type(optimizer).step)(hook)),
    ],
)
def test_whoever_listens_to_an_optimizer_hears_each_step(register):
    engine, heard = descent([1, 1]), []
    with register(engine.run.optimizers[0], lambda *_: heard.append(1)):
        engine.train()
    assert len(heard) == 2


def test_torchs_profiler_sees_each_step():
    with torch.profiler.profile() as profile:
        descend([1, 1])
    assert [event.name for event in profile.events()].count("Optimizer.step#SGD.step") == 2


def test_a_closure_does_not_move_the_counters_back():
    seen = []

    class Watch:
        name = "watch"

        @hookimpl(wrapper=True)
        def optimizer_step(self, run):
            seen.append(run.global_train_step)
            yield
            seen.append(run.global_train_step)

    options = {"start": 1, "accumulate": 2, "step": lambda model, batch: model(batch).square()}
    descent([1, 2], [Watch()], optimizer=lambda m: torch.optim.LBFGS(m.parameters()), **options).train()
    assert seen == [2, 2]


def test_logits_that_the_step_returns_are_freed_before_the_backward_pass():
    alive = []

    def step(model, batch):
        logits, loss = torch.ones(9), model(batch)
        watched = weakref.ref(logits)
        loss.register_hook(lambda _: alive.append(watched() is not None))
        return {"loss": loss, "logits": logits}

    descent([1, 2], step=step, accumulate=2).train()
    assert alive == [False, False]
