"""`Mix`."""

import random
from collections import Counter
from itertools import islice

import pytest

from hookloop import EngineError
from hookloop.data import Batches, Mix


class Corpus:
    def __init__(self, name, size):
        self.name, self.size, self.reads, self.epoch = name, size, 0, None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return self.size

    def __getitem__(self, n):
        self.reads += 1
        return {"x": [1] * (1 + n % 7), "seq_tag": (self.name, n), "noise": random.random(), "in": self.epoch}


def mix(weights, **sizes):
    return Mix({name: Corpus(name, size) for name, size in sizes.items()}, weights)


def column(batches, key, epoch):
    batches.set_epoch(epoch)
    return [each for batch in batches for each in (batch[key] if key == "seq_tag" else batch[key].tolist())]


@pytest.mark.parametrize("size", [1, 7, 30])
@pytest.mark.parametrize(("passes", "epochs"), [(2, 1), (1, 3), (1, 10), (3, 2), (2, 3), (7, 10), (0, 1)])
def test_a_weight_is_the_passes_over_a_corpus(size, passes, epochs):
    weight, seen = passes / epochs, Counter()
    batches = Batches(mix({"a": weight}, empty=0, b=3, a=size), max_frames=20, order="laplace")
    for epoch in range(1, epochs + 1):
        tags = column(batches, "seq_tag", epoch)
        assert abs(len(tags) - 3 - weight * size) < 1
        assert batches.shapes() == [batch["x"].shape for batch in batches]
        seen.update(tags)
        counts = [seen["a", n] for n in range(size)]
        assert max(counts) - min(counts) <= 1, "no item comes again before all have come"
    assert counts == [passes] * size and seen["b", 0] == epochs


def test_corpora_are_measured_once_and_told_the_epoch():
    corpus = Corpus("a", 40)
    batches = Batches(Mix({"a": corpus}, {"a": 0.25}), max_seqs=4)
    assert [set(column(batches, "in", epoch)) for epoch in (1, 2, 3, 4)] == [{1}, {2}, {3}, {4}]
    assert corpus.reads == 1 + 40 + 40
    assert next(iter(batches))["corpus"] == ["a"] * 4


def test_a_repeated_item_is_augmented_anew_and_workers_change_nothing():
    noise = [column(Batches(mix({"a": 2.5}, a=4), max_seqs=3, workers=n), "noise", 2) for n in (0, 2)]
    assert noise[0] == noise[1] and len(set(noise[0])) == 10


def test_a_share_is_shuffled_by_the_seed_and_a_partition_divides_it():
    def tags(epoch, **options):
        return column(Batches(mix({"a": 0.5}, a=40), **options), "seq_tag", epoch)

    assert tags(1) != tags(1, seed=1) != [("a", n) for n in range(20)]
    assert [tag for epoch in range(1, 5) for tag in tags(epoch, partition=2)] == tags(1) + tags(2)


def test_supplied_lengths_are_those_of_the_corpora_end_to_end():
    lengths = [1 + n % 7 for size in (5, 9) for n in range(size)]
    given, measured = (Batches(mix({"a": 2}, a=5, b=9), max_frames=12, lengths=n) for n in (lengths, None))
    assert given.shapes() == measured.shapes()


def test_a_resume_gives_the_rest():
    first, again = (Batches(mix({"a": 0.4, "b": 2}, a=20, b=3), max_seqs=2, order="random") for _ in range(2))
    whole = column(first, "seq_tag", 3)
    list(islice(first, 2))
    again.load_state_dict(first.state_dict())
    assert column(again, "seq_tag", 3) == whole[4:]


def test_the_weights_hold_for_any_other_reader_too():
    alone = mix({"a": 0.5, "b": 2}, a=6, b=1)
    alone.set_epoch(2)
    assert [item["seq_tag"] for item in alone] == column(Batches(alone), "seq_tag", 2)
    assert len(alone) == 5


@pytest.mark.parametrize(
    ("datasets", "weights", "message"),
    [
        ([[]], None, "by name"),
        ({"news": iter([])}, None, "'news' is a stream"),
        ({"news": []}, [1], "weights by name"),
        ({"news": []}, {"new": 1}, "did you mean 'news'"),
        ({"news": []}, {"news": 0}, "all weights"),
        *[({"news": []}, {"news": each}, "from 0 to") for each in (-1, 1e30, 10**400, float("nan"), "2")],
        ({"news": [{"x": [1]}], "books": [{"y": [1]}]}, None, "from 'books' is missing the key 'x'"),
    ],
    ids=range(11),
)
def test_a_bad_mix_is_refused(datasets, weights, message):
    with pytest.raises(EngineError, match=message):
        len(Batches(Mix(datasets, weights)))
