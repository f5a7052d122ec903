"""The amp plugin, against loops written by hand with autocast and GradScaler."""

import copy
import logging
import math
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from hookloop import Engine, EngineError, Recipe, hookimpl
from hookloop_amp import Amp, _dtype, _recurrent, _scale
from hookloop_bf16 import Bf16
from hookloop_gradclip import GradClip
from kit import (
    Events,
    Interrupt,
    Slope,
    apply,
    assert_same_weights,
    cross_entropy,
    descend,
    descent,
    network,
    points,
)

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def scaler(**options):
    return Amp(**{"dtype": "float32", "scaler": True, "init_scale": 64} | options)


def messages(caplog, level):
    return [r.getMessage() for r in caplog.records if (r.name, r.levelno) == ("hookloop.amp", level)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize("clip", [0, 0.3])
@pytest.mark.parametrize(
    "options",
    [
        {"init_scale": 2.0**21, "growth_interval": 2},
        {"init_scale": 3e6, "growth_interval": 3, "growth_factor": 2.7, "backoff_factor": 0.3},
    ],
)
def test_float16_equals_a_gradscaler_loop(device, fused, clip, options):
    batches = list(DataLoader(points(), 4))
    expected, scales = network().to(device), []
    optimizer = torch.optim.AdamW(expected.parameters(), 0.02, fused=fused)
    oracle = torch.amp.GradScaler(device, **options)
    for batch in batches * 3:
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16):
            loss = cross_entropy(expected, [part.to(device) for part in batch])
        oracle.scale(loss).backward()
        oracle.unscale_(optimizer)
        if clip:
            nn.utils.clip_grad_norm_(expected.parameters(), clip)
        oracle.step(optimizer)
        oracle.update()
        scales.append(oracle.get_scale())

    model, events = network(), Events()
    recipe = Recipe(
        model=model,
        step=cross_entropy,
        train_data=batches,
        epochs=3,
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), 0.02, fused=fused),
    )
    engine = Engine(
        recipe, plugins=[Amp(dtype="fp16", **options), GradClip(norm=clip), events], device=device
    )
    engine.train()
    assert_same_weights(model, expected)
    assert events.values("loss_scale") == scales
    assert engine.run.skipped > 2 and engine.run.updates > 6


@pytest.mark.parametrize(
    ("option", "dtype"),
    [
        ("auto", torch.bfloat16),
        ("half", torch.float16),
        (torch.bfloat16, torch.bfloat16),
        ("fp32", torch.float32),
    ],
)
def test_autocast_covers_training_evaluation_and_forward(option, dtype):
    seen = []

    def run(model, batch):
        output = model(batch)
        seen.append(output.dtype)
        return output

    data = [torch.ones(1, 2)]
    recipe = Recipe(model=nn.Linear(2, 1), step=run, forward=run, train_data=data, eval_data=data)
    engine = Engine(recipe, plugins=[Amp(dtype=option, init_scale=8)], device="cpu")
    engine.train()
    for _ in engine.forward(data):
        assert not torch.is_autocast_enabled("cpu")
    assert seen == [dtype] * 3
    assert recipe.model.weight.dtype == torch.float32


@pytest.mark.parametrize(("scaling", "moved"), [(True, True), (False, False)])
def test_scaling_keeps_a_gradient_that_float16_would_lose(scaling, moved):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    recipe = Recipe(
        model=model,
        step=lambda model, batch: model(batch).float().sum() * 2**-30,
        train_data=[torch.ones(1, 1)],
        optimizer=torch.optim.SGD(model.parameters(), 1),
    )
    Engine(recipe, plugins=[Amp(dtype="float16", scaler=scaling)], device="cpu").train()
    assert model.weight.item() == (-(2**-30) if moved else 0)


def test_another_plugin_may_own_backward_when_amp_does_not_scale():
    class Doubling:
        name = "doubling"

        @hookimpl
        def backward(self, loss):
            (2 * loss).backward()

    events = Events()
    assert descend([3], [Amp(), Doubling(), events]) == [-6]
    assert "loss_scale" not in events.windows[0].metrics
    with pytest.raises(EngineError, match=r"amp.*doubling"):
        descend([3], [scaler(), Doubling()])


