"""Attention's share of a step, read from the graph, against torch's own count and a made-up clock."""

import numpy as np
import pytest
import torch
from pytest import approx
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from hookloop import Engine, Recipe
from hookloop.data import Batches
from hookloop_progress import Progress, _tracker
from hookloop_progress._attention import _UNFUSED, attention_ratio
from kit import Events, Interrupt, assert_same_weights

WIDTH, LENGTH = 16, 24
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
# For each frame, a layer's weights take 12 x width x width multiplications, and attention 2 x length x width.
RATIO = LENGTH / (6 * WIDTH)


def layer(dropout=0.0):
    return nn.TransformerEncoderLayer(WIDTH, 2, 4 * WIDTH, dropout, batch_first=True)


def frames(length=LENGTH, device="cpu"):
    return torch.randn(3, length, WIDTH, device=device, requires_grad=True)


def attend(x):
    return scaled_dot_product_attention(*[x.contiguous()[:, None]] * 3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
def test_fused_attention(device, autocast, frozen):
    with torch.autocast(device, enabled=autocast):
        loss = layer().to(device).requires_grad_(not frozen)(frames(device=device)).sum()
    assert attention_ratio(loss) == approx(RATIO)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_unfused_attention_against_the_count_of_torch(dropout, autocast):
    model = nn.Sequential(nn.Conv1d(LENGTH, LENGTH // 2, 3, padding=1, groups=2), layer(dropout), layer())
    counter = FlopCounterMode(display=False)
    with sdpa_kernel(SDPBackend.MATH), torch.autocast("cpu", enabled=autocast), counter:
        loss = model(frames()).sum()
    attention = counter.get_flop_counts()["Global"][torch.ops.aten.bmm]
    assert attention_ratio(loss) == approx(_UNFUSED * attention / (counter.get_total_flops() - attention))


def test_attention_written_by_hand_over_another_sequence():
    queries, memory = nn.Linear(WIDTH, WIDTH)(frames(5)), frames()
    weights = torch.einsum("bqd,bkd->bqk", queries, memory).softmax(-1)
    loss = torch.einsum("bqk,bkd->bqd", weights, memory).sum()
    assert attention_ratio(loss) == approx(_UNFUSED * 2 * LENGTH / WIDTH)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("kind", "gates"), [(nn.LSTM, 4), (nn.GRU, 3)])
@pytest.mark.parametrize("directions", [1, 2])
def test_recurrent_layers_count_among_those_with_weights(device, kind, gates, directions):
    model = kind(WIDTH, WIDTH, batch_first=True, bidirectional=directions == 2).to(device)
    loss = attend(model(frames(device=device))[0]).sum()
    assert attention_ratio(loss) == approx(LENGTH / (gates * WIDTH))


def test_products_with_weights_are_no_attention():
    experts = torch.randn(3, WIDTH, WIDTH, requires_grad=True)
    assert attention_ratio(torch.bmm(nn.Linear(WIDTH, WIDTH)(frames()), experts).sum()) is None


def test_a_graph_that_hides_layers_tells_nothing():
    hidden = checkpoint(layer(), frames(), use_reentrant=True)
    assert attention_ratio(layer()(hidden).sum()) is None


def test_a_checkpointed_layer_is_read_without_running_it_again():
    model, calls = layer(), []
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    assert attention_ratio(checkpoint(model, frames(), use_reentrant=False).sum()) == approx(RATIO)
    assert len(calls) == 1


def test_a_deep_graph():
    loss = layer()(frames()).sum()
    for _ in range(5000):
        loss = loss + loss / 1e6
    assert attention_ratio(loss) == approx(RATIO)


class Timed(Events):
    """A real layer on sorted data, and a clock that charges for its multiplications, with noise of 10%."""

    def __init__(self, seed):
        super().__init__()
        self.random, self.now, self.ends = np.random.default_rng(seed), 0.0, []

    def step(self, model, batch):
        length = batch["x"].shape[1]
        self.now += (2 + length * (1 + length / (6 * WIDTH))) * self.random.uniform(0.9, 1.1)
        self.ends.append(self.now)
        return model(batch["x"]).square().mean()

    def train(self, *plugins, model=None, run_dir=None):
        recipe = Recipe(model=model or layer(), step=self.step, train_data=sorted_data())
        plugins = [Progress(clock=lambda: self.now), self, *plugins]
        Engine(recipe, plugins=plugins, device="cpu", run_dir=run_dir).train()
        return self

    def share(self, window):
        return self.windows[window].metrics["remaining"] / (self.ends[-1] - self.ends[window])


def sorted_data():
    items = [{"x": np.ones((length, WIDTH), np.float32)} for length in np.linspace(8, 160, 200, dtype=int)]
    return Batches(items, max_seqs=1, order="sorted")


def test_attention_is_foreseen_while_the_timings_cannot_show_it():
    errors = [abs(Timed(seed).train().share(20) - 1) for seed in range(8)]
    assert np.median(errors) < 0.1 and max(errors) < 0.2


def test_after_a_resume_attention_is_weighed_at_the_length_then_reached(tmp_path, monkeypatch):
    Timed(0).train(Interrupt(100), run_dir=tmp_path)
    trackers = []
    monkeypatch.setattr(_tracker.Tracker, "close_pass", lambda self, event: trackers.append(self))
    Timed(0).train(run_dir=tmp_path)
    assert trackers[0]._growth == approx(1 / (6 * WIDTH))


def test_a_graph_that_cannot_be_read_leaves_the_timings(monkeypatch):
    monkeypatch.setattr(_tracker, "attention_ratio", lambda loss: loss.no_such_thing)
    assert Timed(0).train().share(150) == approx(1, abs=0.1)


def test_reading_the_graph_changes_no_weight():
    models = []
    for plugins in [], [Progress()]:
        torch.manual_seed(0)
        models.append(layer(dropout=0.1))
        recipe = Recipe(model=models[-1], step=Timed(0).step, train_data=sorted_data(), max_updates=5)
        Engine(recipe, plugins=plugins, device="cpu").train()
    assert_same_weights(*models)
