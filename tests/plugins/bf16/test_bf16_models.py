"""Code written for float32, run unchanged under the bf16 plugin."""

import copy
import functools
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from hookloop import Engine, EngineError, Recipe, hookimpl
from hookloop_amp import Amp
from hookloop_bf16 import Bf16
from hookloop_gradclip import GradClip
from kit import assert_same_weights

BF16, F32 = torch.bfloat16, torch.float32


class Transformer(nn.Module):
    def __init__(self, length=300):
        super().__init__()
        self.example = torch.randint(9, [1, length])
        self.embed, self.norm = nn.Embedding(9, 8), nn.LayerNorm(8)
        self.qkv, self.out = nn.Linear(8, 24), nn.Linear(8, 9, bias=False)
        self.out.weight = self.embed.weight
        self.stock = nn.TransformerEncoderLayer(8, 1, 8, dropout=0, batch_first=True)
        self.register_buffer("frequencies", 100 ** -(torch.arange(4) / 4))
        self.register_buffer("future", nn.Transformer.generate_square_subsequent_mask(length))

    def rotate(self, x):
        angles = torch.outer(torch.arange(x.shape[1]).type_as(x), self.frequencies)
        even, odd = x.chunk(2, -1)
        return torch.cat(
            [even * angles.cos() - odd * angles.sin(), even * angles.sin() + odd * angles.cos()], -1
        )

    def forward(self, ids):
        angles = torch.arange(ids.shape[1])[:, None] * torch.exp(torch.arange(0, 8, 2) * -math.log(100) / 8)
        sinusoids = torch.zeros(ids.shape[1], 8)
        sinusoids[:, 0::2], sinusoids[:, 1::2] = angles.sin(), angles.cos()
        x = self.embed(ids) + sinusoids
        q, k, v = self.qkv(self.norm(x)).chunk(3, -1)
        x = x + F.scaled_dot_product_attention(self.rotate(q), self.rotate(k), v, self.future)
        return self.out(self.stock(x + self.frequencies[0], self.future))


class Convolutions(nn.Sequential):
    def __init__(self):
        super().__init__(
            *[nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.PReLU(), nn.Conv2d(4, 4, 1), nn.GroupNorm(2, 4)],
            *[nn.InstanceNorm2d(4, affine=True, track_running_stats=True), nn.Flatten(2), nn.Linear(16, 9)],
        )
        self.example = torch.randn(6, 3, 6, 6)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.example = torch.randn(3, 6, 4)
        self.lstm, self.cell = nn.LSTM(4, 4, batch_first=True, bidirectional=True), nn.GRUCell(8, 9)
        self.register_buffer("start", torch.randn(2, 3, 4))

    def forward(self, x):
        packed = nn.utils.rnn.pack_padded_sequence(x.float(), [6, 4, 5], True, enforce_sorted=False)
        states, _ = nn.utils.rnn.pad_packed_sequence(self.lstm(packed, hx=(self.start, self.start))[0])
        return self.cell(states[2].float(), torch.zeros(3, 9))


class Listener(nn.Module):
    def __init__(self):
        super().__init__()
        self.example = torch.randn(2, 400)
        self.register_buffer("filters", torch.rand(6, 33))
        self.layers = nn.Sequential(nn.BatchNorm1d(6), nn.Conv1d(6, 9, 3), nn.GELU(), nn.Conv1d(9, 9, 1))

    def forward(self, audio):
        spectrum = torch.stft(audio, 64, 32, window=torch.hann_window(64), return_complex=True)
        return self.layers(torch.log(self.filters @ spectrum.abs() ** 2)).transpose(1, 2)


MODELS = [Transformer, Convolutions, Recurrent, Listener]


def loss_of(model, batch):
    logits = model(batch)
    if isinstance(model, Listener):
        return F.ctc_loss(
            logits.log_softmax(-1).transpose(0, 1), torch.tensor([[1, 2], [3, 3]]), [11, 9], [2, 2]
        )
    return F.cross_entropy(logits.flatten(0, -2), torch.arange(logits[..., 0].numel()) % 2)


