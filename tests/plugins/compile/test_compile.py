"""The compile plugin. A backend that counts its graphs stands in for inductor in most tests."""

import copy
import multiprocessing
import os
import pickle
import socket

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from hookloop import Engine, EngineError, Mean, Recipe, hookimpl
from hookloop_amp import Amp
from hookloop_bf16 import Bf16
from hookloop_compile import Compile
from hookloop_gradclip import GradClip
from kit import Interrupt, assert_same_weights, cross_entropy, network, points

pytestmark = pytest.mark.slow

both_targets = pytest.mark.parametrize("target", ["model", "step"])


class Counting:
    """A backend that runs each graph as it was traced."""

    def __init__(self):
        self.graphs, self.calls = [], 0

    def __call__(self, graph, inputs):
        self.graphs.append(graph)

        def run(*args):
            self.calls += 1
            return graph(*args)

        return run


@pytest.fixture
def backend():
    torch.compiler.reset()
    yield Counting()
    torch.compiler.reset()


def trained(plugins, model=None, device="cpu", run_dir=None, **fields):
    recipe = Recipe(
        model=model or network(batch_norm=True),
        **{"step": cross_entropy, "train_data": DataLoader(points(), 6, shuffle=True), "epochs": 2} | fields,
    )
    engine = Engine(recipe, plugins=plugins, device=device, run_dir=run_dir)
    engine.train()
    return engine


@both_targets
@pytest.mark.parametrize(
    "others",
    [[], [Amp()], [Amp(dtype="float16", init_scale=256), GradClip()], [Bf16()], [Amp(), Bf16()]],
    ids=["alone", "amp", "scaler", "bf16", "amp and bf16"],
)
def test_every_batch_runs_compiled_and_gives_what_it_would_without(backend, target, others):
    expected = trained(others).run.model
    found = trained([Compile(target=target, backend=backend), *others]).run.model
    assert_same_weights(found, expected)
    assert (len(backend.graphs), backend.calls) == (1, 8)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.out = nn.Embedding(11, 6), nn.Conv1d(6, 6, 3, padding=1), nn.Linear(6, 11)

    def forward(self, text):
        return self.out(self.mix(self.embed(text).mT).mT.relu())


def tag(model, batch):
    text = batch["text"]
    return Mean(nn.functional.cross_entropy(model(text).mT, text, reduction="sum"), text.numel())


def texts(count):
    return [
        {"text": torch.randint(11, (2 + i % 3, 12 + i)), "seq_tag": [f"tag {i}"], "num_seqs": -1}
        for i in range(count)
    ]


@both_targets
@pytest.mark.parametrize(("options", "graphs"), [({}, 1), ({"dynamic": "auto"}, 2), ({"dynamic": False}, 6)])
def test_a_new_length_needs_no_new_graph(backend, target, options, graphs):
    plugin = Compile(target=target, backend=backend, **options)
    trained([plugin], Tagger(), step=tag, train_data=texts(6))
    assert (len(backend.graphs), backend.calls) == (graphs, 12)


@both_targets
def test_hooks_stay_outside_the_graph(backend, target):
    class Watch:
        name = "watch"

        def __init__(self):
            self.compiling = []

        @hookimpl
        def pre_step(self):
            self.compiling.append(torch.compiler.is_compiling())

        run_ctx = report = pre_step

    watch = Watch()
    trained([Compile(target=target, backend=backend, fullgraph=True), watch])
    assert len(watch.compiling) > 24 and not any(watch.compiling)
    assert ("cross_entropy" in backend.graphs[0].code) == (target == "step")


@both_targets
def test_evaluation_and_forward_are_compiled_too(backend, target):
    recipe = Recipe(model=network(), step=cross_entropy, forward=lambda model, batch: model(batch[0]))
    data = DataLoader(points(), 8)
    plain = Engine(recipe, device="cpu")
    compiled = Engine(recipe, plugins=[Compile(target=target, backend=backend)], device="cpu")
    assert compiled.evaluate(data) == plain.evaluate(data)
    for found, expected in zip(compiled.forward(data), plain.forward(data), strict=True):
        assert (found["output"] == expected["output"]).all()
    assert backend.calls == 6 and recipe.step is cross_entropy


