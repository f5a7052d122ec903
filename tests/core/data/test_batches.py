"""What Batches hands out: budget, orders, sub-epochs, chunks, filters, items and bad input."""

import logging
import random

import numpy as np
import pytest
import torch

from hookloop import EngineError
from hookloop.data import Batches


def ramps(lengths, **more):
    """Item i is tagged i, and each of its keys counts up from 1."""
    keys = {"x": lengths} | more
    return [
        {key: np.arange(1, each[i] + 1) for key, each in keys.items()} | {"seq_tag": i}
        for i in range(len(lengths))
    ]


def groups(batches, epoch=1):
    batches.set_epoch(epoch)
    return [batch["seq_tag"] for batch in batches]


def order_of(batches, epoch=1):
    return [tag for group in groups(batches, epoch) for tag in group]


def rows(batches, key="x"):
    return [
        row[:n].tolist() for batch in batches for row, n in zip(batch[key], batch[f"{key}_len"], strict=True)
    ]


class Counted:
    def __init__(self, items):
        self.items, self.reads = items, []

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        self.reads.append(index)
        return self.items[index]


def by_hand(items, budgets, max_seqs, least, most, chunk):
    """The batches, as lists of (seq_idx, piece), by the rules' plain wording."""
    kept = [item for item in items if least <= len(item["x"]) and len(item["y"]) <= most]
    pieces = list(enumerate(kept))
    if chunk:
        pieces = [
            (i, item | {"x": item["x"][start : start + chunk[0]]})
            for i, item in pieces
            for start in range(0, max(len(item["x"]), 1), chunk[1])
        ]
    batches = []
    for piece in pieces:
        grown = [*batches[-1], piece] if batches else []
        frames = {key: len(grown) * max((len(p[key]) for _, p in grown), default=0) for key in budgets}
        if 0 < len(grown) <= max_seqs and all(frames[key] <= budgets[key] for key in budgets):
            batches[-1] = grown
        else:
            batches.append([piece])
    return batches, len(kept)


@pytest.mark.parametrize("as_stream", [False, True])
def test_batches_are_those_of_the_plain_rules(as_stream):
    draw = random.Random(0)
    for _ in range(150):
        size = draw.randint(1, 25)
        items = ramps(draw.choices(range(14), k=size), y=draw.choices(range(9), k=size))
        budget = draw.choice([draw.randint(1, 40), {"y": draw.randint(1, 20)}, {"x": 30, "y": 9}])
        budgets = budget if isinstance(budget, dict) else {"x": budget, "y": budget}
        max_seqs, least, most = draw.randint(1, 7), draw.randint(0, 3), draw.randint(5, 9)
        chunk = draw.choice([None, (4, 4), (5, 2)])
        expected, kept = by_hand(items, budgets, max_seqs, least, most, chunk)
        batches = Batches(
            iter(items) if as_stream else items,
            max_frames=budget,
            max_seqs=max_seqs,
            min_len={"x": least},
            max_len={"y": most},
            chunk=chunk and {"x": chunk},
        )
        found = list(batches)
        assert [b["seq_idx"].tolist() for b in found] == [[i for i, _ in b] for b in expected]
        assert all(b["num_seqs"] == (-1 if as_stream else kept) for b in found)
        for key in "xy":
            assert rows(found, key) == [piece[key].tolist() for b in expected for _, piece in b]
            assert all(b[key].count_nonzero() == b[f"{key}_len"].sum() for b in found)
        padded = sum(b["x"].numel() for b in found)
        oversize = {i for b in expected for i, p in b if any(len(p[key]) > budgets[key] for key in budgets)}
        assert batches.accounts() == {
            "sequences": kept,
            "filtered": size - kept,
            "oversize": len(oversize),
            "batches": len(expected),
            "padding": pytest.approx(sum(int((b["x"] == 0).sum()) for b in found) / max(padded, 1)),
        }
        assert batches.shapes() == (None if as_stream else [b["x"].shape for b in found])


def test_an_int_limit_holds_for_every_sequence_key():
    items = ramps([2, 2, 2, 2], y=[1, 2, 5, 6])
    assert order_of(Batches(items, min_len=2, max_len=5)) == [1, 2]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"order": "sorted"}, [1, 3, 0, 2]),
        ({"order": "sorted_reverse"}, [2, 0, 1, 3]),
        ({"order": "sorted", "length_key": "y"}, [3, 2, 1, 0]),
    ],
)
def test_sorting_keeps_ties_in_order(options, expected):
    assert order_of(Batches(ramps([2, 1, 3, 1], y=[4, 3, 2, 1]), **options)) == expected


