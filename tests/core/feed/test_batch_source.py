"""Loaders with protocols of their own, and getting back to a place in the data."""

import time

import pytest
import torch
from torch.utils.data import DataLoader, Dataset

from hookloop import Engine, Recipe
from kit import Interrupt, Slope


def watching(data, seen, *plugins, run_dir=None, **fields):
    def step(model, batch):
        seen.append(int(batch["x"] if isinstance(batch, dict) else batch))
        return model(1.0)

    recipe = Recipe(model=Slope(), step=step, train_data=data, **fields)
    return Engine(recipe, plugins=plugins, device="cpu", run_dir=run_dir)


class Sampler:
    """As lhotse's: its own iterator, which `iter` rewinds."""

    def __iter__(self):
        self.left = [1, 2, 3]
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        return self.left.pop(0)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_loader_that_rewinds_gives_each_batch_once(accumulate, tmp_path):
    seen = []
    for plugins in [Interrupt(1)], []:
        fields = {"eval_data": Sampler(), "epochs": 2, "accumulate": accumulate}
        watching(Sampler(), seen, *plugins, run_dir=tmp_path, **fields).train()
    assert seen == [1, 2, 3] * 4


@pytest.mark.slow
def test_a_shuffled_hugging_face_stream_is_resumed_with_its_buffer(tmp_path):
    datasets = pytest.importorskip("datasets")

    def stream():
        whole = datasets.Dataset.from_dict({"x": range(200)}).to_iterable_dataset(num_shards=4)
        return whole.shuffle(seed=1, buffer_size=30)

    whole, parts = [], []
    watching(stream(), whole, epochs=2).train()
    for plugins in [Interrupt(70)], [Interrupt(200)], []:
        watching(stream(), parts, *plugins, run_dir=tmp_path, epochs=2).train()
    assert parts == whole and sorted(whole[:200]) == list(range(200))


class Epochs(Dataset):
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.epoch


def test_set_epoch_reaches_persistent_workers(tmp_path):
    seen = []
    for plugins in [Interrupt(3)], []:
        train, dev = (DataLoader(Epochs(), num_workers=1, persistent_workers=True) for _ in range(2))
        watching(train, seen, *plugins, run_dir=tmp_path, eval_data=dev, epochs=3).train()
    assert seen == [1] * 4 + [2] * 4 + [3] * 4


class Counting:
    def __init__(self, each=lambda number: None):
        self.each, self.read = each, 0

    def __iter__(self):
        for number in range(20):
            self.read += 1
            self.each(number)
            yield number


def test_a_stop_does_not_wait_for_a_replay_and_loses_nothing(tmp_path):
    seen = []
    watching(Counting(), seen, Interrupt(15), run_dir=tmp_path).train()
    data = Counting(lambda number: data.read == 3 and engine.run.request_stop())
    engine = watching(data, seen, run_dir=tmp_path)
    engine.train()
    assert (data.read, len(seen)) == (3, 15)
    engine.train()
    assert seen == list(range(20))


@pytest.mark.parametrize("seconds", [0, 1])
def test_only_a_slow_replay_says_how_to_avoid_it(seconds, tmp_path, caplog, monkeypatch):
    watching(Counting(), [], Interrupt(15), run_dir=tmp_path).train()
    data, clock = Counting(), time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: clock() + seconds * data.read)
    watching(data, [], run_dir=tmp_path).train()
    assert ["about 15 s" in text and "def state_dict" in text for text in caplog.messages] == [True] * seconds


def test_the_note_on_a_failed_load_names_that_batch():
    data = Counting(lambda number: torch.ones(1)[int(number == 6)])
    with pytest.raises(IndexError, match="While loading batch 7 of epoch 1"):
        watching(data, [], accumulate=4).train()