def test_the_step_gets_the_users_model_and_nothing_stays_on_it(backend):
    model = network()
    before = dict(vars(model))

    def step(given, batch):
        assert given is model
        cross_entropy(given, batch)
        raise KeyError("the user's own")

    with pytest.raises(KeyError):
        trained([Compile(backend=backend)], model, step=step)
    assert vars(model).keys() == before.keys()
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        each(torch.ones(1, 5))
    assert backend.calls == 1


def test_bfloat16_weights_are_joined_under_float16_autocast(backend):
    def step(model, batch):
        inputs, labels = batch
        return cross_entropy(model, (torch.cat([inputs[:, 2:], inputs[:, :2]], 1), labels))

    others = [Bf16(), Amp(dtype="float16", init_scale=64)]
    found = trained([Compile(target="step", backend=backend), *others], step=step).run.model
    assert_same_weights(found, trained(others, step=step).run.model)


def test_the_parts_of_a_container_are_compiled(backend):
    model = nn.ModuleDict({"body": network(), "heads": nn.ModuleList([nn.Linear(4, 4)])})
    step = lambda model, batch: cross_entropy(lambda x: model["heads"][0](model["body"](x)), batch)  # noqa: E731
    trained([Compile(backend=backend)], model, step=step)
    assert (len(backend.graphs), backend.calls) == (2, 16)


def test_each_engine_has_its_own_allowance_of_graphs(backend):
    for width in range(4, 14):
        trained([Compile(backend=backend, dynamic=False)], nn.Sequential(nn.Linear(5, width)), max_updates=1)
    assert backend.calls == 10


def test_more_graphs_are_allowed_than_torchs_eight(backend):
    def step(model, batch):
        return getattr(torch, batch)(model(torch.ones(5))).sum()

    names = ["sin", "cos", "tan", "sinh", "cosh", "tanh", "exp", "abs", "relu", "erf"]
    plugin = Compile(target="step", backend=backend, fullgraph=True)
    trained([plugin], nn.Linear(5, 1), step=step, train_data=names)
    assert (len(backend.graphs), backend.calls, torch._dynamo.config.cache_size_limit) == (10, 20, 8)


def test_it_warns_once_when_the_step_goes_around_the_model(backend, caplog):
    trained([Compile(backend=backend)])
    assert "compile.target=step" not in caplog.text
    trained([Compile(backend=backend)], step=lambda model, batch: cross_entropy(model[0], batch))
    assert caplog.text.count("compile.target=step") == 1


@pytest.mark.filterwarnings("error::UserWarning")
def test_an_lstm_works_under_float16_autocast(backend):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(1)
            self.lstm, self.out = nn.LSTM(5, 6), nn.Linear(6, 4)

        def forward(self, inputs):
            return self.out(self.lstm(inputs[None])[0][0])

    amp = Amp(dtype="float16", init_scale=64)
    expected = trained([amp], Recurrent()).run.model
    assert_same_weights(trained([amp, Compile(backend=backend)], Recurrent()).run.model, expected)
    assert backend.calls >= 8 and len(backend.graphs) <= 2


@both_targets
@pytest.mark.parametrize("compiled_again", [True, False])
def test_a_checkpoint_has_plain_keys_and_resumes_with_or_without(backend, tmp_path, target, compiled_again):
    expected = trained([]).run.model
    plugin = Compile(target=target, backend=backend)
    trained([plugin, Interrupt(3)], run_dir=tmp_path)
    (path,) = (tmp_path / "checkpoints").glob("*.pt")
    assert torch.load(path, weights_only=True)["model"].keys() == expected.state_dict().keys()
    assert_same_weights(trained([plugin] * compiled_again, run_dir=tmp_path).run.model, expected)
    assert backend.calls == (8 if compiled_again else 3)


