"""Loading plugins, their order, and the mistakes that registration refuses."""

import contextlib
import dataclasses
import random
import sys

import pytest
import torch
from pytest import approx
from torch.utils.data import DataLoader

from hookloop import Engine, EngineError, Recipe, Stage, hookimpl
from hookloop_amp import Amp
from hookloop_gradclip import GradClip
from kit import Events, assert_same_weights, cross_entropy, descend, descent, network, points


def plugin(name="mine", **members):
    return type("Plugin", (), {"name": name, **members})()


def at(stage, function, name="mine"):
    return plugin(name, grad_transforms=hookimpl(lambda self: [(stage, function)]))


def test_any_listing_order_gives_the_same_weights():
    def trained(seed):
        def shift(step, parameters):
            parameters[0].grad += 0.1

        def square(step, parameters):
            parameters[0].grad **= 2

        plugins = [
            Amp(dtype="float32", scaler=True),
            GradClip(noise=0.1, value=0.3, norm=0.5),
            "bf16",
            "progress",
        ]
        plugins += [at(Stage.NOISE, shift, "shift"), at(Stage.NOISE, square, "square")]
        random.Random(seed).shuffle(plugins)
        recipe = Recipe(
            model=network(), step=cross_entropy, train_data=DataLoader(points(), 8), plugins=plugins[:2]
        )
        Engine(recipe, plugins=plugins[2:], device="cpu").train()
        return recipe.model

    first = trained(0)
    for seed in range(1, 6):
        assert_same_weights(trained(seed), first)


def test_hooks_and_stages_run_in_the_documented_order():
    calls = []

    class Everything:
        name = "everything"

        @hookimpl
        def setup(self):
            calls.append("setup")

        @hookimpl
        def pre_step(self, step):
            calls.append(f"pre_step {step.index}")
            step.batch = step.batch * 2

        @hookimpl
        @contextlib.contextmanager
        def run_ctx(self):
            calls.append("enter")
            yield
            calls.append("exit")

        @hookimpl(wrapper=True)
        def backward(self):
            calls.append("backward")
            return (yield)

        @hookimpl
        def grad_transforms(self):
            return [(stage, lambda *_, name=stage.name: calls.append(name)) for stage in reversed(Stage)]

        @hookimpl(wrapper=True)
        def optimizer_step(self):
            calls.append("optimizer_step")
            return (yield)

        @hookimpl
        def report(self, event):
            calls.append(event.kind)

    def data():
        for _ in range(2):
            calls.append("fetch")
            yield torch.ones(1)

    assert descend([1], [Everything()], train_data=data(), accumulate=2) == [-2]
    batches = [call for n in (0, 1) for call in (f"pre_step {n}", "enter", "exit", "backward")]
    stages = ["UNSCALE", "INSPECT", "NOISE", "CLIP_VALUE", "CLIP_NORM"]
    assert calls == ["setup", "fetch", "fetch", *batches, *stages, "optimizer_step", "step", "epoch", "end"]


def test_an_owner_that_returns_none_runs_once():
    owner = plugin(
        backward=hookimpl(lambda self, loss: (3 * loss).backward()),
        optimizer_step=hookimpl(lambda self, optimizer, closure: optimizer.step(closure) and None),
    )
    assert descend([1], [owner]) == [-3]


@pytest.mark.parametrize("hook", ["backward", "optimizer_step"])
def test_two_owners_are_named_unless_one_declines(hook):
    def owner(name, **more):
        return plugin(name, **{hook: hookimpl(lambda self: None)}, **more)

    with pytest.raises(EngineError, match=f"'a' and 'b' each own the hook {hook}"):
        descent([1], [owner("b"), owner("a")])
    polite = hookimpl(lambda self, run: run.decline(getattr(self, hook)))
    assert descend([1], [owner("b", setup=polite), owner("a", setup=polite)]) == [-1]


def test_an_owner_can_run_the_window_again():
    def optimizer_step(self, run, optimizer, closure):
        assert closure() == 1
        with torch.no_grad():
            run.model.weight += 1
        assert closure() == 4
        optimizer.step()

    owner, fields = (
        plugin(optimizer_step=hookimpl(optimizer_step)),
        {"step": lambda m, b: m(b) ** 2, "start": 1},
    )
    assert descend([1], [owner], rate=0.25, **fields) == [1]
    with pytest.raises(EngineError, match=r"closure again.*gradclip"):
        descend([1], [owner, "gradclip"], **fields)


@pytest.mark.parametrize("stage", Stage)
@pytest.mark.parametrize("kind", [bool, torch.as_tensor])
@pytest.mark.parametrize("on_nonfinite", ["stop", "ignore"])
def test_a_veto_is_a_skip_that_everyone_sees(stage, kind, on_nonfinite):
    events = Events()
    veto = at(stage, lambda step, parameters: step.skip("too steep", when=kind(parameters[0].grad[0] > 5)))
    engine = descent([1, 9, 1], [veto, events], on_nonfinite=on_nonfinite)
    assert engine.train()[0]["train/loss"] == -0.5
    assert [event.skipped for event in events.windows] == [None, "too steep", None]
    assert (engine.run.model.weight.item(), engine.run.updates, engine.run.skipped) == (-2, 2, 1)


