"""The average, against torch's own and against runs without it."""

import shutil
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader

from hookloop import Engine, Recipe, hookimpl, load_weights
from hookloop.testing import check_plugin
from hookloop_ema import Ema
from kit import Interrupt, assert_same_weights, cross_entropy, descent, network, points

DATA = list(torch.randn(6, 4, 3, generator=torch.Generator().manual_seed(0)))


def perceptron():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 3))


def error(model, batch):
    return (model(batch) - batch).square().mean()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def engine(model, plugin):
    recipe = Recipe(model=model, step=error, optimizer=sgd, train_data=DATA, forward=lambda m, x: m(x))
    return Engine(recipe, plugins=[plugin], device="cpu")


def test_evaluation_and_forward_equal_those_of_torchs_averaged_model():
    trained = perceptron()
    averaged, optimizer = AveragedModel(trained, multi_avg_fn=get_ema_multi_avg_fn(0.8)), sgd(trained)
    for batch in DATA:
        optimizer.zero_grad()
        error(trained, batch).backward()
        optimizer.step()
        averaged.update_parameters(trained)

    model = perceptron()
    ours = engine(model, Ema(decay=0.8, warmup=False))
    ours.train()
    assert (
        ours.evaluate(DATA[:1])["loss"] == error(averaged, DATA[0]).item() != error(trained, DATA[0]).item()
    )
    assert [row["output"].tolist() for row in ours.forward(DATA[:1])] == averaged(DATA[0]).tolist()
    torch.testing.assert_close(model.state_dict(), trained.state_dict(), rtol=0, atol=0)


def test_warmup_keeps_the_average_from_clinging_to_the_first_weights():
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    ema = Ema()
    recipe = Recipe(model=model, step=lambda m, x: -m(x).sum(), optimizer=sgd, train_data=[torch.ones(1)] * 2)
    Engine(recipe, plugins=[ema], device="cpu").train()
    assert ema.state_dict()["weight"].item() == pytest.approx(2 / 11 * 0.1 + 9 / 11 * 0.2)