@pytest.mark.parametrize("policy", ["skip", "stop", "ignore"])
def test_an_overflow_is_a_skip_under_every_policy(policy):
    events = Events()
    assert descend([1, 1e37, 2], [scaler(), events], on_nonfinite=policy) == [-3]
    assert [event.skipped for event in events.windows] == [None, "gradient overflow", None]
    assert events.values("loss_scale") == [64, 32, 32]


def test_one_scale_serves_several_optimizers_even_if_one_has_no_gradients():
    def step(model, batch):
        return sum(model[name](gradient) for name, gradient in batch.items())

    model, events = nn.ModuleDict({"a": Slope(), "b": Slope()}), Events()
    data = [{"a": 1.0}, {"a": 10.0, "b": 1e37}, {"b": 2.0}, {"a": 4.0, "b": 8.0}]
    optimizers = [torch.optim.SGD(part.parameters(), 1) for part in model.values()]
    recipe = Recipe(model=model, step=step, train_data=data, optimizer=optimizers)
    Engine(recipe, plugins=[scaler(growth_interval=2), events], device="cpu").train()
    assert [part.weight.item() for part in model.values()] == [-5, -10]
    assert events.values("loss_scale") == [64, 32, 32, 64]


def test_sparse_gradients_are_unscaled_and_their_sums_checked():
    model = nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True)
    # Scaled, each entry of the second batch is finite and their sum is not.
    data = [(torch.tensor([0, 0, 2]), 1.0), (torch.tensor([1, 1]), 4e36)]
    recipe = Recipe(
        model=model,
        step=lambda model, batch: model(batch[0]).sum() * batch[1],
        train_data=data,
        optimizer=torch.optim.SGD(model.parameters(), 1),
    )
    events = Events()
    Engine(recipe, plugins=[scaler(), events], device="cpu").train()
    assert model.weight.flatten().tolist() == [-2, 0, -1]
    assert events.values("loss_scale") == [64, 32]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.complex64])
def test_gradients_of_other_dtypes_are_unscaled_and_checked(device, dtype):
    model = nn.ParameterList([torch.zeros(1, dtype=dtype), torch.zeros(1)])
    recipe = Recipe(
        model=model,
        step=lambda model, batch: torch.real(model[0] * batch + model[1]).sum(),
        train_data=[3.0, math.inf, 1.0],
        optimizer=lambda model: torch.optim.SGD(model.parameters(), 1),
        on_nonfinite="ignore",
    )
    Engine(recipe, plugins=[scaler()], device=device).train()
    assert [parameter.item() for parameter in model] == [-4, -2]


@pytest.mark.parametrize("extra", [1.0, 3e38, math.inf, -math.inf, math.nan])
def test_the_portable_unscaling_equals_torchs_kernel(extra):
    ours = [torch.randn(9).bfloat16(), torch.empty(0).bfloat16(), torch.tensor([2, extra, 1]).bfloat16()]
    theirs, overflows, inverse = copy.deepcopy(ours), torch.zeros(2), torch.tensor(0.3)
    _scale._unscale_portably(ours, overflows[0], inverse)
    torch._amp_foreach_non_finite_check_and_unscale_(theirs, overflows[1], inverse)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
    assert overflows.tolist() == [not math.isfinite(extra)] * 2


class Joined(nn.Module):
    """Has the operations that CPU autocast refuses for a second 16-bit dtype."""

    def __init__(self):
        super().__init__()
        self.extra = nn.Parameter(torch.zeros(3))
        self.hidden, self.norm, self.out = nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 4)

    def forward(self, inputs):
        joined = torch.cat([inputs, self.extra.expand(len(inputs), -1)], 1)
        return self.out(self.norm(self.hidden(joined)))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("options", [{}, {"scaler": True}, {"dtype": "float16", "init_scale": 128}])
def test_it_trains_beside_bf16(device, options):
    recipe = Recipe(
        model=Joined(),
        step=cross_entropy,
        train_data=DataLoader(points(), 8),
        epochs=8,
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), 0.03),
    )
    engine = Engine(recipe, plugins=[Amp(**options), Bf16()], device=device)
    history = engine.train()
    assert history[-1]["train/loss"] < history[0]["train/loss"] / 2
    assert engine.run.skipped == 0 and recipe.model.out.weight.dtype == torch.bfloat16


