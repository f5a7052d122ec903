"""Building an engine's parts, in the order in which they need each other."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ._api.checkpoints import Checkpoints
from ._api.preflight import RecipeEdits
from ._api.recipe import Recipe, bind_run, follow_accumulate
from ._api.run import Run
from ._api.run_state import RunState
from ._api.settings import run_settings
from ._base.device import as_current, choose_device
from ._base.layout import Layout
from ._base.placement import move_modules
from ._base.ranks import Ranks, is_distributed
from ._feed.batch_source import BatchSource
from ._feed.feed import Feed
from ._feed.rng_state import RngState
from ._inference.evaluator import Evaluator
from ._inference.origin import WeightsOrigin
from ._inference.scored_weights import ScoredWeights
from ._inference.validation import Validation
from ._loop.epoch_state import EpochState
from ._loop.epochs import Loop
from ._loop.seams import CheckpointStore, Strategy
from ._loop.update import Update
from ._loop.window import Window
from ._nonfinite.check import NonfiniteCheck
from ._nonfinite.weights import WeightCheck
from ._optim.build import build_optimizers
from ._optim.choose_schedule import make_schedule
from ._optim.gradients import Gradients, parameters_of
from ._optim.stepper import Stepper
from ._persistence.initial_weights import call_init
from ._persistence.metrics_file import MetricsFile
from ._persistence.optimizers import OptimizerStates
from ._persistence.parts import CounterStates, LoopStates, PluginStates
from ._persistence.rank_states import RankStates
from ._persistence.rows_file import write_rows
from ._persistence.run_directory import RunDirectory
from ._persistence.selection import replaces_weights
from ._persistence.sharded_directory import ShardedDirectory
from ._persistence.state import TrainingState
from ._persistence.structure import Structure
from ._plugins.manager import Hooks, Plugins, Trace
from ._step.examples import ExampleCounter
from ._step.prepared import Preparer
from ._step.retry import Retry
from ._step.turns import check_turns


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `Engine`."""

    plugins: Iterable[Any]
    without: set[str]
    device: str | torch.device | None
    run_dir: Path | None
    checkpoints: Checkpoints
    seed: int
    trace: Trace | None
    settings: Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Parts:
    """The parts of an engine that it calls itself."""

    run: Run
    edits: RecipeEdits
    ranks: Ranks
    hooks: Hooks
    origin: WeightsOrigin
    scored: ScoredWeights
    evaluator: Evaluator
    rng: RngState
    weight_check: WeightCheck
    state: TrainingState
    directory: RunDirectory | None
    loop: Loop
    has_skipped_init: bool
    """Whether the recipe's `init` was not called, since the run directory had a checkpoint."""
    trains_in_16_bits: bool
    """Whether a plugin sees to it that weights in 16 bits keep their updates."""


