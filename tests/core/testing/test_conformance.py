"""The kit passes sound plugins, and each check fails a plugin that is broken in its way."""

import contextlib
import itertools
import os
import random
import re
import threading
import time
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from hookloop import EngineError, Stage, hookimpl
from hookloop.cli import main
from hookloop.testing import _ranks, check_plugin
from hookloop.testing._results import NAMES
from hookloop_amp import Amp
from hookloop_bf16 import Bf16
from hookloop_compile import Compile
from hookloop_gradclip import GradClip
from hookloop_microbatch import Microbatch

ON_REQUEST = {"observer": True, "ranks": True}


def failures(plugin, **options):
    """Each failed check's text, by its name."""
    with pytest.raises(AssertionError) as caught:
        check_plugin(plugin, **options)
    parts = re.split(r"^FAILED +(\w+)", str(caught.value), flags=re.MULTILINE)
    return {name: " ".join(text.split()) for name, text in zip(parts[1::2], parts[2::2], strict=True)}


def only(name):
    return {"skip": set(NAMES) - {name}, **ON_REQUEST}


def is_update(event):
    return (event.kind, event.mode) == ("step", "train") and not event.skipped


def in_training(step):
    return step.mode == "train"


class Plugin:
    name = "tested"

    @hookimpl
    def setup(self, run):
        self.run, self.weights = run, list(run.model.parameters())

    @torch.no_grad()
    def shrink(self):
        torch._foreach_mul_(self.weights, 0.99)


class Transform(Plugin):
    stage = Stage.NOISE

    @hookimpl
    def grad_transforms(self):
        return [(self.stage, self.transform)]


# Sound plugins, each of which resembles a broken one.


class Stopwatch(Plugin):
    def __init__(self):
        self.seconds = 0.0

    @hookimpl
    def pre_step(self, step):
        self.seconds += time.perf_counter()
        step.log("seconds", self.seconds)

    def state_dict(self):
        return {"seconds": self.seconds}

    def load_state_dict(self, state):
        self.seconds = state["seconds"]


class Augments(Plugin):
    @hookimpl
    def pre_step(self, step):
        if in_training(step):
            step.batch = step.batch | {"inputs": step.batch["inputs"] + torch.randn(5) + random.random()}


class StopsEarly(Plugin):
    @hookimpl
    def report(self, run, event):
        if event.kind == "epoch" and run.global_train_step >= 8:
            run.request_stop()


class VetoesSome(Plugin):
    @hookimpl
    def pre_step(self, run, step):
        step.skip("every third", when=in_training(step) and run.global_train_step % 3 == 2)


class WarmsUp(Plugin):
    @hookimpl
    def pre_step(self, run):
        for optimizer in run.optimizers:
            optimizer.param_groups[0]["lr"] = 0.003 * (1 + run.global_train_step)


class JittersEachOptimizer(Plugin):
    @hookimpl(wrapper=True)
    def optimizer_step(self, run, optimizer):
        generator = run.generator(f"jitter {run.optimizers.index(optimizer)}")
        for weight in optimizer.param_groups[0]["params"]:
            weight.data += 0.01 * torch.randn(weight.shape, generator=generator)
        return (yield)


class Replays(Plugin):
    @hookimpl
    def optimizer_step(self, optimizer, closure):
        closure()
        closure()
        optimizer.step()


class Unfreezes(Plugin):
    @hookimpl
    def pre_step(self, run):
        self.weights[0].requires_grad_(run.epoch > 1)


class Impatient(Plugin):
    """Broken: it forgets its losses at a resume."""

    losses = ()

    @hookimpl
    def report(self, run, event):
        if event.kind == "eval" and "dev/loss" in event.metrics:
            self.losses = [*self.losses, event.metrics["dev/loss"]]
            if np.argmin(self.losses) < len(self.losses) - 3:
                run.request_stop()


class Patient(Impatient):
    def state_dict(self):
        return {"losses": list(self.losses)}

    def load_state_dict(self, state):
        self.losses = state["losses"]


class MeasuresGradients(Plugin):
    @hookimpl
    def pre_step(self, run, step):
        if in_training(step):
            torch.autograd.grad(sum(each.square().sum() for each in self.weights), self.weights)

    @hookimpl(wrapper=True)
    def backward(self, step, loss):
        step.log("first", torch.autograd.grad(loss, self.weights[0], retain_graph=True)[0].norm())
        return (yield)


