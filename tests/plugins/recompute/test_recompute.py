"""Recomputing saves activations and changes no bit."""

import io
import random

import numpy as np
import pytest
import torch
from torch import nn

from hookloop import Engine, EngineError, Recipe
from hookloop.testing import check_plugin
from hookloop_compile import Compile
from hookloop_recompute import Recompute
from kit import assert_same_weights


class Codebook(nn.Module):
    """Its output depends on large and small buffers that it changes, and on every global generator."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer("codes", torch.ones(300, 300))
        self.register_buffer("calls", torch.zeros(()), persistent=False)

    def forward(self, x):
        self.codes.data.mul_(0.9)
        self.calls = self.calls + 1
        return self.linear(x).tanh() * (self.codes.mean() + self.calls + random.random() + np.random.rand())


class Annealed(nn.Linear):
    """Its output depends on a counter and a generator that are no buffers."""

    def __init__(self):
        super().__init__(4, 4)
        self.calls, self.generator = 0, torch.Generator().manual_seed(0)

    def forward(self, x):
        self.calls += 1
        return (super().forward(x) * torch.rand(4, generator=self.generator) / self.calls).tanh()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.norm = nn.LSTM(4, 4), nn.LayerNorm(4)

    def forward(self, x):
        return self.norm(self.lstm(x)[0])


BLOCKS = {
    "dropout": lambda: nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5), nn.LayerNorm(4), nn.Tanh()),
    "batch norm": lambda: nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, momentum=None), nn.Tanh()),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
    "spectral norm by a hook": lambda: nn.Sequential(
        nn.Linear(4, 4), nn.utils.spectral_norm(nn.Linear(4, 4))
    ),
    "the block's own hook": lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
    "codebook": Codebook,
    "annealed": Annealed,
    "recurrent": Recurrent,
    "attention": lambda: nn.TransformerEncoderLayer(4, 2, 8),
    "lazy": lambda: nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d()),
}


class Stack(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.layers = nn.ModuleList([block(), nn.Identity(), block()])

    def forward(self, x):
        for layer in [*self.layers, self.layers[0]]:
            x = layer(x)
        return x


def train(make, *plugins, step=lambda model, x: model(x).float().sin().mean(), data=None):
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    data = data or list(torch.randn(4, 6, 4))
    recipe = Recipe(model=make(), step=step, train_data=data, accumulate=2)
    Engine(recipe, plugins=plugins, device="cpu").train()
    return recipe.model


@pytest.mark.parametrize(
    ("kind", "beside"),
    [(kind, []) for kind in BLOCKS]
    + [(kind, [plugin]) for kind in ("batch norm", "recurrent", "attention") for plugin in ("amp", "bf16")],
    ids=str,
)
def test_no_bit_changes(kind, beside):
    plain, recomputed = (train(lambda: Stack(BLOCKS[kind]), *beside, *more) for more in ([], ["recompute"]))
    assert_same_weights(recomputed, plain)
    assert all("forward" not in vars(module) for module in recomputed.modules())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "backend"), [("dropout", "eager"), ("dropout", "aot_eager"), ("batch norm", "aot_eager")]
)
def test_beside_compile(kind, backend):
    found = train(lambda: Stack(BLOCKS[kind]), "recompute", Compile(backend=backend))
    torch.testing.assert_close(found.state_dict(), train(lambda: Stack(BLOCKS[kind])).state_dict())
    torch.save(found, io.BytesIO())


@pytest.mark.parametrize(("blocks", "saved"), [(None, 3), ("layers.2", 9), ([nn.Sequential], 3)])
def test_only_a_blocks_input_is_kept(blocks, saved):
    def step(model, x):
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each) or each, lambda t: t):
            output = model(x.requires_grad_())
        assert sum(each.shape == x.shape for each in kept) == saved
        return output.mean()

    train(lambda: Stack(BLOCKS["dropout"]), Recompute(blocks), step=step)


def test_the_caller_may_append_to_a_list_that_a_block_has_taken():
    class Dense(nn.Linear):
        def forward(self, features):
            return super().forward(sum(features)).tanh()

    def step(model, x):
        features = [x]
        for layer in model:
            features.append(layer(features))
        return features[-1].mean()

    models = [
        train(lambda: nn.ModuleList([Dense(4, 4), Dense(4, 4)]), *p, step=step) for p in ([], ["recompute"])
    ]
    assert_same_weights(*models)


def test_a_block_that_fills_a_cache_is_refused():
    class Caching(nn.Linear):
        def forward(self, x):
            self.cache = torch.cat([getattr(self, "cache", x[:0]), x.detach()])
            return super().forward(self.cache)

    with pytest.raises(EngineError, match="cache"):
        train(lambda: nn.Sequential(Caching(4, 4)), Recompute("0"))


def test_blocks_that_are_not_found_are_reported(caplog):
    with pytest.raises(EngineError, match="did you mean 'layers'"):
        train(lambda: Stack(BLOCKS["dropout"]), Recompute("layer"))
    train(lambda: nn.Linear(4, 4), "recompute")
    assert "set recompute.blocks" in caplog.text
    with pytest.raises(TypeError, match="list of names"):
        Recompute(3)


@pytest.mark.slow
def test_it_conforms():
    assert check_plugin(Recompute(nn.Linear), observer=True) == {}


def test_a_replay_has_the_mode_that_its_call_had():
    def step(model, x):
        steady = model.eval()(x)
        return (model.train()(x) - steady).square().mean()

    def make():
        return Stack(BLOCKS["dropout"])

    assert_same_weights(train(make, "recompute", step=step), train(make, step=step))