def test_two_ranks_train_alike_with_and_without(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo"])
    ranks = [context.Process(target=on_a_rank, args=(rank, port, tmp_path), daemon=True) for rank in range(2)]
    try:
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(120)
        assert [process.exitcode for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    for target in ("model", "step"):
        assert_same_weights(first[target]["weights"], first["none"]["weights"])
        assert_same_weights(second[target]["weights"], first["none"]["weights"])
        assert (first[target]["calls"], second[target]["calls"]) == (6, 10)


def on_a_rank(rank, port, folder):
    """The ranks have different numbers of batches, and an overflow on one must be a skip on both."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    data, results = list(DataLoader(points(), 3))[slice(3) if rank == 0 else slice(3, None)], {}
    data[1][0].mul_(torch.inf if rank == 1 else 1)
    for target in ("none", "model", "step"):
        backend = Counting()
        plugins = [Amp(scaler=True, init_scale=64), Bf16(), GradClip(noise=0.01, norm=1)]
        plugins += [] if target == "none" else [Compile(target=target, backend=backend)]
        run = trained(plugins, network(), train_data=data).run
        assert (run.updates, run.skipped, plugins[0].state_dict()["scale"]) == (8, 2, 16)
        results[target] = {"weights": run.model.state_dict(), "calls": backend.calls}
    torch.save(results, folder / f"{rank}.pt")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_inductor_trains_on_any_length_with_one_graph(backend, device):
    def train(plugins):
        torch.manual_seed(1)
        model = nn.Conv1d(3, 3, 3)
        data = [torch.randn(2, 3, length, requires_grad=True) for length in range(7, 19)]
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        trained(
            plugins,
            model,
            device,
            step=lambda m, x: m(x).square().mean(),
            train_data=data,
            optimizer=optimizer,
        )
        return model.state_dict()

    statistics = torch._dynamo.utils.counters["stats"]
    statistics.clear()
    torch.testing.assert_close(train(["compile"]), train([]))
    assert statistics["unique_graphs"] == 1


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_inductor_resumes_exactly_with_dropout_beside_amp_and_bf16(backend, tmp_path, device):
    def train(*plugins, run_dir=None):
        data = DataLoader(points(), batch_sampler=[range(size) for size in range(17, 23)])
        plugins = ["amp", "bf16", "compile", *plugins]
        return trained(plugins, network(), device, run_dir, train_data=data).run.model

    train(Interrupt(3), run_dir=tmp_path)
    assert_same_weights(train(run_dir=tmp_path), train())


@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing_recomputes_with_the_compiled_model(backend, reentrant):
    def step(model, batch):
        return checkpoint(model, batch.requires_grad_(), use_reentrant=reentrant).sum()

    model = trained([Compile(backend=backend)], step=step, train_data=[torch.randn(3, 5)], epochs=1).run.model
    assert (len(backend.graphs), backend.calls) == (1 + reentrant, 2)
    assert "forward" not in vars(model)


def test_a_missing_compiler_is_an_error_at_start():
    from torch._inductor import config

    with (
        config.patch({"cpp.cxx": ("no-such-compiler",)}),
        pytest.raises(EngineError, match=r"C\+\+ compiler"),
    ):
        Engine(Recipe(model=network(), step=cross_entropy), plugins=["compile"], device="cpu")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "loss"}, "target"),
        ({"backend": "indctor"}, "did you mean 'inductor'"),
        ({"dynamic": None}, "dynamic"),
        ({"fullgraph": "no"}, "fullgraph"),
        ({"mode": "fastest"}, "mode"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises((TypeError, ValueError, EngineError), match=message):
        Engine(Recipe(model=network(), step=cross_entropy), plugins=[Compile(**options)], device="cpu")