def test_a_windows_last_log_wins_and_keeps_its_value():
    counter, events = torch.zeros(()), Events()
    logger = plugin(pre_step=hookimpl(lambda self, step: step.log("seen", counter.add_(1))))
    descend([1] * 4, [logger, events], accumulate=2, on_nonfinite="ignore")
    assert events.values("seen") == [2, 4]


def test_private_generators_are_fresh_for_each_update_seed_and_name():
    def draws(seed):
        found = []

        def pre_step(self, run):
            found.extend(torch.rand((), generator=run.generator(name)).item() for name in "ab")

        recipe = descent([1, 1]).run.recipe
        Engine(recipe, plugins=[plugin(pre_step=hookimpl(pre_step))], device="cpu", seed=seed).train()
        return found

    assert draws(0) == draws(0) and len({*draws(0), *draws(1)}) == 8


def test_the_callers_plugins_win_by_name_and_without_drops_one():
    def moved(**options):
        recipe = descent([10], plugins=[]).run.recipe
        recipe.plugins = [GradClip(norm=2)]
        Engine(recipe, device="cpu", **options).train()
        return -recipe.model.weight.item()

    assert [moved(), moved(plugins=[GradClip(norm=3)]), moved(without=["gradclip"])] == approx([2, 3, 10])


def test_a_dataclass_with_a_property_is_a_plugin():
    @dataclasses.dataclass
    class Doubling:
        factor: torch.Tensor
        name = "doubling"

        @property
        def not_ready(self):
            raise RuntimeError

        @hookimpl
        def pre_step(self, step):
            step.batch = step.batch * self.factor

    assert descend([(1, 2)], [Doubling(torch.tensor([2, 2]))]) == [-2, -4]


def generator(self):
    yield


@pytest.mark.parametrize(
    ("plugins", "message"),
    [
        (
            [plugin(prestep=hookimpl(lambda self: None))],
            "prestep is an unknown hook; did you mean 'pre_step'",
        ),
        ([plugin(report=lambda self: None)], "report is named like a hook but lacks @hookimpl"),
        ([plugin(backward=hookimpl(generator))], "generator without wrapper=True"),
        ([plugin(backward=hookimpl(wrapper=True)(lambda self: None))], "'mine' is mis-wired"),
        ([plugin(report=hookimpl(lambda self, *, event: None))], "never be given 'event'"),
        ([plugin(report=hookimpl(lambda self, event=None: None))], "never be given 'event'"),
        ([plugin(report=hookimpl(lambda self, **kwargs: None))], "never be given 'kwargs'"),
        ([plugin(report=hookimpl(lambda self, evnt: None))], "did you mean 'event'"),
        ([plugin(state_dict=lambda self: {})], "both state_dict and load_state_dict"),
        ([plugin(grad_transforms=hookimpl(lambda self: [print]))], r"\(Stage, function\) pairs"),
        ([plugin(run_ctx=hookimpl(lambda self: 3))], "not a context manager"),
        ([plugin(name=None)], "needs a `name`"),
        ([plugin(), plugin()], "two plugins are named 'mine'"),
        ([GradClip], "give an instance"),
        ("amp", "must be a list"),
        (["gradclp"], "unknown plugin 'gradclp'; did you mean 'gradclip'"),
    ],
)
def test_mis_wiring_is_refused(plugins, message):
    with pytest.raises(EngineError, match=message):
        descend([1], plugins)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes a distribution that `importlib.metadata` finds."""
    monkeypatch.syspath_prepend(tmp_path)

    def install(name, *entry_points):
        folder = tmp_path / f"{name}-1.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
        (folder / "entry_points.txt").write_text("\n".join(["[hookloop]", *entry_points]))

    return install


def test_only_the_plugins_asked_for_are_imported(install, tmp_path):
    (tmp_path / "rotten.py").write_text("import no_such_library")
    install("fruit", "rotten = rotten:Plugin")
    assert descend([4], ["gradclip", "gradclip"]) == approx([-1]) and "rotten" not in sys.modules
    with pytest.raises(EngineError, match=r"'rotten'.*from fruit.*failed to import.*no_such_library"):
        descent([1], ["rotten"])


def test_one_name_may_have_one_target_only(install):
    install("echo", "gradclip = hookloop_gradclip:GradClip")
    assert descend([4], ["gradclip"]) == approx([-1])
    install("rival", "gradclip = rival:Clip")
    with pytest.raises(EngineError, match=r"hookloop_gradclip:GradClip.* and rival:Clip from rival"):
        descent([1], ["gradclip"])