class PenalisesGradients(Plugin):
    @hookimpl
    def backward(self, loss):
        (gradient,) = torch.autograd.grad(loss, self.weights[0], create_graph=True)
        (loss + gradient.norm()).backward()


class AddsGradientsByHand(Plugin):
    @hookimpl
    def backward(self, loss):
        for weight, gradient in zip(self.weights, torch.autograd.grad(loss, self.weights), strict=True):
            weight.grad = gradient.clone() if weight.grad is None else self.combine(weight.grad, gradient)

    combine = staticmethod(torch.add)


class OverwritesGradients(AddsGradientsByHand):
    combine = staticmethod(lambda old, new: new.clone())


class Refuses(Plugin):
    @hookimpl
    def setup(self, run):
        if len(run.optimizers) > 1 or run.recipe.accumulate > 1 or run.world_size > 1:
            raise EngineError("it needs one optimizer, one batch and one rank")


# Broken ones.


class Nameless:
    @hookimpl
    def setup(self):
        pass


class Hookless:
    name = "tested"


class Undecorated(Plugin):
    def report(self):
        pass


class NeedsALossInForward(Plugin):
    @hookimpl
    def report(self, event):
        if event.mode == "forward":
            event.metrics["loss"]


class NeverSteps(Plugin):
    @hookimpl
    def optimizer_step(self):
        pass


class KeepsEvaluationWeights(Plugin):
    @hookimpl
    def pre_step(self, step):
        if not in_training(step):
            self.shrink()


class StaysInEvalMode(Plugin):
    @hookimpl
    def report(self, run, event):
        if event.kind == "epoch":
            run.model.eval()


class AugmentsInPlace(Plugin):
    @hookimpl
    def pre_step(self, step):
        step.batch["inputs"].mul_(0.9)


class Unseeded(Transform):
    def transform(self, step, parameters):
        parameters[0].grad += np.random.default_rng().normal()


class CountsOnTheClass(Plugin):
    seen = 0

    @hookimpl
    def pre_step(self, step):
        type(self).seen += 1
        step.log("seen", self.seen)


class ClipsWhileScaled(Transform):
    stage = Stage.UNSCALE

    def transform(self, step, parameters):
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)


class ClipsAtInspect(ClipsWhileScaled):
    stage = Stage.INSPECT


class GlobalNoise(Transform):
    def transform(self, step, parameters):
        for parameter in parameters:
            parameter.grad += 0.01 * torch.randn_like(parameter)


class SamplesInReport(Plugin):
    @hookimpl
    def report(self):
        np.random.rand()


class Reseeds(Plugin):
    @hookimpl
    def setup(self):
        torch.manual_seed(5)


class Counts(Plugin):
    count = 0

    @hookimpl
    def report(self, event):
        self.count += is_update(event)


class ForgetsInTraining(Counts):
    @hookimpl(wrapper=True)
    def optimizer_step(self, optimizer):
        optimizer.param_groups[0]["lr"] = 0.003 * (1 + self.count)
        return (yield)


class ForgetsInEvaluation(Counts):
    @hookimpl
    def pre_step(self, step):
        if not in_training(step):
            step.batch = step.batch | {"inputs": step.batch["inputs"] + self.count}


class ForgetsInLogs(Counts):
    @hookimpl
    def pre_step(self, step):
        step.log("count", self.count)


class ForgetsToLoad(Counts):
    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        pass


class SavesAnObject(ForgetsToLoad):
    def state_dict(self):
        return {"range": range(3)}


class DecaysWhenSkipped(Plugin):
    @hookimpl
    def report(self, event):
        if (event.kind, event.mode) == ("step", "train"):
            self.shrink()


class CountsSkipsForEvaluation(ForgetsInEvaluation):
    @hookimpl
    def report(self, event):
        self.count += (event.kind, event.mode) == ("step", "train")

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class AveragesNan(Transform):
    stage, norm = Stage.INSPECT, 0.0

    def transform(self, step, parameters):
        self.norm = 0.9 * self.norm + 0.1 * float(step.grad_norm())

    def state_dict(self):
        return {"norm": self.norm}

    def load_state_dict(self, state):
        self.norm = state["norm"]


