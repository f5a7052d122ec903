"""Checkpoint files: which are kept, and what happens when they or the disk fail."""

import multiprocessing
import os
import random
import resource
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from hookloop import Checkpoints, Engine, EngineError, Recipe, hookimpl, load_weights
from hookloop_amp import Amp
from kit import Events, Interrupt, assert_same_weights, cross_entropy, descend, descent, network, points


def paths(run_dir):
    return sorted(Path(run_dir, "checkpoints").glob("step-*.pt"))


def steps(run_dir):
    return [int(path.stem.removeprefix("step-")) for path in paths(run_dir)]


def train(run_dir, policy, gradients, plugins=(), **fields):
    recipe = descent(gradients, **fields).run.recipe
    Engine(recipe, plugins=plugins, device="cpu", run_dir=run_dir, checkpoints=policy).train()


def valley(model, batch):
    """Training walks down at a steady pace, through the best weight for evaluation, which is -3."""
    return model(batch) if model.training else (model(batch) + 3).abs()


@pytest.mark.parametrize(
    ("policy", "kept"),
    [
        (Checkpoints(), [3, 7, 8]),
        (Checkpoints(keep_last=1, keep_best=2), [2, 3, 8]),
        (Checkpoints(keep_last=3, keep_best=0, keep_epochs=[1, 4, 99]), [1, 4, 6, 7, 8]),
        (Checkpoints(keep_last=1, metric="train/loss", mode="max"), [1, 8]),
    ],
)
def test_the_last_the_best_and_the_listed_are_kept_across_a_resume(tmp_path, policy, kept):
    for plugins in [Interrupt(5)], []:
        train(tmp_path, policy, [1], plugins, step=valley, eval_data=[1], epochs=8)
    assert steps(tmp_path) == kept


def test_the_best_may_come_in_the_middle_of_an_epoch(tmp_path):
    train(tmp_path, Checkpoints(keep_last=1), [1] * 8, step=valley, eval_data=[1], eval_every=1)
    assert steps(tmp_path) == [3, 8]


def test_a_metric_that_is_never_reported_is_pointed_out(tmp_path, caplog):
    train(tmp_path, Checkpoints(metric="dev1/loss"), [1], eval_data={"dev2": [1]}, epochs=2)
    assert caplog.text.count("did you mean 'dev2/loss'") == 1


def test_without_a_set_named_dev_the_best_goes_by_the_first_set(tmp_path):
    train(tmp_path, Checkpoints(), [1], step=valley, eval_data={"valid": [1], "other": [-1]}, epochs=8)
    assert steps(tmp_path) == [3, 7, 8]


def test_saves_come_by_windows(tmp_path):
    train(tmp_path, Checkpoints(every=2, keep_last=9), [1] * 5, accumulate=2, epochs=2)
    assert steps(tmp_path) == [4, 5, 7, 10]


def test_saves_come_by_the_clock(tmp_path, monkeypatch):
    events = Events()
    monkeypatch.setattr(time, "monotonic", lambda: 25.0 * len(events.windows))
    train(tmp_path, Checkpoints(minutes=1, keep_last=9), [1] * 7, [events])
    assert steps(tmp_path) == [3, 6, 7]


@pytest.mark.parametrize(
    "options",
    [{"every": 0}, {"keep_last": 0}, {"keep_best": -1}, {"minutes": 0}, {"mode": "mn"}, {"keep_epochs": 3}],
)
def test_a_bad_policy_is_named(options):
    with pytest.raises(EngineError, match=f"checkpoints.{next(iter(options))}"):
        Checkpoints(**options)


def test_any_flipped_byte_is_noticed(tmp_path):
    descend([1], run_dir=tmp_path)
    (path,), model = paths(tmp_path), descent([1]).run.model
    whole, generator = path.read_bytes(), random.Random(0)
    for place in [*range(40), *generator.sample(range(len(whole)), 60), *range(len(whole) - 60, len(whole))]:
        damaged = bytearray(whole)
        damaged[place] ^= 1 << generator.randrange(8)
        path.write_bytes(damaged)
        with pytest.raises(EngineError, match="unusable"):
            load_weights(model, path)


@pytest.mark.parametrize("keep", [0, 0.5, 0.999])
def test_a_damaged_checkpoint_is_set_aside_for_the_one_before(tmp_path, caplog, keep):
    train(tmp_path, Checkpoints(every=1), [1, 10, 100], [Interrupt(2)])
    newest = paths(tmp_path)[-1]
    os.truncate(newest, int(newest.stat().st_size * keep))
    events = Events()
    assert descend([1, 10, 100], [events], run_dir=tmp_path) == [-111] and len(events.windows) == 2
    assert f"{newest} is unusable" in caplog.text and newest.with_suffix(".damaged").exists()
    assert steps(tmp_path) == [1, 3]


def test_without_a_usable_checkpoint_the_run_never_starts_over(tmp_path):
    descend([1], epochs=2, run_dir=tmp_path)
    metrics = (tmp_path / "metrics.jsonl").read_text()
    for path in paths(tmp_path):
        path.write_text("rubbish")
    for _ in range(2):
        with pytest.raises(EngineError, match=r"no checkpoint in .* is usable"):
            descend([1], epochs=2, run_dir=tmp_path)
    shutil.rmtree(tmp_path / "checkpoints")
    assert descend([1], run_dir=tmp_path) == [-1] and (tmp_path / "metrics.jsonl.old").read_text() == metrics
    shutil.rmtree(tmp_path / "checkpoints")
    descend([1], run_dir=tmp_path)
    assert (tmp_path / "metrics.jsonl.old").read_text() == metrics and (
        tmp_path / "metrics.jsonl.old.2"
    ).exists()


