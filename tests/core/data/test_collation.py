"""`pad`, `collate`, and a budget that depends on the epoch."""

import math
import random
from itertools import islice

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from hookloop import EngineError
from hookloop.data import Batches

ITEMS = [{"text": list(range(1, n + 1)), "seq_tag": f"line {n}"} for n in (2, 5, 1, 4, 3)]


def text_only(items):
    return {"text": pad_sequence([torch.tensor(item["text"]) for item in items], batch_first=True)}


def masked(items):
    return text_only(items) | {"draws": [random.random(), np.random.rand(), torch.rand(()).item()]}


@pytest.mark.parametrize("source", [list, iter])
def test_padded_labels_do_not_count(source):
    (batch,) = Batches(source([item | {"labels": item["text"]} for item in ITEMS]), pad={"labels": -100})
    table = torch.randn(6, 6)
    tokens = torch.tensor([token for item in ITEMS for token in item["text"]])
    found = cross_entropy(table[batch["text"]].mT, batch["labels"])
    torch.testing.assert_close(found, cross_entropy(table[tokens], tokens))
    assert batch["text"][0].tolist() == [1, 2, 0, 0, 0]


@pytest.mark.parametrize(
    ("dtype", "value"),
    [(torch.bfloat16, -1.5), (torch.float16, -math.inf), (torch.bool, True), (torch.uint8, 255.0)],
)
def test_a_padding_value_keeps_the_dtype(dtype, value):
    (batch,) = Batches([{"x": torch.zeros(n, 2, dtype=dtype)} for n in (0, 1)], pad={"x": value})
    assert batch["x"].dtype == dtype and batch["x"].tolist() == [[[value, value]], [[0, 0]]]


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("uint8", -100),
        ("int64", 0.5),
        ("int64", math.nan),
        ("int64", 10**30),
        ("bool", -100),
        ("float16", -1e9),
    ],
)
def test_a_padding_value_that_would_change_is_refused(dtype, value):
    with pytest.raises(EngineError, match=f"{dtype} cannot hold"):
        list(Batches([{"x": np.zeros(1, dtype)}], pad={"x": value}))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pad": {"txet": 1}}, "did you mean 'text'"),
        ({"pad": {"seq_tag": 1}}, "no array"),
        ({"pad": -100}, "by key"),
        ({"pad": {"text": None}}, "must be a number"),
        ({"pad": {"text": 1}, "collate": text_only}, "one of them"),
        ({"max_frames": 10**30}, "too large"),
        ({"collate": "text"}, "a function"),
        ({"collate": list}, "must return a mapping"),
        ({"max_frames": lambda epoch: 2.5}, r"max_frames\(1\) must be a whole number"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(EngineError, match=message):
        list(Batches(ITEMS, **options))


@pytest.mark.parametrize("source", [list, iter])
@pytest.mark.parametrize("options", [{"max_frames": 8}, {"max_seqs": 3, "chunk": (3, 2)}])
def test_collate_gets_the_batches_that_padding_would(source, options):
    padded = list(Batches(source(ITEMS), **options))
    for found, expected in zip(Batches(source(ITEMS), collate=text_only, **options), padded, strict=True):
        assert found.keys() == expected.keys() - {"text_len"}
        assert all(np.array_equal(found[key], expected[key]) for key in found)


def test_collate_gets_items_as_the_dataset_has_them():
    items = [{"image": torch.ones(n, n), "boxes": [[0.5] * n] * n} for n in (1, 2)]
    items[1]["note"] = "only here"
    (batch,) = Batches(items, collate=lambda items: {"items": items, "image": items[1].pop("image")})
    assert batch["image"] is items[1]["image"], "and it may change them"
    assert batch["items"] == [items[0], {"boxes": items[1]["boxes"], "note": "only here"}]


def test_tags_and_places_follow_a_collate_that_sorts():
    def in_place(items):
        items.sort(key=lambda item: len(item["text"]))
        return text_only(items)

    def with_tags(items):
        return in_place(copy := list(items)) | {"seq_tag": [item["seq_tag"] for item in copy]}

    for collate in (in_place, with_tags):
        (batch,) = Batches(ITEMS, collate=collate)
        assert batch["seq_tag"] == [f"line {n}" for n in range(1, 6)]
        assert batch["seq_idx"].tolist() == [2, 0, 4, 3, 1]


def test_what_collate_draws_goes_by_epoch_and_batch_alone():
    def draws(epoch, skip=0, workers=0):
        first, again = (Batches(ITEMS, max_seqs=2, collate=masked, workers=workers) for _ in range(2))
        first.set_epoch(epoch)
        list(islice(first, skip))
        again.load_state_dict(first.state_dict())
        return [each for batch in again for each in batch["draws"]]

    before = random.getstate()
    assert draws(1) == draws(1, workers=2) and draws(1)[3:] == draws(1, skip=1)
    assert len({*draws(1), *draws(2)}) == 18
    assert random.getstate() == before


@pytest.mark.parametrize("budget", [lambda epoch: 5 * epoch, lambda epoch: {"text": 5 * epoch}])
def test_each_epoch_has_the_batches_of_its_own_budget(budget):
    class Stream:
        def __iter__(self):
            return iter(ITEMS)

    for dataset in (ITEMS, Stream()):
        batches = Batches(dataset, max_frames=budget)
        for epoch in (3, 1, 2):
            batches.set_epoch(epoch)
            expected = Batches(ITEMS, max_frames=5 * epoch).shapes()
            assert [batch["text"].shape for batch in batches] == expected
            assert batches.shapes() in (None, expected)


def test_a_budget_cannot_change_its_keys():
    batches = Batches(ITEMS, max_frames=lambda epoch: 9 if epoch == 1 else None)
    batches.set_epoch(2)
    with pytest.raises(EngineError, match="same keys"):
        len(batches)
