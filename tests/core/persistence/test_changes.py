"""Random changes of settings between starts: each takes effect as in a fresh run, and no kept file goes."""

import random

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from command import checkpoints
from hookloop import Checkpoints, Engine, EngineError, Recipe, load_weights
from kit import Events, Interrupt

BATCHES = 3
GRADIENTS = {"a": 1.0, "b": -3.0, "c": 0.5}
SCHEDULERS = {
    "cosine": lambda each, total: lr_scheduler.CosineAnnealingLR(each, total),
    "linear": lambda each, total: lr_scheduler.LambdaLR(each, lambda n: 1 - n / (total + 1)),
    "steps": lambda each, total: lr_scheduler.StepLR(each, total // 3, 0.5),
    "sequence": lambda each, total: lr_scheduler.SequentialLR(
        each, [lr_scheduler.LinearLR(each, 0.1, total_iters=2), lr_scheduler.PolynomialLR(each, total)], [2]
    ),
}
CHOICES = {
    "lr": [0.1, 0.03, 0.2],
    "decay": [None, "function", *SCHEDULERS],
    "momentum": [0.5, 0.9],
    "order": ["abc", "cba", "bca"],
    "optimizer": ["SGD"] * 5 + ["Adam"],
    "eval_every": [None, 1, 2],
    "monitor": ["dev/loss", "dev/other"],
    "monitor_mode": ["min", "max"],
    "keep_best": [0, 1, 2],
    "keep_epochs": [(), (1,), (2, 3)],
    "keep_last": [1, 2],
}


def make_model():
    return nn.ParameterDict({name: torch.zeros((), dtype=torch.float64) for name in GRADIENTS})


def step(model, batch):
    if model.training:
        return sum(model[name] * gradient for name, gradient in GRADIENTS.items())
    return {"loss": (model["a"] * 7).sin(), "other": (model["b"] * 5).cos()}


def make_recipe(settings):
    model, total = make_model(), settings["epochs"] * BATCHES
    options = {"momentum": settings["momentum"]} if settings["optimizer"] == "SGD" else {}
    kind = getattr(torch.optim, settings["optimizer"])
    fields = {name: settings[name] for name in ("epochs", "eval_every", "monitor", "monitor_mode")}
    if settings["decay"] == "function":
        fields["schedule"] = lambda learning_rate, updates: learning_rate * (1 - updates / (total + 1))
    elif settings["decay"]:
        fields["lr_scheduler"] = lambda each: SCHEDULERS[settings["decay"]](each, total)
    optimizer = kind([model[name] for name in settings["order"]], settings["lr"], **options)
    return Recipe(
        model=model, step=step, optimizer=optimizer, train_data=[0] * BATCHES, eval_data=[0], **fields
    )


def fresh_rates(settings):
    Engine(make_recipe(settings), plugins=[events := Events()], device="cpu").train()
    return events.values("lr")


class Oracle:
    """SGD with momentum by hand, and what each set of options would keep of the steps so far."""

    def __init__(self):
        self.velocity, self.distances, self.scores = 0.0, [0.0], {}

    def follow(self, events, settings):
        rates = fresh_rates(settings)
        for event in events.all:
            if (event.kind, event.mode) == ("step", "train"):
                rate = rates[len(self.distances) - 1]
                assert event.metrics["lr"] == rate
                self.velocity = self.velocity * settings["momentum"] + 1
                self.distances.append(self.distances[-1] + rate * self.velocity)
            elif event.kind == "eval":
                self.scores[len(self.distances) - 1] = dict(event.metrics)

    def weights(self, step):
        return pytest.approx({name: -self.distances[step] * gradient for name, gradient in GRADIENTS.items()})

    def ranked(self, settings):
        sign = 1 if settings["monitor_mode"] == "min" else -1
        return sorted(self.scores, key=lambda step: sign * self.scores[step][settings["monitor"]])

    def kept_only_by(self, old, new, files):
        epochs = {epoch * BATCHES for epoch in {*old["keep_epochs"]} - {*new["keep_epochs"]}}
        same = all(old[name] == new[name] for name in ("monitor", "monitor_mode", "keep_best"))
        best = [step for step in self.ranked(old) if step in files][: 0 if same else old["keep_best"]]
        return (epochs & files) | set(best)


def loaded(run_dir, choice):
    load_weights(model := make_model(), run_dir, checkpoint=choice)
    return {name: each.item() for name, each in model.items()}


@pytest.mark.parametrize("seed", range(12))
def test_each_change_takes_effect_or_is_refused_and_no_kept_file_goes(tmp_path, seed):
    draw, oracle, promised, files = random.Random(seed), Oracle(), set(), set()
    old = {name: draw.choice(values) for name, values in CHOICES.items()} | {"epochs": 0, "optimizer": "SGD"}
    for _ in range(5):
        new = old | {name: draw.choice(CHOICES[name]) for name in draw.sample(list(CHOICES), 3) if files}
        new["epochs"] += draw.choice([1, 2])
        policy = Checkpoints(**{name: new[name] for name in ("keep_best", "keep_epochs", "keep_last")})
        plugins = [events := Events(), Interrupt(draw.choice([2, 4, 99]))]
        engine = Engine(make_recipe(new), plugins=plugins, device="cpu", run_dir=tmp_path, checkpoints=policy)
        if new["optimizer"] != old["optimizer"]:
            with pytest.raises(EngineError, match="the optimizer changed"):
                engine.train()
            assert {int(path.stem[5:]) for path in checkpoints(tmp_path)} == files
            continue
        promised |= oracle.kept_only_by(old, new, files)
        earlier = files | set(range(max(files, default=0) + 1, 99))  # those that can still be had
        engine.train()
        oracle.follow(events, new)
        old, files = new, {int(path.stem[5:]) for path in checkpoints(tmp_path)}

        ends = {epoch * BATCHES for epoch in new["keep_epochs"]} & earlier & oracle.scores.keys()
        best = [step for step in oracle.ranked(new) if step in earlier][: new["keep_best"]]
        assert files >= promised | ends | set(best)
        assert len(files) <= len(promised) + len(new["keep_epochs"]) + new["keep_best"] + new["keep_last"]
        assert loaded(tmp_path, "last") == oracle.weights(engine.run.global_train_step)
        for step_number in oracle.ranked(new)[:1]:
            if step_number in files:
                assert loaded(tmp_path, "best") == oracle.weights(step_number)
            else:
                with pytest.raises(EngineError, match=f"at step {step_number}.* is gone"):
                    loaded(tmp_path, "best")
