"""What `Batches` takes from the run: its seed, evaluation's fixed numbers, and an older format's ways."""

import random

import numpy as np
import pytest
import torch

from hookloop import Engine, Recipe
from hookloop.data import Batches, DataContext, Mix
from kit import Slope

LENGTHS = np.random.default_rng(0).integers(200, 1600, 600).tolist()


class Clips:
    def __init__(self, lengths=LENGTHS, speeds=(1,)):
        self.lengths, self.speeds = lengths, speeds

    def __len__(self):
        return len(self.lengths)

    def __getitem__(self, index):
        frames = int(self.lengths[index] * random.choice(self.speeds))
        return {
            "x": np.zeros(frames, np.int8),
            "labels": [1] * (1 + index % 2),
            "n": index,
            "noise": random.random(),
        }


class Wrapper:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


class PassingOn(Wrapper):
    def __getattr__(self, name):
        return getattr(self.batches, name)


def engine_for(train, dev=None, epochs=1, **options):
    seen = {True: [], False: []}

    def step(model, batch):
        seen[model.training].append({key: batch[key].tolist() for key in ("n", "noise", "labels")})
        return model(1)

    fields = {"train_data": train, "eval_data": dev, "epochs": epochs}
    recipe = Recipe(model=Slope(), step=step, forward=lambda model, batch: batch["n"], **fields)
    return Engine(recipe, device="cpu", **options), seen[True], seen[False]


def seen_in(*args, **options):
    engine, train, dev = engine_for(*args, **options)
    engine.train()
    return train, dev


def shuffled(**options):
    return Batches(Clips(LENGTHS[:12]), order="random", **options)


@pytest.mark.parametrize("wrap", [lambda batches: batches, Wrapper, PassingOn])
def test_the_runs_seed_counts_unless_batches_has_its_own(wrap):
    first, again, other = (seen_in(wrap(shuffled()), seed=seed)[0] for seed in (1, 1, 2))
    assert first == again == seen_in(wrap(shuffled(seed=1)), seed=2)[0]
    assert first[0]["n"] != other[0]["n"] and set(first[0]["noise"]).isdisjoint(other[0]["noise"])


def test_a_stored_run_keeps_its_seed(tmp_path):
    whole = seen_in(shuffled(), shuffled(), epochs=2, seed=1)
    seen_in(shuffled(), shuffled(), seed=1, run_dir=tmp_path)
    assert seen_in(shuffled(), shuffled(), epochs=2, seed=2, run_dir=tmp_path) == (whole[0][1:], whole[1][1:])
    engine, _, dev = engine_for(None)
    engine.load(tmp_path)
    engine.evaluate(shuffled())
    assert dev == whole[1][1:]


def test_evaluation_draws_the_same_numbers_each_time_and_training_does_not():
    data = Batches(Mix({"half": Clips(LENGTHS[:12])}, {"half": 0.5}), order="random")
    train, dev = seen_in(data, data, epochs=3)
    assert dev[0] == dev[1] == dev[2] and train[0] != train[1] != train[2]
    assert next(iter(data))["noise"].tolist() == train[2]["noise"], (
        "outside the engine, the epoch counts again"
    )


def test_a_run_of_an_older_format_keeps_its_batches():
    engine, train, dev = engine_for(shuffled(), shuffled(), epochs=2, seed=5)
    engine.load_state_dict(engine.state_dict() | {"format": 2})
    engine.train()
    assert train == dev == seen_in(shuffled(seed=0, pad={"labels": 0}), epochs=2)[0]


@pytest.mark.parametrize(
    ("dtype", "padding"), [(np.int8, -100), (np.int64, -100), (np.uint8, 0), (np.float32, 0)]
)
def test_signed_integer_labels_are_padded_with_what_losses_ignore(dtype, padding):
    items = [{"labels": np.ones(size, dtype)} for size in (1, 2)]
    assert next(iter(Batches(items)))["labels"][0, 1] == padding
    assert next(iter(Batches(items, pad={"labels": 3})))["labels"][0, 1] == 3


@pytest.mark.parametrize("wrap", [lambda batches: batches, PassingOn])
@pytest.mark.parametrize("stream", [False, True])
def test_rows_come_in_the_datasets_order_and_are_numbered_as_there(wrap, stream):
    items = Clips([5, 1, 4, 9, 3])
    options = {"dataset": Wrapper(list(items))} if stream else {"dataset": items, "order": "sorted"}
    data = wrap(Batches(**options, max_seqs=2, max_len={"x": 5}))
    engine, scored = engine_for(None)[0], []
    engine.run.recipe.score = lambda rows: scored.extend(rows) or {}
    engine.evaluate(data)
    for rows in scored, list(engine.forward(data, collect=True)):
        assert [row["output"] for row in rows] == [row["seq_idx"] for row in rows] == [0, 1, 2, 4]


def perturbed(**options):
    return Batches(
        Clips(speeds=(0.9, 1, 1.1)), lengths=LENGTHS, max_frames=20_000, order="laplace", **options
    )


def test_what_overflows_a_batch_is_carried_into_the_next():
    batches = list(data := perturbed())
    assert len(data) < len(batches) < 1.15 * len(data)
    assert max(batch["x"].numel() for batch in batches) <= 20_000
    assert torch.cat([batch["seq_idx"] for batch in batches]).tolist() == list(range(600))
    assert data.accounts()["batches"] == len(batches)
    data.set_data_context(DataContext(legacy=True))
    assert len(list(data)) > 1.7 * len(data)


def test_laplace_sub_epochs_are_alike_and_still_pad_little():
    data, frames = Batches(Clips(), lengths=LENGTHS, max_frames=4000, order="laplace", partition=4), []
    for epoch in (1, 2, 3, 4):
        data.set_epoch(epoch)
        frames.append(sum(count * length for count, length in data.shapes()))
        assert data.accounts()["padding"] < 0.05
    assert max(frames) < 1.2 * min(frames)


def test_a_repaired_item_is_trained_on_at_the_next_start(tmp_path):
    def trained(lengths, epochs):
        return seen_in(Batches(Clips(lengths), min_len={"x": 1}), epochs=epochs, run_dir=tmp_path)[0][0]["n"]

    assert 1 not in trained([5, 0] + [5] * 98, 1) and 1 in trained([5] * 100, 2)


def test_the_length_under_torchrun_is_this_ranks_before_there_is_a_process_group(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    assert len(Batches(Clips([1] * 5), max_seqs=1)) == 2


def test_a_pass_over_a_mix_looks_at_each_corpus_a_fixed_number_of_times():
    def looks(corpora):
        class Corpus(Clips):
            count = 0

            def __getattr__(self, name):
                Corpus.count += 1
                raise AttributeError(name)

        list(Batches(Mix({str(n): Corpus([1]) for n in range(corpora)}), max_seqs=1))
        return Corpus.count

    assert 0 < looks(100) <= 11 * looks(10)
