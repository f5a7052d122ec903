"""Batches keep their containers on the way to the device."""

import collections
import collections.abc
import dataclasses
import types

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from hookloop import Engine, Recipe, map_tensors
from hookloop._base.containers import describe, seq_tags
from kit import Slope

Named = collections.namedtuple("Named", "x")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: object
    made: int = dataclasses.field(init=False, default=1)


class Attributes(dict):
    def __init__(self, **parts):
        super().__init__(parts)
        self.__dict__ = self


class Wrapper(collections.abc.MutableMapping):
    def __init__(self, required, x):
        self.inner = {"x": x}

    def __getitem__(self, key):
        return self.inner[key]

    def __setitem__(self, key, value):
        self.inner[key] = value

    def __delitem__(self, key):
        del self.inner[key]

    def __iter__(self):
        return iter(self.inner)

    def __len__(self):
        return len(self.inner)


def encoding(x):
    return pytest.importorskip("transformers").BatchEncoding({"x": x})


def by_key(batch):
    return batch["x"]


def by_attribute(batch):
    return batch.x


def seen_by_the_step(batch, device="cpu"):
    seen = []
    recipe = Recipe(model=Slope(), step=lambda model, batch: seen.append(batch))
    Engine(recipe, device=device).evaluate([batch])
    return seen[0]


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda x: {"x": x}, by_key),
        (lambda x: collections.OrderedDict(x=x), by_key),
        (lambda x: collections.defaultdict(list, x=x), by_key),
        (lambda x: collections.UserDict(x=x), by_key),
        (lambda x: types.MappingProxyType({"x": x}), by_key),
        (lambda x: Wrapper(None, x), by_key),
        (lambda x: Attributes(x=x), by_attribute),
        (lambda x: types.SimpleNamespace(x=x), by_attribute),
        (encoding, by_attribute),
        (Named, by_attribute),
        (Frozen, by_attribute),
        (lambda x: ("text", [{"x": Frozen(x)}]), lambda batch: batch[1][0]["x"].x),
    ],
)
@pytest.mark.parametrize("original", [torch.ones(2, dtype=torch.int16), np.ones(2, np.int16)])
def test_a_container_keeps_its_type_and_the_callers_copy_its_content(wrap, unwrap, original):
    batch = wrap(original)
    moved = seen_by_the_step(batch, "meta")
    assert type(moved) is type(batch) and unwrap(batch) is original
    assert unwrap(moved).is_meta and unwrap(moved).dtype == torch.int16


def test_odd_arrays_arrive_and_text_stays_text():
    frozen = np.arange(3.0)
    frozen.flags.writeable = False
    batch = [frozen, np.arange(3)[::-1], np.arange(3, dtype=">i4"), np.array(2.5), np.array(["a"])]
    *numbers, text = seen_by_the_step(batch)
    assert [each.tolist() for each in numbers] == [[0, 1, 2], [2, 1, 0], [0, 1, 2], 2.5] and text is batch[-1]
    numbers[0] += 1
    assert frozen.tolist() == [0, 1, 2]


def test_what_the_host_needs_stays_there():
    batch = {
        "seq_idx": torch.arange(2),
        "num_seqs": torch.tensor(2),
        "packed": pack_sequence([torch.ones(2)]),
    }
    moved = seen_by_the_step(batch, "meta")
    assert moved["packed"].data.is_meta
    assert moved["seq_idx"].is_cpu and moved["num_seqs"].is_cpu and moved["packed"].batch_sizes.is_cpu


def test_map_tensors_keeps_named_parts_at_any_depth():
    one = torch.ones(())
    batch = {"a": one, "x": one, "inner": [Named(one), one], "n": 1}
    assert map_tensors(torch.neg, batch, keep=["x"]) == {"a": -1, "x": 1, "inner": [Named(1), -1], "n": 1}


@pytest.mark.parametrize("kind", ["named device", "on disk", "locked"])
def test_a_tensordict_reaches_the_device(kind):
    parts = {"x": torch.ones(4, 2), "inner": {"y": torch.ones(4)}, "seq_idx": torch.arange(4), "name": "a"}
    batch = pytest.importorskip("tensordict").TensorDict(parts, batch_size=[4], device="cpu")
    batch = {"named device": lambda: batch, "on disk": batch.memmap, "locked": batch.lock_}[kind]()
    seen = []
    recipe = Recipe(
        model=Slope(), step=lambda model, batch: seen.append(batch) or torch.zeros((), device="cpu")
    )
    Engine(recipe, device="meta").evaluate([batch])
    assert [seen[0][key].device.type for key in ("x", ("inner", "y"), "seq_idx")] == ["meta", "meta", "cpu"]
    assert (seen[0].batch_size, seen[0]["name"], batch["x"].device.type) == ((4,), "a", "cpu")
    assert "x: float32[4, 2]" in describe(batch) and seq_tags(batch) == []