def test_a_checkpoint_cannot_run_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    descend([1], run_dir=tmp_path)
    torch.save({"format": 1, "model": Trap()}, paths(tmp_path)[0])
    with pytest.raises(EngineError, match="mkdir"):
        descend([1], run_dir=tmp_path)
    assert not (tmp_path / "sprung").exists()


def test_a_newer_format_is_refused_and_not_passed_over(tmp_path):
    descend([1], epochs=2, run_dir=tmp_path)
    torch.save({"format": 99}, paths(tmp_path)[-1])
    with pytest.raises(EngineError, match="has format 99"):
        descend([1], epochs=3, run_dir=tmp_path)


@pytest.mark.parametrize("value", [np.zeros(1), np.float64(1), Path(), lambda: 0])
def test_plugin_state_that_would_not_load_is_refused(tmp_path, value):
    class Hoarder:
        name = "hoarder"

        def state_dict(self):
            return {"nested": [value]}

        def load_state_dict(self, state):
            raise NotImplementedError

    with pytest.raises(EngineError, match="plugin 'hoarder'"):
        descend([1], [Hoarder()], run_dir=tmp_path)
    assert not paths(tmp_path)


def test_a_full_disk_leaves_the_older_checkpoints_whole(tmp_path):
    data = [[1.0] * 50_000]
    descend(data, epochs=2, run_dir=tmp_path)
    before = {path: path.read_bytes() for path in (tmp_path / "checkpoints").iterdir()}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    engine = descent(data, epochs=3, run_dir=tmp_path)
    resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, limits[1]))  # the kernel then refuses to write more
    try:
        with pytest.raises(EngineError, match=r"could not write .*step-0+3.pt: File too large"):
            engine.train()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert before == {path: path.read_bytes() for path in (tmp_path / "checkpoints").iterdir()}
    assert descend(data, epochs=3, run_dir=tmp_path)[0] == -3


@pytest.mark.slow
def test_keys_are_those_of_the_plain_model(tmp_path):
    class Holder(nn.Module):
        def __init__(self, wrap):
            super().__init__()
            self.module = wrap(network(batch_norm=True))  # an honest name, which stays

        def forward(self, x):
            return self.module(x)

    def wrapped(model):
        model[0] = torch.compile(model[0], backend="eager")
        return torch.compile(nn.DataParallel(model), backend="eager")

    def trained(model, epochs):
        recipe = Recipe(model=model, step=cross_entropy, train_data=[points()[:]], epochs=epochs)
        with torch.compiler.set_stance("force_eager"):
            Engine(recipe, device="cpu", run_dir=tmp_path).train()
        return torch.load(paths(tmp_path)[-1], weights_only=True)["model"]

    first, plain, again = trained(Holder(wrapped), 1), Holder(lambda model: model), Holder(wrapped)
    assert_same_weights(trained(plain, 1), first)
    assert_same_weights(plain, first)
    trained(again, 1)
    assert all(map(torch.equal, again.state_dict().values(), first.values()))


def test_a_second_engine_of_this_process_is_refused(tmp_path):
    class Intruder:
        name = "intruder"

        @hookimpl
        def pre_step(self):
            descend([1], run_dir=tmp_path)

    with pytest.raises(EngineError, match="in use by another engine"):
        descend([1], [Intruder()], run_dir=tmp_path)
    assert descend([1], run_dir=tmp_path) == [-1]


def hold(run_dir, pipe):
    def step(model, batch):
        if not (worker := os.fork()):  # a loader's worker, which outlives its parent
            time.sleep(60)
            os._exit(0)
        pipe.send(worker)
        time.sleep(60)

    descend([1], step=step, run_dir=run_dir)


@pytest.mark.slow
def test_a_second_process_is_refused_until_the_first_is_dead(tmp_path):
    context = multiprocessing.get_context("spawn")
    mine, theirs = context.Pipe()
    holder = context.Process(target=hold, args=(tmp_path, theirs))
    holder.start()
    assert mine.poll(120)
    worker = mine.recv()
    try:
        with pytest.raises(EngineError, match=f"in use by process {holder.pid}"):
            descend([1], run_dir=tmp_path)
        holder.kill()
        os.waitid(os.P_PID, holder.pid, os.WEXITED | os.WNOWAIT)
        assert descend([1], run_dir=tmp_path) == [-1]
    finally:
        holder.kill()
        os.kill(worker, signal.SIGKILL)
        holder.join()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_part_is_saved_and_loaded(tmp_path):
    def trained():
        model = nn.Sequential(torch.jit.script(network(batch_norm=True)))
        recipe = Recipe(model=model, step=cross_entropy, train_data=[points()[:8]])
        Engine(recipe, device="cpu", run_dir=tmp_path).train()
        return model

    assert_same_weights(trained(), trained())


def of_format_1(run_dir, *plugins):
    """The run that formats/1/scaler comes from, stopped after its third window."""
    return descent(
        [1, 2, 4, 8],
        [Amp(dtype="float32", scaler=True, growth_interval=2), *plugins],
        optimizer=lambda model: torch.optim.SGD(model.parameters(), 1, momentum=0.5),
        lr_scheduler=lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
        eval_data=[1],
        accumulate=2,
        epochs=2,
        run_dir=run_dir,
    )


def test_a_checkpoint_of_format_1_is_resumed(tmp_path):
    shutil.copytree(Path(__file__).parents[2] / "formats/1/scaler", tmp_path, dirs_exist_ok=True)
    resumed, whole = of_format_1(tmp_path, events := Events()), of_format_1(None)
    assert resumed.train() == whole.train() and len(events.windows) == 1
    assert_same_weights(resumed.run.model, whole.run.model)
