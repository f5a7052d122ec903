"""What is frozen, for how long, and across a resume."""

import pytest
import torch
from torch import nn

from hookloop import Engine, EngineError, Recipe
from hookloop.testing import check_plugin
from hookloop_freeze import Freeze
from kit import Interrupt, assert_same_weights, cross_entropy, points

BATCHES = [points()[first : first + 8] for first in (0, 8, 16)]


def make_model():
    torch.manual_seed(1)
    encoder = nn.Sequential(nn.Linear(5, 6), nn.BatchNorm1d(6), nn.Dropout(0.3))
    return nn.Sequential(encoder, nn.Dropout(0.2), nn.Linear(6, 4))


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 0.1, weight_decay=0.1)


def train(*plugins, run_dir=None, model=None, **fields):
    fields = {"train_data": BATCHES, "eval_data": BATCHES[:1], "epochs": 3} | fields
    recipe = Recipe(model=model or make_model(), step=cross_entropy, optimizer=adamw, **fields)
    Engine(recipe, plugins=plugins, device="cpu", run_dir=run_dir).train()
    return recipe.model


def by_hand(frozen_updates):
    optimizer = adamw(model := make_model())
    for update, batch in enumerate(BATCHES * 3):
        model[0].train(update not in frozen_updates).requires_grad_(update not in frozen_updates)
        optimizer.zero_grad()
        cross_entropy(model, batch).backward()
        optimizer.step()
    return model


@pytest.mark.parametrize(
    ("options", "updates"), [({}, 9), ({"epochs": 2}, 6), ({"updates": 4}, 4), ({"epochs": 0}, 0)]
)
def test_it_gives_the_bits_of_a_loop_by_hand_wherever_the_run_is_stopped(tmp_path, options, updates):
    expected = by_hand(range(updates))
    assert_same_weights(train(Freeze("0", **options)), expected)
    for windows in (3, 1, 1):
        train(Freeze("0", **options), Interrupt(windows), run_dir=tmp_path)
    train(Freeze("0", **options), epochs=2, run_dir=tmp_path)
    assert_same_weights(train(Freeze("0", **options), run_dir=tmp_path), expected)


def test_an_epoch_that_max_updates_has_cut_is_not_over(tmp_path):
    train(Freeze("0", epochs=1), max_updates=2, run_dir=tmp_path)
    assert_same_weights(train(Freeze("0", epochs=1), run_dir=tmp_path), by_hand(range(3)))


@pytest.mark.parametrize(
    ("before", "after", "frozen"),
    [
        ([Freeze("0")], [], range(3)),
        ([], [Freeze("0", epochs=2)], range(3, 6)),
        ([], [Freeze("0", epochs=1)], ()),
        ([Freeze("0", epochs=1)], [Freeze("0", updates=5)], range(5)),
    ],
)
def test_a_resume_may_add_change_or_drop_it(tmp_path, before, after, frozen):
    train(*before, epochs=1, run_dir=tmp_path, model=make_model().eval())
    assert_same_weights(train(*after, run_dir=tmp_path, model=make_model().eval()), by_hand(frozen))


@pytest.mark.parametrize(
    ("modules", "unchanged"),
    [
        ("0.[01]", ["0.0.weight", "0.0.bias", "0.1.weight", "0.1.bias"]),
        (["0.0", "*.bias"], ["0.0.weight", "0.0.bias", "0.1.bias", "2.bias"]),
        ("2.", ["2.weight", "2.bias"]),
    ],
)
def test_patterns_name_modules_and_parameters(modules, unchanged):
    trained, initial = dict(train(Freeze(modules)).named_parameters()), make_model().state_dict()
    assert [name for name, each in trained.items() if each.equal(initial[name])] == unchanged


def test_what_the_recipe_has_frozen_does_not_thaw():
    model = make_model()
    model[0][1].eval().requires_grad_(False)
    train(Freeze("0", updates=1), model=model)
    assert [each.training for each in model[0]] == [True, False, True]
    assert [each.requires_grad for each in model[0].parameters()] == [True, True, False, False]


@pytest.mark.parametrize(
    ("modules", "message"), [("encoder", "matches nothing.* 0, 1, 2"), ("*", "no parameter")]
)
def test_a_pattern_that_matches_nothing_or_everything_is_refused(modules, message):
    with pytest.raises(EngineError, match=message):
        train(Freeze(["0", modules]))


@pytest.mark.parametrize(
    "options", [{"modules": []}, {"epochs": -1}, {"updates": 0.5}, {"epochs": 1, "updates": 1}]
)
def test_a_bad_option_is_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        Freeze(**{"modules": "0"} | options)


@pytest.mark.slow
def test_it_conforms_on_two_ranks():
    assert check_plugin(Freeze("*0.weight", updates=2), ranks=True) == {}
