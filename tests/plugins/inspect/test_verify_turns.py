"""`engine verify` with turns, a step that takes `run`, `accumulate` by epoch, and micro-batches."""

import math

import pytest
import torch
from torch import nn
from torch.nn.functional import softplus

import gan
from hookloop import Mean
from hookloop_amp import Amp
from hookloop_bf16 import Bf16
from hookloop_gradclip import GradClip
from hookloop_inspect import _verify
from hookloop_microbatch import Microbatch
from tests.plugins.inspect import test_verify
from tests.plugins.inspect.test_verify import Scaled, job, precision, says, split, summed, told

in_this_process = test_verify.in_this_process
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_this_process")]


def mean(losses):
    return Mean(losses.sum(), len(losses))


def adversarial(generator_loss=mean, first_critic_turn=0, **fields):
    """Makes the recipe's fields: two turns of the critic, and one of the generator."""

    def step(model, real, run):
        def generate():
            return model.g(torch.randn(len(real), 3))

        for _ in range(2 if run.updates >= first_critic_turn else 0):
            yield "d", mean(softplus(-model.d(real)) + softplus(model.d(generate().detach())))
        yield "g", generator_loss(softplus(-model.d(generate() + real)) * (1 + run.global_train_step))

    def changes():
        model, data = gan.build(dropout=0), list(torch.randn(10, 8, 2))
        usual = {"model": model, "step": step, "optimizer": gan.adams, "train_data": data, "eval_data": data}
        return usual | {name: make() for name, make in fields.items()}

    return changes


def answers(changes):
    return [told(finding) for _, finding in _verify.findings(job(changes), 6)]


def test_a_sound_gan_has_no_fault():
    found = answers(
        adversarial(
            accumulate=lambda: lambda epoch: epoch,
            plugins=lambda: [Amp(dtype="float16", init_scale=2.0**22), GradClip(noise=0.01)],
        )
    )
    assert [text.partition(":")[0] for text in found] == ["ok", "ok", "ok", "expected", "expected"], found
    says(found[2], "ok", "8 of 8")
    says(found[3], "expected", "Turn 'd': ", "Turn 'g': ", "which is rounding")


def test_each_turn_is_compared_with_float32():
    text = precision(adversarial(plugins=lambda: [Bf16()]))
    says(text, "expected", "Turn 'd': Under bf16 the loss", "Turn 'g': Under bf16 the loss")


def test_a_fault_in_a_turn_with_a_small_gradient_is_found():
    text = split(adversarial(lambda losses: losses.sum() * 1e-6))
    says(text, "FAULT", "Turn 'g': With 8 examples as 4 + 4", "a sum with no count")
    assert "Turn 'd': With" not in text


def test_unsaved_state_in_one_optimizer_is_not_blamed_on_the_next_turns_loss():
    class Counting(torch.optim.SGD):
        calls = 0

        def step(self):
            self.calls += 1
            self.param_groups[0]["params"][0].grad *= self.calls
            super().step()

    def optimizers(model):
        return gan.adams(model) | {"d": Counting(model.d.parameters(), 0.01)}

    text = answers(adversarial(optimizer=lambda: optimizers))[1]
    says(text, "FAULT", "the updated weights of update 5, in the turn 'd' (d.0.weight")


def test_unsaved_state_in_the_generator_shows_in_the_first_turn_that_uses_it():
    def model():
        made = gan.build(dropout=0)
        made.g.append(Scaled(lambda module: 1 + module.calls / 10))
        return made

    says(
        answers(adversarial(model=model, eval_data=lambda: None))[1],
        "FAULT",
        "the loss of update 5, in the turn 'd'",
        "calls",
    )


@pytest.mark.parametrize(
    ("changes", "verdict", "phrase"),
    [
        (adversarial(first_critic_turn=1000), "unchecked", "No turn came for the optimizer of d.0.weight"),
        (adversarial(first_critic_turn=3), "ok", "8 of 8"),
        (
            adversarial(lambda losses: mean(losses * math.nan), epochs=lambda: 1),
            "FAULT",
            "The turn 'g' was skipped each time (non-finite",
        ),
    ],
)
def test_turns_that_train_nothing(changes, verdict, phrase):
    says(answers(changes)[2], verdict, phrase)


def test_a_generator_that_is_detached_in_its_own_turn_is_a_fault():
    def step(model, real):
        for name in "dg":
            yield name, mean(model.d(real + model.g(torch.randn(len(real), 3)).detach()))

    says(answers(adversarial(step=lambda: step))[2], "FAULT", "No gradient in 12 turns: g.0.weight")


def test_a_loss_weight_that_follows_the_step_is_no_fault_of_the_split():
    def step(model, batch, run):
        loss = summed(model, batch)
        return Mean(loss.total * (1 + run.global_train_step), loss.count)

    says(split(lambda: {"step": step}), "ok")


@pytest.mark.parametrize("low", [[], [Amp]])
def test_a_recipe_with_micro_batches_has_no_fault(low):
    widths = set()

    def step(model, batch):
        widths.add(batch["x"].shape[1])
        real = torch.arange(batch["x"].shape[1]) < batch["x_len"][:, None]
        return Mean(model(batch["x"])[real].float().square().sum(), real.sum())

    def changes():
        torch.manual_seed(0)
        lengths = torch.tensor([3, 40, 2, 4, 3, 39, 4, 2])
        within = (torch.arange(40) < lengths[:, None])[..., None]
        data = [{"x": x * within, "x_len": lengths} for x in torch.randn(8, 8, 40, 5)]
        model = nn.Sequential(nn.Linear(5, 8), nn.Dropout(0.1), nn.Linear(8, 2))
        plugins = [Microbatch(overhead=4), *[make() for make in low]]
        return {"model": model, "step": step, "train_data": data, "eval_data": data, "plugins": plugins}

    found = answers(changes)
    verdicts = [text.partition(":")[0] for text in found]
    assert verdicts == ["ok", "ok", "ok", "expected", "expected" if low else "ok"], found
    assert {4, 40} <= widths
