import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from hookloop import Engine, Recipe
from hookloop.testing import check_plugin
from hookloop_ema import Ema

DATA = list(torch.randn(6, 4, 3, generator=torch.Generator().manual_seed(0)))


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 3))


def error(model, batch):
    return (model(batch) - batch).square().mean()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def engine(model, plugin):
    recipe = Recipe(model=model, step=error, optimizer=sgd, train_data=DATA, forward=lambda m, x: m(x))
    return Engine(recipe, plugins=[plugin], device="cpu")


def test_conforms():
    check_plugin("ema")


def test_evaluation_and_forward_equal_those_of_torchs_averaged_model():
    trained = network()
    averaged, optimizer = AveragedModel(trained, multi_avg_fn=get_ema_multi_avg_fn(0.8)), sgd(trained)
    for batch in DATA:
        optimizer.zero_grad()
        error(trained, batch).backward()
        optimizer.step()
        averaged.update_parameters(trained)

    model = network()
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


def test_a_frozen_parameter_costs_no_memory():
    model, ema = network(), Ema()
    model[0].requires_grad_(False)
    engine(model, ema).train()
    assert list(ema.state_dict()) == ["2.weight", "2.bias"]


@pytest.mark.parametrize("decay", [-0.1, 1, float("nan")])
def test_a_decay_that_cannot_average_is_refused(decay):
    with pytest.raises(ValueError, match="decay"):
        Ema(decay=decay)
