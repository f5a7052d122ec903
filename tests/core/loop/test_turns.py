"""Steps that yield one optimizer's loss after another, and steps that ask for the run."""

import contextlib
import functools
import math
import random

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

import gan
from hookloop import Checkpoints, Engine, EngineError, Recipe, Stage, hookimpl
from hookloop_amp import Amp
from hookloop_compile import Compile
from hookloop_gradclip import GradClip
from kit import Events, Interrupt, Slope, assert_same_weights, descend, descent


@pytest.mark.parametrize("seed", range(24))
def test_any_turns_windows_vetoes_and_stop_equal_the_loop_by_hand(seed, tmp_path):
    size, stop = 1 + seed % 3, random.Random(seed).randint(1, 6)
    windows = gan.windows(seed, 6, size)
    counters = gan.by_hand(expected := gan.build(), windows, limit=0.1)
    for plugins in [Interrupt(stop)], []:
        recipe = gan.recipe(gan.build(), [batch for window in windows for batch in window], size)
        engine = Engine(recipe, plugins=[GradClip(value=0.1), *plugins], device="cpu", run_dir=tmp_path)
        engine.train()
    assert_same_weights(recipe.model, expected)
    assert (engine.run.updates, engine.run.skipped, engine.run.global_train_step) == (*counters, 6 * size)


PLUGINS = {
    "scaler": lambda: [Amp(dtype="float16", init_scale=2**20), GradClip(noise=0.01, norm=0.5)],
    "bf16": lambda: ["bf16", "gradclip", "progress"],
    "compile": lambda: [Compile(backend="eager"), "amp"],
}


@pytest.mark.parametrize("kind", ["scaler", "bf16", pytest.param("compile", marks=pytest.mark.slow)])
def test_with_plugins_both_networks_learn_and_a_resume_is_exact(kind, tmp_path):
    def train(run_dir, *more):
        recipe = gan.recipe(gan.build(), [batch for window in gan.windows(3, 8, 2) for batch in window], 2)
        Engine(recipe, plugins=[*PLUGINS[kind](), *more], device="cpu", run_dir=run_dir).train()
        return recipe.model

    whole = train(None)
    train(tmp_path, Interrupt(3))
    assert_same_weights(train(tmp_path), whole)
    for name, start in gan.build().items():
        assert 0.005 < (whole[name][0].weight - start[0].weight).abs().max() < 0.5


def test_on_an_accelerator(accelerator):
    windows = gan.windows(5, 5, 2)
    gan.by_hand(expected := gan.build(dropout=0), windows)
    recipe = gan.recipe(gan.build(dropout=0), [batch for window in windows for batch in window], 2)
    Engine(recipe, device=accelerator).train()
    torch.testing.assert_close(recipe.model.cpu().state_dict(), expected.state_dict(), atol=1e-4, rtol=0)


def pair(step, data, plugins=(), **fields):
    model = nn.ModuleDict({"a": Slope(), "b": Slope()})
    optimizers = {name: torch.optim.SGD(model[name].parameters(), 1.0) for name in model}
    recipe = Recipe(model=model, step=step, train_data=data, **{"optimizer": optimizers} | fields)
    return Engine(recipe, plugins=plugins, device="cpu")


def weights(engine):
    return [part.weight.item() for part in engine.run.model.values()]


def both(model, x):
    yield "a", {"loss": model.a(x) + model.b(100.0), "size": 7}
    yield "b", model.b(1.0)


class Calls:
    name = "calls"

    def __init__(self):
        self.seen, self.draws = [], []

    @hookimpl
    def pre_step(self, step):
        self.seen.append(("pre_step", step.turn))

    @hookimpl
    def run_ctx(self, step):
        self.seen.append(("run_ctx", step.turn))

    @hookimpl(wrapper=True)
    def backward(self, step):
        self.seen.append(("backward", step.turn))
        return (yield)

    @hookimpl
    def grad_transforms(self, run):
        def inspect(step, parameters):
            with_gradient = [name for name, part in run.model.items() if part.weight.grad is not None]
            self.seen.append(("inspect", step.turn, len(parameters), with_gradient))
            self.draws.append(run.generator("calls").initial_seed())

        return [(Stage.INSPECT, inspect)]


