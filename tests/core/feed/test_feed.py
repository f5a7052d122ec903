"""Ordinary data on one, two and three ranks."""

import itertools
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    Subset,
    get_worker_info,
)

from hookloop import Engine, EngineError, Recipe
from hookloop.data import Batches
from kit import Interrupt, Slope, apply, assert_same_weights, points
from tests.core.feed import feed_job
from tests.core.feed.feed_job import engine_for, trained_on

pytestmark = pytest.mark.slow

NUMBERS = list(range(13))


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    root = tmp_path_factory.mktemp("jobs")
    done = subprocess.run(
        [sys.executable, feed_job.__file__, root], capture_output=True, text=True, timeout=280
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return {size: [torch.load(root / f"{size}/{rank}.pt") for rank in range(size)] for size in (2, 3)}


@pytest.fixture
def job(jobs):
    ranks = jobs[3]
    return SimpleNamespace(size=len(ranks), **{name: [rank[name] for rank in ranks] for name in ranks[0]})


def in_turn(by_rank):
    return [each for group in itertools.zip_longest(*by_rank) for each in group if each is not None]


def check_script(script, ranks):
    """`ranks` has each rank's whole and resumed run."""
    (model, loader), window = feed_job.model_and_loader(script), script.accumulate * len(ranks)
    optimizer, whole = feed_job.optimizer_for(model), ranks[0][0]
    for own, resumed in ranks:
        assert_same_weights(own["weights"], whole["weights"])
        assert_same_weights(resumed["weights"], whole["weights"])
        assert resumed["history"] == whole["history"]
    for epoch, record in enumerate(whole["history"], 1):
        batches = in_turn([own["seen"][epoch] for own, _ in ranks])
        inputs, _, indices = map(torch.cat, zip(*batches, strict=True))
        assert sorted(indices.tolist()) == list(range(script.size))
        noise = inputs - loader.dataset.inputs[indices]
        assert torch.pdist(noise).min() > 1e-3, "each item is augmented in its own way"
        if script.dropout:
            continue
        assert [batch[2].tolist() for batch in batches] == [batch[2].tolist() for batch in loader]
        total = 0
        for first in range(0, len(batches), window):
            inputs, labels, _ = map(torch.cat, zip(*batches[first : first + window], strict=True))
            optimizer.zero_grad()
            (loss := cross_entropy(model(inputs), labels)).backward()
            optimizer.step()
            total += loss.item() * len(labels)
        inputs, labels = points(11).tensors
        assert record["train/loss"] == pytest.approx(total / script.size, rel=1e-5)
        assert record["dev/loss"] == pytest.approx(cross_entropy(model(inputs), labels).item(), rel=1e-5)
    if not script.dropout:
        torch.testing.assert_close(whole["weights"], model.state_dict())


def test_a_tutorials_script_gives_a_large_batchs_numbers_and_resumes_in_one_process(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, runs in enumerate(feed_job.scripts(0, 1)):
        check_script(feed_job.settings(number), [runs])


@pytest.mark.parametrize("size", [2, 3])
def test_a_tutorials_script_gives_a_large_batchs_numbers_and_resumes_on_ranks(jobs, size):
    for number, ranks in enumerate(zip(*(rank["scripts"] for rank in jobs[size]), strict=True)):
        check_script(feed_job.settings(number), ranks)


@pytest.mark.parametrize("kind", feed_job.kinds(0, 1))
def test_each_item_comes_once_in_an_epoch_and_a_resume_changes_nothing(job, kind):
    ranks = [rank[kind] for rank in job.covered]
    for epoch in (1, 2):
        shares = [[n for at, batch in rank["trained"] if at == epoch for n in batch] for rank in ranks]
        assert all(shares) and sorted(itertools.chain(*shares)) == NUMBERS
    if kind != "counting sampler":  # which has a state that no checkpoint holds
        assert [rank["resumed"] for rank in ranks] == [rank["trained"] for rank in ranks]
    assert sorted(ranks[0]["rows"]) == NUMBERS and not any(rank["rows"] for rank in ranks[1:])


def test_each_item_is_evaluated_once_and_its_row_is_in_its_place(job):
    assert job.evaluated[0] == [({"loss": pytest.approx(6), "rows": 13}, NUMBERS)] * 4


def test_no_two_ranks_or_epochs_augment_alike(job):
    for by_rank in zip(*job.augmented, strict=True):
        numbers = list(itertools.chain(*by_rank))
        assert len(set(numbers)) == len(numbers) > 72


def test_a_sampler_that_draws_a_ranks_part_is_not_divided_again(job):
    assert [sum(len(batch) for _, batch in rank) for rank in job.drawn] == [2 * 600 // job.size] * job.size
    assert job.drawn[0] != job.drawn[1]


def test_ranks_without_a_common_disk_make_one_plan(job):
    assert sorted(n for rank in job.own_disks for _, batch in rank for n in batch) == list(range(100))


def test_batches_does_not_divide_the_ranks_own_parts_again(job):
    assert job.equal_parts[0] == [{"loss": pytest.approx(5.5), "rows": 12}] * 7


def test_a_stream_that_turns_out_to_differ_and_plans_that_differ_are_refused(job):
    for stream, batches in job.refused:
        assert "now it differs between ranks" in stream
        assert "planned different batches for train" in batches


def test_a_scheduler_that_is_sized_by_the_undivided_loader_is_refused(jobs):
    for rank in jobs[2]:
        *refused, right = rank["sized_schedulers"]
        for updates, error in refused:
            assert updates == 0
            assert "sized for 120 updates" in error and "the run has 60" in error
        assert right == (60, pytest.approx(0, abs=1e-12))


def test_rows_of_a_wrapped_batches_are_in_the_datasets_order():
    data = feed_job.Wrapper(Batches(feed_job.Clips([3, 1, 2]), max_seqs=2, order="sorted"))
    assert [row["n"] for row in engine_for(None, []).forward(data, collect=True)] == [0, 1, 2]


class Divided(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items[get_worker_info().id :: 2])


@pytest.mark.parametrize("items", [NUMBERS, [0] * 12, [0, 0, 1, 2, 3, 3]])
def test_workers_that_divide_a_stream_lose_nothing(items):
    seen = trained_on(lambda: DataLoader(Divided(items), num_workers=2))
    assert [batch[0] for epoch, batch in seen if epoch == 1] == items


def test_workers_that_repeat_a_stream_give_it_once():
    loader = DataLoader(feed_job.Numbers(), 2, num_workers=2)
    assert [n for _, batch in trained_on(lambda: loader) for n in batch] == NUMBERS * 2
    assert [row["n"] for row in engine_for(None, []).forward(loader)] == NUMBERS


class Dated:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return self.epoch


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(Subset(ConcatDataset([Dated()]), [0])),
        lambda: feed_job.Wrapper(DataLoader(Dated())),
        lambda: DataLoader(Subset(Dated(), [0]), num_workers=1, persistent_workers=True),
    ],
)
def test_set_epoch_reaches_through_wrappers(make):
    assert trained_on(make) == [(1, [1]), (2, [2])]


def test_a_run_of_an_older_format_keeps_its_order():
    def make():
        sampler = BatchSampler(DistributedSampler(data := torch.arange(13), 1, 0), 13, drop_last=False)
        return DataLoader(data, None, sampler=feed_job.Wrapper(sampler))

    engine = engine_for(make(), old := [])
    engine.load_state_dict(engine.state_dict() | {"format": 2})
    engine.train()
    new = trained_on(make)
    assert old[0][1] == old[1][1] and new[0][1] != new[1][1]


@pytest.mark.parametrize("kind", ["small subset", "persistent", "stream in workers", "Batches"])
@pytest.mark.parametrize("stepwise", [True, False])
def test_paused_data_survives_being_evaluated_and_iterated(kind, stepwise):
    make, held = feed_job.kinds(0, 1)[kind], []
    feed_job.seed_all(0)
    engine = engine_for(data := make(), seen := [], plugins=[Interrupt(2)] * (not stepwise))
    for number, _ in enumerate(engine.steps() if stepwise else map(Engine.train, [engine] * 2)):
        if number in (0, 8):
            held.append(iter(data))
            next(held[-1])
        if number == 3:
            assert engine.evaluate(data)["rows"] == 13
        if number == 9:
            state = engine.state_dict()
    assert seen == trained_on(make)
    if stepwise:
        (again := engine_for(make(), rest := [])).load_state_dict(state)
        again.train()
        assert rest == seen[10:]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_trained_weights_in_16_bits_are_refused_unless_someone_sees_to_them(dtype):
    class Compensating(torch.optim.SGD):
        pass

    def engine(optimizer=torch.optim.SGD, **options):
        model = Slope().to(dtype)
        recipe = Recipe(model=model, step=apply, optimizer=optimizer(model.parameters(), 1), train_data=[1])
        return Engine(recipe, device="cpu", **options)

    with pytest.raises(EngineError, match=rf"'weight' is in {dtype}, where SGD .* amp, .* bf16"):
        engine().train()
    assert engine().evaluate([1]) == {"loss": 0}
    for each in engine(Compensating), engine(plugins=["amp"]), engine(plugins=["bf16", "amp"]):
        each.train()
        assert each.run.model.weight.item() == -1
    assert each.run.model.weight.dtype == torch.bfloat16
