"""Event files, read back with TensorBoard's own readers."""

import contextlib
import math
import sys

import pytest
import torch
from pytest import approx
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

import gan
from hookloop import Checkpoints, Engine, EngineError, hookimpl
from hookloop_tensorboard import TensorBoard
from kit import Events, Interrupt, descent


def curves(folder):
    reader = event_accumulator.EventAccumulator(str(folder)).Reload()
    found = {
        tag: [(each.step, each.value) for each in reader.Scalars(tag)] for tag in reader.Tags()["scalars"]
    }
    server = plugin_event_accumulator.EventAccumulator(str(folder)).Reload()
    for tag, points in found.items():
        assert [each.step for each in server.Tensors(tag)] == [step for step, _ in points]
    return found


def engine(run_dir, *plugins, gradients=(1, 2, 3, 4), every=None):
    recipe = descent(gradients, epochs=2, eval_data=[torch.ones(1)], eval_every=3).run.recipe
    return Engine(
        recipe, plugins=plugins, device="cpu", run_dir=run_dir, checkpoints=Checkpoints(every=every)
    )


class Crash:
    """Fails at an event, after the curves have had it."""

    name = "zap"

    def __init__(self, kind, step):
        self.at = (kind, "eval" if kind == "eval" else "train", step)

    @hookimpl
    def report(self, run, event):
        if (event.kind, event.mode, run.global_train_step) == self.at:
            raise ZeroDivisionError


def test_each_turn_has_its_curves_and_every_counts_windows_whatever_is_skipped(tmp_path):
    batches = [window[0] | {"turns": [("d", 1.0), ("g", 1.0)]} for window in gan.windows(0, 6, 1)]
    batches[1]["turns"] = batches[2]["turns"] = [("d", 1.0), ("g", math.nan)]
    plugins = [TensorBoard(log_dir=tmp_path, every=2), events := Events()]
    Engine(gan.recipe(gan.build(), batches, 1), plugins=plugins, device="cpu").train()
    found = curves(tmp_path)
    assert set(found) == {"d/loss", "d/lr", "g/loss", "g/lr", "train/d/loss", "train/g/loss"}
    assert found["d/loss"] == [(step, approx(events.values("d/loss")[step - 1])) for step in (1, 3, 5)]


def test_the_curves_are_the_metrics(tmp_path):
    run = engine(tmp_path, "tensorboard", events := Events())
    history = run.train()
    run.evaluate([torch.ones(1)])
    found = curves(tmp_path / "tensorboard")
    assert set(found) == {"loss", "lr", "dev/loss", "train/loss"}
    assert found["loss"] == list(enumerate(events.values("loss"), 1))
    assert [step for step, _ in found["dev/loss"]] == [3, 4, 6, 8]
    assert found["train/loss"] == [
        (4, approx(history[0]["train/loss"])),
        (8, approx(history[1]["train/loss"])),
    ]


@pytest.mark.parametrize(
    "breaks",
    [
        [Interrupt(3)],
        [Interrupt(4)],
        [Interrupt(1) for _ in range(8)],
        [Crash("step", 1)],
        [Crash("step", 7)],
        [Crash("eval", 4)],
        [Crash("epoch", 4), Crash("epoch", 4), Crash("epoch", 8)],
        [Interrupt(3), Crash("eval", 3)],
    ],
)
def test_no_step_is_doubled_or_lost_after_stops_and_crashes(tmp_path, breaks):
    engine(tmp_path / "whole", "tensorboard").train()
    for each in breaks:
        with contextlib.suppress(ZeroDivisionError):
            engine(tmp_path / "broken", "tensorboard", each, every=4).train()
    engine(tmp_path / "broken", "tensorboard").train()
    assert curves(tmp_path / "broken/tensorboard") == curves(tmp_path / "whole/tensorboard")


def test_a_resume_writes_the_windows_that_a_whole_run_would(tmp_path):
    engine(tmp_path, TensorBoard(every=3), Interrupt(2)).train()
    engine(tmp_path, TensorBoard(every=3)).train()
    assert [step for step, _ in curves(tmp_path / "tensorboard")["loss"]] == [1, 4, 7]


def test_a_killed_process_leaves_the_steps_before_its_checkpoint_and_half_a_record(tmp_path):
    class Kill(Crash):
        @hookimpl
        def report(self, run):
            if run.global_train_step == 3:
                (path,) = (tmp_path / "tensorboard").iterdir()
                self.left = path, path.read_bytes()
                raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        engine(tmp_path, "tensorboard", kill := Kill("step", 3), every=2).train()
    path, on_disk = kill.left
    path.write_bytes(path.read_bytes()[: len(on_disk) + 20])
    engine(tmp_path, "tensorboard").train()
    assert [step for step, _ in curves(tmp_path / "tensorboard")["loss"]] == list(range(1, 9))


def test_it_can_be_dropped_on_a_resume(tmp_path):
    engine(tmp_path, "tensorboard", Interrupt(2)).train()
    assert len(engine(tmp_path).train()) == 2


def test_every_and_log_dir_and_a_loss_that_is_not_finite(tmp_path):
    engine(None, TensorBoard(log_dir=tmp_path / "a [b]", every=2), gradients=(1, 2, math.nan, 4)).train()
    found = curves(tmp_path / "a [b]")
    assert [[step for step, _ in found[tag]] for tag in ("lr", "loss")] == [[1, 3, 5, 7], [1, 5]]


def test_without_a_folder_it_says_so_and_writes_nothing(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    run = engine(None, "tensorboard")
    run.evaluate([torch.ones(1)])
    assert not caplog.messages, "evaluating alone has no curves to miss"
    run.train()
    assert caplog.text.count("log_dir") == 1 and not list(tmp_path.iterdir())


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(EngineError, match=r"cannot write to .*file"):
        engine(None, TensorBoard(log_dir=tmp_path / "file")).train()


def test_a_full_disk_ends_the_curves_and_not_the_run(tmp_path, monkeypatch, caplog):
    def full(self, data):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("tensorboard.summary.writer.record_writer.RecordWriter.write", full)
    assert len(engine(tmp_path, "tensorboard").train()) == 2 and caplog.text.count("No space left") == 1


def test_a_missing_tensorboard_gives_the_command_that_installs_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(EngineError, match="-m pip install tensorboard"):
        engine(None, "tensorboard")


@pytest.mark.parametrize("options", [{"every": 0}, {"every": 1.5}, {"log_dir": 3}])
def test_a_bad_option_is_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        TensorBoard(**options)
