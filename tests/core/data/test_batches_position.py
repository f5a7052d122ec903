"""Batches are the same for any workers, after a resume and over any ranks."""

import io
import pickle
import random
from itertools import islice

import numpy as np
import pytest
import torch
from torch import distributed

from hookloop import Engine, EngineError, Recipe
from hookloop.data import Batches
from kit import Interrupt, Slope, assert_same_weights


class Noisy(torch.utils.data.Dataset):
    """Augments from all three global generators; with `stretch`, it changes lengths too."""

    def __init__(self, size=23, stretch=0):
        self.size, self.stretch, self.reads = size, stretch, []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.reads.append(index)
        length = 1 + index % 7 + random.randint(0, self.stretch)
        return {
            "x": torch.rand(length),
            "numpy": np.random.rand(),
            "python": random.random(),
            "seq_tag": index,
        }


class NoisyStream:
    def __init__(self, size=23):
        self.items = Noisy(size)

    def __iter__(self):
        return map(self.items.__getitem__, random.sample(range(self.items.size), self.items.size))


KINDS = {
    "laplace": lambda **more: Batches(Noisy(), max_frames=12, order="laplace", **more),
    "chunks": lambda **more: Batches(Noisy(), max_seqs=3, order="random", chunk=(3, 2), partition=2, **more),
    "stretched": lambda **more: Batches(Noisy(stretch=4), max_frames=20, order="sorted", **more),
    "stream": lambda **more: Batches(NoisyStream(), max_frames=12, **more),
}


def plain(batches):
    return [{key: v.tolist() if torch.is_tensor(v) else v for key, v in batch.items()} for batch in batches]


def at_epoch(batches, epoch):
    batches.set_epoch(epoch)
    return batches


def saved(batches):
    file = io.BytesIO()
    torch.save(batches.state_dict(), file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def global_streams():
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().tolist()))


@pytest.fixture
def as_rank(monkeypatch):
    def become(rank, ranks):
        monkeypatch.setattr(distributed, "is_initialized", lambda: True)
        monkeypatch.setattr(distributed, "get_rank", lambda: rank)
        monkeypatch.setattr(distributed, "get_world_size", lambda: ranks)

    return become


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_workers_change_nothing_and_the_global_generators_are_left_alone(kind):
    passes = []
    for workers in (0, 2):
        random.seed(workers), np.random.seed(workers), torch.manual_seed(workers)
        before, batches = global_streams(), []
        for batch in at_epoch(KINDS[kind](workers=workers), 2):
            assert global_streams() == before
            batches.append(batch)
        assert global_streams() == before
        passes.append(plain(batches))
    assert passes[0] == passes[1]


def test_augmentation_goes_by_seed_epoch_and_item():
    def draws(epoch, **options):
        (batch,) = plain(at_epoch(Batches(Noisy(), **options), epoch))
        columns = batch["seq_tag"], batch["x"], batch["numpy"], batch["python"]
        return [each for _, x, *others in sorted(zip(*columns, strict=True)) for each in (x[0], *others)]

    assert draws(1) == draws(1, order="random")
    assert len({*draws(1), *draws(2), *draws(1, seed=1)}) == 3 * 3 * 23


def test_the_dataset_is_told_the_epoch_but_measured_as_in_the_first():
    class Shrinking(Noisy):
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __getitem__(self, index):
            return {"x": [1] * (5 - self.epoch)}

    batches = at_epoch(Batches(Shrinking(2)), 3)
    assert batches.shapes() == [(2, 4)]
    assert next(iter(batches))["x_len"].tolist() == [2, 2]


def test_measuring_a_shared_dataset_does_not_change_the_epoch_of_a_pass_under_way():
    class Dated(Noisy):
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __getitem__(self, index):
            return {"epoch": self.epoch}

    dataset, epochs = Dated(3), []
    for batch in at_epoch(Batches(dataset, max_seqs=1), 2):
        epochs.append(batch["epoch"].item())
        Batches(dataset).shapes()  # as the progress plugin does with evaluation data
    assert epochs == [2, 2, 2]


