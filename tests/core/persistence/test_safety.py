"""Neither a divergence nor a file system's passing trouble costs a good checkpoint."""

import builtins
import errno
import io
import math
import os
import shutil
import time
from contextlib import nullcontext

import pytest
import torch

from command import checkpoints
from hookloop import Checkpoints, Engine, EngineError, hookimpl
from hookloop._base import containers
from hookloop._persistence.lock import is_locked
from kit import Events, Interrupt, descend, descent


def weights(run_dir):
    return [torch.load(path, weights_only=True)["model"]["weight"].item() for path in checkpoints(run_dir)]


@pytest.mark.parametrize("background", [False, True])
def test_a_divergence_leaves_the_checkpoints_from_before_it(tmp_path, caplog, background):
    def train(*plugins):
        recipe = descent([1] * 4 + [math.nan] * 40).run.recipe
        policy = Checkpoints(every=2, background=background)
        Engine(recipe, plugins=plugins, device="cpu", run_dir=tmp_path, checkpoints=policy).train()

    train(Interrupt(11))
    with pytest.raises(EngineError, match="in a row"):
        train()
    assert [int(path.stem[5:]) for path in checkpoints(tmp_path)] == [2, 4, 26, 28]
    assert "step-0000000004.pt were saved while updates were being skipped" in caplog.text


@pytest.mark.parametrize("policy", ["skip", "stop", "ignore"])
def test_non_finite_weights_are_never_saved(tmp_path, caplog, policy):
    refusal = pytest.raises(EngineError, match=r"\['weight'\] are not finite after step 2")
    with nullcontext() if policy == "ignore" else refusal:
        descend([1], rate=2e38, epochs=2, on_nonfinite=policy, run_dir=tmp_path)
    assert weights(tmp_path) == [pytest.approx(-2e38)]
    assert ("no checkpoint is saved" in caplog.text) == (policy == "ignore")


def test_non_finite_weights_are_no_finished_run():
    engine = descent([2], [events := Events()], rate=2e38)
    for _ in range(2):
        with pytest.raises(EngineError, match="not finite"):
            engine.train()
    assert events.all[-1].outcome == "failed"


def test_huge_weights_and_those_that_were_infinite_from_the_start_pass(tmp_path):
    engine = descent([[0, 0]], start=3e38, run_dir=tmp_path)
    engine.run.model.forbidden = torch.nn.Parameter(torch.tensor(-math.inf))
    engine.train()
    assert len(checkpoints(tmp_path)) == 1


@pytest.mark.parametrize("failures", [1, math.inf])
@pytest.mark.parametrize("fault", [errno.EIO, errno.ESTALE, errno.EACCES, errno.ENOMEM, "memory"])
def test_a_read_error_is_no_damage(tmp_path, monkeypatch, fault, failures):
    descend([1, 10, 100], [Interrupt(1)], run_dir=tmp_path)
    descend([1, 10, 100], [Interrupt(1)], run_dir=tmp_path)
    before, real, left = checkpoints(tmp_path), open, [failures]

    def failing(file, *args, **options):
        if str(file) == str(before[-1]) and left[0] > 0:
            left[0] -= 1
            if fault == "memory":
                raise RuntimeError("DefaultCPUAllocator: can't allocate memory")
            raise OSError(fault, os.strerror(fault))
        return real(file, *args, **options)

    events, retried = Events(), failures == 1 and fault in (errno.EIO, errno.ESTALE)
    with monkeypatch.context() as patch:
        patch.setattr(builtins, "open", failing)
        patch.setattr(io, "open", failing)
        patch.setattr(time, "sleep", lambda seconds: None)
        with nullcontext() if retried else pytest.raises(EngineError, match="cannot read"):
            descend([1, 10, 100], [events], run_dir=tmp_path)
    assert descend([1, 10, 100], [events], run_dir=tmp_path) == [-111] and len(events.windows) == 1
    assert not list(tmp_path.rglob("*.damaged"))


def test_a_folder_that_cannot_be_listed_is_not_an_empty_one(tmp_path, monkeypatch):
    def refuse(path):
        raise PermissionError(errno.EACCES, "Permission denied")

    descend([1], run_dir=tmp_path)
    monkeypatch.setattr(os, "listdir", refuse)
    with pytest.raises(EngineError, match=r"cannot list .*checkpoints: Permission denied"):
        descend([1], epochs=2, run_dir=tmp_path)
    assert not (tmp_path / "metrics.jsonl.old").exists()


def test_the_lock_outlasts_a_copy_of_the_run_directory(tmp_path):
    class Backup:
        name = "backup"

        @hookimpl
        def post_save(self, run):
            shutil.copytree(run.run_dir, tmp_path / "copy")
            self.locked = is_locked(run.run_dir), is_locked(tmp_path / "copy")

    descend([1], [backup := Backup()], run_dir=tmp_path / "run")
    assert backup.locked == (True, False) and not is_locked(tmp_path / "run")


def test_lost_metrics_are_pointed_out(tmp_path, caplog):
    descend([1], run_dir=tmp_path)
    os.truncate(tmp_path / "metrics.jsonl", 10)
    descend([1], epochs=2, run_dir=tmp_path)
    descend([1], epochs=3, run_dir=tmp_path)
    assert caplog.text.count("metrics.jsonl has 10 bytes") == caplog.text.count("are lost") == 1


def test_a_save_goes_through_no_more_values_as_the_history_grows(tmp_path, monkeypatch):
    class Counter:
        name, visits, totals = "counter", 0, ()

        @hookimpl
        def post_save(self):
            self.totals, self.visits = (*self.totals, self.visits), 0

    def counting(*arguments):
        counter.visits += 1
        return real(*arguments)

    counter, real = Counter(), containers.map_leaves
    monkeypatch.setattr(containers, "map_leaves", counting)
    descend([1], [counter], epochs=12, run_dir=tmp_path)
    last = torch.load(checkpoints(tmp_path)[-1], weights_only=True)
    assert counter.totals[-1] == counter.totals[3] > 0
    assert len(last["position"]["history"]) == 12
