"""A model or an optimizer that is changed in mid-run resumes as it was."""

import io

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from hookloop import Checkpoints, Engine, EngineError, Recipe, hookimpl, load_weights
from kit import Interrupt, Slope, assert_same_weights, cross_entropy, descend, descent, network, points

BATCHES = [points()[n : n + 4] for n in range(0, 24, 4)]


class Changes:
    """Calls `actions[n](model, optimizer)` before the step that has n behind it, and keeps no state."""

    name = "changes"

    def __init__(self, actions):
        self.actions = actions

    @hookimpl
    def pre_step(self, run, step):
        if step.mode == "train" and run.global_train_step in self.actions:
            self.actions[run.global_train_step](run.model, run.optimizers[0])


def adam(model):
    rest = [*model[1].parameters(), *model[4].parameters()]
    return torch.optim.Adam([{"params": model[0].parameters()}, {"params": rest, "lr": 0.02}], lr=0.01)


def build(plugins, run_dir=None, **fields):
    defaults = {"step": cross_entropy, "optimizer": adam, "train_data": BATCHES}
    recipe = Recipe(model=network(batch_norm=True), **defaults | fields)
    return Engine(recipe, plugins=plugins, device="cpu", run_dir=run_dir)


def by_hand(actions):
    model = network(batch_norm=True)
    optimizer = adam(model)
    for done, batch in enumerate(BATCHES):
        actions.get(done, lambda *_: None)(model, optimizer)
        model.zero_grad()
        cross_entropy(model, batch).backward()
        optimizer.step()
    return model


def widen_head(model, optimizer):
    old, model[4] = list(model[4].parameters()), nn.Linear(12, 6)
    optimizer.param_groups[1]["params"][-len(old) :] = model[4].parameters()


def add_head_as_a_group(model, optimizer):
    model[4] = nn.Linear(12, 6)
    optimizer.add_param_group({"params": model[4].parameters(), "lr": 0.1})


def add_parameter(model, optimizer):
    model[0].extra = nn.Parameter(torch.ones(3))
    optimizer.param_groups[0]["params"].append(model[0].extra)


def remove_bias(model, optimizer):
    model[0].bias = None
    optimizer.param_groups[0]["params"].pop()


def tie(model, optimizer):
    model[0].bias = model[1].bias


def pruning(model, optimizer):
    prune.l1_unstructured(model[0], "weight", 0.3)


CHANGES = {
    "resized": {1: widen_head},
    "replaced, with the old one left in the optimizer": {1: add_head_as_a_group},
    "added parameter": {1: add_parameter},
    "removed parameter": {1: remove_bias},
    "tied": {1: tie},
    "added buffer": {1: lambda model, _: model.register_buffer("seen", torch.arange(3))},
    "pruned twice": {1: pruning, 3: pruning},
    "pruned for good": {1: pruning, 2: lambda model, _: prune.remove(model[0], "weight")},
    "dropped group": {1: lambda _, optimizer: optimizer.param_groups.pop(0)},
    "group dropped for a while": {
        1: lambda _, optimizer: optimizer.param_groups.pop(0),
        4: lambda model, optimizer: optimizer.add_param_group({"params": model[0].parameters()}),
    },
    "layers in eval mode": {1: lambda model, _: model[1:4].eval()},
    "whole model in eval mode": {1: lambda model, _: model.eval(), 4: lambda model, _: model[3].train()},
}


@pytest.mark.parametrize("actions", CHANGES.values(), ids=CHANGES)
def test_a_change_survives_every_resume(tmp_path, actions):
    for _ in BATCHES:
        (engine := build([Changes(actions), Interrupt(1)], tmp_path)).train()
    assert engine.run.global_train_step == len(BATCHES)
    assert_same_weights(engine.run.model, by_hand(actions))
    expected = engine.evaluate(BATCHES)
    assert build([], tmp_path).evaluate(BATCHES) == expected


@pytest.mark.parametrize("actions", CHANGES.values(), ids=CHANGES)
def test_an_earlier_state_undoes_a_change(actions):
    engine = build([Changes(actions), Interrupt(1)])
    engine.train()
    state = engine.state_dict()
    engine.train()
    engine.load_state_dict(state)
    assert_same_weights(engine.run.model, state["model"])
    engine.train()
    assert_same_weights(engine.run.model, by_hand(actions))


