"""Choosing and averaging checkpoints, and leaving frozen weights out of them."""

import pkgutil

import pytest
import torch
from torch import nn

from command import checkpoints
from hookloop import Checkpoints, Engine, EngineError, Recipe, load_weights
from hookloop_freeze import Freeze
from kit import Interrupt, Slope, assert_same_weights, cross_entropy, descent, network, points


def step(model, batch):
    """The weight is minus the number of steps, and `near` is highest after three, then four, then two."""
    return {"loss": model(batch), "near": -(model(batch) + 3.25).abs()}


def train(run_dir, policy, gradients=(1,), **fields):
    fields = {"epochs": 8, "monitor": "dev/near", "monitor_mode": "max"} | fields
    recipe = descent(gradients, step=step, eval_data=[1], **fields).run.recipe
    (engine := Engine(recipe, device="cpu", run_dir=run_dir, checkpoints=policy)).train()
    return engine


def weight(run_dir, checkpoint):
    load_weights(model := Slope(), run_dir, checkpoint=checkpoint)
    return model.weight.item()


def test_each_choice_gives_its_weights(tmp_path):
    train(tmp_path, Checkpoints(keep_best=3, keep_epochs=[1]))
    choices = {"last": -8, "last:2": -7.5, "best": -3, "best:2": -3.5, "best:3": -3, "epoch:1": -1}
    choices |= {"epoch:7": -7, "step-0000000004.pt": -4, checkpoints(tmp_path)[1]: -2}
    assert {choice: weight(tmp_path, choice) for choice in choices} == choices


@pytest.mark.parametrize("choice", ["epoch:6", "last:3", "best:2", "best:9"])
def test_what_was_not_kept_is_not_made_up_from_the_rest(tmp_path, choice):
    train(tmp_path, Checkpoints(keep_epochs=[1]))
    with pytest.raises(EngineError, match=r"has the last 2, the best 1 by dev/near, .* \[1, 3, 7, 8\]"):
        weight(tmp_path, choice)


@pytest.mark.parametrize("choice", ["bset", "best:0", "epoch", "last:-1", ""])
def test_an_unknown_choice_is_refused(tmp_path, choice):
    with pytest.raises(EngineError, match="give last, best, epoch:N"):
        weight(tmp_path, choice)


def test_a_metric_of_the_checkpoints_wins_over_the_monitor(tmp_path):
    train(tmp_path, Checkpoints(metric="train/loss", mode="max"))
    assert weight(tmp_path, "best") == -1


def test_a_mode_of_the_checkpoints_against_the_monitors_is_refused(tmp_path):
    with pytest.raises(EngineError, match=r"'max', and the recipe's monitor_mode for dev/near is 'min'"):
        train(tmp_path, Checkpoints(metric="dev/near", mode="max"), monitor_mode="min")


def test_floats_are_averaged_in_float64_and_the_rest_is_the_newest(tmp_path):
    model = network(batch_norm=True).bfloat16()
    data = [(points()[:8][0].bfloat16(), points()[:8][1])]
    recipe = Recipe(model=model, step=cross_entropy, train_data=data, epochs=5)
    Engine(
        recipe, plugins=["bf16"], device="cpu", run_dir=tmp_path, checkpoints=Checkpoints(keep_last=5)
    ).train()
    saved = [torch.load(path)["model"] for path in checkpoints(tmp_path)]
    expected = {
        key: torch.stack([each[key] for each in saved]).double().mean(0).bfloat16() for key in saved[0]
    }
    load_weights(model, tmp_path, checkpoint="last:5")
    assert_same_weights(model, expected | {"1.num_batches_tracked": torch.tensor(5)})


def test_an_average_can_be_evaluated_but_not_trained_on(tmp_path):
    engine = train(tmp_path, Checkpoints())
    engine.load(tmp_path, checkpoints(tmp_path)[0])
    assert engine.evaluate([1])["loss"] == -3
    engine.load(tmp_path, "last:2")
    assert engine.evaluate([1])["loss"] == -7.5
    with pytest.raises(EngineError, match="average last:2"):
        engine.state_dict()
    engine.train()
    assert engine.run.model.weight.item() == -8


