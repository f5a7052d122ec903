"""Scenarios that run on several ranks. As a script, it forks the ranks of a job of each size in turn."""

import contextlib
import itertools
import multiprocessing
import os
import random
import sys
import traceback
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
)

from hookloop import Engine, EngineError, Recipe
from hookloop._base.torch_private import end_persistent_workers
from hookloop.data import Batches, Mix
from kit import Interrupt, Slope, apply, points

SCRIPTS = 4
"""How many random scripts the property test runs."""


def seed_all(seed):
    random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)


# A script in the style of PyTorch's tutorials.


class Augmented(Dataset):
    def __init__(self, size):
        self.inputs, self.labels = points(size).tensors

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return (
            self.inputs[index] + torch.tensor(np.random.normal(0, 0.1, 5)).float(),
            self.labels[index],
            index,
        )


def settings(number):
    draw = random.Random(number)
    batch_size = draw.randint(2, 5)
    return SimpleNamespace(
        seed=number,
        batch_size=batch_size,
        size=batch_size * draw.randint(6, 9) + draw.randint(1, batch_size - 1),
        accumulate=1 + number % 2,
        dropout=0.3 * (number % 3 == 2),
        workers=int(number in (1, 2)),
        own_generator=number in (1, 3),
        stop=draw.randint(1, 3),
    )


def model_and_loader(script):
    seed_all(script.seed)
    model = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Dropout(script.dropout), nn.Linear(8, 4))
    generator = torch.Generator().manual_seed(script.seed) if script.own_generator else None
    options = {"shuffle": True, "num_workers": script.workers, "generator": generator}
    return model, DataLoader(Augmented(script.size), script.batch_size, **options)


