"""`engine verify`: each question with recipes that have the fault, and with the merely expected."""

import os
import pkgutil
import random
import signal
import subprocess
import sys
import tempfile
import textwrap
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from torch import nn
from torch.utils.data import DataLoader, default_collate

from hookloop import EngineError, Mean, Recipe, Stage, hookimpl
from hookloop.cli import main
from hookloop.data import Batches
from hookloop_amp import Amp
from hookloop_bf16 import Bf16
from hookloop_gradclip import GradClip
from hookloop_inspect import _equality, _gradients, _verify
from hookloop_inspect._marks import mark
from hookloop_inspect._record import Record, Window
from hookloop_progress import Progress
from hookloop_tensorboard import TensorBoard
from kit import cross_entropy, network, points


@pytest.fixture
def in_this_process(monkeypatch):
    def call(function, *args, new_interpreter=False):
        return pkgutil.resolve_name(f"hookloop_inspect.{function}")(*args)

    monkeypatch.setattr(_verify, "isolated", call)


def summed(model, batch):
    inputs, labels = batch
    return Mean(nn.functional.cross_entropy(model(inputs), labels, reduction="sum"), len(labels))


def job(changes):
    """`changes` makes the fields in which the recipe differs from a sound one."""

    def recipe():
        random.seed(0)
        np.random.seed(0)
        sound = {
            "model": network(dropout=0),
            "step": summed,
            "epochs": 3,
            "eval_data": DataLoader(points(), 8),
        }
        return Recipe(**sound | {"train_data": DataLoader(points(64), 8, shuffle=True)} | changes())

    return SimpleNamespace(recipe=recipe, device="cpu", seed=0, without=[])


def told(finding):
    return f"{finding.verdict.value}: {' '.join(finding.lines)}"


def answer(word, changes):
    return next(told(finding) for question, finding in _verify.findings(job(changes), 6) if word in question)


def split(changes):
    return told(_gradients.check(job(changes))[0])


def precision(changes):
    return told(_gradients.check(job(changes))[1])


def says(text, verdict, *phrases):
    assert text.startswith(f"{verdict}: "), text
    assert all(phrase in text for phrase in phrases), text


def chance():
    return random.SystemRandom().random()


class Scaled(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor, self.calls = factor, 0

    def forward(self, inputs):
        self.calls += self.training
        return inputs * self.factor(self)


class Scaling:
    """Scales gradients by a function of its own count, which it does not save."""

    name = "scaling"

    def __init__(self, stage, factor):
        self.stage, self.factor, self.count = stage, factor, 0

    @hookimpl
    def grad_transforms(self):
        def scale(step, parameters):
            self.count += 1
            parameters[0].grad *= self.factor(self.count)

        return [(self.stage, scale)]


class ShuffledInPlace(list):
    def __iter__(self):
        random.shuffle(self)
        return super().__iter__()


def test_a_sound_recipe_has_no_fault_and_is_never_read_to_its_end(in_this_process, tmp_path):
    class Huge:
        def __len__(self):
            return 10**9

        def __iter__(self):
            yield from [(torch.randn(8, 5), torch.arange(8) % 4) for _ in range(8)]
            pytest.fail("read too far")

    def changes():
        plugins = [Amp(), GradClip(noise=0.01), Progress(), TensorBoard(log_dir=tmp_path)]
        model = network(batch_norm=True)
        return {
            "model": model,
            "train_data": Huge(),
            "eval_data": Huge(),
            "plugins": plugins,
            "accumulate": 2,
        }

    found = [told(finding) for _, finding in _verify.findings(job(changes), 6)]
    assert [text.partition(":")[0] for text in found] == ["ok", "ok", "ok", "expected", "expected"], found
    says(found[1], "ok", "in epoch 2")
    says(found[3], "expected", "dropout", "BatchNorm (1)")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        (lambda: {"model": (torch.seed(), nn.Linear(5, 4))[1]}, "the initial weights (weight"),
        (
            lambda: {"train_data": [(torch.full([8, 5], chance()), torch.arange(8) % 4)]},
            "the data of update 1",
        ),
        (lambda: {"schedule": lambda: chance() / 100}, "the learning rate"),
        (lambda: {"model": network().append(Scaled(lambda _: chance()))}, "the loss of update 1"),
        (
            lambda: {"plugins": [Scaling(Stage.UNSCALE, lambda _: chance())]},
            "the gradient of update 1 (0.weight",
        ),
        (
            lambda: {"plugins": [Scaling(Stage.NOISE, lambda n: chance() if n == 3 else 1)]},
            "weights of update 3",
        ),
    ],
)
def test_the_first_difference_between_two_runs_is_named(in_this_process, changes, phrase):
    found = _verify.findings(job(changes), 6)
    says(told(next(found)[1]), "FAULT", phrase, "unseeded")
    says(told(next(found)[1]), "unchecked")