class FirstGradients:
    name = "first_gradients"
    found = None

    @hookimpl(wrapper=True)
    def optimizer_step(self, run):
        if self.found is None:
            self.found = torch.cat([p.grad.float().flatten().cpu() for p in run.model.parameters()])
        return (yield)


def train(model, *plugins, step=loss_of, updates=1, device="cpu"):
    """The losses and the first gradients."""
    watch, optimizer = FirstGradients(), lambda m: torch.optim.AdamW(m.parameters(), 0.02, eps=0.01)
    recipe = Recipe(model=model, step=step, optimizer=optimizer, train_data=[model.example], epochs=updates)
    history = Engine(recipe, plugins=[*plugins, watch], device=device).train()
    return [epoch["train/loss"] for epoch in history], watch.found


def assert_close(found, expected, within=0.05):
    assert (found - expected).norm() <= within * expected.norm()


def under(function, *plugins, model=None, batch=()):
    """What the function returns when an engine calls it."""
    results = []
    recipe = Recipe(
        model=model or nn.Linear(1, 1), step=lambda m, b: results.append(function(*b)) or torch.ones(())
    )
    Engine(recipe, plugins=plugins or ["bf16"], device="cpu").evaluate([batch])
    return results[0]


@pytest.mark.parametrize("kind", MODELS)
def test_float32_models_train_unchanged(kind):
    model, outputs = kind(), []
    expected_losses, expected_gradients = train(reference := copy.deepcopy(model), updates=6)
    model.register_forward_hook(lambda module, args, output: outputs.append(output.dtype))
    losses, gradients = train(model, "bf16", updates=6)
    assert losses == pytest.approx(expected_losses, rel=0.03) and losses[-1] < losses[0]
    assert_close(gradients, expected_gradients)
    assert set(outputs) == {p.dtype for p in model.parameters()} == {BF16}
    torch.testing.assert_close(
        dict(model.named_buffers()), dict(reference.named_buffers()), rtol=0.05, atol=0.1
    )


@pytest.mark.cuda
def test_convolutions_train_on_cuda():
    def step(model, batch):
        return model(batch).square().mean()

    model = Convolutions()
    assert_close(train(copy.deepcopy(model), "bf16", step=step, device="cuda")[1], train(model, step=step)[1])


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize(
    "plugins",
    [
        lambda: [Bf16(dtype="float16")],
        lambda: [Bf16(dtype="float64")],
        lambda: [Bf16(set_default_dtype=False), "amp"],
        lambda: ["bf16", Amp(dtype="float16", init_scale=64), GradClip(norm=1e6)],
    ],
    ids=["float16", "float64", "amp", "scaler"],
)
def test_other_dtypes_and_plugins(kind, plugins):
    model = Transformer(12) if kind is Transformer else kind()
    assert_close(train(copy.deepcopy(model), *plugins())[1], train(model)[1])


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("keep", [(), ["qkv", "stock.linear*"]])
def test_activation_checkpointing_recomputes_the_same(reentrant, keep):
    def step(model, batch):
        return checkpoint(
            lambda _: loss_of(model, batch), torch.ones(1, requires_grad=True), use_reentrant=reentrant
        )

    model = Transformer(12)
    _, expected = train(copy.deepcopy(model), Bf16(keep_modules=keep))
    assert torch.equal(train(model, Bf16(keep_modules=keep), step=step)[1], expected)
    assert torch.get_default_dtype() is F32


@pytest.mark.slow
@pytest.mark.parametrize("keep", [(), ["layers.1", "norm"]])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_it_compiles_into_one_graph(keep):
    if keep and torch.__version__ < "2.13":
        pytest.skip("an older torch splits the graph at a kept module")
    model = nn.ModuleList([Transformer(12), Listener()])
    model.example = [part.example for part in model]
    plugin = Bf16(keep_modules=[f"*.{name}" for name in keep])
    twin = copy.deepcopy(model)

    def step(model, batch):
        return loss_of(model[0], batch[0]) + model[1](batch[1]).square().mean()

    compiled = torch.compile(step, backend="eager", fullgraph=True)
    assert_close(train(twin, plugin, step=compiled)[1], train(model, plugin, step=step)[1], within=0.01)


