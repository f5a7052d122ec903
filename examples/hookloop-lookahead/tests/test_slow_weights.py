import pytest
import torch
from torch import nn

from hookloop import Engine, Recipe, load_weights
from hookloop.testing import check_plugin
from hookloop_lookahead import Lookahead


def test_conforms():
    check_plugin("lookahead")


def test_the_slow_weights_follow_and_are_what_is_scored_and_loaded(tmp_path):
    model = nn.Linear(1, 1)
    nn.init.zeros_(model.bias)
    recipe = Recipe(
        model=model,
        step=lambda model, batch: -model.bias.sum(),  # so each update adds 1
        optimizer=torch.optim.SGD(model.parameters(), lr=1.0),
        train_data=range(9),
        eval_data=[0],
    )
    engine = Engine(recipe, plugins=[Lookahead(every=4, alpha=0.25)], device="cpu", run_dir=tmp_path)
    # 0 to 4 and back to 1; to 5 and back to 2; to 3.
    assert (engine.train()[0]["dev/loss"], model.bias.item()) == (-2, 3)
    load_weights(model, tmp_path)
    assert model.bias.item() == 2


@pytest.mark.parametrize("options", [{"every": 0}, {"alpha": 0}, {"alpha": 1.5}, {"alpha": float("nan")}])
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Lookahead(**options)
