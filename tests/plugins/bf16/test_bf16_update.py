"""The compensated update, against the same optimizer on float32 weights."""

import copy
import functools
import io
import logging
import weakref

import pytest
import torch
from pytest import approx
from torch import nn, optim
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hookloop import Engine, EngineError, Mean, Recipe, hookimpl, load_weights
from hookloop_bf16 import Bf16
from hookloop_bf16._joined import Joined
from kit import Events, Interrupt, apply, assert_same_weights, descend, descent


class Lion(optim.Optimizer):
    """Somebody else's optimizer, which also counts its calls."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "calls": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["calls"] += 1
            for p in group["params"]:
                if p.grad is not None:
                    average = self.state[p].setdefault("average", torch.zeros_like(p))
                    p.sub_(average.lerp(p.grad, 0.1).sign(), alpha=group["lr"] / group["calls"] ** 0.5)
                    average.lerp_(p.grad, 0.01)


OPTIMIZERS = {
    "SGD": functools.partial(optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.01),
    "fused SGD": functools.partial(optim.SGD, momentum=0.9, fused=True),
    "Adam": functools.partial(optim.Adam, amsgrad=True, foreach=False),
    "AdamW": optim.AdamW,
    "fused AdamW": functools.partial(optim.AdamW, fused=True),
    "foreach AdamW": functools.partial(optim.AdamW, foreach=True, maximize=True),
    "Adagrad": functools.partial(optim.Adagrad, initial_accumulator_value=0.1, lr_decay=0.1),
    "RMSprop": functools.partial(optim.RMSprop, centered=True, momentum=0.5),
    **{
        name: getattr(optim, name)
        for name in ["Adadelta", "Adamax", "ASGD", "NAdam", "RAdam", "Rprop", "Adafactor"]
    },
    **({"Muon": optim.Muon} if hasattr(optim, "Muon") else {}),
    "Lion": Lion,
}


class Weights(nn.Module):
    """Its gradients are the batch, whatever the dtype."""

    def __init__(self, shapes):
        super().__init__()
        stream = torch.Generator().manual_seed(1)
        self.all = nn.ParameterList(torch.randn(shape, generator=stream) for shape in shapes)

    def forward(self, gradients):
        return sum((w * g).sum() for w, g in zip(self.all, gradients, strict=True) if g is not None)


def gradients(shapes, count):
    """Numbers that both 16-bit dtypes hold exactly."""
    stream = torch.Generator().manual_seed(2)
    return [[torch.randint(-32, 96, shape, generator=stream) / 64 for shape in shapes] for _ in range(count)]


def by_hand(model, optimizer, batches):
    for batch in batches:
        optimizer.zero_grad()
        model(batch).backward()
        optimizer.step()
    return model


def engine_for(
    model, optimizer, batches, plugins=("bf16",), device="cpu", run_dir=None, step=apply, **fields
):
    recipe = Recipe(model=model, step=step, optimizer=optimizer, train_data=batches, **fields)
    return Engine(recipe, plugins=plugins, device=device, run_dir=run_dir)


def flat(tensors):
    return torch.cat([tensor.detach().cpu().flatten() for tensor in tensors])


def exact(engine, plugin):
    """Weights plus residuals, in one vector."""
    residuals = plugin.state_dict()["residuals"]
    parameters = [p for each in engine.run.optimizers for group in each.param_groups for p in group["params"]]
    weights = flat(parameters).float()
    rest = flat(residuals.get(i, torch.zeros_like(p, dtype=torch.int16)) for i, p in enumerate(parameters))
    return (
        (weights.view(torch.int32) + rest).view(torch.float32)
        if plugin.dtype == "bfloat16"
        else weights + rest
    )


def assert_follows_float32(make, shapes, batches, *, dtype="bfloat16", device="cpu", within=0.01):
    """The distance to the float32 weights is a small part of the way that those have come."""
    reference, model, plugin = Weights(shapes), Weights(shapes), Bf16(dtype=dtype)
    start = flat(model.all)
    expected = flat(by_hand(reference, make(reference.parameters(), lr=1e-3), batches).all)
    engine = engine_for(model, lambda m: make(m.parameters(), lr=1e-3), batches, [plugin], device)
    engine.train()
    assert {p.dtype for p in model.parameters()} == {getattr(torch, dtype)}
    assert (exact(engine, plugin) - expected).norm() < within * (expected - start).norm()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimizer_follows_float32(name):
    # Larger than a bucket: cut by rows, and inside a row.
    shapes = [(150, 120), (1, 17000), (7, 1)] + (
        [] if name == "Muon" else [(), (5,), (0, 3)][: 2 + (name == "AdamW")]
    )
    assert_follows_float32(OPTIMIZERS[name], shapes, gradients(shapes, 12))


def test_float16_weights_follow_float32():
    batches = [[gradient / 4096] for (gradient,) in gradients([(500,)], 20)]  # whose squares underflow
    assert_follows_float32(optim.AdamW, [(500,)], batches, dtype="float16")


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["SGD", "AdamW", "fused AdamW", "Lion"])
def test_it_follows_float32_on_cuda(name):
    assert_follows_float32(OPTIMIZERS[name], [(150, 120)], gradients([(150, 120)], 12), device="cuda")


def test_parameters_that_sometimes_have_no_gradient_keep_their_own_step_count():
    batches = gradients([(9,)] * 3, 12)
    for number, batch in enumerate(batches):
        batch[number % 2] = None
    assert_follows_float32(optim.Adam, [(9,)] * 3, batches)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if name not in ("Adafactor", "Muon", "Lion")])
def test_joining_small_parameters_changes_no_bit(name, dtype, monkeypatch):
    """They fill several buckets, come in two shapes of one size, and one misses an update."""
    shapes = [(16,)] * 4 + [(7,)] * 3 + [(3, 16), (16, 3)] * 2 + [(64, 16)] * 40
    batches = gradients(shapes, 4)
    batches[1][-1] = None

    def train():
        plugin, make = Bf16(dtype=dtype), OPTIMIZERS[name]
        engine = engine_for(Weights(shapes), lambda m: make(m.parameters(), lr=1e-3), batches, [plugin])
        engine.train()
        state = engine.run.optimizers[0].state_dict()["state"]
        return engine.run.model.state_dict(), plugin.state_dict()["residuals"], state

    sizes, put_back = [], Joined.put_back
    monkeypatch.setattr(
        Joined, "put_back", lambda self: (sizes.append(self.gradient.numel()), put_back(self))
    )
    joined = train()
    assert {64, 192, 16384} <= set(sizes)
    monkeypatch.setattr("hookloop_bf16._update.is_small", lambda parameter: False)
    torch.testing.assert_close(joined, train(), rtol=0, atol=0)


def test_plain_sgd_is_float32_bit_for_bit_from_the_first_cast_on():
    shapes, plugin = [(8, 60, 7, 7), (70000,)], Bf16()
    model, reference = Weights(shapes).to(memory_format=torch.channels_last), Weights(shapes)
    with torch.no_grad():
        for each in model, reference:
            each.all[1].add_(torch.where(each.all[1].view(torch.int32) % 65536 == 32768, 1e-4, 0))  # no ties
    batches = gradients(shapes, 3)
    engine = engine_for(model, optim.SGD(model.parameters(), 2**-14), batches, [plugin])
    assert torch.equal(flat(model.all), flat(reference.all).bfloat16())
    engine.train()
    expected = flat(by_hand(reference, optim.SGD(reference.parameters(), 2**-14), batches).all)
    assert torch.equal(exact(engine, plugin), expected)
    assert (flat(model.all) - expected).abs().le(expected.abs() / 256).all()


def test_fused_sgd_on_a_cpu_is_refused_where_it_would_not_move_the_weights():
    def fused(model):
        return optim.SGD(model.parameters(), 0.25, fused=True)

    assert descend([[1] * 100], ["bf16"], optimizer=fused) == [-0.25] * 100
    with pytest.raises(EngineError, match="fused SGD"):
        descend([[1] * 100], [Bf16(update="nearest")], optimizer=fused)


def test_small_updates_are_lost_only_when_rounding_to_nearest():
    assert descend([1] * 250, ["bf16"], start=1, rate=0.001) == [0.75]
    assert descend([1] * 20, [Bf16(update="nearest")], start=1, rate=0.001) == [1]


def test_the_second_moment_decays():
    """Rounded to nearest it would not: 0.999 times a bfloat16 is that same number."""
    engine = descent(
        [[1.0] * 4096] + [[0.0] * 4096] * 200, ["bf16"], optimizer=lambda m: optim.Adam(m.parameters())
    )
    engine.train()
    (state,) = engine.run.optimizers[0].state.values()
    assert state["exp_avg_sq"].float().mean().item() == approx(0.001 * 0.999**200, rel=0.003)
    assert state["exp_avg_sq"].float().std().item() < 0.05 * 0.001


@pytest.mark.parametrize(
    "make", [optim.SparseAdam, optim.Adagrad, optim.SGD, functools.partial(optim.SGD, momentum=0.9)]
)
@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_sparse_gradients(make):
    class Lookup(nn.Embedding):
        def forward(self, ids):
            return (super().forward(ids) * (ids % 3)[:, None]).sum()  # some rows get a gradient of zeros

    model, plugin = Lookup(900, 40, sparse=True), Bf16()
    reference, start = copy.deepcopy(model), flat([model.weight])
    batches = [torch.randint(800, [size]) for size in (900, 5, 0, 900, 30)]
    expected = flat([by_hand(reference, make(reference.parameters(), lr=1e-3), batches).weight])
    optimizer = make(model.parameters(), lr=1e-3)
    # With a count of its own, the empty batch makes an update too.
    engine = engine_for(model, optimizer, batches, [plugin], step=lambda model, ids: Mean(model(ids), 1))
    engine.train()
    assert (exact(engine, plugin) - expected).norm() < 0.01 * (expected - start).norm()


def test_groups_several_optimizers_and_frozen_kept_and_outside_parameters():
    model, outside = Weights([(3,)] * 5), nn.Parameter(torch.zeros(()))
    start = [p.detach().clone() for p in model.all]
    model.all[4].requires_grad_(False)
    groups = [{"params": [model.all[0]], "lr": 0.25}, {"params": [model.all[1], model.all[2], model.all[4]]}]
    optimizers = [optim.SGD(groups, 0.5), optim.SGD([model.all[3], outside], 1.0)]
    plugin = Bf16(keep_modules=["all.2"])
    data = [[torch.ones(3)] * 5] * 2
    recipe = Recipe(model=model, step=lambda m, b: m(b) + outside, optimizer=optimizers, train_data=data)
    Engine(recipe, plugins=[plugin], device="cpu").train()
    for index, way in enumerate([0.5, 1, 1, 2, 0]):
        expected = start[index] - way / 2 - way / 2
        assert torch.equal(model.all[index], expected if index == 2 else expected.bfloat16())
    assert outside.item() == -2
    assert len(plugin.state_dict()["residuals"]) == 3


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["AdamW", "Lion"])
def test_schedulers_and_hooks_see_one_step_for_each_update(name):
    model, events, calls = Weights([(40000,)]), Events(), []
    optimizer = OPTIMIZERS[name](model.parameters(), lr=1.0)
    optimizer.register_step_pre_hook(lambda *_: calls.append(model.all[0].grad is not None))
    halve = functools.partial(optim.lr_scheduler.ExponentialLR, gamma=0.5)
    engine_for(model, optimizer, gradients([(40000,)], 3), ["bf16", events], lr_scheduler=halve).train()
    assert calls == [True] * 3 and events.values("lr") == [1, 0.5, 0.25]
    assert list(optimizer.state) == optimizer.param_groups[0]["params"] == [model.all[0]]


def test_the_gradient_accumulator_survives_an_update():
    """DistributedDataParallel has its hook there."""
    engine, calls = descent([1, 1, 1], ["bf16"]), []
    accumulator = torch.autograd.graph.get_gradient_edge(engine.run.model.weight).node
    accumulator.register_hook(lambda *_: calls.append(1))
    engine.train()
    assert len(calls) == 3


def test_what_cannot_be_compensated_is_refused_by_name_and_the_model_is_left_alone():
    class Lookahead(optim.Optimizer):
        def __init__(self, params):
            self.inner = optim.SGD(list(params))
            super().__init__(self.inner.param_groups[0]["params"], {"lr": 1.0})

        def step(self):
            self.inner.step()

    for kind in optim.LBFGS, Lookahead:
        model = Weights([(2,)])
        with pytest.raises(EngineError, match=f"{kind.__name__}.*nearest"):
            engine_for(model, kind(model.parameters()), [])
        assert model.all[0].dtype is torch.float32


def test_lbfgs_works_without_compensation():
    fields = {"step": lambda m, b: (m(b) - 3) ** 2, "optimizer": lambda m: optim.LBFGS(m.parameters())}
    assert descend([1], [Bf16(update="nearest")], **fields) == approx([3], abs=0.02)


def test_an_unknown_optimizer_is_warned_of(caplog):
    descent([1], ["bf16"], optimizer=lambda m: Lion(m.parameters(), 1.0))
    assert "Lion" in caplog.text and caplog.records[0].levelno == logging.WARNING


def test_only_compensation_owns_the_optimizer_step():
    class Mine:
        name = "mine"

        @hookimpl
        def optimizer_step(self, optimizer):
            optimizer.step()

    assert (
        descend([1], [Bf16(update="nearest"), Mine()])
        == descend([1], [Bf16(dtype="float64"), Mine()])
        == [-1]
    )
    with pytest.raises(EngineError, match="'bf16' and 'mine'"):
        descent([1], ["bf16", Mine()])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *[(name, {}) for name in ["fused AdamW", "NAdam", "ASGD", "Adagrad", "Adafactor", "Lion"]],
        *[(name, {"update": "nearest"}) for name in ["NAdam", "Adagrad", "Adafactor"]],
        ("AdamW", {"dtype": "float16"}),
    ],
)
def test_resuming_is_bit_exact(tmp_path, name, options):
    def train(run_dir, *others):
        shapes, plugin = [(30, 20), ()], Bf16(**options)
        optimizer = lambda m: OPTIMIZERS[name](m.parameters(), lr=0.01)  # noqa: E731
        engine = engine_for(
            Weights(shapes), optimizer, gradients(shapes, 6), [plugin, *others], run_dir=run_dir
        )
        engine.train()
        state = engine.run.optimizers[0].state_dict()["state"]
        return engine.run.model.state_dict(), state, plugin.state_dict().get("residuals", {})

    train(tmp_path, Interrupt(3))
    torch.testing.assert_close(train(tmp_path), train(None), rtol=0, atol=0)


def test_rounding_depends_on_the_seed_and_not_on_the_global_stream():
    def moment(seed, global_seed):
        torch.manual_seed(global_seed)
        before = torch.get_rng_state()
        recipe = Recipe(model=Weights([(300,)]), step=apply, train_data=gradients([(300,)], 3))
        engine = Engine(recipe, plugins=["bf16"], device="cpu", seed=seed)
        engine.train()
        assert torch.equal(torch.get_rng_state(), before)
        return engine.run.optimizers[0].state_dict()["state"][0]["exp_avg"]

    assert torch.equal(moment(0, 1), moment(0, 2)) and not torch.equal(moment(0, 1), moment(1, 1))


def test_a_float32_run_goes_on_in_bfloat16_with_all_its_digits(tmp_path):
    def train(*plugins):
        engine = descent([1] * 4, plugins, start=1.003, rate=2**-12, run_dir=tmp_path)
        engine.train()
        return engine

    train(Interrupt(2))
    plugin = Bf16()
    assert exact(train(plugin), plugin).tolist() == descend([1] * 4, start=1.003, rate=2**-12)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_loading_weights_replaces_the_residual(tmp_path, dtype):
    plugin, loaded = Bf16(), torch.tensor([2.001], dtype=dtype)
    engine = descent([0], [plugin], start=1.003)
    torch.save({"weight": loaded}, tmp_path / "weights.pt")
    load_weights(engine.run.model, tmp_path / "weights.pt")
    engine.train()
    assert exact(engine, plugin).tolist() == loaded.tolist()


def test_a_copy_of_the_model_has_nothing_to_do_with_the_residuals():
    plugin, saved = Bf16(), io.BytesIO()
    engine = descent([0], [plugin], start=1.003)
    torch.save(engine.run.model, saved)
    for twin in copy.deepcopy(engine.run.model), torch.load(io.BytesIO(saved.getvalue()), weights_only=False):
        assert_same_weights(twin, engine.run.model)
        twin.load_state_dict({"weight": torch.ones(1)})
    assert exact(engine, plugin).item() == approx(1.003)


def test_pruned_and_infinite_weights_stay_so():
    engine = descent([[0, 0, 0]], ["bf16"], start=0.999, step=lambda m, b: m.weight[:2].sum() * 0)
    engine.run.model.weight.data.copy_(torch.tensor([0.0, -0.0, 1.0]))
    engine.train()
    assert engine.run.model.weight.tolist() == [0, 0, 1]
    assert descend([0], ["bf16"], start=-torch.inf, step=lambda m, b: m.weight.exp().sum()) == [-torch.inf]


class Allocations(TorchDispatchMode):
    """The most bytes that were alive at once in tensors of four-byte elements."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        tensors = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor) and x.element_size() == 4]
        self.alive.update(x.untyped_storage() for x in tensors)
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self.alive))
        return result