def test_pruning_that_the_recipe_applies_may_be_removed(tmp_path):
    def trained(run_dir, *plugins):
        pruning(model := network(), None)
        actions = {1: lambda model, _: prune.remove(model[0], "weight")}
        recipe = Recipe(model=model, step=cross_entropy, train_data=BATCHES)
        Engine(recipe, plugins=[Changes(actions), *plugins], device="cpu", run_dir=run_dir).train()
        return model

    trained(tmp_path, Interrupt(3))
    assert_same_weights(trained(tmp_path), trained(None))


def test_pruned_weights_load_into_a_plain_model(tmp_path):
    (engine := build([Changes({1: pruning})], tmp_path)).train()
    model = network(batch_norm=True)
    assert load_weights(model, tmp_path) == ([], [])
    prune.remove(engine.run.model[0], "weight")
    assert_same_weights(model, engine.run.model)


def test_a_changed_rate_reaches_its_own_group_after_another_was_dropped(tmp_path):
    def other(model):
        (optimizer := adam(model)).param_groups[0]["lr"] = 5
        return optimizer

    build([Changes(CHANGES["dropped group"]), Interrupt(2)], tmp_path).train()
    with (engine := build([], tmp_path, optimizer=other)).open():
        assert [group["lr"] for group in engine.run.optimizers[0].param_groups] == [0.02]


def deepen(model, optimizer):
    if len(model) == 5:
        model.append(nn.Linear(4, 4))
        optimizer.add_param_group({"params": model[5].parameters()})


def normalize(model, optimizer):
    if not hasattr(model[0], "parametrizations"):
        parametrizations.weight_norm(model[0])
        optimizer.param_groups[0]["params"] = list(model[0].parameters())


@pytest.mark.parametrize("action", [deepen, normalize])
def test_a_new_module_is_made_again_by_its_plugin(tmp_path, action):
    class Remaking(Changes):
        @hookimpl
        def setup(self, run):
            self.run = run

        def state_dict(self):
            return {"changed": self.run.global_train_step > 1}

        def load_state_dict(self, state):
            if state["changed"]:
                action(self.run.model, self.run.optimizers[0])

    build([Changes({1: action}), Interrupt(3)], tmp_path / "stateless").train()
    with pytest.raises(EngineError, match=r"Training has changed .* load_state_dict"):
        build([], tmp_path / "stateless").train()
    build([Remaking({1: action}), Interrupt(3)], tmp_path).train()
    (engine := build([Remaking({1: action})], tmp_path)).train()
    assert_same_weights(engine.run.model, by_hand({1: action}))


def test_a_replaced_module_without_weights_is_pointed_out(tmp_path, caplog):
    build([Changes({1: lambda model, _: model.__setitem__(2, nn.ReLU())}), Interrupt(3)], tmp_path).train()
    build([], tmp_path).train()
    assert "had replaced the modules ['2']" in caplog.text


def test_lazy_modules_are_resumed_before_and_after_their_first_use(tmp_path):
    def step(model, batch):
        late, x = batch
        hidden = model[1](model[0](x))
        return (model[2](hidden) if late else hidden).sum(1).square().mean()

    def trained(run_dir, *plugins):
        torch.manual_seed(0)
        model = nn.ModuleList([nn.LazyLinear(3), nn.LazyBatchNorm1d(), nn.LazyLinear(2)])
        data = [(number > 1, x) for number, (x, _) in enumerate(BATCHES)]
        recipe = Recipe(model=model, step=step, train_data=data)
        Engine(recipe, plugins=plugins, device="cpu", run_dir=run_dir).train()
        return model

    trained(tmp_path, Interrupt(1))
    trained(tmp_path, Interrupt(2))
    assert_same_weights(trained(tmp_path), trained(None))