def test_what_hooks_see_of_turns():
    engine = pair(both, [1.0, 2.0], [calls := Calls(), events := Events(), GradClip(norm=9)], eval_data=[1.0])
    (epoch,) = engine.train()
    assert calls.seen[:8] == [
        ("pre_step", None),
        *[("run_ctx", None), ("backward", "a"), ("inspect", "a", 1, ["a"])],
        *[("run_ctx", None), ("backward", "b"), ("inspect", "b", 1, ["b"])],
        ("run_ctx", None),
    ]
    assert len(set(calls.draws)) == 4
    assert dict(events.windows[1].metrics) == {
        "a/loss": -102,
        "a/size": 7,
        "a/lr": 1,
        "a/grad_norm": 2,
        "b/loss": -1,
        "b/lr": 1,
        "b/grad_norm": 1,
    }
    assert epoch == {
        "epoch": 1,
        "train/a/loss": -51,
        "train/a/size": 7,
        "train/b/loss": -0.5,
        "dev/a/loss": -203,
        "dev/a/size": 7,
        "dev/b/loss": -2,
    }


def test_a_veto_before_the_turns_holds_for_all_and_one_within_for_its_own():
    class Veto:
        name = "veto"

        @hookimpl
        def pre_step(self, step):
            step.skip("a bad batch", when=step.batch == 1)

        @hookimpl
        def grad_transforms(self):
            return [
                (Stage.INSPECT, lambda step, _: step.skip("no", when=(step.batch, step.turn) == (2, "a")))
            ]

    (engine := pair(both, [1.0, 2.0, 4.0], [Veto(), events := Events()])).train()
    assert (weights(engine), engine.run.updates, engine.run.skipped) == ([-4, -2], 2, 3)
    reasons = ["a bad batch in turn 'a'; a bad batch in turn 'b'", "no in turn 'a'", None]
    assert [event.skipped for event in events.windows] == reasons


def test_pre_step_is_outside_the_turns_for_each_batch_of_a_window():
    class Veto:
        name = "veto"

        @hookimpl
        def pre_step(self, step):
            step.log("batch", step.batch)
            step.skip("a bad batch", when=step.batch == 2)

    (engine := pair(both, [1.0, 2.0], [Veto(), events := Events()], accumulate=2)).train()
    assert (weights(engine), events.values("batch")) == ([0, 0], [2])


def test_skips_in_a_row_count_for_each_optimizer_and_survive_a_resume():
    first, second = pair(both, [math.nan] * 40, [Interrupt(20)]), pair(both, [math.nan] * 40)
    first.train()
    second.load_state_dict(first.state_dict())
    with pytest.raises(EngineError, match=r"25 updates in a row .* non-finite loss in turn 'a'"):
        second.train()
    assert weights(second) == [0, -24]


def test_the_checkpoints_from_before_one_turn_diverged_are_kept(tmp_path):
    recipe = pair(both, [1.0] * 2 + [math.nan] * 40).run.recipe
    with pytest.raises(EngineError, match="in a row"):
        Engine(recipe, device="cpu", run_dir=tmp_path, checkpoints=Checkpoints(every=2)).train()
    assert [int(path.stem[5:]) for path in sorted(tmp_path.glob("checkpoints/*"))] == [2, 24, 26]


def test_an_error_after_an_applied_turn_does_not_repeat_that_turn():
    def step(model, x):
        yield "a", model.a(1.0)
        yield "b", model.b(1 / x)

    engine = pair(step, [0, 1])
    with pytest.raises(ZeroDivisionError):
        engine.train()
    engine.train()
    assert weights(engine) == [-2, -1]


@pytest.mark.parametrize("plugins", [[], ["amp"]])
@pytest.mark.parametrize(
    "context", [torch.no_grad, torch.inference_mode, functools.partial(torch.autocast, "cpu")]
)
def test_a_yield_inside_a_mode_is_refused_and_the_mode_is_put_back(context, plugins):
    def step(model, x):
        with context():
            yield "a", None

    with pytest.raises(EngineError, match="inside its own autocast or no_grad"):
        pair(step, [1.0], plugins).train()
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")