class ZeroesEachBatch(Plugin):
    @hookimpl
    def backward(self, run, loss):
        run.model.zero_grad()
        loss.backward()


class ClipsEachBatch(Plugin):
    @hookimpl(wrapper=True)
    def backward(self):
        result = yield
        torch.nn.utils.clip_grad_norm_(self.weights, 0.1)
        return result


class StepsTheFirstOptimizer(Plugin):
    @hookimpl
    def optimizer_step(self, run, optimizer):
        if optimizer is run.optimizers[0]:
            optimizer.step()


class DecaysAllForEachOptimizer(Plugin):
    @hookimpl(wrapper=True)
    def optimizer_step(self):
        self.shrink()
        return (yield)


@dataclass
class Leaks(Plugin):
    """Has no `finally`."""

    mode: str
    change: object
    undo: object

    @hookimpl
    @contextlib.contextmanager
    def run_ctx(self, step):
        if step.mode == self.mode:
            self.change(self)
        yield
        if step.mode == self.mode:
            self.undo(self)


def leaks(mode, setter, changed, usual):
    return Leaks(mode, lambda _: setter(changed), lambda _: setter(usual))


def negate(plugin):
    for weight in plugin.weights:
        weight.data.neg_()


class LeaksGradModeInTheOptimizer(Plugin):
    @hookimpl(wrapper=True)
    def optimizer_step(self):
        torch.set_grad_enabled(False)
        result = yield
        torch.set_grad_enabled(True)
        return result


class LeaksOnCtrlC(Plugin):
    @hookimpl(wrapper=True)
    def backward(self):
        torch.set_default_dtype(torch.float64)
        try:
            result = yield
        except Exception:
            torch.set_default_dtype(torch.float32)
            raise
        torch.set_default_dtype(torch.float32)
        return result


class LeaksFromSetup(Plugin):
    @hookimpl
    def setup(self):
        torch.backends.cudnn.benchmark = True


class Swallows(Plugin):
    @hookimpl(wrapper=True)
    def backward(self):
        with contextlib.suppress(Exception):
            return (yield)
        return []


class DrawsInPreStep(Plugin):
    @hookimpl
    def pre_step(self):
        random.random()


class NoiseByRank(Transform):
    def transform(self, step, parameters):
        parameters[0].grad += self.run.rank


class NeedsABatch(Transform):
    def transform(self, step, parameters):
        step.log("rows", len(step.batch["labels"]))


class Hangs(Plugin):
    @hookimpl
    def pre_step(self, run):
        if run.rank:
            threading.Event().wait()


class Dies(Plugin):
    @hookimpl
    def pre_step(self, run):
        if run.rank:
            os._exit(3)


class NeedsALoss(Plugin):
    @hookimpl
    def report(self, event):
        if is_update(event):
            self.latest = event.metrics["loss"]


class ShrinksByTheLoss(Plugin):
    @hookimpl
    def report(self, event):
        if is_update(event) and event.metrics.get("loss", 0) > 0:
            self.shrink()


