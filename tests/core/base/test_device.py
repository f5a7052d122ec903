"""What moves to the device, and what the engine asks of it."""

import copy
import functools
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from command import checkpoints, engine, write_recipe
from hookloop import Engine, EngineError, Mean, Recipe, hookimpl
from hookloop._base.device import collective_backend, name_device
from hookloop._base.torch_private import select_on_start
from hookloop.data import Batches
from kit import Slope, apply, cross_entropy, network, points


def test_the_accelerator_is_the_default(sim):
    assert Engine(Recipe(model=Slope(), step=apply)).run.device == torch.device("sim", 0)


def test_a_device_without_float64_takes_float64_batches_and_sums(sim):
    sim.float64 = False
    batches = [np.array([1.0]), torch.tensor([3.0], dtype=torch.float64)] * 2

    def step(model, batch):
        return {"loss": Mean(model(batch), (batch > 0).sum()), "host": torch.tensor(2, dtype=torch.float64)}

    model = Slope(start=1)
    optimizer = torch.optim.SGD(model.parameters(), 0.25)
    recipe = Recipe(
        model=model, step=step, optimizer=optimizer, train_data=batches, eval_data=batches, accumulate=2
    )
    (epoch,) = Engine(recipe, device="sim").train()
    assert epoch == {"epoch": 1, "train/loss": 1.5, "train/host": 2, "dev/loss": 0, "dev/host": 2}


def test_a_device_with_float64_keeps_it(accelerator):
    recipe = Recipe(model=Slope(), step=lambda model, batch: batch.sum())
    assert Engine(recipe, device=accelerator).evaluate([np.array([2.0**40 + 1])] * 2) == {"loss": 2**40 + 1}


def test_a_plain_tensor_in_the_optimizer_moves_and_is_saved(accelerator, tmp_path):
    def train(epochs):
        model, offset = Slope(), torch.zeros(1, requires_grad=True)
        recipe = Recipe(
            model=model,
            step=lambda model, batch: model(batch) + (offset * batch).sum(),
            optimizer=torch.optim.SGD([model.weight, offset], 1, momentum=0.5),
            train_data=[torch.ones(1)],
            epochs=epochs,
        )
        Engine(recipe, device=accelerator, run_dir=tmp_path).train()
        return offset.device.type, offset.item()

    assert [train(1), train(2)] == [(accelerator, -1), (accelerator, -2.5)]


def test_a_plain_tensor_that_cannot_move_is_refused(accelerator):
    model, offset = Slope(), torch.zeros(2, requires_grad=True)
    first = offset[0]  # a view would stay behind
    recipe = Recipe(model=model, step=lambda m, x: first, optimizer=torch.optim.SGD([model.weight, offset]))
    with pytest.raises(EngineError, match="device="):
        Engine(recipe, device=accelerator)


WEIGHTED = nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3, 4]))


def weighted(model, batch):
    return WEIGHTED(model(batch[0]), batch[1])


def with_loss(model, batch, loss):
    return loss(model(batch[0]), batch[1])


class Task:
    def __init__(self, loss):
        self.losses = {"main": loss}

    def step(self, model, batch):
        return with_loss(model, batch, self.losses["main"])

    __call__ = step


def test_a_loss_module_outside_the_model_moves(accelerator):
    ways = [
        lambda loss: lambda model, batch: with_loss(model, batch, loss),
        lambda loss: lambda model, batch, loss=loss: with_loss(model, batch, loss),
        lambda loss: functools.partial(with_loss, loss=loss),
        lambda loss: Task(loss).step,
        Task,
    ]
    steps = [way(copy.deepcopy(WEIGHTED)) for way in ways] + [lambda model, batch: weighted(model, batch)]
    data = DataLoader(points(), 24)
    expected = weighted(network(dropout=0), next(iter(data))).item()
    for step in steps:
        found = Engine(Recipe(model=network(dropout=0), step=step), device=accelerator).evaluate(data)
        assert found["loss"] == pytest.approx(expected)


def test_a_teacher_on_the_cpu_stays_there_with_advice(accelerator, caplog):
    teacher = nn.Linear(1, 1)
    recipe = Recipe(model=Slope(), step=lambda model, x: model(teacher(x)), train_data=[torch.ones(1)])
    built = Engine(recipe, device=accelerator)
    assert "'teacher'" in caplog.text and teacher.weight.is_cpu
    with pytest.raises(RuntimeError) as raised:
        built.train()
    assert "register_buffer" in "".join(raised.value.__notes__)


def test_the_error_for_lengths_on_the_device_gives_the_remedy(accelerator):
    def step(model, batch):
        return nn.utils.rnn.pack_padded_sequence(batch["x"], batch["x_len"], batch_first=True).data.sum()

    recipe = Recipe(model=Slope(), step=step, train_data=Batches([{"x": [1.0, 2.0]}]))
    with pytest.raises((RuntimeError, ValueError), match="CPU") as raised:
        Engine(recipe, device=accelerator).train()
    assert '_len"].cpu()' in "".join(raised.value.__notes__)


