"""The schedule's `fraction` and `history`, `WarmupCosine` and `adamw`."""

import pytest
import torch
from pytest import approx
from torch import nn

from hookloop import EngineError, WarmupCosine, adamw
from kit import Events, Interrupt, descend, descent


def rates(batches, plugins=("progress",), **fields):
    events = Events()
    descend([1] * batches, [events, *plugins], **fields)
    return events.values("lr")


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"max_updates": 4, "plugins": []}, [0, 0.25, 0.5, 0.75]),
        ({}, [0, 0.5]),
        ({"epochs": 2, "max_updates": 100}, [0, 0.25, 0.5, 0.75]),
        ({"epochs": 100, "max_updates": 2}, [0, 0.5]),
        ({"epochs": 2, "accumulate": 2}, [0, 0.5]),
    ],
)
def test_fraction_goes_by_the_limit_that_is_further(fields, expected):
    assert rates(2, schedule=lambda fraction: 1 + fraction, **fields) == [1 + each for each in expected]


def test_fraction_and_history_go_only_to_parameters_without_a_default():
    assert rates(1, [], schedule=lambda fraction=3, **others: fraction + ("history" in others)) == [3]


@pytest.mark.parametrize(
    ("plugins", "fields", "words"),
    [([], {}, "progress"), (["bf16"], {}, "progress"), (["progress"], {"train_data": iter([1])}, "__len__")],
)
def test_a_fraction_that_cannot_be_known_is_refused_before_an_update(plugins, fields, words):
    engine = descent([1, 1], plugins, schedule=lambda fraction: 1, **fields)
    with pytest.raises(EngineError, match=f"{words}.*max_updates"):
        engine.train()
    assert engine.run.model.weight.item() == 0


def test_history_has_the_finished_epochs_also_after_a_resume(tmp_path):
    def schedule(history):
        return 1 + sum(record.pop("epoch") for record in history)

    fields = {"epochs": 3, "schedule": schedule, "run_dir": tmp_path}
    assert rates(2, [Interrupt(3)], **fields) + rates(2, [], **fields) == [1, 1, 2, 2, 4, 4]


def test_the_rate_rises_in_a_line_and_falls_along_a_cosine():
    found = rates(6, rate=10, schedule=WarmupCosine(warmup=1 / 3, final=0.2))
    assert found == approx([0, 5, 10, 6 + 8**0.5, 6, 6 - 8**0.5])
    assert rates(2, schedule=WarmupCosine(0)) == approx([1, 0.5])
    assert rates(2, schedule=WarmupCosine(1)) == [0, 0.5]


@pytest.mark.parametrize("fields", [{"max_updates": 1}, {"accumulate": 3}])
def test_a_run_of_one_update_still_learns(fields):
    assert descend([1] * 3, ["progress"], schedule=WarmupCosine(), **fields)[0] < -0.5


@pytest.mark.parametrize("options", [{"warmup": 100}, {"final": -1}, {"warmup": "0.1"}])
def test_a_value_that_is_no_share_is_refused(options):
    with pytest.raises(EngineError, match="from 0 to 1"):
        WarmupCosine(**options)


def test_adamw_decays_neither_biases_nor_norms():
    model = nn.Sequential(nn.Embedding(2, 2), nn.LayerNorm([2, 2]), nn.GRU(2, 2), nn.Linear(2, 2))
    model[3].weight = model[0].weight
    decayed, spared = adamw(0.1, 0.5, betas=(0.8, 0.9))(model).param_groups
    names = {parameter: name for name, parameter in model.named_parameters()}
    assert [names[each] for each in decayed["params"]] == ["0.weight", "2.weight_ih_l0", "2.weight_hh_l0"]
    assert (decayed["weight_decay"], spared["weight_decay"], len(spared["params"])) == (0.5, 0, 5)
    assert decayed["fused"] and spared["betas"] == (0.8, 0.9)


def test_adamw_is_not_fused_where_that_cannot_work():
    assert not adamw(0.1, foreach=True)(nn.Linear(1, 1)).defaults["fused"]
    assert not adamw(0.1)(nn.Linear(1, 1, dtype=torch.complex64)).defaults["fused"]
