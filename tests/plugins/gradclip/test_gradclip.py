"""The gradclip plugin, against torch's own clipping and the cut normal's distribution function."""

import dataclasses
import itertools
import math

import pytest
import torch
from pytest import approx
from torch import nn
from torch.utils.data import DataLoader

from hookloop import Engine, EngineError, Recipe
from hookloop_amp import Amp
from hookloop_gradclip import GradClip, _clip, _noise
from kit import Events, Slope, apply, assert_same_weights, cross_entropy, descend, network, points

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
CUT_DEVIATION = 0.879626  # of a standard normal cut at two


class OwnSGD(torch.optim.SGD):
    """Torch's own optimizers are refused for 16-bit weights, which some of these tests have."""


def sgd(model):
    return OwnSGD(model.parameters(), 1)


def noise_of(shapes, dtype=torch.float32, device="cpu", seed=0, deviation=1.0):
    """What one update adds to zero gradients of these shapes."""
    model = nn.ParameterList([torch.zeros(shape, dtype=dtype) for shape in shapes])
    recipe = Recipe(
        model=model,
        step=lambda model, _: 0 * sum(p.abs().sum() for p in model),
        train_data=[0],
        optimizer=sgd,
    )
    Engine(recipe, plugins=[GradClip(noise=deviation)], device=device, seed=seed).train()
    return [-parameter.detach().cpu() for parameter in model]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("policy", ["skip", "ignore"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("value", "norm"), [(0, 0.9), (0.2, 0), (0.2, 1.0)])
def test_clipping_equals_a_hand_written_loop(device, policy, dtype, value, norm):
    batches = [(inputs.to(device, dtype), labels.to(device)) for inputs, labels in DataLoader(points(), 3)]
    expected, norms = network().to(device, dtype), []
    optimizer = sgd(expected)
    for batch in batches * 3:
        optimizer.zero_grad()
        cross_entropy(expected, batch).backward()
        if value:
            nn.utils.clip_grad_value_(expected.parameters(), value)
        norms.append(nn.utils.clip_grad_norm_(expected.parameters(), norm or math.inf).item())
        optimizer.step()

    model, events = network().to(dtype), Events()
    recipe = Recipe(
        model=model, step=cross_entropy, train_data=batches, epochs=3, optimizer=sgd, on_nonfinite=policy
    )
    Engine(recipe, plugins=[GradClip(value=value, norm=norm), events], device=device).train()
    assert_same_weights(model, expected)
    assert events.values("grad_norm") == norms
    assert not norm or min(norms) < norm < max(norms)


def test_a_norm_on_the_host_rounds_as_torch_does_also_next_to_the_limit():
    for _ in range(400):
        ours, theirs = nn.Parameter(torch.zeros(5)), nn.Parameter(torch.zeros(5))
        ours.grad = torch.randn(5) * 10 ** (torch.rand(()) * 10 - 6)
        theirs.grad = ours.grad.clone()
        norm = ours.grad.norm().item()
        limit = (norm + 1e-6) * (1 + 10 ** (-8 * torch.rand(()).item()) * (torch.rand(()).item() - 0.5))
        _clip.clip_norm([ours], norm, limit)
        nn.utils.clip_grad_norm_(theirs, limit)
        assert torch.equal(ours.grad, theirs.grad)


def test_gradients_within_the_limit_are_not_touched():
    parameter = nn.Parameter(torch.zeros(2))
    parameter.grad = torch.tensor([3.0, 4.0])
    _clip.clip_norm([parameter], 5.0, 5.1)
    assert parameter.grad._version == 0


@pytest.mark.parametrize(
    ("plugin", "step", "logged"),
    [
        (GradClip(), [0.6, 0.8], 50),
        (GradClip(value=35), [30, 35], math.hypot(30, 35)),
        (dataclasses.replace(GradClip(), value=35), [30, 35], math.hypot(30, 35)),
        (GradClip(value=4, norm=2), [2**0.5] * 2, 32**0.5),
        (GradClip(norm=0), [30, 40], 50),
        (GradClip(noise=0), [30, 40], 50),
        (GradClip(value=1e300, norm=1e300), [30, 40], 50),
    ],
)
def test_the_norm_is_limited_by_default_only_when_no_option_is_given(plugin, step, logged):
    events = Events()
    assert descend([(-30, -40)], [plugin, events]) == approx(step)
    assert events.values("grad_norm") == approx([logged])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size", [1e25, 8e37])
def test_finite_gradients_whose_squares_overflow_are_clipped(size):
    assert descend([(-3 * size, -4 * size)], [GradClip(norm=1000)]) == approx([600, 800], rel=1e-5)


@pytest.mark.parametrize("policy", ["skip", "ignore"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_low_precision_gradients_are_rounded_once(dtype, policy):
    gradient, model = (torch.randn(500) * 5000).to(dtype), Slope(500).to(dtype)
    recipe = Recipe(model=model, step=apply, train_data=[-gradient], optimizer=sgd, on_nonfinite=policy)
    events = Events()
    Engine(recipe, plugins=[GradClip(norm=777), events], device="cpu").train()
    (norm,) = events.values("grad_norm")
    assert norm == approx(gradient.double().norm().item(), rel=1e-5)
    assert torch.equal(model.weight, (gradient.float() * (777 / torch.tensor(norm))).to(dtype))


def sparse_step(plugin, sparse=True):
    model = nn.Embedding.from_pretrained(torch.zeros(4, 3), freeze=False, sparse=sparse)
    recipe = Recipe(
        model=model,
        step=lambda model, rows: -(model(rows) * torch.tensor([0.5, 1, -2])).sum(),
        train_data=[torch.tensor([3, 1, 3, 3])],
        optimizer=sgd,
    )
    Engine(recipe, plugins=[plugin], device="cpu").train()
    return model.weight.detach()


@pytest.mark.parametrize("options", [{"value": 2.5}, {"norm": 2}, {"value": 2.5, "norm": 2}])
def test_sparse_gradients_are_clipped_as_dense_ones(options):
    found = sparse_step(GradClip(**options))
    torch.testing.assert_close(found, sparse_step(GradClip(**options), sparse=False))
    assert found.abs().max() <= 2.5


def test_a_sparse_gradient_gets_noise_once_in_the_rows_that_it_has():
    noise = sparse_step(GradClip(noise=0.1)) - sparse_step(GradClip(norm=0))
    assert noise[[1, 3]].all() and not noise[[0, 2]].any() and noise.abs().max() <= 0.2


@pytest.mark.parametrize("device", DEVICES)
def test_noise_follows_the_cut_normal(device):
    noise = noise_of([(300_001,)], device=device, deviation=0.25)[0].double().sort().values / 0.25
    edge = math.erf(2**0.5)
    distribution = ((noise / 2**0.5).erf() + edge) / (2 * edge)
    distance = (distribution - torch.linspace(0, 1, len(noise), dtype=torch.float64)).abs().max()
    assert distance < 1.95 / len(noise) ** 0.5  # Kolmogorov and Smirnov's bound at 0.1%
    assert 1.999 < noise.abs().max() <= 2


def test_the_values_that_a_cpu_draws_from_have_the_cut_normals_moments():
    values = torch.from_numpy(_noise._quantiles()).double() * 2**0.5
    assert torch.equal(values, -values.flip(0)) and 1.999 < values.max() <= 2
    assert values.square().mean().sqrt().item() == approx(CUT_DEVIATION, rel=2e-6)


def test_every_entry_of_every_shape_gets_noise_of_its_own():
    shapes = [(), (0, 3), (7,), (7,), (700, 301), (1, 70_000), (3, 4, 5)]
    noise = torch.cat([part.flatten() for part in noise_of(shapes)])
    neighbours = set(itertools.pairwise(noise.tolist()))
    assert noise.all() and len(neighbours) > 0.999 * len(noise)


def test_noise_does_not_depend_on_the_memory_format():
    plain = torch.zeros(40, 30, 9, 9)
    other = plain.clone(memory_format=torch.channels_last)
    for gradient in (plain, other):
        _noise.add_noise([gradient], 1.0, torch.Generator().manual_seed(1))
    assert plain.all() and torch.equal(plain, other)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_noise_in_another_dtype_is_the_float32_noise_rounded(dtype):
    found, expected = (noise_of([(5000,)], each)[0] for each in (dtype, torch.float32))
    torch.testing.assert_close(found.float(), expected.to(dtype).float(), rtol=2e-7, atol=0)


def test_both_parts_of_a_complex_gradient_get_noise():
    (noise,) = noise_of([(20_000,)], torch.complex64)
    assert [noise.real.std().item(), noise.imag.std().item()] == approx([CUT_DEVIATION] * 2, rel=0.02)


def test_a_gradient_that_torch_left_conjugated_is_unscaled_and_clipped():
    model = nn.ParameterList([torch.zeros(1, dtype=torch.complex64)])
    recipe = Recipe(
        model=model,
        step=lambda model, batch: (model[0].conj() * batch).real.sum(),
        train_data=[torch.tensor([1 + 4j])],
        optimizer=sgd,
    )
    Engine(recipe, plugins=[Amp(dtype="float32", scaler=True), GradClip(value=2)], device="cpu").train()
    assert model[0].item() == -1 - 2j


def test_noise_comes_from_the_engines_seed_and_leaves_the_global_stream_alone():
    before = torch.get_rng_state()
    first, again, other = (noise_of([(8,)], seed=seed)[0] for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(before, torch.get_rng_state())


def test_noise_is_fresh_for_each_update_and_the_same_after_a_resume(tmp_path):
    zeros, plugins = [[0.0] * 20_000] * 4, [GradClip(noise=1)]
    unbroken = descend(zeros, plugins)
    assert torch.tensor(unbroken).std().item() == approx(2 * CUT_DEVIATION, rel=0.02)
    descend(zeros, plugins, run_dir=tmp_path, max_updates=2)
    assert descend(zeros, plugins, run_dir=tmp_path, max_updates=4) == unbroken


def test_the_norm_is_taken_after_noise_and_value_clipping():
    events = Events()
    weights = descend([[0.0] * 400], [GradClip(noise=1e6, value=0.5, norm=2), events])
    assert events.values("grad_norm") == approx([10])
    assert [abs(weight) for weight in weights] == approx([0.1] * 400)


def test_noise_beyond_float32_is_refused_and_the_most_is_added():
    with pytest.raises(ValueError, match=r"noise must be at most 1e\+38"):
        GradClip(noise=1e300)
    assert 1e37 < max(descend([[0.0] * 400], [GradClip(noise=1e38)])) <= 2e38


def test_lbfgs_is_refused_unless_everything_is_off():
    def train(plugin):
        recipe = Recipe(
            model=Slope(),
            step=lambda model, batch: (model(batch) - 2) ** 2,
            train_data=[torch.ones(1)],
            optimizer=lambda model: torch.optim.LBFGS(model.parameters()),
        )
        Engine(recipe, plugins=[plugin], device="cpu").train()
        return recipe.model.weight.item()

    assert train(GradClip(norm=0)) == approx(2)
    for option in ("noise", "value", "norm"):
        with pytest.raises(EngineError, match=r"LBFGS.*gradclip"):
            train(GradClip(**{option: 1}))


@pytest.mark.parametrize("option", ["noise", "value", "norm"])
@pytest.mark.parametrize("limit", [-1, math.inf, math.nan, "1", True])
def test_a_bad_limit_is_named(option, limit):
    with pytest.raises((TypeError, ValueError), match=option):
        GradClip(**{option: limit})