def test_a_gradient_penalty_can_be_evaluated():
    def step(model, x):
        with torch.enable_grad():
            x = x.clone().requires_grad_()
            (slope,) = torch.autograd.grad(model.a(x), x, create_graph=True)
            yield "a", (slope - 1).square().sum() / 4

    (epoch,) = pair(step, [torch.ones(1)], eval_data=[torch.ones(1)]).train()
    assert epoch["dev/a/loss"] == 0.0625


@pytest.mark.parametrize("outer", [contextlib.nullcontext, functools.partial(torch.autocast, "cpu")])
def test_under_autocast_a_turn_sees_the_weights_that_the_last_one_left(outer):
    model, seen = nn.Linear(1, 1, bias=False), []
    nn.init.zeros_(model.weight)

    def step(model, x):
        for _ in range(3):
            seen.append((loss := model(x).sum()).item())
            yield "only", loss

    optimizers = {"only": torch.optim.SGD(model.parameters(), 1.0)}
    with outer():
        recipe = Recipe(model=model, step=step, optimizer=optimizers, train_data=[torch.ones(1, 1)])
        Engine(recipe, plugins=["amp"], device="cpu").train()
    assert seen == [0, -1, -2]


def yielding(*items, returns=None):
    def step(model, x):
        yield from items[: int(x)]
        return returns

    return step


@pytest.mark.parametrize(
    ("step", "fields", "message"),
    [
        (yielding(("c", None)), {}, "unknown optimizer 'c'; choose from a, b"),
        (yielding(1.0), {}, "an optimizer's name and a loss, not 1.0"),
        (yielding(returns=1.0), {}, "what it returns would be lost"),
        (yielding(("a", None), ("b", None)), {"accumulate": 2}, "'.no more turns.' where another yields 'b'"),
        (both, {"optimizer": None}, "needs optimizers by name"),
        (
            both,
            {"optimizer": lambda m: {"a": torch.optim.LBFGS(m.parameters())}},
            "LBFGS .* cannot be replayed",
        ),
        (both, {"optimizer": lambda m: {1: torch.optim.SGD(m.parameters())}}, "must be strings"),
        (both, {"lr_scheduler": ReduceLROnPlateau, "eval_data": [1.0]}, "needs the recipe's monitor"),
        (both, {"plugins": [Compile(target="step")]}, "compile.target=model"),
    ],
)
def test_what_cannot_work_is_refused(step, fields, message):
    with pytest.raises(EngineError, match=message):
        pair(step, [1.0, 2.0], **fields).train()


def test_with_a_plain_step_a_mapping_is_a_list():
    (engine := pair(lambda model, x: model.a(x) + model.b(2 * x), [1.0])).train()
    assert weights(engine) == [-1, -2] and type(engine.run.optimizers) is list


def by_epoch(model, batch, run):
    return model(batch) * run.epoch


@pytest.mark.parametrize(
    "step",
    [by_epoch, torch.enable_grad()(by_epoch), lambda model, batch, *, run: by_epoch(model, batch, run)],
)
def test_a_step_that_asks_for_the_run_gets_it_also_inside_a_plugins_wrapper(step):
    class Doubling:
        name = "doubling"

        @hookimpl
        def setup(self, run):
            inner = run.recipe.step
            run.recipe.step = lambda model, batch: 2 * inner(model, batch)

    assert descend([1], [Doubling()], step=step, epochs=3) == [-12]


def test_forward_can_ask_for_the_run():
    engine = descent([1], forward=lambda model, batch, run: batch * run.updates, epochs=3)
    engine.train()
    assert [row["output"] for row in engine.forward([torch.ones(1)])] == [3]


def test_accumulate_follows_the_epoch_across_a_resume(tmp_path):
    sizes = []

    def step(model, batch, run):
        sizes.append(run.recipe.accumulate)
        return model(batch)

    for plugins in [Interrupt(5)], []:
        fields = {"step": step, "accumulate": lambda epoch: epoch, "epochs": 2, "run_dir": tmp_path}
        found = descend([1] * 4, plugins, **fields)
    assert found == [-6] and sizes == [1] * 4 + [2] * 4
    with pytest.raises(EngineError, match=r"accumulate\(2\) must be a whole number"):
        descend([1], accumulate=lambda epoch: 2 - epoch, epochs=2)