BROKEN = {
    "registers": [
        (Nameless, "needs a `name`"),
        (Hookless, "none of the hooks"),
        (Undecorated, "report is named like a hook"),
        (Leaks, "missing 3 required"),
        ("gradclp", "did you mean 'gradclip'"),
        (partial(next, itertools.repeat(Plugin())), "same instance twice"),
        (Leaks("train", threading.Lock(), None), "cannot be copied"),
    ],
    "modes": [
        (NeedsALossInForward, r"KeyError: 'loss' in NeedsALossInForward.report, at \S+conformance.py:\d+"),
        (NeverSteps, "did not move the weights"),
        (KeepsEvaluationWeights, "evaluate or forward changed the weights"),
        (StaysInEvalMode, "left in eval mode"),
        (AugmentsInPlace, "changed in place"),
    ],
    "repeats": [(Unseeded, "changed the weights"), (CountsOnTheClass, "changed the logged 'seen'")],
    "order": [(ClipsWhileScaled, "changed the weights"), (ClipsAtInspect, "changed the gradients")],
    "generators": [
        (GlobalNoise, "in a gradient transform"),
        (SamplesInReport, "in report"),
        (Reseeds, r"seeds a global generator \(torch\)"),
    ],
    "resume": [
        (ForgetsInTraining, "changed the weights"),
        (ForgetsInEvaluation, "changed the epochs' dev/loss, the evaluation loss"),
        (ForgetsInLogs, "changed the logged 'count'"),
        (ForgetsToLoad, "changed the plugin's state_dict"),
        (Impatient, "changed the weights"),
        (SavesAnObject, "'tested'"),
    ],
    "skips": [
        (DecaysWhenSkipped, "changed the weights"),
        (CountsSkipsForEvaluation, "changed the evaluation loss"),
        (AveragesNan, "NaN spoiled"),
    ],
    "accumulation": [(ZeroesEachBatch, "not the sum"), (ClipsEachBatch, "not the sum")],
    "optimizers": [(StepsTheFirstOptimizer, "changed the weights"), (DecaysAllForEachOptimizer, "changed")],
    "turns": [
        (NeedsALoss, "KeyError: 'loss' in NeedsALoss.report"),
        (ShrinksByTheLoss, "yielding the loss in place of returning it changed the weights"),
        (StepsTheFirstOptimizer, "is never updated"),
    ],
    "cleanup": [
        (leaks("train", torch.set_default_dtype, torch.float64, torch.float32), "step function, .* dtype"),
        (leaks("forward", torch.set_default_dtype, torch.float64, torch.float32), "in forward, .* dtype"),
        (leaks("eval", partial(torch.set_autocast_enabled, "cpu"), True, False), "in evaluation, autocast"),
        (Leaks("eval", negate, negate), "does not have its weights back"),
        (LeaksGradModeInTheOptimizer, "in the optimizer, grad mode"),
        (leaks("eval", torch.set_grad_enabled, True, False), "in evaluation, grad mode"),
        (LeaksOnCtrlC, "after Ctrl-C in backward"),
        (LeaksFromSetup, "after a run, cudnn.benchmark"),
        (Swallows, "in backward was swallowed"),
    ],
    "observer": [(Augments, "changed the weights"), (DrawsInPreStep, "changed the global random generators")],
    "ranks": [
        (NoiseByRank, "changed the weights"),
        (NeedsABatch, "on rank 1, TypeError.*NeedsABatch.transform"),
        (Dies, "a rank died|on rank 0"),
        (type("Local", (Plugin,), {}), "top level"),
    ],
}


def process_state():
    flags = torch.get_default_dtype(), torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")
    streams = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()
    return flags, streams, torch.backends.cudnn.benchmark


def test_every_check_has_a_broken_plugin():
    assert [*BROKEN, "shards"] == NAMES  # that one has its broken plugin among the tests of shard


@pytest.mark.slow
@pytest.mark.parametrize(
    ("check", "plugin", "finding"),
    [(check, *case) for check in BROKEN for case in BROKEN[check]],
    ids=lambda value: getattr(value, "__name__", value if value in NAMES else ""),
)
def test_a_broken_plugin_fails_its_check_and_leaves_nothing_behind(check, plugin, finding):
    before = process_state()
    found, _, advice = failures(plugin, **only(check))[check].partition("found: ")[2].partition(" change: ")
    assert re.search(finding, found) and advice
    assert process_state() == before


@pytest.mark.slow
def test_ranks_that_wait_for_each_other_are_ended(monkeypatch):
    monkeypatch.setattr(_ranks, "SECONDS", 2)
    assert "had not ended after 2 seconds" in failures(Hangs, **only("ranks"))["ranks"]
    assert not _ranks.multiprocessing.active_children()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plugin", "failed"),
    [
        (Undecorated, ["registers"]),
        (Unseeded, ["repeats"]),
        (ForgetsInEvaluation, ["resume"]),
        (DecaysWhenSkipped, ["skips"]),
        (type("Both", (ForgetsInLogs, LeaksOnCtrlC), {}), ["resume", "cleanup"]),
    ],
)
def test_each_fault_is_listed_once(plugin, failed):
    assert list(failures(plugin)) == failed


