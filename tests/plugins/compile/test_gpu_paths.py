"""CUDA graphs, and the overlap of the all-reduce with backward.

Together with test_compile.py's tests of inductor and of the number of graphs, these fail when torch
changes a private name that the plugin uses.
"""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from hookloop import Engine, Mean, Recipe, hookimpl
from hookloop_amp import Amp
from hookloop_compile import Compile
from kit import apply, assert_same_weights, network, points

pytestmark = pytest.mark.slow
both_targets = pytest.mark.parametrize("target", ["model", "step"])


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Replaying:
    """A backend that acts as CUDA graphs do: its outputs and gradients last until the next step's mark."""

    def __init__(self):
        self.pool, self.marks = [], 0

    def __call__(self, graph, inputs, mode):
        def run(*args):
            outputs = graph(*args)
            self.pool += [each for each in outputs if isinstance(each, torch.Tensor)]
            return outputs

        return run

    def keep_first_gradients(self, model):
        seen = []

        def keep(parameter):
            if parameter not in set(seen):
                seen.append(parameter)
                self.pool.append(parameter.grad)

        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(keep)
        return seen

    def mark(self):
        self.marks += 1
        while self.pool:
            self.pool.pop().data.fill_(99)


def summed(model, batch):
    return Mean(nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="sum"), len(batch[1]))


def train(model, plugins, device):
    data = list(DataLoader(points(), 4))
    recipe = Recipe(model=model, step=summed, train_data=data, eval_data=data, accumulate=3, epochs=2)
    return Engine(recipe, plugins=plugins, device=device).train()


@both_targets
def test_losses_and_gradients_outlive_the_next_replay(monkeypatch, target):
    backend, model, expected = Replaying(), network(dropout=0), network(dropout=0)
    monkeypatch.setattr(torch.compiler, "cudagraph_mark_step_begin", backend.mark)
    seen = backend.keep_first_gradients(model)

    class NewWindow:
        name = "window"

        @hookimpl
        def report(self):
            seen.clear()

    plugin = Compile(target=target, backend=backend, mode="reduce-overhead")
    assert train(model, [plugin, NewWindow()], "cpu") == train(expected, [], "cpu")
    assert_same_weights(model, expected)
    assert backend.marks == 24


@pytest.mark.cuda
@both_targets
def test_real_cuda_graphs_accumulate(target):
    plugin = Compile(target=target, mode="reduce-overhead", dynamic=False)
    found, expected = (train(network(dropout=0), plugins, "cuda") for plugins in ([plugin], []))
    assert found == [pytest.approx(epoch, rel=1e-4) for epoch in expected]


class Wide(nn.Module):
    """Three buckets' worth of parameters, and a length that is used on both sides of each cut."""

    def __init__(self, recompute):
        super().__init__()
        self.recompute = recompute
        self.layers = nn.ModuleList(nn.Linear(2600, 2600, bias=False) for _ in range(3))

    def forward(self, x):
        count, length = x.shape[:2]
        for layer in self.layers:
            flat = x.reshape(count * length, -1)
            flat = checkpoint(layer, flat, use_reentrant=False) if self.recompute else layer(flat)
            x = flat.tanh().view(count, length, -1) + x
        return x.sum() / length


class Ranks:
    """Sets the number of ranks for the plugins whose names come after its own."""

    def __init__(self, name, world_size):
        self.name, self.world_size = name, world_size

    @hookimpl
    def setup(self, run):
        object.__setattr__(run, "world_size", self.world_size)  # it is read-only


def as_if_on_two_ranks(plugin):
    return [Ranks("a", 2), plugin, Ranks("z", 1)]


def test_a_graph_that_cannot_be_cut_is_compiled_whole(caplog):
    def backend(graph, inputs):
        if sum(node.target is nn.functional.linear for node in graph.graph.nodes) < 3:
            raise RuntimeError("only a part")
        return graph

    recipe = Recipe(model=Wide(False), step=apply, train_data=torch.randn(2, 2, 3, 2600))
    engine = Engine(recipe, plugins=as_if_on_two_ranks(Compile(backend=backend)), device="cpu")
    engine.train()
    assert engine.run.updates == 2 and caplog.text.count("could not cut") == 1


@pytest.mark.parametrize(("overlap", "recompute"), [(True, False), (True, True), (False, False)])
def test_with_ranks_gradients_arrive_while_backward_still_runs(overlap, recompute):
    model = Wide(recompute)

    data = [torch.randn(2, length, 2600) for length in (3, 5)]
    expected = torch.autograd.grad(model(data[-1]), list(model.parameters()))
    optimizer, found = torch.optim.SGD(model.parameters(), 0), []
    optimizer.register_step_pre_hook(lambda *_: found.append([each.grad for each in model.parameters()]))
    recipe = Recipe(model=model, step=apply, train_data=data, optimizer=optimizer)
    plugins = as_if_on_two_ranks(Compile(backend="aot_eager", overlap=overlap))
    with torch.profiler.profile() as profile:
        Engine(recipe, plugins=plugins, device="cpu").train()
    names = [event.name for event in sorted(profile.events(), key=lambda event: event.time_range.start)]
    kinds = {"CompiledFunctionBackward": "b", "torch::autograd::AccumulateGrad": "g"}
    assert "".join(kinds.get(name, "") for name in names).endswith("bgbgbg" if overlap else "bggg")
    torch.testing.assert_close(found[-1], list(expected))
    assert nn.parallel.DistributedDataParallel._active_ddp_module is None


def test_a_recurrent_cell_leaves_autocast_inside_one_graph():
    class Cells(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.front, self.cell = nn.Linear(5, 3), nn.GRUCell(3, 4)

        def forward(self, x):
            return self.cell(self.front(x))

    plugin = Compile(backend="eager", fullgraph=True)
    assert train(Cells(), [Amp(), plugin], "cpu") == train(Cells(), [Amp()], "cpu")