@pytest.mark.parametrize(
    ("device", "threads", "error", "verdict"),
    [
        ("cuda", 1, 1e-7, "expected"),
        ("cpu", 4, 1e-7, "expected"),
        ("cpu", 1, 1e-7, "FAULT"),
        ("cuda", 1, 1, "FAULT"),
    ],
)
def test_kernels_that_race_are_told_from_faults(device, threads, error, verdict):
    def record(value):
        parts = {"gradient": {"weight": mark(torch.full([3], value, dtype=torch.float64))}}
        return Record(windows=[Window(1, {}, parts)], device=device, threads=threads)

    difference = _equality.first_difference(record(1), record(1 + error))
    says(told(_equality.repeated(record(1), difference, hashing=False)), verdict, "weight")


def counting_schedule():
    rates = iter(np.linspace(0.01, 0.02, 100))
    return lambda: next(rates)


@pytest.mark.parametrize(
    ("changes", "phrases"),
    [
        (
            lambda: {"train_data": ShuffledInPlace(DataLoader(points(64), 4))},
            ["the data of update 5", "in place"],
        ),
        (lambda: {"schedule": counting_schedule()}, ["the learning rate of update 5"]),
        (
            lambda: {"model": network().append(Scaled(lambda m: 1 + m.calls / 9))},
            ["attribute calls of model.5"],
        ),
        (lambda: {"plugins": [Scaling(Stage.NOISE, lambda n: n)]}, ["weights", "count of plugin scaling"]),
    ],
)
def test_state_that_a_resume_loses_is_named(in_this_process, changes, phrases):
    says(answer("resumed", changes), "FAULT", *phrases)


@pytest.mark.slow
@pytest.mark.parametrize(("noise", "verdict"), [(0, "ok"), (1, "FAULT")])
def test_persistent_workers_are_resumed_in_a_later_epoch(in_this_process, noise, verdict):
    def collate(items):
        inputs, labels = default_collate(items)
        return inputs + noise * random.random(), labels

    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}
    text = answer("resumed", lambda: {"train_data": DataLoader(points(64), 8, collate_fn=collate, **options)})
    says(text, verdict, "in epoch 2")


def test_state_that_cannot_be_saved_is_an_error(in_this_process):
    class Hoarder:
        name = "hoarder"
        state_dict, load_state_dict = lambda self: {"stream": random.Random()}, lambda self, state: None

    with pytest.raises(EngineError, match="hoarder"):
        answer("resumed", lambda: {"plugins": [Hoarder()]})


def test_a_counter_that_changes_nothing_is_no_fault(in_this_process):
    says(answer("resumed", lambda: {"model": network().append(Scaled(lambda _: 1))}), "ok")


def test_a_run_of_one_update_cannot_be_stopped(in_this_process):
    says(answer("resumed", lambda: {"max_updates": 1}), "unchecked")


def with_spare(frozen=False):
    model = network()
    model[0].spare = nn.Linear(2, 2).requires_grad_(not frozen)
    return {"model": model}


def with_a_plain_list():
    extra = [nn.Linear(5, 5, bias=False)]
    return {"step": lambda model, batch: summed(model, (extra[0](batch[0]), batch[1]))}


def with_zero_start():
    model = network()
    nn.init.zeros_(model[4].weight)  # as in LoRA, what comes before gets no gradient at first
    return {"model": model}


