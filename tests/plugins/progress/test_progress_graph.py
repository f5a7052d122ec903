"""Attention's share of a step, read from the graph, against torch's own count."""

import pytest
import torch
from pytest import approx
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from hookloop_progress._graph import attention_ratio

WIDTH, LENGTH, UNFUSED = 16, 24, 2.5
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
# For each frame, a layer's weights take 12 x width x width multiplications, and attention 2 x length x width.
RATIO = LENGTH / (6 * WIDTH)


def ratio(loss, model=None):
    return attention_ratio(loss, model or nn.Identity())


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
    model = layer().to(device).requires_grad_(not frozen)
    with torch.autocast(device, enabled=autocast):
        loss = model(frames(device=device)).sum()
    assert ratio(loss, model) == approx(RATIO)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_unfused_attention_against_the_count_of_torch(dropout, autocast):
    model = nn.Sequential(nn.Conv1d(LENGTH, LENGTH // 2, 3, padding=1, groups=2), layer(dropout), layer())
    counter = FlopCounterMode(display=False)
    with sdpa_kernel(SDPBackend.MATH), torch.autocast("cpu", enabled=autocast), counter:
        loss = model(frames()).sum()
    attention = counter.get_flop_counts()["Global"][torch.ops.aten.bmm]
    assert ratio(loss) == approx(UNFUSED * attention / (counter.get_total_flops() - attention))


def test_attention_written_by_hand_over_another_sequence():
    queries, memory = nn.Linear(WIDTH, WIDTH)(frames(5)), frames()
    weights = torch.einsum("bqd,bkd->bqk", queries, memory).softmax(-1)
    loss = torch.einsum("bqk,bkd->bqd", weights, memory).sum()
    assert ratio(loss) == approx(UNFUSED * 2 * LENGTH / WIDTH)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("kind", "gates"), [(nn.LSTM, 4), (nn.GRU, 3)])
@pytest.mark.parametrize("directions", [1, 2])
def test_recurrent_layers_count_among_those_with_weights(device, kind, gates, directions):
    model = kind(WIDTH, WIDTH, batch_first=True, bidirectional=directions == 2).to(device)
    loss = attend(model(frames(device=device))[0]).sum()
    assert ratio(loss) == approx(LENGTH / (gates * WIDTH))


def test_products_with_weights_are_no_attention():
    experts = torch.randn(3, WIDTH, WIDTH, requires_grad=True)
    assert ratio(torch.bmm(nn.Linear(WIDTH, WIDTH)(frames()), experts).sum()) is None


def test_a_graph_that_hides_layers_tells_nothing():
    hidden = checkpoint(layer(), frames(), use_reentrant=True)
    assert ratio(layer()(hidden).sum()) is None


def test_a_checkpointed_layer_is_read_without_running_it_again():
    model, calls = layer(), []
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    assert ratio(checkpoint(model, frames(), use_reentrant=False).sum()) == approx(RATIO)
    assert len(calls) == 1


def test_a_deep_graph():
    loss = layer()(frames()).sum()
    for _ in range(5000):
        loss = loss + loss / 1e6
    assert ratio(loss) == approx(RATIO)


def test_fused_attention_over_another_sequence():
    queries, memory = nn.Linear(WIDTH, WIDTH)(frames(5))[:, None], frames()[:, None]
    assert ratio(scaled_dot_product_attention(queries, memory, memory).sum()) == approx(2 * LENGTH / WIDTH)


@pytest.mark.parametrize("learnt", [(True, False), (False, True)])
def test_batched_products_with_weights_count_as_layers(learnt):
    x, experts = frames().detach(), torch.randn(3, WIDTH, WIDTH)
    y = torch.baddbmm(torch.zeros(1), x.requires_grad_(learnt[0]), experts.requires_grad_(learnt[1]))
    assert ratio(attend(y).sum()) == approx(2 * LENGTH / WIDTH)


@pytest.mark.skipif(not hasattr(nn.functional, "grouped_mm"), reason="needs a newer torch")
def test_the_experts_of_a_mixture_count_as_layers():
    experts, ends = torch.randn(2, WIDTH, WIDTH, requires_grad=True), torch.tensor([40, 3 * LENGTH]).int()
    y = nn.functional.grouped_mm(frames().flatten(0, 1), experts, offs=ends)
    assert ratio(attend(y.view(3, LENGTH, WIDTH)).sum()) == approx(2 * LENGTH / WIDTH)


def test_a_frozen_front_that_outweighs_the_rest_tells_nothing_but_an_embedding_may():
    front = nn.Sequential(nn.Linear(WIDTH, 500), nn.Linear(500, WIDTH)).requires_grad_(False)
    model = nn.Sequential(front, layer())
    assert ratio(model(frames().detach()).sum(), model) is None
    model[0] = nn.Embedding(1000, WIDTH)
    assert ratio(model(torch.ones(3, LENGTH).long()).sum(), model) == approx(RATIO)
