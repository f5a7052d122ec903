"""Optimizers and schedulers whose settings change between two starts."""

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler as schedulers

from hookloop import Engine, EngineError, Recipe
from kit import Events, Interrupt, Slope, descend


def rates(run_dir, updates, **fields):
    descend([1], [events := Events()], run_dir=run_dir, **{"epochs": updates} | fields)
    return events.values("lr")


def falling(learning_rate, updates):
    return learning_rate / (1 + updates)


def linear(total):
    return lambda each: schedulers.LambdaLR(each, lambda n: 1 - n / total)


def warm(then, milestone=2):
    def make(each):
        parts = [schedulers.LinearLR(each, 0.1, total_iters=milestone), then(each)]
        return schedulers.SequentialLR(each, parts, [milestone])

    return make


def of(name, *arguments, **options):
    return lambda each: getattr(schedulers, name)(each, *arguments, **options)


def chained(gamma):
    return lambda each: schedulers.ChainedScheduler(
        [of("ConstantLR")(each), of("ExponentialLR", gamma)(each)]
    )


def subclass(total):
    class Falling(schedulers.LRScheduler):
        def get_lr(self):
            return [base * (1 - self.last_epoch / total) for base in self.base_lrs]

    return Falling


def halving(period):
    return of("MultiplicativeLR", lambda n: 1 if n % period else 0.5)


def cyclic(scale):
    return of("CyclicLR", 0.1, 1, 3, scale_fn=lambda cycle: scale, cycle_momentum=False)


CHANGES = {
    "subclass": (subclass(4), subclass(9)),
    "later factors": (halving(2), halving(3)),
    "scale": (cyclic(1), cyclic(0.5)),
    "cosine": (of("CosineAnnealingLR", 4), of("CosineAnnealingLR", 9)),
    "linear": (of("LinearLR", 1, 0, 4), of("LinearLR", 1, 0, 9)),
    "polynomial": (of("PolynomialLR", 4, 2), of("PolynomialLR", 9, 2)),
    "one cycle": (of("OneCycleLR", 1, 5), of("OneCycleLR", 2, 10)),
    "restarts": (of("CosineAnnealingWarmRestarts", 2), of("CosineAnnealingWarmRestarts", 3, 2)),
    "milestones": (of("MultiStepLR", [3]), of("MultiStepLR", [1, 2, 6])),
    "function": (linear(4), linear(9)),
    "factor": (of("MultiplicativeLR", lambda n: 0.5), of("MultiplicativeLR", lambda n: 0.9)),
    "sequence": (warm(of("CosineAnnealingLR", 2)), warm(of("CosineAnnealingLR", 7))),
    "function in a sequence": (warm(linear(2)), warm(linear(7))),
    "longer warm-up": (warm(linear(9)), warm(linear(9), milestone=6)),
    "chain": (chained(0.5), chained(0.9)),
    "another kind": (of("OneCycleLR", 1, 5), of("StepLR", 3)),
    "added": (None, of("ExponentialLR", 0.5)),
    "removed": (of("OneCycleLR", 1, 5), None),
}


@pytest.mark.parametrize("rate", [1.0, 0.25])
@pytest.mark.parametrize("name", CHANGES)
def test_after_a_change_the_rates_are_a_fresh_runs(tmp_path, name, rate):
    before, after = CHANGES[name]
    rates(tmp_path, 4, lr_scheduler=before)
    later = [
        *rates(tmp_path, 6, lr_scheduler=after, rate=rate),
        *rates(tmp_path, 9, lr_scheduler=after, rate=rate),
    ]
    assert later == rates(None, 9, lr_scheduler=after, rate=rate)[4:]


@pytest.mark.parametrize(
    ("before", "after", "said"),
    [
        ({}, {"rate": 3}, "was 1 at the checkpoint, and is now 3"),
        ({"schedule": falling}, {"schedule": falling, "rate": 8}, "was 0.25 at the checkpoint, and is now 2"),
        ({"schedule": falling}, {}, "schedule changed from a function to none"),
        ({"schedule": falling}, {"lr_scheduler": linear(6)}, "was 0.25 at the checkpoint, and is now 0.5"),
        ({"lr_scheduler": of("OneCycleLR", 1, 5)}, {"schedule": falling}, "from OneCycleLR to a function"),
        ({"lr_scheduler": linear(3)}, {"lr_scheduler": linear(6)}, "was 0 at the checkpoint, and is now 0.5"),
    ],
)
def test_the_log_gives_the_old_rate_and_the_new(tmp_path, caplog, before, after, said):
    rates(tmp_path, 3, **before)
    assert rates(tmp_path, 5, **after) == rates(None, 5, **after)[3:] and said in caplog.text