@pytest.mark.parametrize(
    ("changes", "verdict", "phrase"),
    [
        (with_spare, "FAULT", "No gradient in 6 updates: 0.spare.weight, 0.spare.bias."),
        (lambda: with_spare(frozen=True), "expected", "Frozen: 0.spare.weight"),
        (with_zero_start, "ok", "4 of 4"),
        (with_a_plain_list, "FAULT", "neither trained nor saved: one of shape (5, 5)."),
        (lambda: {"schedule": lambda: 0.0}, "FAULT", "No weight has changed"),
        (
            lambda: {"optimizer": lambda m: torch.optim.SGD(m[4].parameters())},
            "FAULT",
            "no optimizer: 0.weight",
        ),
        (lambda: {"model": network().append(Scaled(lambda _: 0))}, "FAULT", "exactly zero"),
        (lambda: {"model": network().append(Scaled(lambda _: torch.nan))}, "FAULT", "each was skipped"),
    ],
)
def test_parameters_without_a_gradient(in_this_process, changes, verdict, phrase):
    says(answer("parameter", changes), verdict, phrase)


def test_a_run_that_stops_for_nan_names_the_module_and_no_file_that_is_gone(in_this_process):
    model = network().append(Scaled(lambda _: torch.nan))
    with pytest.raises(EngineError, match="Scaled") as raised:
        answer("parameter", lambda: {"model": model, "on_nonfinite": "stop"})
    assert "hookloop-verify-" not in str(raised.value)


def test_amp_that_changes_nothing_is_not_called_rounding():
    changes = {"model": nn.LayerNorm(5), "step": lambda model, batch: model(batch[0]).square().mean()}
    says(told(_gradients.check(job(lambda: changes | {"plugins": [Amp()]}))[1]), "ok", "nothing changes")


def sequences():
    stream = np.random.default_rng(0)
    items = [
        {"x": stream.normal(size=(n, 5)).astype("f"), "seq_tag": "s"} for n in stream.integers(2, 30, 40)
    ]
    return Batches(items, max_seqs=5)


def token_losses(model, batch, width=None):
    assert len(batch["seq_tag"]) == len(batch["x"])
    mask = torch.arange(width or batch["x"].shape[1]) < batch["x_len"][:, None]
    return model(batch["x"]).square().sum(-1)[mask]


@pytest.mark.parametrize(
    ("reduce", "verdict", "phrase"),
    [
        (lambda losses: Mean(losses.sum(), len(losses)), "ok", "rounding"),
        (lambda losses: {"loss": Mean(losses.sum(), torch.tensor(len(losses)))}, "ok", "rounding"),
        (lambda losses: losses.mean(), "FAULT", "a mean that should be a Mean"),
        (lambda losses: Mean(losses.mean(), len(losses)), "FAULT", "Mean(total, count)"),
        (lambda losses: losses.sum(), "FAULT", "a sum with no count"),
    ],
)
@pytest.mark.parametrize("dropout", [0, 0.3])
def test_a_mean_over_tokens_has_to_be_a_mean(reduce, verdict, phrase, dropout):
    def step(model, batch):
        return reduce(token_losses(model, batch))

    text = split(lambda: {"model": network(dropout), "step": step, "train_data": sequences()})
    says(text, "expected" if dropout and verdict == "ok" else verdict, phrase)


def test_parts_lose_their_padding_if_the_step_needs_that():
    def step(model, batch):
        losses = token_losses(model, batch, int(batch["x_len"].max()))
        return Mean(losses.sum(), len(losses))

    says(split(lambda: {"step": step, "train_data": sequences()}), "ok")


def without_lengths():
    """Padded as a tokenizer pads."""
    return [{"x": b["x"], "mask": torch.arange(b["x"].shape[1]) < b["x_len"][:, None]} for b in sequences()]


@pytest.mark.parametrize("data", [sequences, without_lengths])
@pytest.mark.parametrize(
    ("reduce", "verdict", "phrase"),
    [
        (lambda losses, mask: Mean((losses * mask).sum(), mask.sum()), "ok", "rounding"),
        (lambda losses, mask: (losses * mask).sum(1).mean(), "ok", "rounding"),
        (lambda losses, mask: (losses * mask).sum() / mask.sum(), "FAULT", "should be a Mean"),
        (lambda losses, mask: (losses * mask).mean(), "FAULT", "includes the padding"),
        (lambda losses, mask: Mean((losses * mask).sum(), mask.numel()), "FAULT", "includes the padding"),
        (lambda losses, mask: Mean(losses.sum(), mask.sum()), "expected", "sees the padding"),
    ],
)
def test_padding_must_not_count(data, reduce, verdict, phrase):
    def step(model, batch):
        return reduce(model(batch["x"]).square().sum(-1), batch["x"].any(-1))

    says(split(lambda: {"step": step, "train_data": data()}), verdict, phrase)


