"""Models and optimizers that change in mid-run train as they would in a hand-written loop."""

import math

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from hookloop import Engine, EngineError, Recipe, hookimpl
from kit import Events, Slope, apply, assert_same_weights, descent


class At:
    """Changes the run in one step: in `pre_step`, or after it."""

    name = "at"

    def __init__(self, step, change, hook="report"):
        self.step, self.change, self.hook = step, change, hook

    @hookimpl
    def pre_step(self, run):
        if self.hook == "pre_step" and run.global_train_step + 1 == self.step:
            self.change(run)

    @hookimpl
    def report(self, run, event):
        if self.hook == "report" and event.kind == "step" and run.global_train_step == self.step:
            self.change(run)


def replace(run, in_optimizer):
    run.model.weight = nn.Parameter(run.model.weight.detach().clone())
    if in_optimizer:
        run.optimizers[0].param_groups[0]["params"][0] = run.model.weight


@pytest.mark.parametrize("hook", ["pre_step", "report"])
@pytest.mark.parametrize("step", [1, 3])
def test_a_replaced_parameter_is_zeroed_and_clipped(step, hook, caplog):
    engine = descent([2] * 6, [At(step, lambda run: replace(run, True), hook), "gradclip"])
    engine.train()
    assert engine.run.model.weight.item() == pytest.approx(-6)
    assert caplog.messages == []


@pytest.mark.parametrize("step", [1, 3])
def test_a_parameter_that_no_optimizer_holds_is_named_once(step, caplog):
    descent([1] * 6, [At(step, lambda run: replace(run, False))]).train()
    (warning,) = caplog.messages
    assert "'weight'" in warning and "not trained" in warning


@pytest.mark.parametrize("hook", ["pre_step", "report"])
def test_an_added_group_follows_the_schedule_from_its_first_update(hook):
    model = nn.ModuleList([Slope(), Slope()])
    add = At(
        2 + (hook == "pre_step"),
        lambda run: run.optimizers[0].add_param_group({"params": model[1].parameters(), "lr": 8.0}),
        hook,
    )
    recipe = Recipe(
        model=model,
        step=lambda model, x: model[0](x) + model[1](x),
        optimizer=torch.optim.SGD(model[0].parameters(), 1.0),
        train_data=[1.0] * 4,
        schedule=lambda learning_rate, updates: learning_rate / 2**updates,
    )
    Engine(recipe, plugins=[add], device="cpu").train()
    assert [each.weight.item() for each in model] == [-1.875, -3]


def test_a_dropped_group_is_left_alone():
    engine = descent([1] * 4, [At(2, lambda run: run.optimizers[0].param_groups.clear())])
    engine.train()
    assert engine.run.model.weight.item() == -2


class Carry(nn.Module):
    """Keeps a running value in a buffer that starts as None, and that an input of 0 empties."""

    def __init__(self, inference):
        super().__init__()
        self.linear, self.inference = nn.Linear(1, 1), inference
        self.register_buffer("carry", None)

    def forward(self, x):
        with torch.inference_mode(self.inference):
            value = x.mean() + (0 if self.carry is None else self.carry)
        self.carry = value if x.any() else None
        return self.linear(x[:, :1]) * value.clone()


MODELS = {
    "lazy": lambda: nn.Sequential(nn.LazyBatchNorm1d(), nn.Linear(2, 1)),
    "none": lambda: Carry(inference=False),
    "inference": lambda: Carry(inference=True),
}


@pytest.mark.parametrize("bad", [0, 1, 3])
@pytest.mark.parametrize("kind", MODELS)
def test_a_bad_batch_leaves_no_trace_in_unusual_buffers(kind, bad):
    batches = list(torch.randn(5, 4, 2, generator=torch.Generator().manual_seed(0)))
    batches[2] = torch.zeros(4, 2)
    models = []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(MODELS[kind]())
    optimizer = torch.optim.SGD(models[0].parameters(), 0.1)
    for batch in batches:
        optimizer.zero_grad()
        models[0](batch).square().mean().backward()
        optimizer.step()
    batches.insert(bad, torch.full([4, 2], math.nan))
    recipe = Recipe(
        model=models[1],
        step=lambda model, x: model(x).square().mean(),
        optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.1),
        train_data=batches,
    )
    engine = Engine(recipe, device="cpu")
    engine.train()
    assert engine.run.skipped == 1
    assert_same_weights(*models)


def test_pruning_in_mid_run_keeps_training_the_weights_that_are_left():
    cut = At(1, lambda run: prune.l1_unstructured(run.model, "weight", 1))
    engine = descent([[1, 2]] * 3, [cut])
    engine.train()
    assert engine.run.model.weight_orig.tolist() == [-1, -6]


def test_a_frozen_parameter_that_a_bad_batch_has_spoiled_is_named():
    model = nn.ModuleDict({"slope": Slope(), "codebook": Slope().requires_grad_(False)})

    def step(model, x):
        model.codebook.weight.data += x
        return model.slope(x)

    with pytest.raises(EngineError, match=r"'codebook\.weight'.*register_buffer"):
        Engine(Recipe(model=model, step=step, train_data=[1.0, math.nan, 1.0]), device="cpu").train()


@pytest.mark.parametrize(("frozen", "named"), [(False, ["'backbone'"]), (True, [])])
def test_a_trained_backbone_in_eval_mode_is_named(frozen, named, caplog):
    backbone = nn.Sequential(nn.Sequential(Slope())).eval().requires_grad_(not frozen)
    model = nn.ModuleDict({"backbone": backbone, "norm": nn.BatchNorm1d(1).eval(), "head": Slope()})
    Engine(Recipe(model=model, step=lambda m, x: m.head(m.backbone(x)), train_data=[1.0])).train()
    assert [message.split()[0] for message in caplog.messages] == named


@pytest.mark.parametrize("own", [False, True])
def test_epochs_can_be_raised_on_a_live_engine(own, caplog):
    recipe = Recipe(model=Slope(), step=apply, train_data=[1.0])
    engine = Engine(recipe, plugins=[events := Events()], device="cpu")
    engine.train()
    (engine.run.recipe if own else recipe).epochs = 3
    assert len(engine.train()) == len(events.windows) == 3
    recipe.accumulate = 2
    engine.train()
    assert ["recipe.accumulate" in message for message in caplog.messages] == [True]