@pytest.mark.parametrize("order", ["random", "laplace"])
def test_a_shuffle_comes_from_seed_and_epoch_alone(order):
    items = ramps(range(1, 41))
    used = Batches(items, order=order, seed=1)
    first, second = order_of(used, 1), order_of(used, 2)
    assert sorted(first) == sorted(second) == list(range(40))
    assert order_of(Batches(items, order=order, seed=1), 2) == second != first
    assert order_of(Batches(items, order=order, seed=2), 1) not in (first, second)


@pytest.mark.parametrize(("size", "bins"), [(50, 2), (3000, 3), (5100, 5)])
def test_laplace_sorts_bins_up_and_down_in_turn(size, bins):
    lengths = np.random.default_rng(0).integers(1, 60, size)
    ordered = lengths[order_of(Batches(ramps(lengths), order="laplace"))]
    for number, part in enumerate(np.array_split(ordered, bins)):
        assert part.tolist() == sorted(part, reverse=bool(number % 2))


@pytest.mark.parametrize("order", ["default", "random", "sorted", "laplace"])
def test_sub_epochs_are_slices_of_the_whole_order(order):
    items = ramps([9, 1, 2, 9, 3, 4, 5, 9, 6, 7, 8, 1, 2, 3, 9])
    whole = Batches(items, order=order, max_len=8)
    parts = Batches(items, order=order, max_len=8, max_seqs=3, partition=3)
    for cycle in range(2):
        found, filtered = [], 0
        for part, size in enumerate([4, 4, 3], 1):
            found += order_of(parts, 3 * cycle + part)
            filtered += parts.accounts()["filtered"]
            *_, last = parts
            assert last["seq_idx"][-1] + 1 == last["num_seqs"] == size
        arranged = sorted if order == "laplace" else list  # which orders each sub-epoch by itself
        assert (arranged(found), filtered) == (arranged(order_of(whole, cycle + 1)), 4)


@pytest.mark.parametrize("chunk", [{"x": (4, 4), "y": (2, 2)}, ({"x": 4, "y": 2}, {"x": 4, "y": 2})])
def test_chunks_by_key_leave_other_keys_whole(chunk):
    items = [item | {"speaker": 7} for item in ramps([9], y=[4], z=[2])]
    (batch,) = Batches(items, chunk=chunk)
    assert rows([batch]) == [[1, 2, 3, 4], [5, 6, 7, 8], [9]]
    assert rows([batch], "y") == [[1, 2], [3, 4], []]
    assert rows([batch], "z") == [[1, 2]] * 3
    assert (batch["speaker"].tolist(), batch["seq_tag"], batch["num_seqs"]) == ([7] * 3, [0] * 3, 1)


def test_chunks_that_cannot_line_up_get_a_warning(caplog):
    list(Batches(ramps([20], y=[3]), chunk=(4, 4)))
    assert "{'x': 5, 'y': 1}" in caplog.text


def test_a_recording_that_spans_batches_is_not_read_for_each():
    data = Counted(ramps([3, 100]))
    assert len(list(Batches(data, lengths=[3, 100], chunk=(5, 5), max_seqs=2))) == 11
    assert data.reads.count(1) == 1


def test_lengths_are_read_once():
    data = Counted(ramps([3, 1, 2]))
    batches = Batches(data, order="sorted")
    for epoch in (1, 2, 3):
        assert order_of(batches, epoch) == [1, 2, 0]
    assert data.reads.count(2) == 1 + 3


@pytest.mark.parametrize(
    "options",
    [
        {"lengths": [6, 4, 5], "max_frames": 10},
        {"lengths": torch.tensor([6, 4, 5]), "max_frames": {"x": 10}, "max_len": {"x": 6}},
        {"lengths": {"x": [6, 4, 5], "y": np.array([2, 2, 2])}, "max_frames": {"y": 4}, "max_len": 6},
    ],
)
def test_supplied_lengths_spare_all_reads_but_the_first(options):
    data = Counted(ramps([6, 4, 5], y=[2, 2, 2]))
    assert Batches(data, order="sorted", **options).shapes() == [(2, 5), (1, 6)]
    assert data.reads == [0]


@pytest.mark.parametrize("options", [{"max_frames": 8}, {"max_frames": {"y": 8}}, {"max_len": 3}])
def test_limits_on_keys_without_supplied_lengths_still_hold(options, caplog):
    items = ramps([2, 2, 2, 2], y=[3, 3, 4, 1])
    expected = Batches(items, **options)
    supplied = Batches(items, lengths=[2] * 4, **options)
    assert (groups(supplied), supplied.shapes()) == (groups(expected), expected.shapes())
    assert "reading every item for the lengths of ['y']" in caplog.text