def of_sizes(*sizes):
    return [points(size).tensors for size in sizes]


def noisy(step, draw):
    return lambda model, batch: step(model, (batch[0] + draw(batch[0]), batch[1]))


class Centred(nn.Module):
    def forward(self, inputs):
        return inputs - inputs.mean(0)


class LossOnlyInTraining(nn.Sequential):
    def forward(self, inputs):
        return super().forward(inputs) if self.training else None


@pytest.mark.parametrize(
    ("changes", "verdict", "phrase"),
    [
        (lambda: {"step": cross_entropy, "model": network(0)}, "ok", "rounding"),
        (lambda: {"step": cross_entropy, "train_data": of_sizes(8, 4, 12)}, "ok", "rounding"),
        (lambda: {"step": lambda m, b: Mean(cross_entropy(m, b), len(b[1]))}, "FAULT", "already a mean"),
        (lambda: {"model": network().append(Centred())}, "FAULT", "examples affect each other"),
        (lambda: {"model": network(0, batch_norm=True)}, "expected", "BatchNorm (1)"),
        (
            lambda: {"model": network().append(nn.BatchNorm1d(4, track_running_stats=False))},
            "expected",
            "BatchNorm",
        ),
        (lambda: {"model": LossOnlyInTraining(*network())}, "expected", "dropout"),
        (lambda: {"step": noisy(summed, torch.randn_like)}, "expected", "noise"),
        (lambda: {"step": noisy(summed, lambda x: torch.randint(3, x.shape))}, "expected", "noise"),
        (lambda: {"step": noisy(lambda m, b: summed(m, b).total, torch.rand_like)}, "FAULT", "no count"),
        (lambda: {"step": noisy(summed, lambda x: torch.randperm(len(x))[:, None])}, "unchecked", "random"),
        (
            lambda: {"model": network().insert(0, nn.TransformerEncoderLayer(5, 1, 8))},
            "FAULT",
            "batch_first is False in 0.self_attn",
        ),
        (lambda: {"train_data": of_sizes(1, 1)}, "unchecked", "two examples"),
        (lambda: {"step": lambda m, b: summed(m, (b[0].view(8, 5), b[1]))}, "unchecked", "invalid for input"),
    ],
)
def test_other_differences_after_a_split(changes, verdict, phrase):
    says(split(changes), verdict, phrase)


class Adapts:
    """Its `setup` works once for a model, and makes what the step uses."""

    name = "adapts"

    @hookimpl
    def setup(self, run):
        assert run.recipe.eval_data is not None and not hasattr(self, "head")
        self.head = nn.Linear(4, 4)
        run.model.register_forward_hook(lambda module, inputs, output: 2 * output)
        run.model[0].weight.detach().mul_(0.5)
        nn.utils.parametrize.register_parametrization(run.model[0], "bias", nn.Tanh())


@pytest.mark.parametrize(("step", "verdict"), [(summed, "ok"), (lambda m, b: summed(m, b).total, "FAULT")])
def test_each_experiment_has_the_plugins_set_up_once(step, verdict):
    plugin = Adapts()
    changes = {"plugins": [plugin], "step": lambda m, b: step(lambda x: plugin.head(m(x)), b)}
    says(split(lambda: changes), verdict)


@pytest.mark.parametrize("plugin", [Amp, Bf16, lambda: Amp(dtype="float16", init_scale=2.0**22)])
def test_low_precision_is_an_expected_difference(plugin):
    text = precision(lambda: {"model": network(batch_norm=True), "plugins": [plugin()]})
    says(text, "expected", "Furthest", "rounding")
    assert "differs by 0%" not in text


def cancelling():
    model = network().insert(0, nn.Linear(5, 5)).insert(1, nn.LayerNorm(5))
    nn.init.constant_(model[0].bias, 1000)
    return model


def overflowing():
    return network().insert(1, Scaled(lambda _: 1e6)).insert(2, nn.LayerNorm(12))


def underflowing():
    return nn.Sequential(nn.Linear(5, 4), Scaled(lambda _: 1e-8))