def optimizer_for(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


def tutorial(script, run_dir=None, plugins=()):
    (model, loader), seen = model_and_loader(script), {1: [], 2: []}

    def step(model, batch, run):
        if model.training:
            seen[run.epoch].append(batch)
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    data = {"train_data": loader, "eval_data": DataLoader(points(11), 4)}
    fields = {"optimizer": optimizer_for, "epochs": 2, "accumulate": script.accumulate}
    recipe = Recipe(model=model, step=step, **data, **fields)
    history = Engine(recipe, device="cpu", run_dir=run_dir, plugins=plugins).train()
    return {"weights": model.state_dict(), "history": history, "seen": seen}


def scripts(rank, size):
    found = []
    for script in map(settings, range(SCRIPTS)):
        whole, run_dir = tutorial(script), f"script-{script.seed}"
        for _ in range(2):
            tutorial(script, run_dir, [Interrupt(script.stop)])
        found.append((whole, tutorial(script, run_dir)))
    return found


# Other kinds of data. Each holds the numbers from 0 to 12, on all ranks together.


class Numbers(IterableDataset):
    def __iter__(self):
        return iter(range(13))


class Shuffled:
    """A stream that shuffles with Python's generator."""

    def __iter__(self):
        return iter(torch.tensor(random.sample(range(13), 13)).split(2))


class Stateful:
    def __init__(self):
        self.position = 0

    def __iter__(self):
        while self.position < 13:
            self.position += 1
            yield self.position - 1
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Wrapper:
    def __init__(self, loader, start=0, step=1):
        self.inner, self.part = loader, (start, None, step)

    def __iter__(self):
        return itertools.islice(self.inner, *self.part)


class Opaque:
    def __init__(self, number):
        self.parts = {"tags": {"a", "b", "c"}, "number": np.array(number)}


class Counting:
    """A sampler whose order depends on how often it has been iterated."""

    passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(np.random.default_rng(self.passes).permutation(13).tolist())


class InWorkersOnly(Dataset):
    def __len__(self):
        return 13

    def __getitem__(self, index):
        assert torch.utils.data.get_worker_info()
        return index


class Striding(DataLoader):
    def __iter__(self):
        return itertools.islice(super().__iter__(), dist.get_rank(), None, dist.get_world_size())


class Zipped:
    def __init__(self, *loaders):
        self.loaders = loaders

    def __iter__(self):
        return (first for first, _ in zip(*self.loaders, strict=True))


class ShuffledPart(IterableDataset):
    """Relies on the same shuffle on all ranks."""

    def __init__(self, rank, size):
        self.part = slice(rank, None, size)

    def __iter__(self):
        return iter(random.sample(range(13), 13)[self.part])


class Noisy:
    """Items of one length and without tags, with noise that no seed controls."""

    def __init__(self, numbers):
        self.numbers = numbers

    def __len__(self):
        return len(self.numbers)

    def __getitem__(self, index):
        return {"n": self.numbers[index], "x": np.random.default_rng().random(3)}


class Transformed(Dataset):
    """Its transform keeps a generator of its own, which nobody has seeded."""

    def __init__(self):
        self.transform = lambda: self.transform.generator.random()
        self.transform.generator = np.random.default_rng()

    def __len__(self):
        return 13

    def __getitem__(self, index):
        return {"n": index, "x": self.transform()}


def masked(items):
    return {"n": torch.tensor(items), "mask": torch.rand(len(items))}


def items_of(numbers):
    return ({"n": each} for each in numbers)


def peeked(loader):
    next(iter(loader))
    return loader


def kinds(rank, size):
    numbers, own = torch.arange(13), torch.arange(13)[rank::size]
    batch_sampler = BatchSampler(RandomSampler(numbers), 2, drop_last=False)
    return {
        "list": lambda: list(numbers.split(2)),
        "objects": lambda: [Opaque(each) for each in range(13)],
        "batch sampler as sampler": lambda: DataLoader(numbers, None, sampler=batch_sampler),
        "small subset": lambda: DataLoader(torch.arange(99), 2, sampler=SubsetRandomSampler(range(13))),
        "counting sampler": lambda: DataLoader(numbers, 2, sampler=Counting()),
        "persistent": lambda: peeked(DataLoader(InWorkersOnly(), 2, num_workers=1, persistent_workers=True)),
        "stream": lambda: DataLoader(Numbers(), 2),
        "stream in workers": lambda: DataLoader(Numbers(), 2, num_workers=2),
        "shuffled stream": Shuffled,
        "stateful stream": Stateful,
        "wrapped": lambda: Wrapper(DataLoader(numbers, 2, shuffle=True)),
        "wrapper that divides": lambda: Wrapper(DataLoader(numbers, 2, shuffle=True), rank, size),
        "subclass that divides": lambda: Striding(numbers, 2),
        "own loader": lambda: DataLoader(own, 2, shuffle=True),
        "own objects": lambda: [Opaque(each) for each in own.tolist()],
        "own stream": lambda: Wrapper(range(13), rank, size),
        "Batches": lambda: Batches([{"n": each} for each in range(13)], max_seqs=2, order="random"),
        "noisy Batches": lambda: Batches(Noisy(range(13)), max_seqs=2),
        "own Batches": lambda: Batches(Noisy(own.tolist()), max_seqs=2, order="random"),
        "Batches of a stream": lambda: Batches(Wrapper(list(items_of(range(13)))), max_seqs=2),
        "Batches of an own stream": lambda: Batches(
            Wrapper(list(items_of(range(13))), rank, size), max_seqs=2
        ),
        "transform with a generator": lambda: DataLoader(Transformed(), 2),
        "stream with a random collator": lambda: DataLoader(Numbers(), 2, collate_fn=masked),
        "two loaders": lambda: Zipped(*(DataLoader(numbers, 2, shuffle=True) for _ in range(2))),
        "only the sampler's keys": lambda: DataLoader(
            {n + 50: n for n in range(13)}, 2, sampler=range(50, 63)
        ),
        "shuffled part in a worker": lambda: DataLoader(ShuffledPart(rank, size), 2, num_workers=1),
    }


def as_numbers(batch):
    batch = batch["n"] if isinstance(batch, dict) else batch
    return np.ravel(batch.parts["number"] if isinstance(batch, Opaque) else batch).tolist()


def engine_for(data, seen, **options):
    def step(model, batch, run):
        numbers = as_numbers(batch)
        if model.training:
            seen.append((run.epoch, numbers))
            [random.random() for _ in range(int(numbers[0]))]  # so that the ranks' generators drift apart
        return model(1) * 0 + np.mean(numbers)

    fields = {
        "forward": lambda model, batch: {"n": as_numbers(batch)},
        "score": lambda rows: {"rows": len(rows)},
    }
    recipe = Recipe(model=Slope(), step=step, train_data=data, epochs=2, **fields)
    return Engine(recipe, device="cpu", **options)


@contextlib.contextmanager
def ending_workers(data):
    """Left to the garbage collector, persistent workers take 5 s to end."""
    yield data
    if isinstance(data, DataLoader):
        end_persistent_workers(data)


def trained_on(make, **options):
    seed_all(0)
    with ending_workers(make()) as data:
        engine_for(data, seen := [], **options).train()
    return seen


def covered(rank, size):
    found = {}
    for name, make in kinds(rank, size).items():
        resumed = [
            trained_on(make, run_dir=name, plugins=stop) for stop in ([Interrupt(1)], [Interrupt(5)], [])
        ]
        whole = trained_on(make)
        seed_all(0)
        with ending_workers(make()) as data:
            rows = [row["n"] for row in engine_for(None, []).forward(data, collect=True)]
        found[name] = {
            "trained": whole,
            "resumed": [batch for part in resumed for batch in part],
            "rows": rows,
        }
    return found


def evaluated(rank, size):
    data, engine = torch.arange(13), engine_for(None, [])
    padded = DataLoader(data, 2, sampler=DistributedSampler(data, shuffle=False))
    sets = [DataLoader(data, 2), padded, Wrapper(padded), DataLoader(Numbers(), 2)]
    return [
        (engine.evaluate(each), [row["n"] for row in engine.forward(each, collect=True)]) for each in sets
    ]


class Noise(Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.tensor([random.random(), np.random.rand(), torch.rand(()).item()], dtype=torch.float64)


def augmented(rank, size):
    def collate(items):
        return torch.cat([*items, torch.tensor([np.random.rand()], dtype=torch.float64)])

    def make(**options):
        sampler = DistributedSampler(data := Noise())
        return DataLoader(data, 2, sampler=sampler, collate_fn=collate, **options)

    def stream(**options):
        return DataLoader(ShuffledPart(rank, size), 1, collate_fn=lambda _: np.random.rand(4), **options)

    makers = [
        stream,
        lambda: stream(num_workers=1),
        make,
        lambda: Wrapper(make()),
        lambda: make(num_workers=1, generator=torch.Generator()),
        lambda: make(num_workers=1, worker_init_fn=np.random.seed),
    ]
    return [[number for _, batch in trained_on(each) for number in batch] for each in makers]


def drawn(rank, size):
    data = torch.arange(600)
    sampler = RandomSampler(data, num_samples=600 // size)
    return trained_on(lambda: DataLoader(data, 100, sampler=sampler))


class Clips:
    def __init__(self, lengths):
        self.lengths = lengths

    def __len__(self):
        return len(self.lengths)

    def __getitem__(self, index):
        return {"x": np.ones(int(self.lengths[index])), "n": index}


def own_disks(rank, size):
    """Only rank 0 finds the lengths of the first start, and one of them is out of date."""
    lengths = list(range(1, 101))
    for epochs in (1, 2):
        data = Batches(Clips(lengths), max_frames=300, order="sorted")
        engine = engine_for(data, seen := [], run_dir=f"disk-{rank}")
        engine.run.recipe.epochs = epochs
        engine.train()
        lengths[1] = 200
    return seen


def equal_parts(rank, size):
    """Each rank has a part of its own, and all would make the same plan."""
    own, engine = range(4 * rank, 4 * rank + 4), engine_for(None, [])
    sets = Noisy(own), list(items_of(own)), items_of(own), items_of(range(4 * size))
    data = [Batches(each, max_seqs=1) for each in (*sets, Mix({"only": Noisy(own)}))]
    broken = Batches(Clips([1] * 12 + [None]), lengths=[1] * 12 + [9], max_len=1, max_seqs=1)
    return [engine.evaluate(each) for each in (*data, broken, Wrapper(Batches(Noisy(own), max_seqs=1)))]


def refused(rank, size):
    messages = []
    stream = Wrapper([*range(30), 30 + rank, *range(9)])
    for data in stream, Batches(Clips([1] * 9), max_frames=4 + rank):
        try:
            trained_on(lambda: data)  # noqa: B023
        except EngineError as error:
            messages.append(str(error))
    return messages


def sized_schedulers(rank, size):
    """The last rate or the error, for schedulers that are sized by all batches and by this rank's."""

    def linear(updates, total):
        return 1 - updates / total

    def outcome(scheduler):
        loader = DataLoader(torch.arange(120.0))
        recipe = Recipe(model=Slope(), step=apply, train_data=loader, lr_scheduler=scheduler)
        engine = Engine(recipe, device="cpu")
        try:
            engine.train()
        except EngineError as error:
            return engine.run.updates, str(error)
        return engine.run.updates, engine.run.optimizers[0].param_groups[0]["lr"]

    return [
        outcome(lambda optimizer: CosineAnnealingLR(optimizer, 120)),
        outcome(lambda optimizer: LambdaLR(optimizer, partial(linear, total=120))),
        outcome(lambda optimizer: CosineAnnealingLR(optimizer, 120 // size)),
    ]


SCENARIOS = {
    2: [scripts, sized_schedulers],
    3: [scripts, covered, evaluated, augmented, drawn, own_disks, equal_parts, refused],
}


def run_rank(rank, size, folder):
    os.chdir(folder)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=size)
    try:
        torch.save({each.__name__: each(rank, size) for each in SCENARIOS[size]}, f"{rank}.pt")
    except BaseException:
        traceback.print_exc()
        os._exit(1)  # an ordinary exit could wait for workers
    dist.barrier()
    os._exit(0)


def main(root):
    optimizer_for(Slope())  # torch imports much for its first optimizer, which the ranks then inherit
    for size in SCENARIOS:
        (folder := root / str(size)).mkdir()
        fork = multiprocessing.get_context("fork")
        with contextlib.ExitStack() as stack:
            ranks = [fork.Process(target=run_rank, args=(rank, size, folder)) for rank in range(size)]
            for process in ranks:
                process.start()
                stack.callback(process.kill)
            for process in ranks:
                process.join(240)
                assert process.exitcode == 0


if __name__ == "__main__":
    main(Path(sys.argv[1]))
