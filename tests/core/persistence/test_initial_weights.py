"""The recipe's `init`."""

import shutil

import pytest
import torch
from torch import nn

from hookloop import Checkpoints, Engine, EngineError, Recipe, hookimpl
from kit import Slope, descend, descent


def to_ten(model):
    for parameter in model.parameters():
        parameter.fill_(10)


def test_it_comes_before_the_plugins_and_a_resume_leaves_it_out(tmp_path):
    class Witness:
        name = "witness"

        @hookimpl
        def setup(self, run):
            self.seen = run.model.weight.item()

    assert descend([1], [witness := Witness()], init=to_ten, run_dir=tmp_path) == [9] and witness.seen == 10
    assert descend([1], init=lambda model: 1 / 0, epochs=2, run_dir=tmp_path) == [8]


def test_it_makes_the_frozen_weights_that_a_checkpoint_leaves_out(tmp_path):
    for epochs in (1, 2):
        model = nn.Sequential(Slope().requires_grad_(False), Slope())
        fields = {"optimizer": torch.optim.SGD(model.parameters(), 1), "train_data": [1], "epochs": epochs}
        recipe = Recipe(model=model, step=lambda model, batch: model(batch), init=to_ten, **fields)
        Engine(recipe, run_dir=tmp_path, checkpoints=Checkpoints(frozen=False)).train()
    assert [each.item() for each in model.parameters()] == [10, -10]


def test_an_engine_that_has_left_it_out_does_not_start_over_from_other_weights(tmp_path):
    descend([1], init=to_ten, run_dir=tmp_path)
    engine = descent([1], init=to_ten, run_dir=tmp_path)
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(EngineError, match="has not called the recipe's init"):
        engine.train()


def test_it_may_give_a_lazy_module_its_shape():
    weights, model = nn.Linear(3, 1).state_dict(), nn.LazyLinear(1)
    Engine(
        Recipe(model=model, step=lambda model, batch: 0, init=lambda model: model.load_state_dict(weights))
    )
    assert model.weight.equal(weights["weight"])


@pytest.mark.parametrize(
    ("init", "message"),
    [
        (lambda model: model.requires_grad_(False), r"requires_grad of \['weight'\]"),
        (lambda model: setattr(model.weight, "data", torch.ones(3)), "shape"),
        (lambda model: model.double(), "dtype"),
        (lambda model: model.add_module("head", nn.ReLU()), r"modules \['head'\]"),
        (lambda model: model.eval(), "mode"),
        (lambda model: nn.Linear(1, 1), "another model"),
        (lambda model: model.load_state_dict({"weight": torch.ones(1)}, assign=True), "objects"),
    ],
)
def test_a_change_that_a_resume_would_lack_is_refused(init, message):
    with pytest.raises(EngineError, match=message):
        descent([1], init=init)