@pytest.mark.slow
def test_hugging_face_models():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=9, use_cache=False, **sizes))
    model.gradient_checkpointing_enable()
    ids = torch.randint(9, [2, 10])
    model.example = {"input_ids": ids, "labels": ids, "attention_mask": torch.ones(2, 10).tril(8).long()}
    trained = functools.partial(train, step=lambda model, batch: model(**batch))
    assert_close(trained(copy.deepcopy(model), "bf16")[1], trained(model)[1])


SQUARE = (torch.eye(4) * 3 + torch.arange(16).view(4, 4) / 16).to(BF16).float()
WIDE = {
    "arange": lambda x: torch.arange(0.0, 1000),
    "arange in the input's dtype": lambda x: torch.arange(1000, dtype=x.dtype),
    "positions cast to the input's dtype": lambda x: torch.arange(1000).to(x),
    "lengths cast to the input's dtype": lambda x: torch.tensor([1001], dtype=torch.int32).type_as(x),
    "linspace": lambda x: torch.linspace(0, 1, 1000),
    "frequencies": lambda x: 1 / 10000 ** (torch.arange(0, 64, 2) / 64),
    "lengths": lambda x: torch.floor((torch.tensor([16001, 4799]) - 400) / 160 + 1),
    "positions times a constant": lambda x: torch.arange(1000) * torch.tensor(0.5),
    "sum": lambda x: x.repeat(99, 1).sum(0),
    "cumsum": lambda x: torch.cumsum(torch.ones(1000), 0),
    "mean": lambda x: x[:3].mean(),
    "loss": lambda x: nn.MSELoss()(x, x.T.float()),
    "cross entropy": lambda x: F.cross_entropy(x, torch.arange(4), weight=x[0].float()),
    "fft": lambda x: torch.fft.irfft(torch.fft.rfft(x)),
    "complex": lambda x: torch.view_as_real(
        torch.view_as_complex(x.view(4, 2, 2)) * torch.polar(x[0, :2], x[1, :2])
    ),
    "cdist": lambda x: torch.cdist(x, x),
    "svd": lambda x: torch.linalg.svd(x).S,
    "numpy": lambda x: torch.from_numpy(x.numpy()),
    "a kernel that no table lists": lambda x: torch.linalg.matrix_power(x, -2),
    "another": lambda x: torch.special.zeta(x + 1, x + 1),
    "operands that no table lists": lambda x: torch.linalg.cross(x[:, :3], x[:, 1:].float()),
}


@pytest.mark.parametrize("name", WIDE)
def test_what_runs_in_float32(name):
    torch.testing.assert_close(under(WIDE[name], batch=[SQUARE]), WIDE[name](SQUARE), rtol=1e-6, atol=0)


NARROW = {
    "matmul": lambda x: x.float() @ x,
    "einsum": lambda x: torch.einsum("ij,jk", [x, x.float()]),
    "keywords": lambda x: F.linear(input=x.float(), weight=x, bias=x[0].float()),
    "layer norm": lambda x: F.layer_norm(x.float(), [4], x[0]),
    "pooling": lambda x: x.mean(1),
    "assignment": lambda x: (y := x.clone(), y.__setitem__(x > 1, x[x > 1].float() * 2))[0],
    "index_add": lambda x: torch.zeros(4, 4).index_add_(0, torch.arange(4), x.float()),
    "in place, in no table": lambda x: x[0].clone().addmv_(x.float(), x[0]),
}


@pytest.mark.parametrize("name", NARROW)
def test_what_goes_back_down(name):
    torch.testing.assert_close(under(NARROW[name], batch=[SQUARE]), NARROW[name](SQUARE).to(BF16))


@pytest.mark.parametrize(("dtype", "lowest"), [("bfloat16", torch.finfo(F32).min), ("float16", -1e9)])
def test_a_mask_that_is_too_big_for_the_dtype_stays_finite(dtype, lowest):
    def attend(x):
        masked = [x.masked_fill(x > -1, lowest), x + torch.full([4], lowest), torch.where(x < -1, x, lowest)]
        return torch.stack([scores.softmax(-1).float() for scores in masked])

    assert under(attend, Bf16(dtype=dtype), batch=[SQUARE / 100]).unique().tolist() == [0.25]