def test_a_scaler_on_float16_parameters_is_refused_at_start():
    with pytest.raises(EngineError, match="float16 parameters such as 'weight'"):
        descent([1], [Amp(dtype="float16"), Bf16(dtype="float16")])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.Adagrad])
def test_a_model_in_16_bits_trains_as_its_float32_copy_does(dtype, optimizer):
    def trained(model):
        data = DataLoader(points(), 8)
        recipe = Recipe(
            model=model, step=cross_entropy, optimizer=optimizer(model.parameters()), train_data=data
        )
        torch.manual_seed(0)
        Engine(recipe, plugins=["amp"], device="cpu").train()
        return model

    model = nn.Sequential(network(), nn.BatchNorm1d(4)).to(dtype)
    assert_same_weights(trained(copy.deepcopy(model).float()), trained(model))


def test_a_frozen_base_stays_in_16_bits_beside_a_trained_layer():
    model = nn.Sequential(nn.Embedding(3, 4), nn.LayerNorm(4), nn.Linear(4, 4)).bfloat16()
    model[1:].requires_grad_(False)
    recipe = Recipe(model=model, step=lambda m, x: m(x).square().mean(), train_data=[torch.arange(3)])
    assert Engine(recipe, plugins=["amp"], device="cpu").train()
    assert [layer.weight.dtype for layer in model] == [torch.float32, torch.bfloat16, torch.bfloat16]


def test_16_bit_weights_that_are_thawed_later_lose_no_update_and_resume_exactly(tmp_path):
    class Thaw:
        name = "thaw"

        @hookimpl
        def report(self, run):
            run.model[1].requires_grad_(run.updates >= 2)

    def trained(run_dir, *plugins):
        model = nn.ModuleList([Slope(), Slope(start=1).requires_grad_(False)]).bfloat16()
        optimizer = torch.optim.SGD(model.parameters(), 0.001)
        recipe = Recipe(
            model=model, step=lambda m, x: m[0](x) + m[1](x), optimizer=optimizer, train_data=[1] * 7
        )
        Engine(recipe, plugins=["amp", Thaw(), *plugins], run_dir=run_dir, device="cpu").train()
        return model

    trained(tmp_path, Interrupt(after=5))
    assert_same_weights(model := trained(tmp_path), trained(None))
    assert model[1].weight.item() == pytest.approx(0.995)


@pytest.mark.parametrize("recomputed", [False, True])
@pytest.mark.parametrize("functional", [False, True])
def test_a_layer_norms_gradient_is_summed_in_full_on_the_cpu(functional, recomputed):
    model = nn.Sequential(nn.Linear(4, 4), norm := nn.LayerNorm(4))

    def layers(x):
        return nn.functional.layer_norm(model[0](x), [4], norm.weight, norm.bias) if functional else model(x)

    def step(model, x):
        return (checkpoint(layers, x, use_reentrant=False) if recomputed else layers(x)).float().sum() / len(
            x
        )

    optimizer = torch.optim.SGD(model.parameters(), 1)
    recipe = Recipe(model=model, step=step, optimizer=optimizer, train_data=[torch.randn(4000, 4)])
    Engine(recipe, plugins=["amp"], device="cpu").train()
    assert norm.bias.tolist() == pytest.approx([-1] * 4, abs=1e-3)
    with torch.autocast("cpu"):
        assert model(torch.ones(4)).dtype == torch.bfloat16, "torch's own rule is back"


def test_frozen_float16_parameters_are_allowed():
    model = nn.Sequential(Slope(start=2).half().requires_grad_(False), Slope())
    recipe = Recipe(
        model=model, step=apply, train_data=[torch.ones(1)], optimizer=torch.optim.SGD(model.parameters(), 1)
    )
    Engine(recipe, plugins=[scaler()], device="cpu").train()
    assert model[1].weight.item() == -2