@pytest.mark.parametrize("shapes", [[(1000, 500), (10,)], [(1, 500000)], [(100, 200)] * 25], ids=str)
def test_adamw_takes_ten_bytes_a_parameter_and_lifts_little_at_a_time(shapes):
    allocations, plugin, model = Allocations(), Bf16(), Weights(shapes)

    class Watch:
        name = "watch"

        @hookimpl(wrapper=True)
        def optimizer_step(self, optimizer):
            with allocations:
                yield
            kept = [*model.all, *(p.grad for p in model.all), *plugin.state_dict()["residuals"].values()]
            kept += [x for state in optimizer.state.values() for x in state.values() if x.dim()]
            self.bytes = sum(x.untyped_storage().nbytes() for x in kept)

    watch = Watch()
    engine_for(model, None, gradients(shapes, 2), [plugin, watch]).train()
    count = sum(p.numel() for p in model.all)
    assert watch.bytes == 10 * count
    assert 0 < allocations.peak < 4 * count  # less than one float32 copy, although it lifts four tensors


@pytest.mark.parametrize("options", [{}, {"update": "nearest"}, {"dtype": "float16"}], ids=str)
def test_gradients_keep_growing_over_a_long_window(options):
    batches = torch.rand(700, 50).bfloat16().float()
    weights = descend([*batches, *batches[:20]], [Bf16(**options)], accumulate=700)
    assert weights == approx((-batches.mean(0) - batches[:20].mean(0)).tolist(), rel=0.012)
