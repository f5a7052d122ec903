"""What each rank of test_collectives.py runs: steps that make collectives, and what else only ranks show."""

import itertools
import logging
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.nn.functional import all_gather
from torch.utils.checkpoint import checkpoint

from hookloop import Engine, EngineError, Mean, Recipe, Stage, hookimpl
from hookloop_microbatch import Microbatch
from hookloop_shard import Shard
from kit import Interrupt, Slope, descend, descent


def pairs(count):
    return list(torch.randn(count, 2, 3, 4, generator=torch.Generator().manual_seed(0)).double())


def towers():
    torch.manual_seed(0)
    return nn.ModuleDict({"towers": nn.ModuleList(nn.Linear(4, 4) for _ in range(2))}).double()


def contrastive(model, batch, run):
    """Each query against the keys of all ranks."""
    queries, keys = (tower(side) for tower, side in zip(model.towers, batch, strict=True))
    keys = torch.cat(all_gather(keys)) if run.world_size > 1 else keys
    return nn.functional.cross_entropy(queries @ keys.T, torch.arange(len(queries)) + run.rank * len(queries))


def train_towers(data, plugins=(), run_dir=None):
    recipe = Recipe(model=towers(), step=contrastive, train_data=data, epochs=2)
    recipe.optimizer = lambda model: torch.optim.SGD(model.parameters(), 0.5)
    engine = Engine(recipe, plugins=plugins, device="cpu", run_dir=run_dir)
    return engine.train(), dict(engine.state_dict()["model"])


def contrastive_runs():
    """Seven batches: the last has no partner. The stop comes just before it."""
    data = pairs(7)[RANK::2]
    with mock.patch.object(logging.getLogger("hookloop"), "info") as info:
        whole = train_towers(data)
    train_towers(data, [Interrupt(3)], FOLDER / "towers")
    lines = [call.args[0] % call.args[1:] for call in info.call_args_list]
    return whole, train_towers(data, [], FOLDER / "towers"), train_towers(data, [Shard()]), lines


def talking(model, batch):
    dist.all_reduce(torch.ones(3))
    return model(batch)


def refusal(function):
    try:
        return function()
    except EngineError as error:
        return str(error)


def first_window():
    """Rank 1 has fewer batches than a window, or none, before anything has been noticed."""
    found = []
    for step, plugins, (sizes, window) in itertools.product(
        [talking, lambda model, batch: model(batch)], [[], ["shard"]], [((2, 1), 2), ((1, 0), 1)]
    ):
        data = [torch.tensor([1.0 + RANK])] * sizes[RANK]
        recipe = Recipe(model=Slope(), step=step, train_data=data, accumulate=window)
        found.append(refusal(lambda: len(Engine(recipe, plugins=plugins, device="cpu").train())))  # noqa: B023
    return found


def evaluations():
    """More batches than a round on one rank, and few or none on the other."""
    engine = descent(
        [1], start=1, step=talking, forward=lambda m, b: b, score=lambda rows: {"rows": len(rows)}
    )
    shares = [(range(20), [50]), ([3], [])]
    return [engine.evaluate([torch.tensor([n + 0.0]) for n in share[RANK]]) for share in shares]


def plugins_collective():
    """One that every rank makes once a window needs no even data."""

    class Averager:
        name = "averager"

        @hookimpl
        def grad_transforms(self):
            return [(Stage.INSPECT, lambda step, parameters: dist.all_reduce(torch.ones(1)))]

    return descend([[1, 3, 100], [5, 7]][RANK], [Averager()])


def pieces():
    def step(model, batch):
        if model.training:
            dist.all_reduce(torch.ones(3))
        return Mean(model(batch), len(batch))

    return refusal(
        lambda: descend([1], [Microbatch(max_seqs=2)], step=step, train_data=[torch.full([4, 1], 1.0 + RANK)])
    )


def checkpointed():
    """The weights, and whether buckets were summed during backward, for a shared layer and for two."""
    found = []
    for uses in [[0, 0]] * 3, [[0, 1]] * 3, [[0], [0, 0]]:
        model, inside = nn.ModuleList(Slope() for _ in range(max(uses[-1]) + 1)), []

        def step(model, batch):
            inputs = [
                torch.tensor([place + 1.0 + RANK], requires_grad=True) for place in range(len(batch[0]))
            ]
            return sum(
                checkpoint(model[n], x, use_reentrant=True) for n, x in zip(batch[0], inputs, strict=True)
            )

        class Note:
            name = "note"

            @hookimpl(wrapper=True)
            def backward(self):
                before = reduce.call_count
                yield
                inside.append(reduce.call_count > before)  # noqa: B023

        data = [(each, f"rank {RANK}") for each in uses]
        recipe = Recipe(
            model=model, step=step, train_data=data, optimizer=torch.optim.SGD(model.parameters(), 1)
        )
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce:
            outcome = refusal(Engine(recipe, plugins=[Note()], device="cpu").train)
        found.append(
            outcome if isinstance(outcome, str) else ([each.weight.item() for each in model], inside)
        )
    return found


def closed_on_one_rank():
    engine = descent([1 + RANK] * 5, run_dir=FOLDER / "closed")
    for _ in (steps := engine.steps()):
        if engine.run.updates == 2:
            engine.save()
        if (RANK, engine.run.updates) == (1, 3):
            steps.close()
    return engine.run.updates, sorted(path.name for path in (FOLDER / "closed").glob("checkpoints/*.pt"))


def default_group_is_unused():
    counter = dist.group.WORLD._get_backend(torch.device("cpu"))._get_sequence_number_for_group
    before = counter()
    for plugins in [], ["shard"]:
        descent([1 + RANK] * 2, plugins, eval_data=[RANK], run_dir=FOLDER / f"unused{len(plugins)}").train()
    return counter() - before


CASES = [contrastive_runs, first_window, evaluations, plugins_collective, pieces, closed_on_one_rank]
CASES += [default_group_is_unused, checkpointed]

if __name__ == "__main__":
    FOLDER = Path(sys.argv[1])
    dist.init_process_group("gloo")
    RANK = dist.get_rank()
    torch.save({case.__name__: case() for case in CASES}, FOLDER / f"{RANK}.pt")
