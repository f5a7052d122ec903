"""The loop, every plugin, a resume, evaluation, `forward` and the commands, on an accelerator."""

import json

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from command import engine, json_lines, weights, write_recipe
from hookloop import Engine, EngineError, Mean, Recipe
from hookloop_amp import Amp
from hookloop_bf16 import Bf16
from hookloop_compile import Compile
from hookloop_gradclip import GradClip
from kit import Interrupt, assert_same_weights, network, points

PLUGINS = {
    "none": list,
    "amp": lambda: [Amp(tf32=True)],
    "a scaler": lambda: [Amp(dtype="float16", init_scale=2.0**19, growth_interval=2)],
    "bf16": lambda: [Bf16(), Amp(dtype="float16", init_scale=64), GradClip(norm=0.5)],
    "gradclip": lambda: [GradClip(noise=0.01, value=0.1, norm=0.2), "progress"],
    "compile": lambda: [Compile(backend="eager")],
}


def step(model, batch):
    logits, count = model(batch[0]), (batch[1] >= 0).sum()
    total = nn.functional.cross_entropy(logits.float(), batch[1], reduction="sum")
    return {"loss": Mean(total, count), "error": Mean((logits.argmax(1) != batch[1]).sum(), count)}


def build(device, plugins=(), run_dir=None, dropout=0.25, **fields):
    defaults = {
        "step": step,
        "forward": lambda model, batch: model(batch[0]),
        "optimizer": lambda model: torch.optim.AdamW(model.parameters(), 0.03),
        "train_data": DataLoader(points(), 4, shuffle=True),
        "eval_data": DataLoader(points(), 12),
        "accumulate": 2,
        "epochs": 3,
    }
    recipe = Recipe(model=network(dropout, batch_norm=True), **defaults | fields)
    return Engine(recipe, plugins=plugins, device=device, run_dir=run_dir)


def train_resume_and_infer(device, name, folder):
    whole = build(device, PLUGINS[name]())
    history = whole.train()
    assert history[-1]["dev/loss"] < history[0]["dev/loss"]

    build(device, [*PLUGINS[name](), Interrupt(4)], folder).train()
    resumed = build(device, PLUGINS[name](), folder)
    assert resumed.train() == history
    assert_same_weights(resumed.state_dict()["model"], whole.state_dict()["model"])

    loaded, data = build(device, PLUGINS[name](), folder), DataLoader(points(), 12)
    assert loaded.evaluate(data)["loss"] == history[-1]["dev/loss"]
    guesses = torch.tensor([row["output"].argmax() for row in loaded.forward(data)])
    assert (guesses != points().tensors[1]).float().mean() == pytest.approx(history[-1]["dev/error"])


@pytest.mark.parametrize("name", PLUGINS)
def test_a_plugin_trains_resumes_and_infers(accelerator, name, tmp_path):
    train_resume_and_infer(accelerator, name, tmp_path)


def test_no_plugin_needs_float64(sim, tmp_path):
    sim.float64 = False
    for name in PLUGINS.keys() - {"compile"}:
        train_resume_and_infer("sim", name, tmp_path / name)


@pytest.mark.parametrize("lbfgs", [False, True])
def test_the_numbers_are_the_cpus(accelerator, lbfgs):
    def history(device):
        optimizer = (lambda model: torch.optim.LBFGS(model.parameters(), 0.1, max_iter=2)) if lbfgs else None
        return build(device, dropout=0, optimizer=optimizer, epochs=2).train()

    assert history(accelerator) == [pytest.approx(epoch, rel=5e-3) for epoch in history("cpu")]


def test_a_run_moves_between_the_device_and_the_cpu(accelerator, tmp_path, caplog):
    for epochs, device in enumerate([accelerator, "cpu", accelerator], 1):
        assert len(build(device, PLUGINS["bf16"](), tmp_path, epochs=epochs).train()) == epochs
    assert caplog.text.count("another kind of device") == 2


def test_a_nonfinite_loss_is_traced_to_its_module(accelerator, tmp_path):
    inputs, labels = points(4).tensors
    built = build(accelerator, run_dir=tmp_path, train_data=[(inputs, labels)], on_nonfinite="stop")
    built.run.model[4].bias.detach().fill_(torch.nan)
    with pytest.raises(EngineError, match="Linear"):
        built.train()
    (path,) = tmp_path.glob("nonfinite-*.pt")
    assert torch.load(path, weights_only=True)["model"]["4.bias"].is_cpu


def test_an_update_reads_the_device_once_and_a_skip_once_more(sim):
    def reads(name, updates):
        built = build("sim", PLUGINS[name](), epochs=1, train_data=list(DataLoader(points(8 * updates), 4)))
        sim.reads = 0
        built.train()
        return sim.reads - built.run.skipped  # after an overflow, it asks whether a count of 0 was the cause

    names = ["none", "amp", "a scaler", "bf16", "gradclip"]
    assert {name: reads(name, 6) - reads(name, 2) for name in names} == dict.fromkeys(names, 4)


def test_the_commands(accelerator, tmp_path):
    script, run_dir, device = write_recipe(tmp_path), tmp_path / "run", f"--device={accelerator}"
    plugins = ["--plugin=amp", "--plugin=gradclip"]
    assert "over 2 updates" in engine("run", script, device, *plugins, "--dry-run").stdout
    engine("run", script, device, *plugins, "--run-dir", run_dir, "--trace")
    engine("run", "--run-dir", run_dir, "--set=epochs=3")
    last = json_lines(run_dir / "metrics.jsonl")[-1]
    assert last["epoch"] == 3 and json.loads(engine("eval", run_dir).stdout)["dev/loss"] == last["dev/loss"]
    engine("forward", run_dir, "--out", tmp_path / "rows.jsonl")
    assert [len(row["y"]) for row in json_lines(tmp_path / "rows.jsonl")] == [2, 3, 4, 5, 6, 2, 3]
    engine("export", run_dir, "--out", tmp_path / "weights.pt")
    assert_same_weights(torch.load(tmp_path / "weights.pt"), weights(run_dir))


def test_tensorboard_gets_the_devices_numbers(accelerator, tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    history = build(accelerator, ["tensorboard"], tmp_path).train()
    curve = reader.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("dev/loss")
    assert [point.value for point in curve] == pytest.approx([epoch["dev/loss"] for epoch in history])


def test_verify(accelerator, tmp_path):
    """Each of its trials is a new process, in which the recipe has to install the simulator."""
    setup = "import simdevice\nsimdevice.install(float64=False)\n" * (accelerator == "sim")
    output = engine("verify", write_recipe(tmp_path, setup), f"--device={accelerator}", "--plugin=amp").stdout
    assert "No faults" in output and "unchecked" not in output