def assemble(original: Recipe, options: Options) -> Parts:
    recipe = dataclasses.replace(original)  # this checks fields that were assigned later, too
    takes_turns, set_accumulate = inspect.isgeneratorfunction(recipe.step), follow_accumulate(recipe)
    plugins, live = Plugins(recipe, options.plugins, options.without, options.trace), RunState()
    run, ranks = _make_run(recipe, options, plugins, live)
    run_dir = options.run_dir
    skips_init = bool(recipe.init and run_dir and ranks.on_first(lambda: replaces_weights(run_dir)))
    _prepare_model(run, ranks, plugins, None if skips_init else recipe.init)
    strategy, gradients = _make_strategy(run, ranks)
    metrics_file = MetricsFile(run.run_dir / "metrics.jsonl") if run.run_dir else None
    with as_current(run.device):
        if run.device.type != "cpu":
            move_modules([recipe.step, recipe.forward], set(parameters_of(run.optimizers)), run.device)
        hooks = plugins.start(run, live.requests.declined, builtin=metrics_file)
    gradients.scan()

    # What makes an update.
    epoch, preparer, examples = EpochState(run), Preparer(run, hooks), ExampleCounter(ranks)
    schedule = make_schedule(run, lambda: epoch.history)
    if takes_turns and recipe.train_data is not None:
        check_turns(run, schedule.schedulers)
    nonfinite = NonfiniteCheck(run, hooks, ranks, gradients)
    retry = Retry(run, hooks.implemented.get("split_batch"), strategy.out_of_memory, nonfinite.undo)
    update = Update(
        run, hooks, strategy, gradients, nonfinite, schedule, Stepper(run, hooks, gradients), retry
    )
    feed = Feed(run, ranks)
    source = BatchSource(run, ranks, live, feed, set_accumulate, plugins.traced)

    # What evaluates.
    origin = WeightsOrigin()
    scored = ScoredWeights(run, hooks, origin)
    keep_rows = functools.partial(write_rows, run.run_dir) if run.run_dir else None
    evaluator = Evaluator(run, hooks, ranks, live, feed, preparer, scored, keep_rows, plugins.traced)
    evaluate = plugins.traced("evaluation", "(engine)", evaluator.evaluate)
    validation = Validation(run, live.requests, hooks, schedule, evaluate, save=lambda: loop.store.save())

    # What saves and resumes.
    rng, weight_check = RngState(run, feed.share_streams), WeightCheck(run, ranks)
    structure = Structure(run, Layout.of(run.model, run.optimizers, outside=[]))
    state = TrainingState(
        run,
        requests=live.requests,
        structure=structure,
        optimizers=OptimizerStates(run, schedule, structure, takes_turns),
        plugins=PluginStates(plugins.by_name, options.without),
        counters=CounterStates(
            run, live.counters, lambda: schedule.has_progress or "pre_step" in hooks.implemented
        ),
        position=LoopStates([epoch, validation, examples, schedule, nonfinite, strategy]),
        feed=feed,
        ranks=RankStates(run, ranks, live.requests, rng, source, epoch.restart),
        scored=scored,
    )
    directory = None
    if metrics_file:
        kind = ShardedDirectory if ranks.sharding else RunDirectory
        directory = kind(
            run, options.checkpoints, ranks, hooks, metrics_file, state, weight_check, plugins.traced
        )

    loop = Loop(
        run=run,
        counters=live.counters,
        requests=live.requests,
        epoch=epoch,
        hooks=hooks,
        strategy=strategy,
        store=directory or CheckpointStore(),
        source=source,
        examples=examples,
        make_window=functools.partial(Window, run, preparer, examples, gradients, []),
        update=update,
        nonfinite=nonfinite,
        schedule=schedule,
        validation=validation,
    )
    return Parts(
        run=run,
        edits=RecipeEdits(original),
        ranks=ranks,
        hooks=hooks,
        origin=origin,
        scored=scored,
        evaluator=evaluator,
        rng=rng,
        weight_check=weight_check,
        state=state,
        directory=directory,
        loop=loop,
        has_skipped_init=skips_init,
        trains_in_16_bits=any(getattr(each, "trains_in_16_bits", False) for each in plugins.by_name.values()),
    )


def _make_run(recipe: Recipe, options: Options, plugins: Plugins, live: RunState) -> tuple[Run, Ranks]:
    """Choose the device, and join the other ranks."""
    device = choose_device(options.device)
    ranks = join_ranks(device)
    run = Run(
        recipe=recipe,
        model=recipe.model,
        optimizers=[],
        optimizer_names=[],
        device=device,
        rank=ranks.rank,
        world_size=ranks.world_size,
        seed=options.seed,
        run_dir=options.run_dir,
        _state=live,
        _ranks=ranks,
        _settings=lambda run: run_settings(run, plugins.by_name, options.checkpoints, options.settings),
    )
    return run, ranks


def _prepare_model(run: Run, ranks: Ranks, plugins: Plugins, init: Callable[[Any], object] | None) -> None:
    """Give the model its first weights, put it on its device or into shards, and make its optimizers."""
    is_empty = any(parameter.is_meta for parameter in run.model.parameters())
    with as_current(run.device):
        if init and not is_empty:
            call_init(init, run.model)
        ranks.sharding = plugins.strategy(run)
        if not ranks.sharding:
            run.model.to(run.device)
        if init and is_empty:  # only the strategy has given it memory to load into
            call_init(init, run.model)
    run.optimizers[:], run.optimizer_names[:] = build_optimizers(run.recipe, run.device)
    bind_run(run.recipe, run)


def join_ranks(device: torch.device) -> Ranks:
    """The ranks of this job, of which there is one unless torchrun has started it."""
    if not is_distributed():
        return Ranks()
    from ._distributed import process_group  # noqa: PLC0415 (torch.distributed is optional)

    return process_group.join(device)


def _make_strategy(run: Run, ranks: Ranks) -> tuple[Strategy, Gradients]:
    gradients = Gradients(run)
    if ranks.world_size == 1:
        return Strategy(), gradients
    from ._distributed import process_group, replicas, sharded  # noqa: PLC0415

    assert isinstance(ranks, process_group.ProcessGroup)
    if not ranks.sharding:
        return replicas.Replicas(run, ranks, gradients), gradients
    gradients = sharded.ShardedGradients(run, ranks)
    return sharded.Sharded(run, ranks, gradients, ranks.sharding), gradients