@pytest.mark.parametrize("factor", [1, 2])
def test_a_schedule_that_is_edited_within_an_epoch_is_reported(tmp_path, caplog, factor):
    descend([1] * 4, [Interrupt(3), "progress"], schedule=falling, run_dir=tmp_path)
    descend([1] * 4, ["progress"], schedule=lambda updates: factor / (1 + updates), run_dir=tmp_path)
    assert caplog.messages == ["the learning rate was 0.25 at the checkpoint, and is now 0.5"] * (factor - 1)


@pytest.mark.parametrize(
    "scheduler",
    [linear(9), warm(linear(9)), of("CosineAnnealingLR", 9), of("OneCycleLR", 1, 9), subclass(9), halving(2)],
)
def test_without_a_change_nothing_is_replayed(tmp_path, monkeypatch, caplog, scheduler):
    rates(tmp_path, 4, lr_scheduler=scheduler)
    monkeypatch.delattr("hookloop._persistence.optimizers.replay")
    assert len(rates(tmp_path, 6, lr_scheduler=scheduler)) == 2 and "learning rate" not in caplog.text


def test_a_scheduler_keeps_what_was_changed_in_its_state(tmp_path):
    class Scaled(schedulers.LRScheduler):
        def __init__(self, optimizer):
            self.scale = 1
            super().__init__(optimizer)

        def get_lr(self):
            return [base * self.scale for base in self.base_lrs]

        def step(self):
            super().step()
            self.scale /= 2

    rates(tmp_path, 3, lr_scheduler=Scaled)
    state = torch.load(path := max(tmp_path.glob("checkpoints/*")))
    state["schedulers"][0]["scale"] = 7  # as a plugin might have set it
    torch.save(state, path)
    assert rates(tmp_path, 5, lr_scheduler=Scaled) == [1 / 8, 7]


def test_a_scheduler_that_ends_before_the_checkpoint_is_refused(tmp_path):
    rates(tmp_path, 6, lr_scheduler=of("OneCycleLR", 1, 9))
    with pytest.raises(EngineError, match="made 6 updates, and its new lr_scheduler fails"):
        rates(tmp_path, 7, lr_scheduler=of("OneCycleLR", 1, 4))


def plateau(run_dir, epochs, floor=0, **fields):
    """dev/loss never improves, and dev/other always does, from a far higher value."""

    def step(model, batch):
        return model(batch) if model.training else {"loss": 1.0, "other": 100 + model(batch)}

    scheduler = of("ReduceLROnPlateau", factor=0.5, patience=0, min_lr=floor)
    return rates(run_dir, epochs, step=step, eval_data=[1], lr_scheduler=scheduler, **fields)


def test_a_plateau_keeps_its_reductions_down_to_its_floor(tmp_path):
    assert plateau(tmp_path, 3) == [1, 1, 0.5]
    assert plateau(tmp_path, 4, rate=8) == [2]
    assert plateau(tmp_path, 5, rate=1, floor=0.25) == [0.25]


def test_a_plateau_does_not_hold_a_new_monitor_against_the_old_ones_best(tmp_path):
    plateau(tmp_path, 2)
    assert plateau(tmp_path, 5, monitor="dev/other") == [0.5] * 3


def test_each_optimizer_of_a_step_with_turns_is_replayed_for_its_own_turns(tmp_path):
    def train(run_dir, epochs, gamma):
        def step(model, batch):
            yield "often", model["often"]
            yield "often", model["often"]
            yield "seldom", model["seldom"]

        model = nn.ParameterDict({name: torch.zeros(()) for name in ("often", "seldom")})
        optimizers = {name: optim.SGD([each], 1) for name, each in model.items()}
        fields = {"optimizer": optimizers, "lr_scheduler": of("ExponentialLR", gamma), "epochs": epochs}
        Engine(Recipe(model=model, step=step, train_data=[0], **fields), run_dir=run_dir).train()
        return [each.param_groups[0]["lr"] for each in optimizers.values()]

    train(tmp_path, 2, 0.9)
    assert train(tmp_path, 3, 0.5) == [0.5**6, 0.5**3]


