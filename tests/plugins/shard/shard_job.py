"""What test_shard.py runs on sharded ranks, and in one process to compare. Each case gives plain values."""

import copy
import gc
import math
import os
import resource
import sys
import time
import weakref
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.utils.checkpoint import checkpoint

from hookloop import (
    Checkpoints,
    Engine,
    Mean,
    Recipe,
    Stage,
    hookimpl,
    load_weights,
    local_shard,
)
from hookloop.data import Batches
from hookloop_amp import Amp
from hookloop_bf16 import Bf16
from hookloop_compile import Compile
from hookloop_ema import Ema
from hookloop_gradclip import GradClip
from hookloop_microbatch import Microbatch
from hookloop_shard import Shard
from kit import Events, Interrupt

RANK, RANKS = 0, 1  # until `main` forks
WINDOW = 6  # batches on all ranks together, which one, two and three ranks can all share


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(8, 13) for _ in range(3))  # no batch takes the last
        self.down, self.dropout = nn.Linear(13, 8), nn.Dropout(dropout)
        self.gate = nn.Parameter(torch.ones(1))  # fewer rows than ranks

    def forward(self, hidden, expert):
        return hidden + self.gate * self.dropout(self.down(self.experts[expert](hidden).tanh()))


class Net(nn.Module):
    def __init__(self, dropout=0.0, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding, self.head = nn.Embedding(11, 8), nn.Linear(8, 11)
        self.head.weight = self.embedding.weight
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(3))
        self.temperature = nn.Parameter(torch.tensor(0.5))
        self.register_buffer("shift", torch.rand(8))
        self.blocks[0].down.requires_grad_(False)

    def forward(self, text, expert=0, call=lambda block, *inputs: block(*inputs)):
        hidden = self.embedding(text) + self.shift.to(self.embedding.weight.dtype)
        for block in self.blocks:
            hidden = call(block, hidden, expert)
        return self.head(hidden) * self.temperature


class Meta(Net):
    def init_weights(self):
        self.load_state_dict(Net().state_dict())


def batches(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    texts = [torch.randint(1, 11, (2 + n % 3, 3 + n % 4), generator=generator) for n in range(count)]
    return [{"text": text, "number": number} for number, text in enumerate(texts)]


def step(model, batch, **options):
    text = batch["text"]
    logits = model(text[:, :-1], batch.get("number", 0) % 5 % 2, **options)
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    total = nn.functional.cross_entropy(wide.mT, text[:, 1:], ignore_index=0, reduction="sum")
    return Mean(total, (text[:, 1:] != 0).sum())


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 0.02, weight_decay=0.1, eps=1e-4)


def engine(
    *plugins, model=None, count=13, window=WINDOW, run_dir=None, checkpoints=None, shard=None, **fields
):
    usual = {"step": step, "optimizer": adamw, "epochs": 1, "accumulate": window // RANKS}
    usual |= {"train_data": batches(count)[RANK::RANKS], "eval_data": batches(4, 1)[RANK::RANKS]}
    recipe = Recipe(model=model or Net(seed=RANK).double(), **usual | fields)
    options = {"run_dir": run_dir, "checkpoints": checkpoints or Checkpoints()}
    return Engine(
        recipe, plugins=[*plugins, *([shard or Shard()] * (shard is not False))], device="cpu", **options
    )


def trained(engine):
    history = engine.train()
    state = engine.state_dict()
    return {"history": history, "model": dict(state["model"]), "extra": state["extra_parameters"]}


def refusal(function):
    try:
        function()
    except Exception as error:
        return "\n".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])


# These must give what one process does.


def plain(folder):
    return trained(engine(GradClip(noise=0.01, value=0.2, norm=0.5), epochs=2))


def one_batch(folder):
    return trained(engine(count=1, eval_data=batches(1)[RANK::RANKS]))


def without_loss(folder):
    def moody(model, batch):
        if (number := batch["number"]) % 7 == 1:
            return None
        mean = step(model, batch)
        return {2: None, 4: Mean(mean.total * math.nan, torch.tensor(0))}.get(number % 7, mean)

    return trained(engine(step=moody, eval_data=None))


def default_optimizer(folder):
    return trained(engine(optimizer=None))


