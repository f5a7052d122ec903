"""What each rank of test_ranks.py's jobs runs: `ranks_job.py FOLDER [CASE]...`. It saves what it found."""

import math
import os
import random
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler

import gan
import padded
from hookloop import Engine, EngineError, Mean, PiecewiseLinear, Recipe, hookimpl
from hookloop.data import Batches
from hookloop_amp import Amp
from hookloop_gradclip import GradClip
from kit import Events, Interrupt, Slope, cross_entropy, descend, descent, network, points

RANK, SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
ROUTES = ("first", "second", "reentrant", "table", "nothing", "empty")


class Routed(nn.Module):
    """Each batch says which layers it goes through."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.never = (nn.Linear(3, 3) for _ in range(3))
        self.table = nn.Embedding(6, 3, sparse=True)
        self.head = nn.Linear(3, 1)
        self.double()


def routed(model, batch):
    assert type(model) is Routed
    route, x, rows = batch
    if route == "nothing":
        return None
    if route == "reentrant":
        x = checkpoint(model.second, model.first(x), use_reentrant=True)
    else:
        x = x + model.table(rows) if route == "table" else getattr(model, route, model.first)(x)
    losses = model.head(x.tanh()).square()[: 0 if route == "empty" else None]
    return Mean(losses.sum(), torch.tensor(len(losses)))


def routed_work(seed, size):
    """A model, two optimizers, each rank's batches, and the batches of a window."""
    torch.manual_seed(seed)
    draw, model = random.Random(seed), Routed()
    dense = [parameter for name, parameter in model.named_parameters() if name != "table.weight"]
    optimizers = [
        torch.optim.AdamW(dense, 0.05, weight_decay=0.5),
        torch.optim.SGD([model.table.weight], 0.1),
    ]

    def batch():
        count = draw.randint(1, 4)
        return draw.choice(ROUTES), torch.randn(count, 3).double(), torch.randint(6, (count,))

    lengths = draw.sample([0, 3, 7, 10], size)
    return model, optimizers, [[batch() for _ in range(length)] for length in lengths], 1 + seed % 3


def routes():
    found = []
    for seed in range(12):
        model, optimizers, shards, accumulate = routed_work(seed, SIZE)
        fields = {"optimizer": optimizers, "train_data": shards[RANK], "accumulate": accumulate}
        engine = Engine(Recipe(model=model, step=routed, **fields), device="cpu")
        (record,) = engine.train()
        found.append((model.state_dict(), record["train/loss"], engine.run.global_train_step))
    return found


def turn_windows(seed, size):
    """Windows of two batches for each rank. The later ranks run out, the last in the middle of a window."""
    return [
        window[: 2 * size - max(0, number - 2)]
        for number, window in enumerate(gan.windows(seed, 4, 2 * size))
    ] + [window[:2] for window in gan.windows(seed + 50, 2, 2)]


def turns():
    found = []
    for seed in range(4):
        mine = [batch for window in turn_windows(seed, SIZE) for batch in window[2 * RANK : 2 * RANK + 2]]
        engine = Engine(gan.recipe(gan.build(dropout=0), mine, 2), device="cpu")
        engine.train()
        found.append((engine.run.model.state_dict(), engine.run.updates, engine.run.skipped))
    return found