def test_a_dataset_whose_size_depends_on_the_epoch_is_used_whole():
    sizes = {1: 4, 2: 7, 3: 7, 4: 2, 5: 4}

    class Curriculum(Noisy):
        def set_epoch(self, epoch):
            self.size = sizes[epoch]

    def make():
        return Batches(Curriculum(stretch=9), max_frames=30, order="sorted")

    batches = make()
    for epoch, size in sizes.items():
        found = plain(at_epoch(batches, epoch))
        assert sorted(tag for batch in found for tag in batch["seq_tag"]) == list(range(size))
        assert found == plain(at_epoch(make(), epoch)), "a resumed run plans as a whole one does"


@pytest.mark.slow
@pytest.mark.parametrize("lengths", [None, [1, 1]])
def test_errors_from_workers_name_the_item(lengths):
    class Unreadable(Noisy):
        def __getitem__(self, index):
            return [{"x": [1]}][index]

    with pytest.raises(EngineError, match=r"^item 1: key 'x' holds dtype float32"):
        list(Batches([{"x": [1]}, {"x": [1.0]}], lengths=lengths, workers=1))
    with pytest.raises(IndexError, match="while reading item 1 "):
        list(Batches(Unreadable(2), lengths=lengths, workers=1))


def test_what_goes_to_workers_can_be_pickled():
    batches = KINDS["chunks"]()
    reader = pickle.loads(pickle.dumps(batches._planned_pass(None).reader))
    assert plain([reader.load((1, False)).batch]) == plain([batches.batch(1)])


@pytest.mark.parametrize("kind", KINDS)
def test_a_resume_from_any_batch_gives_the_rest(kind, caplog):
    first = at_epoch(KINDS[kind](), 2)
    states, whole = [saved(first)], []
    for batch in first:
        states.append(saved(first))
        whole += plain([batch])
    assert kind != "stretched" or len(whole) > len(first)
    for done, state in enumerate(states):
        again = at_epoch(KINDS[kind](), 2)
        again.load_state_dict(state)
        assert again.state_dict() == state
        assert plain(again) == whole[done:]
        assert again.state_dict() == saved(first)
    assert plain(again) == whole, "a loaded position is for one pass"
    again.load_state_dict(saved(first))
    assert plain(at_epoch(again, 3)) == plain(at_epoch(first, 3)) != []
    assert "not exact" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_a_resume_reads_nothing_that_it_skips(workers):
    class Guarded(Noisy):
        def __getitem__(self, index):
            assert index == 0 or index >= self.stretch
            return {"x": [index]}

    first = Batches(Guarded(8), lengths=[1] * 8, max_seqs=2, workers=workers)
    assert len(list(islice(first, 3))) == 3
    again = Batches(Guarded(8, stretch=6), lengths=[1] * 8, max_seqs=2, workers=workers)
    again.load_state_dict(first.state_dict())
    assert [batch["x"].tolist() for batch in again] == [[[6], [7]]]


@pytest.mark.parametrize("kind", KINDS)
def test_training_that_is_stopped_again_and_again_ends_with_the_same_weights(kind, tmp_path, caplog):
    def step(model, batch):
        return (model(batch["x"].sum()) - batch["numpy"].sum()) ** 2

    def train(**options):
        data = KINDS[kind]()  # evaluated on as well, in the middle of its own pass
        recipe = Recipe(
            model=Slope(), step=step, train_data=data, eval_data=data, eval_every=2, accumulate=2, epochs=2
        )
        return recipe.model, Engine(recipe, device="cpu", **options).train()

    expected, history = train()
    for _ in range(10):
        model, so_far = train(run_dir=tmp_path, plugins=[Interrupt(after=3)])
        if len(so_far) == 2:
            break
    assert so_far == history
    assert_same_weights(model, expected)
    assert "not exact" not in caplog.text


def test_a_look_at_an_iterator_is_part_of_its_position():
    first, again = (Batches(({"n": n} for n in range(4)), max_seqs=1) for _ in range(2))
    next(iter(first)), next(iter(first))
    again.load_state_dict(first.state_dict())
    assert [batch["n"].item() for batch in again] == [2, 3]