def test_items_longer_than_planned_break_no_budget_and_lose_no_frame():
    assert groups(Batches(ramps([2] * 4, y=[1, 1, 8, 1]), lengths=[2] * 4, max_frames=8)) == [
        [0, 1],
        [2],
        [3],
    ]
    items = ramps([9, 2, 5])
    found = list(Batches(items, lengths=[3, 12, 5], chunk=(2, 2), max_seqs=2))
    assert rows(found) == rows(Batches(items, chunk=(2, 2)))
    assert max(len(batch["x"]) for batch in found) == 2


def test_a_dataset_that_grows_is_measured_again():
    items = ramps([1, 2, 3])
    batches = Batches(growing := items[:2])
    assert order_of(batches) == [0, 1]
    growing.append(items[2])
    assert order_of(batches, 2) == [0, 1, 2]


def test_accounts_are_logged_once_a_pass(caplog):
    caplog.set_level(logging.INFO, "hookloop.data")
    for wrap in (list, iter):
        batches = Batches(wrap(ramps([1, 3, 8, 20])), max_frames=6, max_len=10)
        batches.shapes(), groups(batches, 2)
    line = "a pass over 4 sequences: 3 used, 1 filtered, 1 oversize; 2 batches, 14.3% padding"
    assert caplog.messages == [line, line]


def test_a_filter_is_a_warning_once(caplog):
    caplog.set_level(logging.INFO, "hookloop.data")
    batches = Batches(ramps([1, 20]), max_len=10)
    groups(batches, 1), groups(batches, 2)
    assert [record.levelname for record in caplog.records] == ["WARNING", "INFO"]


def test_values_of_every_kind():
    def item(n):
        return {
            "seq_tag": f"t{n}",
            "words": ["w"] * n,
            "ids": [5] * n,
            "scores": [0.5] * n,
            "frames": torch.ones(n, 2, dtype=torch.bfloat16),
            "mask": np.ones(n, bool),
            "pcm": np.ones(n, ">i2"),
            "label": n,
            "weight": np.float64(n),
            "note": None,
            "ids_len": n,
            "seq_idx": 99,
        }

    items = [item(0), item(2)]
    (batch,) = Batches(items)
    tensors = {key: batch.pop(key) for key in list(batch) if isinstance(batch[key], torch.Tensor)}
    assert batch == {"seq_tag": ["t0", "t2"], "words": [[], ["w", "w"]], "note": [None, None], "num_seqs": 2}
    expected = {
        "ids": torch.tensor([[0, 0], [5, 5]]),
        "scores": torch.tensor([[0, 0], [0.5, 0.5]]),
        "frames": torch.stack([torch.zeros(2, 2), torch.ones(2, 2)]).bfloat16(),
        "mask": torch.tensor([[False, False], [True, True]]),
        "pcm": torch.tensor([[0, 0], [1, 1]], dtype=torch.int16),
    }
    expected |= {f"{key}_len": torch.tensor([0, 2]) for key in expected}
    expected |= {"label": torch.tensor([0, 2]), "weight": torch.tensor([0, 2]).double()}
    torch.testing.assert_close(tensors, expected | {"seq_idx": torch.tensor([0, 1])})
    assert items[1]["seq_idx"] == 99


def test_items_without_sequences_and_sets_without_items():
    assert [b["n"].tolist() for b in Batches([{"n": n} for n in range(3)], max_seqs=2)] == [[0, 1], [2]]
    for empty in ([], iter([])):
        assert list(Batches(empty, max_frames={"x": 4}, length_key="x")) == []


def test_raw_text_is_ordered_by_supplied_lengths_or_refused():
    items = [{"text": "ccc"}, {"text": "a"}]
    batches = Batches(items, order="sorted", lengths=[3, 1])
    assert [batch["text"] for batch in batches] == [["a", "ccc"]] and batches.shapes() == [(2, 3)]
    with pytest.raises(EngineError, match="order 'laplace' goes by length"):
        list(Batches(items, order="laplace"))


@pytest.mark.slow
def test_hugging_face_datasets():
    import datasets

    table = datasets.Dataset.from_dict({"text": ["a", "", "c"], "x": [[1, 2, 3], [], [4]]})
    for data in (table, table.with_format("torch"), table.with_format("numpy"), table.to_iterable_dataset()):
        found = list(Batches(data, max_seqs=2))
        assert rows(found) == [[1, 2, 3], [], [4]]
        assert [batch["text"] for batch in found] == [["a", ""], ["c"]]


GOOD = {"x": np.zeros((3, 2), np.float32), "n": 1, "note": None, "seq_tag": "a"}


