"""Checkpoints that are written while training goes on."""

import errno
import threading

import pytest
import torch

from command import checkpoints
from hookloop import Checkpoints, Engine, EngineError, Recipe, hookimpl, map_tensors
from hookloop._persistence import archive
from hookloop._persistence.background import HostBuffers
from kit import Events, assert_same_weights, cross_entropy, descent, network, points


class Saves(Events):
    """Reads each checkpoint when it hears of it."""

    def __init__(self):
        super().__init__()
        self.states, self.threads = [], set()

    @hookimpl
    def post_save(self, path):
        state = torch.load(path, weights_only=True)
        del state["directory"]["settings"]["checkpoints.background"]
        self.states.append(map_tensors(lambda each: (each.dtype, each.tolist()), state))
        self.threads.add(threading.current_thread())
        assert self.all[-1].kind != "end"


def test_the_files_are_those_of_plain_saves(tmp_path, accelerator):
    def saves(background):
        data = [points()[:4]] * 4
        recipe = Recipe(model=network(batch_norm=True), step=cross_entropy, train_data=data, epochs=2)
        policy, run_dir = Checkpoints(every=1, background=background), tmp_path / str(background)
        Engine(
            recipe, plugins=[seen := Saves()], device=accelerator, run_dir=run_dir, checkpoints=policy
        ).train()
        return seen.states, seen.threads, [path.name for path in checkpoints(run_dir)]

    plain = saves(False)
    assert saves(True) == plain and len(plain[0]) == 10


def train(run_dir, *plugins, steps=6, **fields):
    recipe = descent([1] * steps, **fields).run.recipe
    policy = Checkpoints(every=3, background=True)
    Engine(recipe, plugins=plugins, device="cpu", run_dir=run_dir, checkpoints=policy).train()


def test_training_goes_on_during_a_write_and_does_not_change_it(tmp_path, monkeypatch):
    went_on, real = threading.Event(), archive.write

    def late(state, path):
        assert went_on.wait(30)
        real(state, path)

    def step(model, batch):
        if model.weight.item() == -5:
            went_on.set()
        return model(batch)

    monkeypatch.setattr(archive, "write", late)
    train(tmp_path, step=step)
    assert [torch.load(path)["model"]["weight"].item() for path in checkpoints(tmp_path)] == [-3, -6]


@pytest.mark.parametrize("failing", [3, 7])
def test_a_failed_write_is_raised_in_the_loop(tmp_path, monkeypatch, failing):
    real = torch.save

    def save(state, file):
        if hasattr(file, "name") and state["counters"]["global_train_step"] == failing:
            raise OSError(errno.ENOSPC, "No space left on device")
        real(state, file)

    monkeypatch.setattr(torch, "save", save)
    with pytest.raises(EngineError, match="No space left"):
        train(tmp_path, events := Events(), steps=7)
    assert events.all[-1].outcome == "failed"
    assert [int(path.stem[5:]) for path in checkpoints(tmp_path)] == ([3, 6] if failing == 7 else [])


def test_a_write_is_finished_when_training_fails(tmp_path):
    def step(model, batch):
        if model.weight.item() == -3:
            raise KeyError
        return model(batch)

    with pytest.raises(KeyError):
        train(tmp_path, saves := Saves(), step=step)
    assert len(saves.states) == len(checkpoints(tmp_path)) == 1


def test_a_snapshot_uses_the_last_ones_memory_and_keeps_ties():
    weight, buffers, seen = torch.ones(3), HostBuffers(), {1}
    state = {"a": weight, "tied": weight.detach(), "b": torch.zeros(3), "seen": seen}
    first = buffers.snapshot(state)
    weight += 1
    seen.add(2)
    assert first["a"].tolist() == [1, 1, 1] and first["seen"] == {1} and first["a"] is first["tied"]
    second = buffers.snapshot(state)
    assert {second[key].data_ptr() for key in "ab"} == {first[key].data_ptr() for key in "ab"}
    assert (second["a"].tolist(), second["b"].tolist()) == ([2, 2, 2], [0, 0, 0])


@pytest.mark.slow
def test_a_quantized_weight_is_saved_beside_averages_and_resumed(tmp_path):
    ao = pytest.importorskip("torchao.quantization")

    def train(run_dir, epochs):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(32, 32).requires_grad_(False), torch.nn.Linear(32, 1))
        ao.quantize_(model[:1], ao.Int8WeightOnlyConfig())
        recipe = Recipe(
            model=model, step=lambda m, x: m(x).sum(), train_data=[torch.ones(2, 32)], epochs=epochs
        )
        Engine(
            recipe, plugins=["ema"], device="cpu", run_dir=run_dir, checkpoints=Checkpoints(background=True)
        ).train()
        return model[1]

    train(tmp_path, 2)
    assert_same_weights(train(tmp_path, 3), train(None, 3))