def test_a_smaller_budget_goes_on_from_the_same_sequence_and_says_so(caplog):
    first, again = (Batches(Noisy(12), max_seqs=size) for size in (4, 2))
    list(islice(first, 2))
    again.load_state_dict(first.state_dict())
    assert [batch["seq_tag"] for batch in again] == [[8, 9], [10, 11]]
    assert "not exact" in caplog.text


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (Noisy(), {"dataset": Noisy(24)}),
        (Noisy(), {"dataset": Noisy(), "seed": 1}),
        (NoisyStream(), {"dataset": NoisyStream(24)}),
        (NoisyStream(), {"dataset": NoisyStream(2)}),
    ],
)
def test_a_position_in_other_data_is_reported(old, new, caplog):
    first, again = Batches(old, max_seqs=4), Batches(**new, max_seqs=4)
    list(islice(first, 2))
    again.load_state_dict(first.state_dict())
    list(again)
    assert caplog.text.count("not exact") == 1
    with pytest.raises(EngineError, match="not one of Batches"):
        again.load_state_dict({"yielded": 2})


def test_an_iterator_loses_nothing_when_its_pass_is_broken_off():
    batches = Batches(({"x": [1] * n} for n in (2, 3, 2, 3, 1)), max_frames=4)
    found = list(islice(batches, 1))
    batches.load_state_dict(batches.state_dict())
    assert [n for batch in [*found, *batches] for n in batch["x_len"]] == [2, 3, 2, 3, 1]


def test_a_pass_within_a_pass_keeps_the_outer_position():
    batches = KINDS["laplace"]()
    outer = iter(batches)
    next(outer)
    state, third = batches.state_dict(), batches.batch(2)
    assert batches.state_dict() == state
    whole = plain(at_epoch(batches, 1))
    assert plain([third]) == whole[2:3] and plain(at_epoch(batches, 2)) != whole
    assert plain(outer) == whole[1:]


@pytest.mark.parametrize("kind", ["laplace", "chunks", "stream"])
@pytest.mark.parametrize("ranks", [2, 3, 16])
def test_ranks_take_the_batches_of_one_process_in_turn(kind, ranks, as_rank, caplog):
    caplog.set_level("INFO", "hookloop.data")
    batches = KINDS[kind]()
    whole, shapes = plain(batches), batches.shapes()
    for rank in range(ranks):
        as_rank(rank, ranks)
        assert plain(batches) == whole[rank::ranks]
        if kind != "stream":
            assert (len(batches), batches.shapes()) == (len(whole[rank::ranks]), shapes[rank::ranks])
    assert caplog.messages == caplog.messages[:1] * 2


@pytest.mark.parametrize("kind", ["laplace", "stream"])
def test_another_number_of_ranks_gets_exactly_the_rest(kind, as_rank, caplog):
    batches = KINDS[kind]()
    whole = plain(batches)
    as_rank(0, 2)
    list(islice(batches, 2))
    state, rest = batches.state_dict(), []
    for rank in range(3):
        as_rank(rank, 3)
        batches.load_state_dict(state)
        rest += plain(batches)
    assert sorted(rest, key=lambda batch: batch["seq_idx"]) == whole[4:]
    assert "not exact" not in caplog.text


@pytest.mark.parametrize("kind", ["laplace", "stream", "stretched"])
@pytest.mark.parametrize(("before", "after"), [(3, 2), (2, 5), (4, 1)])
def test_the_positions_of_all_ranks_make_those_of_another_number(kind, before, after, as_rank, caplog):
    whole = plain(KINDS[kind]())
    for windows in range(len(whole) // before + 2):
        caplog.clear()
        seen, states = [], []
        for rank in range(before):
            as_rank(rank, before)
            seen += plain(islice(batches := KINDS[kind](), windows))
            states.append(saved(batches))
        for rank in range(after):
            as_rank(rank, after)
            batches = KINDS[kind]()
            batches.load_state_dict(batches.regroup_states(states)[0])
            seen += plain(batches)
        assert all(batch in seen for batch in whole) and "not exact" not in caplog.text
        assert (len(seen) > len(whole)) == ("come again" in caplog.text)
        assert kind == "stretched" or len(seen) == len(whole)