def optimizer_made_before(folder):
    model = Net().double()
    offset = nn.Parameter(torch.ones(3, dtype=torch.float64))
    optimizer = torch.optim.Adagrad(
        [*model.parameters(), offset], 0.1, initial_accumulator_value=1, foreach=True
    )

    def shifted(model, batch):
        mean = step(model, batch)
        return Mean(mean.total * (offset.square().mean() if batch["number"] % 6 == 1 else 1), mean.count)

    return trained(engine(GradClip(norm=0.1), model=model, optimizer=optimizer, step=shifted))


class Sign(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for parameter in (p for group in self.param_groups for p in group["params"] if p.grad is not None):
            parameter.sub_(parameter.grad.tanh(), alpha=self.param_groups[0]["lr"])


def own_optimizer(folder):
    return trained(engine(optimizer=lambda model: Sign(model.parameters(), 0.05)))


def recomputed(folder):
    def call(block, hidden, expert):
        return checkpoint(block, hidden, expert, use_reentrant=False)

    return trained(engine(step=lambda model, batch: step(model, batch, call=call)))


def compiled(folder):
    return trained(engine(Compile(backend="eager"), count=3, epochs=1, eval_data=None))


def overflow_in_one_shard(folder):
    def spiked(model, batch):
        if batch["number"] == 7 and model.training:
            mask = torch.tensor([1.0] * 10 + [math.inf])
            handle = model.head.bias.register_hook(lambda gradient: (handle.remove(), gradient * mask)[1])
        return step(model, batch)

    events = Events()
    found = trained(engine(Amp(dtype="float32", scaler=True, growth_interval=2), events, step=spiked))
    return found, [event.metrics["loss_scale"] for event in events.windows]


def bad_batch(folder):
    def spoiled(model, batch):
        mean = step(model, batch)
        return Mean(mean.total * (math.nan if batch["number"] == 7 else 1), mean.count)

    made = engine(step=spoiled)
    stopped = refusal(engine(step=spoiled, on_nonfinite="stop", run_dir=folder).train)
    return trained(made), made.run.skipped, "the step function's own arithmetic" in stopped


class Thaw:
    name = "thaw"

    @hookimpl
    def report(self, run):
        run.model.blocks[0].requires_grad_(run.updates >= 1)


def thawed(folder):
    model = Net().double()
    model.blocks[0].requires_grad_(False)
    return trained(engine(Thaw(), model=model))


class Watcher:
    """On the first rank alone, it asks for the norm and calls the model."""

    name = "watcher"

    def __init__(self):
        self.seen = []

    @hookimpl
    def grad_transforms(self, run):
        return [
            (stage, lambda step, _: run.rank or self.seen.append(float(step.grad_norm()))) for stage in Stage
        ]

    @hookimpl
    def report(self, run, event):
        if event.kind == "epoch" and run.rank == 0:
            with torch.no_grad():
                self.seen.append(run.model(torch.tensor([[3]])).sum().item())


def watched(folder):
    made = engine(watcher := Watcher(), GradClip(norm=0.5), epochs=2, count=5)
    made.train()
    return made.run.gather(watcher.seen)[0]


def turns(folder):
    def game(model, batch):
        hidden = model.blocks[0](model.embedding(batch["text"]), 0)
        yield "d", Mean(model.blocks[1](hidden.detach(), 1).square().sum(), len(hidden))
        yield "g", None if batch["number"] == 3 else Mean(model.blocks[1](hidden, 1).cos().sum(), len(hidden))

    def optimizers(model):
        parts = {"d": model.blocks[1], "g": nn.ModuleList([model.blocks[0], model.embedding])}
        return {name: adamw(part) for name, part in parts.items()}

    return trained(engine(GradClip(norm=1), step=game, optimizer=optimizers))


class Halves:
    """Cuts odd batches in two, and every batch into rows once memory has run out."""

    name = "halves"
    tight = False

    @hookimpl
    def split_batch(self, step, cutter):
        self.tight = self.tight or bool(cutter.too_large)
        rows = list(range(len(step.batch["text"])))
        parts = [[row] for row in rows] if self.tight else [rows[:1], rows[1:]][: 2 * (step.index % 2)]
        return [(part, {}) for part in parts or [rows]]


def cramped(where):
    """A step function that runs out of memory between two blocks in batch 7, when the ranks have a plan."""

    def fail(*_):
        raise torch.OutOfMemoryError("out of memory")

    def run(model, batch):
        def call(block, hidden, expert):
            large = len(hidden) > 1 and batch.get("number", 7) == 7
            if large and block is model.blocks[1]:
                hidden.register_hook(fail) if where == "backward" and model.training else fail()
            return block(hidden, expert)

        return step(model, batch, call=call)

    return run


def pieces(folder):
    """Memory runs out on one rank: in a forward pass, a backward pass and an evaluation."""
    results = [
        trained(engine(Halves(), step=cramped(where), eval_data=None)) for where in ("forward", "backward")
    ]
    data = [{"text": batch["text"][: 1 + n]} for n, batch in enumerate(batches(5))]
    return results, engine(step=cramped("forward")).evaluate(data[RANK::RANKS])


def leaving_out(blocks):
    """A step function that leaves out the blocks whose numbers `blocks(batch's number)` gives."""

    def run(model, batch):
        skipped = [model.blocks[n] for n in blocks(batch["number"])]
        return step(model, batch, call=lambda block, x, n: x if block in skipped else block(x, n))

    return run


def changing_paths(folder):
    """In mid-run all ranks leave their plan, as under LayerDrop. Then one stops short of its end."""
    dropped = {3: [1], 4: [1], 5: [1], 7: [0, 2], 9: [2]}
    together = leaving_out(lambda number: dropped.get(number // 2, []))
    found = trained(engine(step=together, count=22, window=2, eval_data=None))
    short = engine(step=leaving_out(lambda number: [1, 2] * (number in (3, 4))))
    return found, short.evaluate(batches(8)[RANK::RANKS])


def talking_late(folder):
    """From a later window on, the step function calls `run.gather` between two blocks."""

    def asking(model, batch, run):
        def call(block, hidden, expert):
            if run.updates >= 2 and block is model.blocks[1]:
                assert run.gather(RANK) == list(range(RANKS))
            return block(hidden, expert)

        return step(model, batch, call=call)

    return trained(engine(step=asking, count=12, window=2, eval_data=None))


def flatten_as_cudnn_does(self):
    weights = self._flat_weights
    if all(type(each) is nn.Parameter for each in weights):
        with torch.no_grad():
            buffer = torch.cat([each.flatten() for each in weights])
            for weight, part in zip(weights, buffer.split([each.numel() for each in weights]), strict=True):
                weight.set_(part.view_as(weight))


def recurrent(folder):
    """One layer is a block and one is outside. The step flattens the weights too, as many models do."""

    def unrolled(model, batch):
        model.layers[0].flatten_parameters()
        return (model.last(model.layers[0](batch["text"].double()[..., None])[0])[0] - 1).square().mean()

    torch.manual_seed(0)
    with mock.patch.object(nn.RNNBase, "flatten_parameters", flatten_as_cudnn_does):
        model = nn.ModuleDict({"layers": nn.ModuleList([nn.LSTM(1, 3)]), "last": nn.GRU(3, 2)}).double()
        return trained(engine(model=model, step=unrolled, count=6, window=2, eval_data=None))


def micro_batches(folder):
    lengths = [3 + 5 * (n % 5 == 0) + n % 3 for n in range(18)]
    data = Batches([{"text": np.random.default_rng(n).integers(1, 11, n)} for n in lengths], max_seqs=4)
    return trained(engine(Microbatch(max_frames=14), train_data=data, eval_data=data))


def scored(folder):
    """Each batch is decoded for another number of steps."""

    def decode(model, batch):
        text = batch["text"][:, :1]
        for _ in range(1 + int(batch["seq_idx"][0]) % 3):
            text = model(text).argmax(-1)
        return {"guess": text[:, 0]}

    data = Batches([{"text": np.random.default_rng(n).integers(1, 11, 4)} for n in range(19)], max_seqs=1)
    made = engine(
        forward=decode, eval_data=data, epochs=1, score=lambda rows: {"sum": sum(r["guess"] for r in rows)}
    )
    history, rows = made.train(), [(int(row["seq_idx"]), int(row["guess"])) for row in made.forward(data)]
    for _ in zip(range(1 + 2 * RANK), made.forward(data), strict=False):
        pass  # each rank leaves this pass at another point
    return history, sorted(row for part in made.run.gather(rows) for row in part)


def meta(folder):
    with torch.device("meta"):
        model = Meta().double()
    found = trained(engine(model=model, optimizer=adamw(model)))
    return found, model.head.weight is model.embedding.weight


def chosen_blocks(folder):
    return [
        trained(engine(shard=Shard(blocks=blocks), epochs=1)) for blocks in (["blocks.*.down", "head"], [])
    ]


def changed_in_place(folder):
    """A linear layer's output is a view here."""
    torch.manual_seed(0)
    layers = nn.Embedding(11, 8), nn.Linear(8, 8), nn.ReLU(inplace=True), nn.Linear(8, 11)
    made = engine(
        model=nn.Sequential(*layers).double(),
        step=lambda model, batch: model(batch["text"]).square().mean(),
        shard=Shard(blocks=["Linear"]),
        count=3,
    )
    return trained(made)


def large_noise(folder):
    """Gradients that are larger than a bucket of noise."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(700, 301), nn.Linear(301, 5)).double()
    made = engine(
        GradClip(noise=1),
        model=model,
        step=lambda model, batch: model(torch.zeros(700).double()).sum(),
        optimizer=lambda model: torch.optim.SGD(model.parameters(), 1),
        count=2,
        epochs=1,
        eval_data=None,
    )
    return trained(made)


class Noting(nn.Linear):
    def forward(self, hidden, penalties, *, notes):
        hidden = super().forward(hidden).tanh()
        penalties.append(hidden.square().mean())
        notes[len(notes)] = hidden.abs().mean()
        return hidden.cos()


def side_channels(folder):
    """Blocks add to their caller's containers, and groups go by the recipe's own marks and parameters."""
    torch.manual_seed(0)
    model = nn.ModuleList(Noting(4, 4) for _ in range(3)).double()
    model[1].weight.no_decay = True
    held = list(model.parameters())

    def optimizer(model):
        pairs = zip(model.parameters(), held, strict=True)
        decays = {p: 0.5 * (old.ndim > 1 and not hasattr(p, "no_decay")) for p, old in pairs}
        return torch.optim.SGD([{"params": [p], "weight_decay": decay} for p, decay in decays.items()], 0.1)

    def noted(model, batch):
        hidden, penalties, notes = torch.full([4], batch["number"] / 4).double(), [], {}
        for block in model:
            hidden = block(hidden, penalties, notes=notes)
        return hidden.mean() + sum(penalties) + sum(notes.values())

    return trained(engine(model=model, step=noted, optimizer=optimizer, count=7, eval_data=None))


def saving(run_dir, *plugins, **options):
    policy = Checkpoints(every=1, keep_last=3, frozen=False, background=True)
    return engine(
        Ema(decay=0.8), *plugins, run_dir=run_dir, checkpoints=policy, **{"epochs": 3, "count": 7} | options
    )


def saved(folder):
    found, models = trained(saving(folder)), []
    for choice in ("last", "best", "last:3"):
        load_weights(model := Net().double(), folder, checkpoint=choice)
        fresh = engine(Ema())
        fresh.load(folder, choice)
        models.append((dict(model.state_dict()), fresh.evaluate(batches(4, 1)[RANK::RANKS])))
    return found, models


def taken_over(folder):
    """The test has left a run of one process here, and for three ranks also one of two shards."""
    return [trained(saving(each, epochs=4)) for each in sorted(folder.iterdir())]


def in_groups(folder):
    """On four ranks: two groups of two, then one of four, then two of two again. The data is uneven."""
    found = []
    for epochs, size in enumerate([2, None, 2], 1):
        plugins = GradClip(noise=0.01, norm=0.5), (events := Events())
        made = saving(folder, *plugins, epochs=epochs, count=10, window=4, shard=Shard(group_size=size))
        found.append((trained(made), [event.metrics["grad_norm"] for event in events.windows]))
    load_weights(model := Net().double(), folder)
    return found, dict(model.state_dict())


def as_replicas(folder):
    saving(folder, epochs=1).train()
    return trained(saving(folder, epochs=2, shard=False))


AS_ONE_PROCESS = [
    *(plain, one_batch, without_loss, default_optimizer, optimizer_made_before, own_optimizer, recomputed),
    *(
        compiled,
        overflow_in_one_shard,
        bad_batch,
        thawed,
        watched,
        turns,
        pieces,
        micro_batches,
        scored,
        meta,
    ),
    *(changing_paths, talking_late, recurrent),
    *(chosen_blocks, changed_in_place, large_noise, side_channels, saved, taken_over, as_replicas),
]


# These have tests of their own.


def held(folder):
    made = engine(epochs=1)
    made.train()
    parameters = [each for each in made.run.model.parameters() if each.ndim]
    moments = [made.run.optimizers[0].state[each]["exp_avg"] for each in parameters if each.grad is not None]
    return [(local_shard(each)[0].numel(), each.numel()) for each in [*parameters, *moments]]


def messages(folder):
    """The blocking messages of a late window: few blocks, many, and with a collective of the step's."""

    def deep(model, batch):
        hidden = torch.full([2], batch["number"] / 9).double()
        for block in model:
            hidden = block(hidden)
        if talks:
            dist.all_reduce(torch.ones(1))
        return hidden.mean()

    counts = []
    for depth, talks in (2, False), (9, False), (9, True):  # noqa: B007
        model = nn.ModuleList(nn.Linear(2, 2) for _ in range(depth)).double()
        made = engine(model=model, step=deep, count=10, window=2, eval_data=None)
        with mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as message:
            so_far = [message.call_count for _ in made.steps()]
        counts.append(so_far[3] - so_far[2])
    return counts


def replicas_agree(folder):
    """A rank's own rows, after random rounding and an `init` that draws other weights on each rank."""
    with torch.device("meta"):
        model = Meta()

    def init(model):
        local_shard(model.head.bias.detach())[0].fill_(RANK)

    made = engine(Bf16(), model=model, init=init, window=4, count=6, shard=Shard(group_size=2))
    made.train()
    rows = [local_shard(each.detach())[0] for each in made.run.model.parameters() if each.ndim]
    return torch.cat([each.flatten() for each in rows]), refusal(lambda: engine(shard=Shard(group_size=3)))


def freed(folder):
    made = engine(epochs=1, run_dir=folder)
    made.train()
    shard = weakref.ref(made.run.model.blocks[1].gate)
    del made
    gc.collect()
    return shard() is None


def narrow(folder):
    """Windows of over 16 batches on a rank are summed with a carry."""
    long = {"count": 37, "window": 36, "epochs": 1, "eval_data": None}
    return [
        trained(
            engine(Bf16(), model=Net(), optimizer=lambda m: torch.optim.SGD(m.parameters(), 1e-3), **more)
        )
        for more in ({"epochs": 2, "eval_data": None}, long)
    ]


def resumed(folder):
    def run(name, *plugins):
        plugins = Bf16(), Amp(dtype="float32", scaler=True), GradClip(noise=0.01), *plugins
        made = saving(folder / name, *plugins, model=Net(0.2), epochs=3)
        return made, trained(made)

    whole, parts = run("whole")[1], 1
    while not (last := run("parts", Interrupt(2)))[0].done:
        parts += 1
    other = saving(folder / "other", Bf16(), Amp(dtype="float32", scaler=True), model=Net(0.2), epochs=3)
    other.load_state_dict(last[0].state_dict())
    return whole, last[1], parts, trained(other)


class Lonely:
    name = "lonely"

    @hookimpl
    def grad_transforms(self, run):
        return [(Stage.INSPECT, lambda step, parameters: run.rank or run.gather(0))]


class FullDisk:
    """From the second epoch on, the last rank cannot write."""

    name = "full disk"

    @hookimpl
    def report(self, run):
        if run.epoch == 2 and RANK == RANKS - 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, resource.RLIM_INFINITY))


def refusals(folder):
    def late(number):
        return [1] * (number == 7)

    def no_wrong_rows():
        """Rank 0 has computed with zeros for rank 1's rows, and must not get that result."""
        right, results = leaving_out(late), []
        made = engine(forward=lambda model, batch: results.append(right(model, batch)) or torch.ones(1))
        rows = []
        try:
            rows.extend(made.forward([each | {"text": each["text"][:1]} for each in batches(8)[RANK::RANKS]]))
        finally:
            assert len(rows) == 3 and len(results) == 3 + (RANK == 0)

    def before_collective(model, batch):
        mean = leaving_out(late)(model, batch)
        dist.all_reduce(torch.ones(1))
        return mean

    def old_torch(where):
        with mock.patch.object(FSDPModule, "reset_iter_state", create=True):
            del FSDPModule.reset_iter_state
            try:
                engine(Halves(), step=cramped(where), eval_data=None).train()
            finally:
                FSDPModule.reset_iter_state = None  # for `patch` to replace

    def penalty(model, batch):
        inputs = torch.ones(8, dtype=torch.float64, requires_grad=True)
        return torch.autograd.grad(model.blocks[1](inputs, 0).sum(), inputs, create_graph=True)[0].norm()

    def on_meta(kind):
        with torch.device("meta"):
            return kind()

    def one_thawed():
        made = engine()
        made.run.model.blocks[0].requires_grad_(RANK == 0)
        made.train()

    def pruned():
        made = engine()
        made.run.model.head.bias = nn.Parameter(torch.zeros(11))
        made.train()

    def put_aside():
        bias = (model := Net().double()).head.bias
        engine(model=model, step=lambda model, batch: step(model, batch).total + bias.sum()).train()

    def hooked():
        (model := Net()).head.bias.register_hook(torch.zeros_like)
        engine(model=model)

    def writing(model, batch):
        model.head.bias.data.mul_(0.5)
        return step(model, batch)

    def writing_later(model, batch, run):
        if run.updates:
            with torch.no_grad():
                model.head.bias.mul_(0.5)
        return step(model, batch)

    def stashing(model, batch):
        kept = []
        with model.blocks[1].down.register_forward_hook(lambda *parts: kept.append(parts[2])):
            step(model, batch)
        return kept[0].sum()

    def full_disk(background):
        run_dir = folder / f"full-{background}"
        try:
            engine(
                FullDisk(),
                epochs=2,
                eval_data=None,
                run_dir=run_dir,
                checkpoints=Checkpoints(background=background),
            ).train()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)

    half = type("Half", (Net,), {"init_weights": lambda self: self.head.reset_parameters()})
    cases = {
        "paths": lambda: engine(step=leaving_out(lambda number: [number % 2])).train(),
        "late paths": lambda: engine(step=leaving_out(late)).train(),
        "late paths in forward": no_wrong_rows,
        "late paths before a collective": lambda: engine(step=before_collective).train(),
        "old torch, forward": lambda: old_torch("forward"),
        "old torch, backward": lambda: old_torch("backward"),
        "penalty": lambda: engine(step=penalty).train(),
        "outside": lambda: engine(
            step=lambda model, batch: model.blocks[1].down(torch.ones(13).double())
        ).train(),
        "regulariser": lambda: engine(step=lambda model, batch: model.blocks[1].gate.square().sum()).train(),
        "thawed": one_thawed,
        "replaced": pruned,
        "put aside": put_aside,
        "hooked": hooked,
        "written": lambda: engine(step=writing).train(),
        "written later": lambda: engine(step=writing_later).train(),
        "not returned": lambda: engine(step=stashing).train(),
        "lonely": lambda: engine(Lonely()).train(),
        "adafactor": lambda: engine(optimizer=lambda model: torch.optim.Adafactor(model.parameters())),
        "muon": lambda: engine(
            optimizer=lambda m: torch.optim.Muon([p for p in m.parameters() if p.ndim == 2])
        ),
        "lbfgs": lambda: engine(optimizer=lambda model: torch.optim.LBFGS(model.parameters())),
        "dtypes": lambda: engine(Bf16(keep_modules=["*.down"]), model=Net()),
        "sparse": lambda: engine(model=nn.Embedding(3, 3, sparse=True)),
        "shapes": lambda: engine(model=nn.Linear(2, 2 + RANK)),
        "twice": lambda: engine(model=engine().run.model),
        "no method": lambda: engine(model=on_meta(Net)),
        "half made": lambda: engine(model=on_meta(half)),
        "own disks": lambda: engine(run_dir=folder / f"disk-{RANK}").train(),
        "full disk": lambda: full_disk(False),
        "full disk in the background": lambda: full_disk(True),
    }
    return {name: refusal(case) for name, case in cases.items()}


def main(folder, names):
    """The ranks are forks of this process, so that torch is imported once."""
    global RANK, RANKS
    import torch._dynamo

    RANKS, children, results = int(os.environ["WORLD_SIZE"]), [], {}
    for rank in range(1, RANKS):
        if not (child := os.fork()):
            RANK, children = rank, []
            break
        children.append(child)
    os.environ["RANK"] = str(RANK)
    for name in names:
        print(f"case {name}, after {time.process_time():.1f} CPU-seconds", flush=True)
        results[name] = copy.deepcopy(globals()[name](folder / name))
        torch.save(results, folder / f"{RANK}.pt")
    sys.exit(any(os.waitpid(child, 0)[1] for child in children))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