@pytest.mark.parametrize(
    ("before", "after", "scales"),
    [
        ({"growth_interval": 5}, {"growth_interval": 5}, [32, 64, 64]),
        (
            {"growth_interval": 5},
            {"growth_interval": 2, "growth_factor": 4, "init_scale": 1},
            [128, 128, 512],
        ),
        ({"scaler": False}, {"init_scale": 8}, [8, 8, 8]),
        ({}, {"scaler": False}, [None] * 3),
    ],
)
def test_a_resume_keeps_the_scale_and_takes_the_new_options(tmp_path, before, after, scales):
    gradients, events = [math.inf, 1, 1, 1, 1, 1, 1], Events()
    descend(gradients, [scaler(**before)], run_dir=tmp_path, max_updates=3)
    assert descend(gradients, [scaler(**after), events], run_dir=tmp_path, max_updates=6) == [-6]
    assert [event.metrics.get("loss_scale") for event in events.windows] == scales


def test_an_instance_starts_afresh_in_each_engine():
    amp, events = scaler(), Events()
    descend([math.inf, 1], [amp])
    descend([1], [amp, events])
    assert events.values("loss_scale") == [64]


class Recurrent(nn.Module):
    def __init__(self, recompute):
        super().__init__()
        self.recompute, self.lstm, self.out = recompute, nn.LSTM(5, 6), nn.Linear(6, 4)

    def encode(self, inputs):
        return self.lstm(inputs[None])[0][0]

    def forward(self, inputs):
        hidden = (
            checkpoint(self.encode, inputs, use_reentrant=False) if self.recompute else self.encode(inputs)
        )
        return self.out(hidden)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_an_lstm_trains_under_cpu_autocast(dtype, recompute):
    model, data = Recurrent(recompute), list(DataLoader(points(), 12))
    recipe = Recipe(
        model=model,
        step=cross_entropy,
        train_data=data,
        eval_data=data,
        epochs=8,
        optimizer=torch.optim.AdamW(model.parameters(), 0.1),
    )
    random_state = torch.get_rng_state()
    history = Engine(recipe, plugins=[Amp(dtype=dtype, init_scale=128)], device="cpu").train()
    assert history[-1]["dev/loss"] < history[0]["dev/loss"] / 2
    assert torch.equal(random_state, torch.get_rng_state())
    assert b"hookloop" not in pickle.dumps(model)


def test_torchs_transformer_layers_are_evaluated_under_cpu_autocast():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    recipe = Recipe(model=model, step=lambda m, x: m(x, src_key_padding_mask=padding)[:, :3, 0].exp().mean())
    data = [torch.randn(2, 5, 8)]
    expected = recipe.step(model.eval(), data[0]).item()
    found = Engine(recipe, plugins=["amp"], device="cpu").evaluate(data)["loss"]
    assert found == pytest.approx(expected, rel=0.03)
    assert torch.backends.mha.get_fastpath_enabled()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN, nn.GRUCell])
def test_recurrent_layers_get_float32s_gradients_under_bfloat16(device, kind):
    """The gradients are too small for float16, and the time steps too many for a sum in bfloat16."""

    def step(model, frames):
        frames = frames.bfloat16() if torch.is_autocast_enabled(device) else frames  # as a layer before would
        if kind is nn.GRUCell:
            return sum(model["layer"](frame).sum() for frame in frames) * 1e-9
        packed = nn.utils.rnn.pack_padded_sequence(frames, [600, 500])
        return model["layer"](packed)[0].data.sum() * 1e-9

    def gradients(plugins):
        torch.manual_seed(0)
        model = nn.ModuleDict({"layer": kind(3, 4)})
        optimizer, found = torch.optim.SGD(model.parameters()), []
        optimizer.register_step_pre_hook(lambda *_: found.extend(p.grad.clone() for p in model.parameters()))
        data = [torch.rand(600, 2, 3).bfloat16().float()]
        recipe = Recipe(model=model, step=step, optimizer=optimizer, train_data=data)
        Engine(recipe, plugins=plugins, device=device).train()
        assert "forward" not in vars(model["layer"]) and len(found) == 4
        return found

    torch.testing.assert_close(gradients([Amp(dtype="bfloat16")]), gradients([]), rtol=1e-3, atol=0)