@pytest.mark.parametrize("start", [None, torch.ones(())])
@pytest.mark.parametrize("inference_mode", [False, True])
def test_a_buffer_may_be_none_at_times(tmp_path, start, inference_mode):
    def step(model, x):
        total = x + (0 if model.carry is None else model.carry.item())
        with torch.inference_mode(inference_mode):
            model.carry = torch.tensor(total) if x else None
        return model(total)

    def weight(run_dir, *plugins):
        with torch.inference_mode(inference_mode):
            carry = None if start is None else start.clone()
        (model := Slope()).register_buffer("carry", carry)
        recipe = Recipe(model=model, step=step, train_data=[1.0, 2.0, 0.0, 4.0])
        Engine(recipe, plugins=plugins, device="cpu", run_dir=run_dir).train()
        return model.weight.item()

    assert [weight(tmp_path, Interrupt(1)) for _ in range(4)][-1] == weight(None)


class Adapter(nn.Module):
    """Adds itself to its base in eval mode."""

    def __init__(self):
        super().__init__()
        self.base = nn.Parameter(torch.ones(()), requires_grad=False)
        self.delta, self.merged = nn.Parameter(torch.zeros(())), False

    def train(self, mode=True):
        if self.merged == mode:
            self.base.data += -self.delta.data if mode else self.delta.data
            self.merged = not mode
        return super().train(mode)

    def forward(self, target):
        return (self.base + (0 if self.merged else self.delta) - target) ** 2


@pytest.mark.parametrize("frozen", [True, False])
def test_an_adapter_that_merges_itself_keeps_its_base(tmp_path, frozen):
    def adapted(epochs):
        model = Adapter().eval()
        optimizer = torch.optim.SGD([model.delta], 0.25)
        fields = {"train_data": [5.0], "eval_data": [5.0], "epochs": epochs}
        recipe = Recipe(model=model, step=Adapter.__call__, optimizer=optimizer, **fields)
        return Engine(recipe, device="cpu", run_dir=tmp_path, checkpoints=Checkpoints(frozen=frozen))

    adapted(1).train()
    assert adapted(1).evaluate([5.0]) == {"loss": 4}
    load_weights(model := Adapter().eval(), tmp_path)
    assert model(5.0) == 4
    (engine := adapted(2)).train()
    assert (engine.run.model.base.item(), engine.run.model.delta.item()) == (1, 3)

    engine.run.model.eval()  # the caller's own use of the model is no part of training
    (other := adapted(2)).load_state_dict(engine.state_dict())
    assert other.run.model.training and other.run.model.base.item() == 1


def test_evaluation_gets_the_parameters_outside_the_model(tmp_path):
    def engine():
        extra = nn.Parameter(torch.zeros(()))
        optimizer = lambda model: torch.optim.SGD([model.weight, extra], 1)  # noqa: E731
        return descent([1], step=lambda m, b: m(b) + extra, optimizer=optimizer, run_dir=tmp_path)

    engine().train()
    assert engine().evaluate([1]) == {"loss": -2}


def test_the_state_after_evaluating_is_the_checkpoint_whole(tmp_path):
    build([Interrupt(3)], tmp_path).train()
    (engine := build([], tmp_path)).evaluate(BATCHES)
    (other := build([])).load_state_dict(engine.state_dict())
    (loading := build([])).load(tmp_path)
    for each in (other, loading, engine):
        each.train()
        assert_same_weights(each.run.model, by_hand({}))


def test_a_plugin_gets_its_empty_state_back(tmp_path):
    class Queue:
        name = "queue"

        def __init__(self):
            self.waiting = {"first": 1}

        @hookimpl
        def pre_step(self):
            self.waiting.clear()

        def state_dict(self):
            return dict(self.waiting)

        def load_state_dict(self, state):
            self.waiting = dict(state)

    descend([1], [Queue()], run_dir=tmp_path)
    descend([1], [queue := Queue()], run_dir=tmp_path)
    assert queue.waiting == {} and descend([1], run_dir=tmp_path) == [-1]


def test_state_that_cannot_be_saved_is_refused_before_training(tmp_path):
    class Noting(Slope):
        def get_extra_state(self):
            return io.BytesIO()

    recipe = Recipe(model=Noting(), step=lambda model, batch: pytest.fail("it trains"), train_data=[1])
    with pytest.raises(EngineError, match=r"the model's '_extra_state'.*BytesIO"):
        Engine(recipe, run_dir=tmp_path / "run").train()
    assert not (tmp_path / "run").exists()