def on_a_base(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(5, 9000).requires_grad_(False), nn.AdaptiveAvgPool1d(4), nn.Linear(4, 4))


def tune(run_dir, *plugins, seed=0, step=cross_entropy):
    recipe = Recipe(model=on_a_base(seed), step=step, train_data=[points()[:4]] * 4)
    Engine(
        recipe, plugins=plugins, device="cpu", run_dir=run_dir, checkpoints=Checkpoints(frozen=False)
    ).train()
    return recipe.model


@pytest.mark.parametrize("plugins", [[], ["bf16"]])
def test_frozen_weights_are_left_out_and_vouched_for(tmp_path, plugins):
    tune(tmp_path, *plugins, Interrupt(2))
    assert checkpoints(tmp_path)[0].stat().st_size < 60_000
    with pytest.raises(EngineError, match=r"frozen weights.*'0.weight'"):
        tune(tmp_path, *plugins, seed=1)
    whole = tune(None, *plugins)
    assert_same_weights(tune(tmp_path, *plugins), whole)
    model = on_a_base()
    assert load_weights(model, tmp_path) == ([], [])
    assert_same_weights(model.to(whole[0].weight.dtype), whole)
    with pytest.raises(EngineError, match="frozen weights"):
        load_weights(on_a_base(seed=1), tmp_path)
    assert load_weights(on_a_base(seed=1), tmp_path, prefix="2.") == ([], [])


def test_a_cast_of_the_frozen_weights_is_named_as_a_cause(tmp_path):
    tune(tmp_path, Interrupt(2))
    with pytest.raises(EngineError, match="leave them in float32"):
        tune(tmp_path, "bf16")


def test_a_frozen_weight_that_changes_is_saved(tmp_path):
    def step(model, batch):
        model[0].bias.data.mul_(0.9)
        return cross_entropy(model, batch)

    tune(tmp_path, Interrupt(2), step=step)
    assert list(torch.load(checkpoints(tmp_path)[0])["frozen"]) == ["0.weight"]
    assert_same_weights(tune(tmp_path, step=step), tune(None, step=step))


def test_an_average_spans_a_thaw(tmp_path):
    def thawed(run_dir):
        recipe = Recipe(model=on_a_base(), step=cross_entropy, train_data=[points()[:4]], epochs=3)
        recipe.model.requires_grad_(True)
        policy = Checkpoints(keep_last=3, frozen=run_dir.name == "whole")
        return Engine(
            recipe, plugins=[Freeze("0", epochs=2)], device="cpu", run_dir=run_dir, checkpoints=policy
        )

    for name in ("whole", "small"):
        thawed(tmp_path / name).train()
    assert [bool(torch.load(path)["frozen"]) for path in checkpoints(tmp_path / "small")] == [
        True,
        True,
        False,
    ]
    load_weights(expected := on_a_base(), tmp_path / "whole", checkpoint="last:3")
    load_weights(found := on_a_base(), tmp_path / "small", checkpoint="last:3")
    (engine := thawed(tmp_path / "other")).load(tmp_path / "small", "last:3")
    for model in found, engine.run.model:
        torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=1e-7)
    assert not expected[0].weight.equal(on_a_base()[0].weight)


@pytest.mark.parametrize("when", ["torch.load", "hookloop._persistence.selection._steps"])
def test_an_average_is_read_while_the_run_prunes_its_files(tmp_path, monkeypatch, when):
    def after_two_more_epochs(*args, **options):
        monkeypatch.undo()
        train(tmp_path, Checkpoints(), epochs=10)
        return real(*args, **options)

    train(tmp_path, Checkpoints())
    real = pkgutil.resolve_name(when)
    monkeypatch.setattr(when, after_two_more_epochs)
    assert weight(tmp_path, "last:2") == (-7.5 if when == "torch.load" else -9.5)