def test_on_a_gpu_only_float16_is_left_to_cudnn():
    model, gpu = nn.Sequential(nn.LSTM(1, 1), nn.LSTMCell(1, 1), nn.Linear(1, 1)), torch.device("cuda")
    assert _recurrent.unsafe_layers(model, gpu, torch.bfloat16) == list(model[:2])
    assert _recurrent.unsafe_layers(model, gpu, torch.float16) == [model[1]]


@pytest.fixture
def matmul():
    yield (switches := torch.backends.cuda.matmul)
    switches.allow_tf32 = False
    if hasattr(switches, "fp32_precision"):
        switches.fp32_precision = "none"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("option", "before"), [(False, False), (True, False), (True, True), (False, True)])
def test_tf32_is_allowed_in_forward_and_backward_and_then_put_back(matmul, dtype, option, before):
    matmul.allow_tf32, seen = before, []

    def step(model, batch):
        seen.append(matmul.allow_tf32)
        loss = model(batch)
        loss.register_hook(lambda _: seen.append(matmul.allow_tf32))
        return loss

    descend([1], [Amp(dtype=dtype, tf32=option)], step=step)
    assert seen == [option or before] * 2 and matmul.allow_tf32 == before


@pytest.mark.skipif(torch.__version__ < "2.9", reason="needs fp32_precision")
@pytest.mark.parametrize("precision", ["none", "ieee", "tf32"])
def test_tf32_keeps_what_was_set_through_fp32_precision(matmul, precision):
    matmul.fp32_precision = precision
    descend([1], [Amp(tf32=True)])
    assert matmul.fp32_precision == precision


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({}, "amp: bfloat16 autocast on cpu, no loss scaler (bfloat16 needs none)"),
        ({"dtype": "float16"}, "amp: float16 autocast on cpu, with a loss scaler"),
        ({"dtype": "float32", "scaler": True}, "amp: float32 without autocast, with a loss scaler"),
    ],
)
def test_it_says_what_it_chose(caplog, options, said):
    caplog.set_level(logging.INFO)
    descent([1], [Amp(**options)])
    assert messages(caplog, logging.INFO) == [said]


@pytest.mark.parametrize("native", [False, True])
def test_it_warns_of_a_cpu_without_native_bfloat16(caplog, monkeypatch, native):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    capabilities = {"avx512_f": True, "avx512_bf16": native}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities, raising=False)
    descent([1], [Amp()])
    descent([1], [scaler()])
    assert ["slower than in float32" in text for text in messages(caplog, logging.WARNING)] == [True][native:]


def test_it_warns_once_of_a_collapsing_scale(caplog):
    descend([math.nan, 1], [scaler(init_scale=2)])
    assert not messages(caplog, logging.WARNING)
    descend([math.nan, 1] * 4, [scaler(init_scale=2)])
    assert ["below 1" in text for text in messages(caplog, logging.WARNING)] == [True]


def test_auto_is_float16_on_a_gpu_that_only_emulates_bfloat16(monkeypatch):
    gpu = torch.device("cuda")
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: including_emulation)
    assert (_dtype.choose("auto", gpu), _dtype.choose("bfloat16", gpu)) == (torch.float16, torch.bfloat16)


def test_bfloat16_is_refused_on_a_device_that_cannot_hold_it():
    absent = torch.device("xpu" if torch.mps.is_available() else "mps")
    with pytest.raises(EngineError, match="no bfloat16"):
        _dtype.choose("bfloat16", absent)


@pytest.mark.parametrize(
    ("option", "value", "hint"),
    [
        ("dtype", "bflaot16", "did you mean 'bfloat16'"),
        ("dtype", torch.int8, "one of"),
        ("scaler", "yes", "auto"),
        ("tf32", "yes", "true or false"),
        ("init_scale", 0, "above"),
        ("init_scale", 1e39, "below"),
        ("init_scale", math.nan, "nan"),
        ("init_scale", "big", "number"),
        ("growth_factor", 1, "above 1"),
        ("backoff_factor", 1, "below 1"),
        ("growth_interval", 0, "above 0"),
        ("growth_interval", 2.5, "whole"),
    ],
)
def test_a_bad_option_is_named(option, value, hint):
    with pytest.raises((TypeError, ValueError), match=f"{option}.*{hint}"):
        Amp(**{option: value})