@pytest.mark.parametrize("way", ["measured", "supplied", "stream"])
@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"n": 1, "note": None, "seq_tag": "a"}, "missing the key 'x'"),
        (GOOD | {"extra": 1}, "has the key 'extra'"),
        (GOOD | {"x": np.zeros(3, np.float32)}, "'x' holds dtype float32, rank 1"),
        (GOOD | {"x": np.zeros((3, 2))}, "'x' holds dtype float64"),
        (GOOD | {"x": torch.zeros(3, 4)}, r"'x' holds .*\(length, 4\).*\(length, 2\)"),
        (GOOD | {"x": None}, "'x' holds a NoneType"),
        (GOOD | {"x": [[1.0], [1.0, 2.0]]}, "'x' holds a list"),
        (GOOD | {"n": [1]}, "'n' holds dtype int64, rank 1"),
        (GOOD | {"n": []}, "'n' holds dtype int64, rank 1"),
        (GOOD | {"note": np.ones(2)}, "'note' holds an array"),
        ((1, 2), "is a tuple"),
    ],
)
def test_a_bad_item_is_named_with_its_key(bad, message, way):
    items = [GOOD, GOOD, bad]
    lengths = [3] * 3 if way == "supplied" else None
    with pytest.raises(EngineError, match=f"^item 2 .*{message}"):
        list(Batches(iter(items) if way == "stream" else items, max_seqs=1, lengths=lengths))


def test_a_length_key_that_says_something_else_is_not_overwritten():
    with pytest.raises(EngineError, match="item 0: key 'x_len' is 2, but 'x' has 3"):
        list(Batches([{"x": [4, 4, 0], "x_len": 2}]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"order": "laplce"}, "did you mean 'laplace'"),
        ({"max_frames": 0}, "max_frames must be"),
        ({"max_frames": {"audio": 1.5}}, r"max_frames\['audio'\] must be"),
        ({"max_frames": {"audi": 5}}, "max_frames names 'audi'.*did you mean 'audio'"),
        ({"length_key": "seq_tag"}, "length_key names 'seq_tag'"),
        ({"max_seqs": 0}, "max_seqs must be"),
        ({"partition": 0}, "partition must be"),
        ({"partition": 2}, "partition=2 leaves epochs empty"),
        ({"workers": -1}, "workers must be"),
        ({"min_len": 5, "max_len": 4}, "min_len is above max_len"),
        ({"chunk": 4}, r"chunk must be \(size, step\)"),
        ({"chunk": (4, 0)}, "chunk step must be"),
        ({"chunk": (2, 4)}, "would drop frames"),
        ({"chunk": ({"audio": 4}, {"text": 2})}, "the same keys"),
        ({"chunk": {"seq_tag": (2, 2)}}, "chunk names 'seq_tag'"),
        ({"lengths": [1, 2]}, "the dataset has 1 items"),
        ({"lengths": [1.5]}, "whole numbers"),
        ({"lengths": [-1]}, "whole numbers"),
        ({"lengths": {"text": [1]}}, "lengths names 'text'"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(EngineError, match=message):
        list(Batches([{"audio": [1.0], "seq_tag": "a"}], **options))


@pytest.mark.parametrize(
    ("dataset", "message"),
    [({"train": []}, r"\['train'\]"), ("corpus.txt", "not a str"), ([{"text": "raw"}], "counts frames")],
)
def test_a_bad_dataset_is_named(dataset, message):
    with pytest.raises(EngineError, match=message):
        list(Batches(dataset, max_frames=10))


def test_streams_know_their_size_only_if_they_tell_it():
    class Sized(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(ramps([1, 2, 3]))

        def __len__(self):
            return 3

    class Unsized(Counted):
        def __len__(self):
            raise NotImplementedError

    assert [b["num_seqs"] for b in Batches(Sized(), max_seqs=2)] == [3, 3]
    assert [b["num_seqs"] for b in Batches(Sized(), max_len=2)] == [-1]
    assert [b["num_seqs"] for b in Batches(Unsized(ramps([1, 2, 3])), max_seqs=2)] == [-1, -1]
    with pytest.raises(TypeError):
        len(Batches(Sized()))


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"order": "laplace"}, "order 'laplace'"),
        ({"partition": 2}, "partition"),
        ({"lengths": [1]}, "lengths"),
    ],
)
def test_a_stream_refuses_what_needs_the_whole_set(options, name):
    with pytest.raises(EngineError, match=f"{name} needs the whole set"):
        Batches(iter([]), **options)


@pytest.mark.cuda
@pytest.mark.parametrize(("wrap", "workers"), [(list, 0), (list, 1), (iter, 0)])
def test_batches_are_pinned_once_cuda_is_in_use(wrap, workers):
    torch.zeros(1, device="cuda")
    (batch,) = Batches(wrap(ramps([1, 2])), workers=workers)
    assert batch["x"].is_pinned()