@pytest.mark.parametrize(
    ("model", "plugin", "phrases"),
    [
        (cancelling, Amp, ["the output of 1 is off", "autocast"]),
        (cancelling, Bf16, ["the output of 1 is off", "keep_modules"]),
        (overflowing, lambda: Amp(dtype="float16"), ["loss is not finite", "the output of 1 is not finite"]),
        (underflowing, lambda: Amp(dtype="float16", scaler=False), ["has become zero in 0"]),
    ],
)
def test_the_module_that_low_precision_breaks_is_named(model, plugin, phrases):
    says(precision(lambda: {"model": model(), "plugins": [plugin()]}), "FAULT", *phrases)


def test_a_gradient_that_any_rounding_moves_is_no_fault():
    def deep():
        blocks = [each for _ in range(16) for each in (nn.Linear(32, 32), nn.BatchNorm1d(32), nn.ReLU())]
        head = [nn.Linear(32, 4), Scaled(lambda _: 0.1)]
        return nn.Sequential(nn.Linear(5, 32), *blocks, *head)

    text = precision(lambda: {"model": deep(), "plugins": [Amp()], "train_data": of_sizes(256)})
    says(text, "expected", "merely rounded")


RECIPE = """
    import signal
    import torch
    from hookloop import Mean, Recipe

    ORDER = torch.Generator().manual_seed(1)  # would differ between two runs in one process

    def recipe(ordered: bool = True, broken: bool = False, terminated: bool = False):
        if terminated:
            signal.raise_signal(signal.SIGTERM)
        letters = set("abcdefghijklmnopqrstuvwxyz")
        data = torch.tensor([[ord(each) / 100] for each in (sorted(letters) if ordered else letters)])
        loader = torch.utils.data.DataLoader(data, 2, shuffle=True, generator=ORDER)
        step = lambda model, batch: Mean(model(batch).square().sum(), {}["count"] if broken else len(batch))
        return Recipe(model=torch.nn.Linear(1, 2), step=step, train_data=loader, epochs=2)
"""


@pytest.fixture
def command(tmp_path, monkeypatch):
    (tmp_path / "my recipe.py").write_text(textwrap.dedent(RECIPE))
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    return lambda *words: CliRunner().invoke(main, ["verify", "--device", "cpu", *words])


@pytest.mark.slow
def test_the_command_passes_the_demo_and_writes_nothing(in_this_process, command, tmp_path):
    result = command("--updates", "3")
    assert result.exit_code == 0 and result.output.endswith("No faults.\n"), result.output
    assert os.listdir(tmp_path) == ["my recipe.py"]


@pytest.mark.slow
def test_the_command_finds_an_order_that_comes_from_a_set(command, tmp_path):
    result = command("my recipe.py", "--set", "ordered=false")
    assert result.exit_code == 1 and "Use sorted()" in result.output, result.output
    assert result.output.endswith("1 fault.\n") and os.listdir(tmp_path) == ["my recipe.py"]


def test_a_users_exception_keeps_its_traceback(command):
    result = command("my recipe.py", "--set", "broken=true")
    assert result.exit_code == 1 and 'my recipe.py", line' in result.output and "KeyError" in result.output
    assert "hookloop_inspect" not in result.output


def test_sigterm_leaves_no_checkpoint_behind(in_this_process, command, tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    before = signal.getsignal(signal.SIGTERM)
    result = command("my recipe.py", "--set", "terminated=true")
    assert result.exit_code == 143 and not list(tmp_path.glob("scratch/hookloop-*"))
    assert signal.getsignal(signal.SIGTERM) == before


def test_a_wrong_option_is_wrong_usage(command):
    result = command("my recipe.py", "--set", "orderd=true")
    assert result.exit_code == 2 and "did you mean 'ordered'" in result.output


@pytest.mark.slow
def test_the_commands_load_without_torch_or_matplotlib():
    code = "import sys, hookloop_inspect; print({'torch', 'matplotlib', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_a_score_that_needs_the_whole_set_does_not_end_a_trial(in_this_process):
    def changes():
        labels = np.array([int(label) for _, label in points()])
        return {
            "forward": lambda model, batch: model(batch[0]).argmax(-1),
            "score": lambda rows: {"right": np.mean(labels == [row["output"] for row in rows])},
            "monitor": "dev/right",
            "monitor_mode": "max",
            "lr_scheduler": lambda optimizer: torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max"),
        }

    assert {finding.verdict.value for _, finding in _verify.findings(job(changes), 6)} <= {"ok", "unchecked"}