def test_states_and_checkpoints_are_on_the_cpu(accelerator, tmp_path, monkeypatch):
    given, save = [], torch.save
    # The simulator would save itself as the CPU, so look at what torch is given.
    monkeypatch.setattr(torch, "save", lambda state, *args: given.append(state) or save(state, *args))
    model = network()
    model.append(nn.Linear(4, 4)).append(nn.Linear(4, 4))
    model[-1].weight = model[-2].weight
    recipe = Recipe(model=model, step=cross_entropy, train_data=DataLoader(points(), 12))
    built = Engine(recipe, plugins=["bf16"], device=accelerator, run_dir=tmp_path)
    built.train()
    saved = torch.load(checkpoints(tmp_path)[-1], weights_only=True)
    for state in (given[-1], built.state_dict(), saved):
        leaves = torch.utils._pytree.tree_leaves(state)
        assert {leaf.device.type for leaf in leaves if isinstance(leaf, torch.Tensor)} == {"cpu"}
        assert torch.equal(state["model"]["5.weight"], model[5].weight.cpu())
        if accelerator != "sim":  # whose tensors have no storage to share
            assert state["model"]["5.weight"].data_ptr() == state["model"]["6.weight"].data_ptr()


def count_selections(sim):
    """Gives the simulator CUDA's way to select a device."""
    sim.selected = []

    @contextmanager
    def device(chosen):
        sim.selected.append(chosen)
        try:
            yield
        finally:
            sim.selected.pop()

    sim.device = device


def test_the_device_is_the_current_one_only_while_the_engine_works(sim):
    count_selections(sim)
    seen = []

    class Watch:
        name = "watch"

        @hookimpl
        def setup(self):
            seen.append(bool(sim.selected))

        pre_step = report = setup

    data = [torch.ones(2, 1)] * 2
    recipe = Recipe(model=Slope(), step=apply, forward=lambda model, batch: batch, train_data=data)
    built = Engine(recipe, plugins=[Watch()], device="sim")
    built.train()
    built.evaluate(data)
    assert [sim.selected.copy() for _ in built.forward(data)] == [[]] * 4
    assert len(seen) > 12 and all(seen) and not sim.selected


@pytest.mark.cuda
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_cuda_means_the_engines_device_in_a_step():
    step = lambda model, batch: model(batch + torch.ones(1, device="cuda"))  # noqa: E731
    assert Engine(Recipe(model=Slope(start=1), step=step), device="cuda:1").evaluate([0]) == {"loss": 1}
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("flags", [[], ["--device=sim"], ["--device=sim:0"], ["--dry-run"]], ids=str)
def test_the_command_leaves_the_device_alone_until_the_recipe_is_imported(sim, tmp_path, monkeypatch, flags):
    count_selections(sim)
    sim.asked = []
    empty = torch.empty
    monkeypatch.setattr(sim, "is_available", lambda: not sim.asked.append("is_available"))
    monkeypatch.setattr(
        torch, "empty", lambda *args, **kw: sim.asked.append(str(kw.get("device"))) or empty(*args, **kw)
    )
    code = f"""
    assert not torch.sim.asked

    def recipe():
        assert bool(torch.sim.selected) == {flags == ["--device=sim:0"]}
        return base()
    """
    script = write_recipe(tmp_path, code)
    engine("run", script, "--run-dir", tmp_path / "run", *flags)
    assert "sim:0" in sim.asked or "sim" in sim.asked
    if "--dry-run" not in flags:
        sim.asked.clear()
        engine("eval", tmp_path / "run")
    assert not sim.selected


def test_a_rank_selects_its_device_without_starting_it(monkeypatch):
    """It fails when torch changes `_lazy_call`."""
    selected = []
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "_queued_calls", queued := [])
    monkeypatch.setattr(torch.cuda, "set_device", selected.append)
    monkeypatch.setenv("LOCAL_RANK", "1")
    select_on_start(name_device("cuda"))
    assert not selected
    queued[-1][0]()
    assert selected == [torch.device("cuda:1")]


@pytest.mark.parametrize(("name", "backend"), [("cuda", "nccl"), ("mps", None), ("cpu", None)])
def test_the_backend_for_ranks(name, backend):
    assert collective_backend(torch.device(name)) == backend


def test_a_dry_run_tries_whole_windows_and_reports_their_peak(sim, tmp_path):
    sim.batches = 0
    sim.max_memory_allocated = lambda device: sim.batches * 1e6
    code = """
    def counted(model, batch):
        torch.sim.batches += 1
        return step(model, batch)

    def recipe():
        return base(step=counted, accumulate=3)
    """
    assert "peak memory 6 MB" in engine("run", write_recipe(tmp_path, code), "--dry-run").stdout
