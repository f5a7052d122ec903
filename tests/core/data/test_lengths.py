"""Measuring lengths: a stop is heard, a restart is spared it, and the accounts are true."""

import random
import time

import numpy as np
import pytest

from hookloop import Engine, Recipe
from hookloop.data import Batches
from kit import Interrupt, Slope, assert_same_weights


class Corpus:
    """It notes its reads, and may stretch its items at random."""

    def __init__(self, size=400, stretch=0):
        self.lengths = np.random.default_rng(0).integers(1, 300, size).tolist()
        self.stretch, self.reads, self.on_read = stretch, 0, lambda: None

    def __len__(self):
        return len(self.lengths)

    def __getitem__(self, index):
        self.reads += 1
        self.on_read()
        return {"x": np.ones(self.lengths[index] + random.randint(0, self.stretch), np.float32)}


class Resampling(Corpus):
    def set_epoch(self, epoch):
        self.lengths = np.random.default_rng(epoch).integers(1, 300, len(self)).tolist()


def batches_of(corpus, **options):
    return Batches(corpus, **{"max_frames": 2000, "order": "laplace"} | options)


def engine_for(corpus, run_dir, dev=None, windows=None, **options):
    recipe = Recipe(
        model=Slope(),
        step=lambda model, batch: (model(batch["x"].mean()) - 1) ** 2,
        train_data=batches_of(corpus, **options),
        eval_data=dev and {"a/b": batches_of(dev)},
    )
    return Engine(recipe, run_dir=run_dir, device="cpu", plugins=[Interrupt(windows)] if windows else [])


def trained(*args, **options):
    engine = engine_for(*args, **options)
    engine.train()
    return engine.run


@pytest.mark.parametrize(("kind", "stretch"), [(Corpus, 0), (Corpus, 20), (Resampling, 0)])
def test_a_restart_reads_few_items_and_trains_the_same(kind, stretch, tmp_path, caplog):
    trained(kind(stretch=stretch), tmp_path, dev=kind(300), windows=2)
    trained(corpus := kind(stretch=stretch), tmp_path, dev=(dev := kind(300)), windows=1)
    assert corpus.reads < 80 and dev.reads < 30
    resumed = trained(kind(stretch=stretch), tmp_path, dev=kind(300))
    assert_same_weights(resumed.model, trained(kind(stretch=stretch), None).model)
    assert "changed" not in caplog.text


@pytest.mark.parametrize(
    "change",
    [lambda lengths: lengths.append(5), lambda lengths: lengths.reverse(), lambda lengths: lengths.sort()],
)
def test_changed_data_is_measured_again(change, tmp_path, caplog):
    trained(Corpus(), tmp_path, windows=1)
    change((corpus := Corpus()).lengths)
    assert trained(corpus, tmp_path, windows=1).recipe.train_data.shapes() == batches_of(corpus).shapes()
    assert "measuring it again" in caplog.text


def test_one_changed_item_is_noticed_when_it_is_read(tmp_path, caplog):
    trained(Corpus(), tmp_path, windows=1, order="default")
    (corpus := Corpus()).lengths[203] = 1500
    trained(corpus, tmp_path, order="default")
    assert caplog.text.count("until the next start") == 1
    assert list(tmp_path.glob("lengths/*")) == []


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-300], lambda data: data[::-1]])
def test_a_damaged_file_costs_only_a_reading(damage, tmp_path, caplog):
    trained(Corpus(), tmp_path, windows=1)
    (path,) = tmp_path.glob("lengths/*")
    path.write_bytes(damage(path.read_bytes()))
    assert_same_weights(trained(Corpus(), tmp_path).model, trained(Corpus(), None).model)
    assert "measured again" in caplog.text


def test_lengths_that_cannot_be_kept_do_not_end_the_run(tmp_path, caplog):
    (tmp_path / "lengths").touch()
    assert trained(Corpus(), tmp_path).updates > 1
    assert caplog.text.count("cannot write") == 1


@pytest.mark.parametrize("stopped", ["train", "dev"])
def test_a_stop_while_measuring_is_heard_and_loses_nothing(stopped, tmp_path):
    corpora = {"train": Corpus(), "dev": Corpus()}
    engine, corpus = engine_for(corpora["train"], tmp_path, dev=corpora["dev"]), corpora[stopped]

    def slow_down_and_stop():
        time.sleep(0.005 * (corpus.reads > 10))
        if corpus.reads == 100:
            engine.run.request_stop()

    corpus.on_read = slow_down_and_stop
    assert engine.train() == [] and engine.run.global_train_step == 0
    assert 100 <= corpus.reads < 200
    again = {"train": Corpus(), "dev": Corpus()}
    trained(again["train"], tmp_path, dev=again["dev"], windows=1)
    assert again[stopped].reads < 400 - corpus.reads + 70  # with the probe, and one batch
    whole = trained(Corpus(), None).model
    assert_same_weights(trained(Corpus(), tmp_path, dev=Corpus()).model, whole)


def real_accounts(batches):
    found = list(batches)
    frames, padded = (sum(int(each) for each in column) for column in zip(*map(sizes, found), strict=True))
    return {"batches": len(found), "padding": pytest.approx(1 - frames / padded)}


def sizes(batch):
    return batch["x_len"].sum(), batch["x"].numel()


@pytest.mark.parametrize("asked", ["before", "after"])
def test_the_accounts_of_a_dataset_that_resamples_are_true(asked, caplog):
    caplog.set_level("INFO", "hookloop.data")
    batches = batches_of(Resampling())
    planned = batches.accounts()["padding"]
    batches.set_epoch(2)
    accounts = batches.accounts() if asked == "before" else None
    real = real_accounts(batches)
    accounts = accounts or batches.accounts()
    assert {key: accounts[key] for key in real} == real and accounts["padding"] > 3 * planned
    assert caplog.text.count("% padding") == 1 and f"{accounts['padding']:.1%} padding" in caplog.text
    assert "resamples" in caplog.records[-1].message and caplog.records[-1].levelname == "WARNING"


def test_the_accounts_of_a_pass_correct_supplied_lengths():
    batches = batches_of(Corpus(), lengths=[300] * 400, max_frames=250)
    assert batches.accounts()["oversize"] == 400
    list(batches)
    assert batches.accounts()["oversize"] == sum(each > 250 for each in batches.dataset.lengths)
