"""The bf16 plugin's options, its inputs, and what it leaves behind."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from hookloop import Engine, Recipe, map_tensors
from hookloop_bf16 import Bf16
from kit import assert_same_weights, cross_entropy, descent, network, points

BF16, F32 = torch.bfloat16, torch.float32


def dtypes_seen(batch, plugin):
    seen = []

    def step(model, batch):
        seen.append((map_tensors(lambda x: x.dtype, batch), torch.get_default_dtype()))
        return torch.ones(())

    Engine(Recipe(model=nn.Linear(1, 1), step=step), plugins=[plugin], device="cpu").evaluate([batch])
    return seen[0]


def test_only_floats_are_cast():
    one = torch.ones(1)
    batch = {"x": [one.double()], "ids": one.long(), "z": one.cfloat(), "y": {"time": one}}
    found, default = dtypes_seen({**batch, "seq_idx": one, "num_seqs": one}, Bf16(keep_inputs=["time"]))
    assert found == {
        "x": [BF16],
        "ids": torch.int64,
        "z": torch.complex64,
        "y": {"time": F32},
        "seq_idx": F32,
        "num_seqs": F32,
    }
    assert default is BF16 and batch["x"][0].dtype is torch.float64


def test_a_position_in_a_tuple_can_be_kept_and_the_default_left_alone(caplog):
    plugin = Bf16(keep_inputs=[1], set_default_dtype=False)
    assert dtypes_seen((torch.ones(1), torch.ones(1)), plugin) == ((BF16, F32), F32)
    assert not caplog.records


def test_a_key_that_the_batch_lacks_is_warned_of(caplog):
    dtypes_seen({"audio": torch.ones(1), "y": torch.ones(1)}, Bf16(keep_inputs=["adio", "y"]))
    assert len(caplog.records) == 1 and "'adio'" in caplog.text


@pytest.mark.parametrize("given", ["fp16", "Half", "torch.float16", torch.float16])
def test_spellings_of_a_dtype(given):
    assert dtypes_seen(torch.ones(1), Bf16(dtype=given)) == (torch.float16, torch.float16)


@pytest.mark.parametrize(
    ("option", "value", "error"),
    [
        ("dtype", "int8", ValueError),
        ("dtype", torch.complex64, ValueError),
        ("update", "kahan", ValueError),
        ("keep_inputs", None, TypeError),
        ("keep_modules", [nn.LayerNorm], TypeError),
        ("set_default_dtype", "no", TypeError),
    ],
)
def test_bad_options(option, value, error):
    with pytest.raises(error, match=option):
        Bf16(**{option: value})


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
@pytest.mark.parametrize("where", ["kept module", "step", "backward"])
def test_everything_global_is_restored_after_an_exception(error, where):
    def fail_in(place):
        if place == where:
            raise error

    def step(model, batch):
        loss = model(batch)
        fail_in("step")
        loss.register_hook(lambda _: fail_in("backward"))
        return loss

    engine = descent([1], [Bf16(keep_modules=["*"])], step=step)
    engine.run.model.register_forward_pre_hook(lambda *_: fail_in("kept module"))
    with pytest.raises(error):
        engine.train()
    assert torch.get_default_dtype() is F32 and torch.ones(2, dtype=BF16).sum().dtype is BF16


def test_nearest_equals_a_hand_written_bfloat16_loop():
    model, data = network(dropout=0), DataLoader(points(), 8)
    expected = copy.deepcopy(model).bfloat16()
    optimizer = torch.optim.AdamW(expected.parameters(), 0.01)
    for inputs, labels in data:
        optimizer.zero_grad()
        nn.functional.cross_entropy(expected(inputs.bfloat16()).float(), labels).backward()
        optimizer.step()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    recipe = Recipe(model=model, step=cross_entropy, optimizer=optimizer, train_data=data)
    Engine(recipe, plugins=[plugin := Bf16(update="nearest")], device="cpu").train()
    assert_same_weights(model, expected)
    assert plugin.state_dict() == {}


@pytest.mark.parametrize("start", [F32, BF16])
def test_a_model_may_arrive_in_either_dtype_with_lazy_layers_and_serve_a_second_engine(start):
    model = network(dropout=0, batch_norm=True).append(nn.LazyLinear(4)).to(start)
    recipe = Recipe(model=model, step=cross_entropy, train_data=[points().tensors] * 3)
    first, second = (
        Engine(recipe, plugins=["bf16"], device="cpu").train()[0]["train/loss"] for _ in range(2)
    )
    assert second < first and model[1].running_mean.dtype is start and model[-1].weight.dtype is BF16