def momentum(*groups):
    """Two letters to a group have the rate 1, and a letter of its own 2."""
    return optim.SGD([{"params": each, "lr": 3 - len(each)} for each in groups], momentum=0.5)


ORDERS = {
    "parameters": lambda p, turn: momentum(turn([p["a"], p["b"]]), [p["c"]], [p["x"], p["y"]]),
    "groups": lambda p, turn: momentum(*turn([[p["a"], p["b"]], [p["c"]], [p["x"], p["y"]]])[:3]),
    "listed": lambda p, turn: turn([momentum([p["a"], p["x"]]), momentum([p["b"], p["y"]], [p["c"]])]),
    "named": lambda p, turn: dict(
        turn([("m", momentum([p["a"], p["b"]], [p["c"]])), *((n, momentum([p[n]])) for n in "xy")])
    ),
}


@pytest.mark.parametrize("order", ORDERS)
def test_saved_state_finds_its_parameter_in_any_order(tmp_path, caplog, order):
    def train(run_dir, epochs, turn):
        """x and y are outside the model."""
        weights = {name: nn.Parameter(torch.zeros(())) for name in "abcxy"}
        model = nn.ParameterDict({name: weights[name] for name in "abc"})
        fields = {"optimizer": ORDERS[order](weights, turn), "lr_scheduler": of("ExponentialLR", 0.5)}
        step = lambda model, batch: sum(each * 10**n for n, each in enumerate(weights.values()))  # noqa: E731
        Engine(
            Recipe(model=model, step=step, train_data=[0], epochs=epochs, **fields), run_dir=run_dir
        ).train()
        return [each.item() for each in weights.values()]

    for epochs, turn in (1, list), (2, lambda each: each[::-1]), (3, list):
        assert train(tmp_path, epochs, turn) == train(None, epochs, list)
    assert "learning rate" not in caplog.text


def pair(run_dir, epochs, optimizer):
    model = nn.Sequential(Slope(), Slope())
    step = lambda model, batch: model[0](1.0) + model[1](10.0)  # noqa: E731
    Engine(
        Recipe(model=model, step=step, optimizer=optimizer, train_data=[0], epochs=epochs), run_dir=run_dir
    ).train()
    return [each.item() for each in model.parameters()]


def test_a_parameter_that_moves_to_a_group_of_its_own_keeps_its_momentum(tmp_path):
    pair(tmp_path, 1, lambda m: momentum(list(m.parameters())))
    assert pair(tmp_path, 2, lambda m: momentum([m[1].weight], [m[0].weight])) == [-1 - 3, -10 - 30]


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        (lambda m: optim.SGD(m.parameters()), lambda m: optim.Adam(m.parameters()), "from SGD to Adam"),
        (
            lambda m: optim.SGD([m[0].weight]),
            lambda m: optim.SGD([m[1].weight]),
            r"gained the parameters \['1.weight'\] and lost \['0.weight'\]",
        ),
        (lambda m: optim.LBFGS(m.parameters()), lambda m: optim.LBFGS([*m.parameters()][::-1]), "order"),
    ],
)
def test_an_optimizer_that_the_state_does_not_fit_is_refused(tmp_path, before, after, message):
    pair(tmp_path, 1, before)
    with pytest.raises(EngineError, match=message):
        pair(tmp_path, 2, after)


@pytest.mark.parametrize(
    ("kind", "option", "moved"),
    [
        (optim.SGD, {"weight_decay": 0.5}, 0.5),
        (optim.SGD, {"momentum": 0.9}, 1),
        (optim.Adam, {"amsgrad": True}, 1),
        (optim.AdamW, {"amsgrad": True, "weight_decay": 0, "fused": True}, 1),
        (optim.RMSprop, {"momentum": 0.9}, 0.0199**-0.5),
        (optim.RMSprop, {"centered": True}, 0.0198**-0.5),
    ],
)
def test_an_option_that_is_turned_on_takes_effect(tmp_path, kind, option, moved):
    (first,) = descend([1, 1], [Interrupt(1)], run_dir=tmp_path, optimizer=lambda m: kind(m.parameters(), 1))
    (second,) = descend([1, 1], run_dir=tmp_path, optimizer=lambda m: kind(m.parameters(), 1, **option))
    assert first - second == pytest.approx(moved, rel=1e-4)