class Normed(nn.Module):
    """It has statistics, a constant mask, a buffer that it replaces, and a cache."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(perceptron(), nn.BatchNorm1d(3))
        self.register_buffer("mask", torch.tensor([-0.0, 0.1, -torch.inf]))
        self.register_buffer("level", torch.zeros(()))
        self.register_buffer("cache", torch.zeros(()), persistent=False)

    def forward(self, x):
        if self.training:
            self.level, self.cache = self.level + x.mean(), self.cache + 1
        return self.layers(x) + self.mask.softmax(0)


def test_buffers_that_training_changes_are_averaged_and_the_others_keep_their_bits():
    trained, model, ema = Normed(), Normed(), Ema(decay=0.8, warmup=False)
    averaged = AveragedModel(trained, multi_avg_fn=get_ema_multi_avg_fn(0.8), use_buffers=True)
    for batch in DATA:
        trained.zero_grad()
        error(trained, batch).backward()
        sgd(trained).step()
        averaged.update_parameters(trained)
    engine(model, ema).train()
    with ema.averaged():
        for name in ("level", "layers.1.running_mean", "layers.1.running_var"):
            assert model.get_buffer(name).equal(averaged.module.get_buffer(name))
            assert not model.get_buffer(name).equal(trained.get_buffer(name))
        assert str(model.mask.tolist()) == str(trained.mask.tolist())
        assert model.cache == model.layers[1].num_batches_tracked == len(DATA)
    assert_same_weights(model, trained)
    assert ema.state_dict().keys().isdisjoint(["mask", "cache"])


def test_averaged_buffers_resume_exactly_and_are_exported(tmp_path):
    def train(run_dir, *plugins):
        recipe = Recipe(model=Normed(), step=error, optimizer=sgd, train_data=DATA, eval_data=DATA)
        return Engine(recipe, plugins=["ema", *plugins], run_dir=run_dir, device="cpu").train()

    train(tmp_path, Interrupt(after=3))
    assert (history := train(tmp_path)) == train(None)
    load_weights(shipped := Normed(), tmp_path)
    assert (
        Engine(Recipe(model=shipped, step=error), device="cpu").evaluate(DATA)["loss"]
        == history[0]["dev/loss"]
    )


def test_a_frozen_parameter_costs_no_memory():
    model, ema = perceptron(), Ema()
    model[0].requires_grad_(False)
    engine(model, ema).train()
    assert list(ema.state_dict()) == ["2.weight", "2.bias"]


@pytest.mark.parametrize("decay", [-0.1, 1, float("nan")])
def test_a_decay_that_cannot_average_is_refused(decay):
    with pytest.raises(ValueError, match="decay"):
        Ema(decay=decay)


@pytest.mark.slow
@pytest.mark.parametrize("beside", [[], ["bf16"]])
def test_it_conforms_on_two_ranks_and_beside_bf16(beside):
    assert check_plugin(Ema(decay=0.9), beside=beside, ranks=not beside) == {}


@pytest.mark.parametrize("name", ["average", "ema"])  # before and after bf16
def test_beside_bf16_the_average_takes_steps_that_bfloat16_would_lose(name):
    ema = Ema(decay=0.999, warmup=False)
    ema.name = name
    engine = descent([0, -1] + [0] * 199, ["bf16", ema], start=1.0)  # the weight is 1 once, and then 2
    engine.train()
    expected = 2 - 0.999**200
    assert ema.state_dict()["weight"].item() == pytest.approx(expected, abs=1e-4)
    assert engine.evaluate([torch.ones(1)])["loss"] == pytest.approx(expected, rel=2**-8)
    assert (engine.run.model.weight.item(), engine.run.model.weight.dtype) == (2, torch.bfloat16)


class Recurrent(nn.Module):
    """An LSTM keeps a second list of its weights, and a tied weight has two names."""

    def __init__(self):
        super().__init__()
        self.first, self.lstm, self.last = nn.Linear(5, 5), nn.LSTM(5, 5), nn.Linear(5, 5)
        self.last.weight = self.first.weight

    def forward(self, inputs):
        return self.last(self.lstm(self.first(inputs))[0])


@pytest.mark.parametrize("others", [[], ["amp"], ["bf16"]])
@pytest.mark.parametrize("make", [Recurrent, lambda: network(batch_norm=True)])
def test_training_is_unchanged_and_evaluation_is_that_of_the_averaged_model(make, others):
    data = DataLoader(points(), 8)

    def trained(plugins):
        torch.manual_seed(0)
        recipe = Recipe(model=make(), step=cross_entropy, train_data=data, eval_data=data, epochs=2)
        made = Engine(recipe, plugins=[*others, *plugins], device="cpu")
        return made, made.train()[-1]["dev/loss"]

    ema = Ema(decay=0.9, warmup=False)
    (averaged, loss), (plain, plain_loss) = trained([ema]), trained([])
    assert_same_weights(averaged.run.model, plain.run.model)
    plain.run.model.load_state_dict(ema.state_dict(), strict=False)
    assert plain.evaluate(data)["loss"] == loss != plain_loss


def test_it_resumes_exactly_and_the_average_is_what_is_loaded(accelerator, tmp_path):
    def train(*plugins, run_dir=None):
        temperature = nn.Parameter(torch.ones((), device=accelerator))  # trained outside the model
        recipe = Recipe(
            model=perceptron(),
            step=lambda model, batch: error(model, batch) * temperature,
            optimizer=lambda model: torch.optim.SGD([*model.parameters(), temperature], 0.1),
            train_data=DATA,
            eval_data=DATA,
        )
        engine = Engine(recipe, plugins=[ema := Ema(), *plugins], device=accelerator, run_dir=run_dir)
        return engine.train(), {name: each.cpu() for name, each in ema.state_dict().items()}

    history, averages = train()
    train(Interrupt(3), run_dir=tmp_path)
    assert train(run_dir=tmp_path)[0] == history
    load_weights(shipped := perceptron(), tmp_path)
    del averages["(outside the model) 0"]
    assert_same_weights(shipped, averages)


def test_a_parameter_that_training_adds_is_averaged_and_saved():
    class Grow:
        name = "grow"

        @hookimpl
        def pre_step(self, run):
            if run.updates == 2:
                run.model.late = nn.Parameter(torch.zeros(()))
                run.optimizers[0].add_param_group({"params": [run.model.late]})

    def step(model, batch):
        return model(batch) + getattr(model, "late", 0)

    descent([1] * 4, [Grow(), ema := Ema(decay=0.5, warmup=False)], step=step).train()
    assert ema.state_dict()["late"].item() == -1.5


def test_each_weight_is_averaged_after_its_own_applied_turns():
    class Veto:
        name = "veto"

        @hookimpl(wrapper=True)
        def backward(self, run, step):
            step.skip("not now", when=(step.turn, step.index) == ("d", 1))
            return (yield)

    def step(model, batch):
        for name in "dgg":
            yield name, model[name]

    model = nn.ParameterDict({name: torch.zeros(()) for name in "dg"})
    optimizers = {name: torch.optim.SGD([weight], 1.0) for name, weight in model.items()}
    recipe = Recipe(model=model, step=step, optimizer=optimizers, train_data=range(3))
    Engine(recipe, plugins=[Veto(), ema := Ema(decay=0.5, warmup=False)], device="cpu").train()
    assert {name: each.item() for name, each in ema.state_dict().items()} == {"d": -1.5, "g": -5.03125}


def test_a_run_of_format_1_is_evaluated_and_goes_on_as_it_did(tmp_path):
    """The first release wrote it with its example plugin, stopping after three windows."""

    def build(run_dir):
        fields = {"eval_data": [torch.ones(2)], "epochs": 2, "rate": 0.1, "run_dir": run_dir}
        return descent([[1, -2], [3, 5], [-4, 1], [2, 2]], [Ema(decay=0.9)], **fields)

    run_dir = shutil.copytree(Path(__file__).parents[2] / "formats/1/ema", tmp_path / "run")
    assert build(run_dir).evaluate([torch.ones(2)])["loss"] == pytest.approx(-0.438636, abs=2e-6)
    assert [epoch["dev/loss"] for epoch in build(run_dir).train()] == pytest.approx(
        [-0.688811, -1.407318], abs=1e-6
    )