def test_uniform_draws_are_not_on_a_coarse_grid():
    assert under(lambda: torch.rand(2000).unique().numel()) > 1900


def test_an_error_of_the_users_own_comes_through():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        under(lambda x: x @ x[:3], batch=[SQUARE])


@pytest.mark.parametrize("layer", [nn.Embedding(3, 4, padding_idx=2), nn.LayerNorm(4)], ids=str)
def test_a_weight_that_is_used_a_thousand_times_gets_its_whole_gradient(layer):
    layer.example = torch.arange(3000) % 3 if isinstance(layer, nn.Embedding) else torch.rand(1000, 4)
    trained = functools.partial(train, step=lambda model, batch: model(batch).sum())
    assert_close(trained(copy.deepcopy(layer), "bf16")[1], trained(layer)[1], within=0.005)


@pytest.mark.parametrize(("kind", "others"), [(nn.GRU, []), (nn.LSTM, ["amp"])])
def test_a_recurrent_weight_gets_the_gradient_of_every_time_step(kind, others):
    def step(model, frames):
        return model(nn.utils.rnn.pack_sequence([frames]))[0].data.mean()

    rnn = kind(2, 4)
    rnn.example = torch.rand(600, 2)
    assert_close(train(copy.deepcopy(rnn), "bf16", *others, step=step)[1], train(rnn, step=step)[1], 0.01)


LOOK_UPS = {
    "bag": lambda bag, ids: bag(ids[None]),
    "index": lambda bag, ids: bag.weight[ids],
    "index pair": lambda bag, ids: bag.weight[ids, 1:],
    "index_select": lambda bag, ids: torch.index_select(bag.weight, 0, index=ids),
    "gather": lambda bag, ids: bag.weight.gather(0, ids[:, None]),
}


@pytest.mark.parametrize("name", LOOK_UPS)
def test_a_row_that_is_looked_up_a_thousand_times_gets_its_whole_gradient(name):
    bag = nn.EmbeddingBag(3, 4)
    bag.example = torch.arange(3000) % 3
    trained = functools.partial(train, step=lambda model, batch: LOOK_UPS[name](model, batch).sum())
    assert_close(trained(copy.deepcopy(bag), "bf16")[1], trained(bag)[1], within=0.005)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_module_trains():
    def model():
        torch.manual_seed(0)
        scripted = nn.Sequential(torch.jit.script(nn.Linear(4, 9)))
        scripted.example = torch.randn(3, 4)
        return scripted

    assert_close(train(model(), "bf16")[1], train(model())[1])


def test_kept_modules_run_in_float32_and_the_rest_goes_on_in_bfloat16():
    class Picky(nn.Linear):
        def forward(self, x):
            assert x.dtype is torch.zeros(1).dtype is (x @ self.weight.bfloat16()).dtype is F32
            return super().forward(x)

    model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(Picky(4, 4), Picky(4, 4)), nn.Linear(4, 4))
    before = copy.deepcopy(model[1])
    found = under(lambda x: (model(x), torch.zeros(1)), Bf16(keep_modules=["1"]), model=model, batch=[SQUARE])
    assert found[0].dtype is found[1].dtype is model[0].weight.dtype is BF16
    assert_same_weights(model[1], before)


def test_engines_in_two_threads_each_keep_their_own_modules():
    both_running, one_at_a_time = threading.Barrier(2, timeout=60), threading.Lock()

    class Kept(nn.Linear):
        def forward(self, x):
            return x @ self.weight.bfloat16()

    def run(model, x):
        both_running.wait()
        with one_at_a_time:
            result = model(x)
        both_running.wait()
        return result.dtype

    def evaluate(model):
        plugin = Bf16(keep_modules=["*"], set_default_dtype=False)
        return under(functools.partial(run, model), plugin, model=model, batch=[SQUARE])

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(evaluate, [Kept(4, 4), Kept(4, 4)])) == [F32, F32]


def test_a_pattern_that_matches_nothing_is_refused():
    with pytest.raises(EngineError, match=r"'linear1' matches nothing.*did you mean 'stock\.linear1'"):
        under(print, Bf16(keep_modules=["linear1"]), model=Transformer(2))