def micro_batches():
    """Rank 1 has the long sequences, and the memory that runs out."""
    found = {}
    short = [item for item in padded.ITEMS if len(item["text"]) < 40]
    whole, small, last = map(padded.batch_of, [padded.ITEMS, short, padded.ITEMS[0:6:5]])
    cases = {"last backward": [small, last], "early backward": [whole, whole], "forward": [whole, small]}
    for name, mine in cases.items():
        runs = []
        for room, plugins in (400, ["microbatch"]), (math.inf, []):
            model = padded.Language(room if RANK == 1 else math.inf, name.split()[-1])
            engine = padded.train(
                model, *plugins, train_data=mine * 2 if RANK == 1 else [small] * (2 + RANK // 2)
            )
            runs.append((model.state_dict(), engine.history, engine.state_dict()["plugins"]))
        found[name] = runs
    try:
        model = padded.Language(100 if RANK == 1 else math.inf, "backward")
        padded.train(model, "microbatch", train_data=[last] * SIZE)  # one for each rank
    except EngineError as error:
        found["hopeless"] = str(error)
    return found


def sequences(count):
    inputs, labels = points(count).tensors
    return [{"x": x.repeat(1 + n % 4, 1), "y": labels[n], "seq_tag": str(n)} for n, x in enumerate(inputs)]


def classify(model, batch):
    logits = model(batch["x"][:, 0] + 0.01 * torch.randn(len(batch["y"]), 5))
    return Mean(nn.functional.cross_entropy(logits, batch["y"], reduction="sum"), len(logits))


def full_run(plugins, run_dir=None):
    """Dropout, running statistics, uneven data and every plugin."""
    recipe = Recipe(
        model=network(batch_norm=True),
        step=classify,
        train_data=Batches(sequences(28), max_seqs=4, order="random"),
        eval_data=Batches(sequences(9), max_seqs=2),
        epochs=2,
        schedule=PiecewiseLinear({0: 10, 2: 1}),
        plugins=["bf16", "progress", Amp(scaler=True, growth_interval=2), GradClip(noise=0.01, norm=0.5)],
    )
    history = Engine(recipe, plugins=plugins, device="cpu", run_dir=run_dir).train()
    return recipe.model.state_dict(), history


def resumed():
    whole = full_run([events := Events()])
    parts = []
    for after in range(1, len(events.windows)):
        full_run([Interrupt(after if after % SIZE == RANK else -1)], FOLDER / f"stop-{after}")
        parts.append(full_run([], FOLDER / f"stop-{after}"))
    full_run([Interrupt(2)], FOLDER / "stopped")
    return whole, parts, [events.values(key) for key in ("lr", "loss_scale", "loss", "complete")]


def resumed_loader():
    def run(plugins, run_dir=None):
        loader = DataLoader(data := points(30), 4, sampler=DistributedSampler(data, SIZE, RANK))
        recipe = Recipe(model=network(), step=cross_entropy, train_data=loader, epochs=2)
        Engine(recipe, plugins=plugins, device="cpu", run_dir=run_dir).train()
        return recipe.model.state_dict()

    run([Interrupt(5)], FOLDER / "loader")
    return run([]), run([], FOLDER / "loader")


class Thaw:
    """Hands the first layer to the optimizer inside a window."""

    name = "thaw"

    @hookimpl
    def pre_step(self, run):
        if run.updates == 1 and len(run.optimizers[0].param_groups) == 1:
            run.optimizers[0].add_param_group({"params": run.model[0].requires_grad_().parameters()})


def thawed():
    def run(plugins, run_dir=None):
        model, data = network(), [points()[start : start + 3] for start in range(RANK, 18, 3)]
        optimizer = torch.optim.Adam(model[4].parameters())
        model[0].requires_grad_(False)
        recipe = Recipe(model=model, step=cross_entropy, optimizer=optimizer, train_data=data, accumulate=2)
        Engine(recipe, plugins=[Thaw(), *plugins], device="cpu", run_dir=run_dir).train()
        return model.state_dict()

    run([Interrupt(2)], FOLDER / "thawed")
    return run([]), run([], FOLDER / "thawed")


def calibrated():
    """Only the last rank has data, which moves running statistics and gives no loss."""
    model, data = network(batch_norm=True), [points()[:8][0]] * (RANK == SIZE - 1)
    Engine(Recipe(model=model, step=lambda m, x: [m(x), None][1], train_data=data), device="cpu").train()
    return model[1].num_batches_tracked.item()


def dropout():
    drawn = []
    descend([RANK], step=lambda model, batch: drawn.append(torch.rand(()).item()) or model(batch))
    return drawn[0]


class Veto(Events):
    @hookimpl
    def pre_step(self, run, step):
        step.skip("a veto", when=(run.rank, step.index) == (SIZE - 1, 0))


def skips():
    gradients = [1, math.nan if RANK == 1 else 1, 1e38 if RANK == 0 else 1, 1]
    events, amp = Veto(), Amp(dtype="float32", scaler=True, init_scale=1024)
    weight = descend(gradients, [events, amp], start=RANK)
    return weight, [bool(event.skipped) for event in events.windows], events.values("loss_scale")


def spoiled():
    """The weight after counts that are not finite on one rank, and the error for a loss that is not."""
    counts = iter([math.nan, math.inf, 1] if RANK == 1 else [1] * 3)
    weight = descend([1] * 3 * SIZE, step=lambda model, batch: Mean(model(batch), torch.tensor(next(counts))))
    try:
        descend([math.nan if RANK == 1 else 1], on_nonfinite="stop")
    except EngineError as error:
        return weight, str(error)


def inference():
    data = Batches([{"x": torch.tensor([float(n)]), "seq_tag": str(n)} for n in range(101)], max_seqs=2)
    engine = descent([1], step=lambda _, b: Mean(b["x"].sum(), len(b["x"])), forward=lambda _, b: b["x"])
    return engine.evaluate(data)["loss"], [result["seq_tag"] for result in engine.forward(data)]


def collectives():
    """For each window after the first: how often each collective was called, and whether inside backward."""
    calls, windows = [], []

    def noting(name, function, *args, **options):
        calls.append((name, torch._C._current_graph_task_id() != -1))
        return function(*args, **options)

    class Count:
        name = "count"

        @hookimpl
        def report(self, event):
            windows.append(sorted(calls))
            calls.clear()

    names = ("all_reduce", "all_gather", "broadcast", "broadcast_object_list", "barrier")
    with mock.patch.multiple(dist, **{name: partial(noting, name, getattr(dist, name)) for name in names}):
        descend([1 + RANK] * 9, [Count()], accumulate=3)
    return windows[1:3]


def refusals():
    found = []
    for fields in (
        {"model": nn.Linear(2, 2), "optimizer": lambda model: torch.optim.LBFGS(model.parameters())},
        {"model": nn.parallel.DistributedDataParallel(nn.Linear(2, 2))},
        {"model": nn.Linear(2, 2 + RANK)},
    ):
        try:
            Engine(Recipe(step=routed, **fields), device="cpu")
        except EngineError as error:
            found.append(str(error))
    model = nn.ModuleList([Slope(), Slope()])
    model[RANK % 2].requires_grad_(False)
    try:
        Engine(
            Recipe(model=model, step=lambda m, b: m[0](b) + m[1](b), train_data=[RANK]), device="cpu"
        ).train()
    except EngineError as error:
        found.append(str(error))
    batch = gan.windows(0, 1, 1)[0][0] | {"turns": [("dg"[RANK % 2], 1.0)]}
    try:
        Engine(gan.recipe(gan.build(), [batch], 1), device="cpu").train()
    except EngineError as error:
        found.append(str(error))
    return found


def failure():
    def step(model, batch):
        if RANK == 1:
            raise KeyError("only on this rank")
        return model(batch)

    descend([1 + RANK], step=step)


if __name__ == "__main__":
    FOLDER = Path(sys.argv[1])
    torch.save({name: globals()[name]() for name in sys.argv[2:]}, FOLDER / f"{RANK}.pt")