@pytest.mark.slow
@pytest.mark.parametrize(
    "plugin",
    [Stopwatch, Augments, StopsEarly, VetoesSome, WarmsUp, JittersEachOptimizer, Replays, Unfreezes, Patient],
)
def test_a_sound_plugin_raises_no_alarm(plugin):
    check_plugin(plugin, observer=plugin is Stopwatch)


@pytest.mark.slow
def test_autograd_grad_is_judged_by_what_is_done_with_it():
    for plugin in (MeasuresGradients, PenalisesGradients, AddsGradientsByHand):
        check_plugin(plugin)
    assert "not the sum" in failures(OverwritesGradients, **only("accumulation"))["accumulation"]


@pytest.mark.slow
def test_a_refusal_at_start_is_no_fault():
    assert set(check_plugin(Refuses, ranks=True)) >= {"accumulation", "optimizers", "ranks"}


def test_any_other_exception_at_start_is_a_crash():
    class Unpacks(Plugin):
        @hookimpl
        def setup(self, run):
            (self.optimizer,) = run.optimizers

    assert "too many values" in failures(Unpacks, **only("optimizers"))["optimizers"]


FIRST_PARTY = {
    "amp": "amp",
    "amp-scaler": Amp(dtype="float16", growth_interval=2),
    "bf16": Bf16,
    "compile": partial(Compile, backend="eager"),
    "gradclip": "gradclip",
    "gradclip-noise": lambda: GradClip(noise=0.01, value=0.1, norm=0.5),
    "microbatch": lambda: Microbatch(max_seqs=4),
    "progress": "progress",
    "tensorboard": "tensorboard",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FIRST_PARTY)
def test_first_party_plugins_conform_and_refuse_nothing(name):
    observer = name in ("progress", "tensorboard")  # the tests of shard make the check "shards"
    assert check_plugin(FIRST_PARTY[name], ranks=True, observer=observer, skip=["shards"]) == {}


def test_an_instance_is_left_as_it_was():
    plugin = Stopwatch()
    check_plugin(plugin, **only("modes"))
    assert vars(plugin) == {"seconds": 0.0}


def test_a_plugin_may_need_another():
    class NeedsProgress(Plugin):
        @hookimpl
        def grad_transforms(self, run):
            if run.epoch_continuous is None:
                raise EngineError("add progress")

    assert "add progress" in failures(NeedsProgress)["registers"]
    check_plugin(NeedsProgress, beside=["progress"], **only("modes"))


@pytest.mark.parametrize(
    ("options", "message"), [({"skip": ["resum"]}, "'resume'"), ({"beside": "amp"}, "list")]
)
def test_wrong_arguments_are_not_the_plugins_fault(options, message):
    with pytest.raises(EngineError, match=message):
        check_plugin(Plugin, **options)


def command(line):
    return CliRunner().invoke(main, ["check", *line.split()])


@pytest.mark.slow
def test_the_command_lists_each_check_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = command("gradclip --set norm=1e9 --observer --ranks --beside progress --skip order")
    lines = result.output.splitlines()
    assert [line[8:].split()[0] for line in lines[:-2]] == NAMES
    assert (result.exit_code, lines[-1]) == (0, "gradclip: 13 ok, 0 failed, 1 not run")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_command_says_what_to_change_and_exits_with_1():
    result = command("gradclip --set gradclip.norm=1e-2 --observer --skip cleanup --skip resume")
    assert result.exit_code == 1
    assert re.search(r"FAILED +observer.*\n +found: adding the plugin changed the weights", result.output)
    assert "change: An observer" in result.output


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("gradclp", "did you mean 'gradclip'?"),
        ("gradclip --beside anp", "did you mean 'amp'?"),
        ("gradclip --set nrom=1", "did you mean 'norm'?"),
        ("gradclip --set norm=big", "it takes a number"),
        ("gradclip --set norm=-1", "norm must be finite"),
        ("gradclip --set norm", "KEY=VALUE"),
        ("gradclip --set amp.dtype=float16", "--beside"),
        ("gradclip --skip resum", "did you mean 'resume'?"),
    ],
)
def test_wrong_usage_gets_one_message(line, message):
    result = command(line)
    assert result.exit_code == 2 and message in result.output and result.output.count("\n") == 1
