"""The third-party example. Its own tests are in examples/hookloop-ema/tests."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import hookloop
import hookloop_ema
from hookloop import Engine, Recipe
from hookloop.testing import check_plugin
from hookloop_ema import Ema
from kit import assert_same_weights, cross_entropy, descent, network, points

SOURCE = Path(hookloop_ema.__file__).read_text()
TUTORIAL = (Path(__file__).parents[2] / "docs" / "writing-plugins.md").read_text()
STEPS = re.findall(r"```py\n(.*?)```", TUTORIAL, re.DOTALL)


def test_the_tutorials_steps_add_up_to_the_package():
    assert "\n".join(STEPS) == SOURCE


@pytest.mark.slow
def test_before_the_tutorials_last_step_the_kit_says_what_the_page_shows():
    namespace = {"__name__": __name__}
    exec("\n".join(STEPS[:-1]), namespace)
    with pytest.raises(AssertionError) as caught:
        check_plugin(namespace["Ema"])
    _, report = str(caught.value).split("\n", 1)
    assert f"```text\n{report}\n```" in TUTORIAL


@pytest.mark.slow
def test_the_packages_own_tests_pass():
    tests = Path(__file__).parents[2] / "examples" / "hookloop-ema" / "tests"
    done = subprocess.run([sys.executable, "-m", "pytest", "-q", tests], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_it_uses_only_public_names():
    for node in ast.walk(ast.parse(SOURCE)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("hookloop"):
            assert node.module == "hookloop" and {alias.name for alias in node.names} <= set(hookloop.__all__)
        assert not (isinstance(node, ast.Attribute) and node.attr.startswith("_"))


@pytest.mark.slow
@pytest.mark.parametrize("beside", [[], ["bf16"]])
def test_it_conforms_on_two_ranks_and_beside_bf16(beside):
    check_plugin(Ema(decay=0.9), beside=beside, ranks=True)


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

    def engine(plugins):
        torch.manual_seed(0)
        recipe = Recipe(model=make(), step=cross_entropy, train_data=data, eval_data=data, epochs=2)
        made = Engine(recipe, plugins=[*others, *plugins], device="cpu")
        return made, made.train()[-1]["dev/loss"]

    ema = Ema(decay=0.9, warmup=False)
    (averaged, loss), (plain, plain_loss) = engine([ema]), engine([])
    assert_same_weights(averaged.run.model, plain.run.model)
    plain.run.model.load_state_dict(ema.state_dict(), strict=False)
    assert plain.evaluate(data)["loss"] == loss != plain_loss
