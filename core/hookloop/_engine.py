"""The engine, which puts the parts together. Those that a run may do without are imported when needed."""

from __future__ import annotations

import copy
import dataclasses
import functools
import inspect
import logging
import os
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ._api.checkpoints import Checkpoints
from ._api.preflight import RecipeEdits, require_trainable, warn_of_eval_mode
from ._api.recipe import Recipe, bind_run, follow_accumulate, last_epoch
from ._api.run import Event, Mode, Run
from ._base.device import as_current, choose_device, each_as_current
from ._base.errors import EngineError
from ._base.layout import Layout
from ._base.loaders import require_iterable
from ._base.ranks import Ranks, is_distributed
from ._feed.batch_source import BatchSource
from ._feed.rng_state import RngState
from ._loop.epochs import Loop
from ._loop.seams import CheckpointStore, Strategy
from ._nonfinite.weights import WeightCheck
from ._optim.build import build_optimizers, initial_settings
from ._optim.gradients import Gradients, parameters_of
from ._optim.modes import has_modes
from ._optim.schedule import make_schedule
from ._plugins.manager import Plugins, Trace, requires_closure

if TYPE_CHECKING:
    from ._inference.evaluator import Evaluator
    from ._persistence.run_directory import RunDirectory
    from ._persistence.state import TrainingState

log = logging.getLogger("hookloop")


class Engine:
    """Trains, evaluates and runs a recipe's model.

    `plugins` are entry-point names or instances, which win over the recipe's by name. `without`
    names plugins to leave out, along with their saved state. With a `run_dir`, training saves
    there and resumes from there. `seed` is for private random streams, such as gradient noise.
    `trace(place, owner, function)` may return a wrapper for each function that the loop will call.
    `settings` join `run.settings`, for trackers to record.
    """

    def __init__(
        self,
        recipe: Recipe,
        *,
        plugins: Iterable[Any] = (),
        without: Collection[str] = (),
        device: str | torch.device | None = None,
        run_dir: str | os.PathLike[str] | None = None,
        checkpoints: Checkpoints = Checkpoints(),  # noqa: B008 (it is frozen)
        seed: int = 0,
        trace: Trace | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(recipe, Recipe):
            raise EngineError(f"the engine needs a hookloop.Recipe, not {type(recipe).__name__}")
        if not isinstance(checkpoints, Checkpoints):
            raise EngineError(f"checkpoints must be a hookloop.Checkpoints, not {checkpoints!r}")
        self._edits = RecipeEdits(recipe)
        recipe = dataclasses.replace(recipe)  # checks fields that were assigned later, too
        self._without = {without} if isinstance(without, str) else set(without)
        self._plugins = Plugins(recipe.plugins, plugins, self._without, trace)

        device = choose_device(device)
        self._ranks = ranks = join_ranks(device)
        set_accumulate = follow_accumulate(recipe)
        self.run = run = Run(
            recipe=recipe,
            model=recipe.model,
            optimizers=[],
            device=device,
            rank=ranks.rank,
            world_size=ranks.world_size,
            seed=int(seed),
            run_dir=None if run_dir is None else Path(run_dir).expanduser().absolute(),
            epochs=last_epoch(recipe),
            _ranks=ranks,
        )
        with as_current(device):
            ranks.sharding = self._plugins.strategy(run)
        if not ranks.sharding:
            recipe.model.to(device)
        run.optimizers, run._optimizer_names = build_optimizers(recipe, device)
        takes_turns = inspect.isgeneratorfunction(recipe.step)
        bind_run(recipe, run)
        run._settings = functools.partial(_describe, run, self._plugins.by_name, checkpoints, settings or {})
        strategy, gradients = _strategy(run, ranks)
        self._gradients = gradients
        self._directory = _run_directory(run, checkpoints, ranks, self._plugins)
        with as_current(device):
            _move_outside_modules(run)
            self._plugins.start(run, builtin=self._directory and self._directory.metrics_file)
        gradients.scan()

        self._schedule = make_schedule(run)
        _check_optimizers(run, self._plugins, self._schedule.schedulers, takes_turns)
        self._source = BatchSource(run, ranks)
        self._rng = RngState(run)
        self._loop = Loop(
            run,
            self._plugins,
            ranks,
            strategy=strategy,
            store=self._directory or CheckpointStore(),
            source=self._source,
            gradients=gradients,
            schedule=self._schedule,
            set_accumulate=set_accumulate,
            evaluate=lambda data, name: self._evaluator.evaluate(data, name),
        )
        self._settings = initial_settings(run, self._schedule.schedulers)
        self._layout = Layout.of(run.model, run.optimizers, outside=[])
        if self._directory:
            self._directory.note_initial_weights()
        self._weight_check: WeightCheck | None = None
        self._trains_in_eval_mode = False
        self._loaded: tuple[Path, str] | None = None
        """The checkpoint of which only what inference needs has been loaded."""
        self._is_open = False
        self._has_weights = run_dir is None

    @property
    def done(self) -> bool:
        """Whether `train()` has nothing left to do."""
        self._edits.take_up(self.run)
        return self._loop.done or self.run.finished is not None

    @contextmanager
    def open(self, *, reopen: bool = False) -> Iterator[None]:
        """Refuse what could not train, then lock the run directory and resume from it.

        `train()` does this itself. Enter it first to look at the resumed run, or to write into its directory.
        """
        with as_current(self.run.device), ExitStack() as stack:
            if not self._is_open:
                require_trainable(self.run)
                if not self._plugins.pre_step:
                    self._schedule.require_progress()
                self._resume(stack, reopen)
                self._is_open = self._has_weights = True
                stack.callback(setattr, self, "_is_open", False)
            yield

    def train(self, *, reopen: bool = False) -> list[dict[str, Any]]:
        """Train until the recipe is done or a stop is requested. Returns a dict per finished epoch.

        `reopen` goes on with a run that `run.finish` has ended.
        """
        with self.open(reopen=reopen), self._reporting_end("train"), torch.enable_grad():
            if self._loaded:
                self._load(self._ranks.on_first(self._whole_checkpoint))
            if reopen:
                self.run.finished = None
            try:
                if not self.done:
                    self._train()
            finally:
                self.run._stopping = False
            if self._weight_check and self.done and self.run.recipe.on_nonfinite != "ignore":
                self._weight_check.passes()
        return copy.deepcopy(self._loop.history)

    def _train(self) -> None:
        run = self.run
        if "_evaluator" in vars(self):
            self._evaluator.scored.leave()
        if not run.model.training and not self._trains_in_eval_mode:
            run.model.train()
        for optimizer in filter(has_modes, run.optimizers):
            optimizer.train()  # type: ignore[attr-defined]
        if self._directory or run.recipe.on_nonfinite != "ignore":
            self._weight_check = self._weight_check or WeightCheck(run)
        warn_of_eval_mode(run)
        with self._directory.training() if self._directory else nullcontext():
            self._rng.resume()
            self._loop.train(self._checkpoint)
            self._rng.suspend()
        self._trains_in_eval_mode = not run.model.training
        if run.world_size > 1:
            self._state.ranks.gather()  # so that any one rank can give the whole state

    def _checkpoint(self) -> dict[str, Any]:
        return self._state.checkpoint() if self._weight_check and self._weight_check.passes() else {}

    def evaluate(self, data: Iterable[Any]) -> dict[str, float]:
        """Each metric's sum of totals over its sum of counts, and the scores, on all ranks together."""
        require_iterable("the data to evaluate", data)
        self._require_weights()
        with as_current(self.run.device), self._reporting_end("eval"):
            means = self._evaluator.evaluate(data)
            assert means is not None
            if self._plugins.report:
                self._plugins.report(run=self.run, event=Event("eval", "eval", dict(means)))
        return means

    def forward(self, data: Iterable[Any]) -> Iterator[dict[str, Any]]:
        """One dict of numpy arrays for each sequence of this rank's data."""
        if (function := self.run.recipe.forward) is None:
            raise EngineError("the recipe has no `forward` function")
        require_iterable("the data to forward", data)
        self._require_weights()

        def results() -> Generator[dict[str, Any]]:
            with self._reporting_end("forward"):
                yield from self._evaluator.forward(data, function)

        return each_as_current(self.run.device, results())

    def load(self, run_dir: str | os.PathLike[str], checkpoint: str | os.PathLike[str] = "last") -> None:
        """Take what `evaluate` and `forward` need from a run's checkpoint. The run may be training."""
        from ._persistence.choice import weights

        checkpoint = os.fspath(checkpoint)
        self._state.load_for_inference(self._ranks.on_first(lambda: weights(Path(run_dir), checkpoint)))
        self._has_weights, self._loaded = True, (Path(run_dir).absolute(), checkpoint)
        if self._directory:
            self._directory.distrust_memory()

    def state_dict(self) -> dict[str, Any]:
        """A copy of everything needed to go on, on the CPU. The ranks of a sharded run call it together."""
        from ._base.state_dicts import on_cpu

        if self._loaded:
            return self._whole_checkpoint()
        with self._evaluator.scored.suspended():
            return on_cpu(self._state.whole_state_dict(), independent=True)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from `state`. The global random streams are restored when training does."""
        self._load(copy.deepcopy(state))

    def _load(self, state: dict[str, Any]) -> None:
        self._state.load_state_dict(state)
        self._has_weights, self._loaded = True, None
        self._trains_in_eval_mode = not self.run.model.training

    def _whole_checkpoint(self) -> dict[str, Any]:
        from ._persistence.choice import whole

        assert self._loaded
        return whole(*self._loaded)

    @functools.cached_property
    def _evaluator(self) -> Evaluator:
        from ._inference.evaluator import Evaluator

        keep_rows = self._directory.keep_rows if self._directory else lambda name, rows: None
        return Evaluator(self.run, self._plugins, self._ranks, self._gradients, keep_rows)

    @functools.cached_property
    def _state(self) -> TrainingState:
        from ._persistence.parts import Counters, OptimizerStates, PluginStates
        from ._persistence.rank_states import RankStates
        from ._persistence.state import TrainingState
        from ._persistence.structure import Structure

        run, structure = self.run, Structure(self.run, self._layout)
        return TrainingState(
            run,
            structure=structure,
            optimizers=OptimizerStates(run, self._schedule.schedulers, self._settings, structure),
            plugins=PluginStates(self._plugins.by_name, self._without),
            counters=Counters(run, lambda: self._schedule.has_progress or bool(self._plugins.pre_step)),
            position=self._loop,
            ranks=RankStates(run, self._ranks, self._rng, self._source, self._loop.restart_epoch),
            scored=self._evaluator.scored,
        )

    def _resume(self, stack: ExitStack, reopen: bool) -> None:
        run, directory, found = self.run, self._directory, False
        if directory:
            self._state.require_savable()
            found = stack.enter_context(directory.open(self._loop.state_dict, self._load))
        if reopen:
            run.finished = None
        if run.finished is not None:
            log.warning(
                "the run has finished: %s. To go on, give --reopen or train(reopen=True)", run.finished
            )
        elif directory and found:
            directory.announce(self.done)

    def _require_weights(self) -> None:
        if not self._has_weights and self._directory and self._directory.has_checkpoint():
            assert self.run.run_dir
            self.load(self.run.run_dir)
        self._has_weights = True

    @contextmanager
    def _reporting_end(self, mode: Mode) -> Iterator[None]:
        """Report the end whatever happens, without letting a second error hide the first."""
        report, event = self._plugins.report or (lambda **_: None), Event("end", mode, {})
        try:
            yield
        except BaseException as error:
            event.outcome = "stopped" if isinstance(error, GeneratorExit) else "failed"
            with suppress(Exception):
                report(run=self.run, event=event)
            raise
        event.outcome = "done" if mode != "train" or self.done else "stopped"
        report(run=self.run, event=event)


def _describe(*parts: Any) -> dict[str, Any]:
    from ._api.settings import describe

    return describe(*parts)


def join_ranks(device: torch.device) -> Ranks:
    if not is_distributed():
        return Ranks()
    from ._distributed.process_group import join

    return join(device)


def _check_optimizers(run: Run, plugins: Plugins, schedulers: list[Any], takes_turns: bool) -> None:
    if takes_turns and run.recipe.train_data is not None:
        from ._step.turns import check_turns

        check_turns(run, schedulers)
    if any(map(requires_closure, run.optimizers)):
        from ._optim.closure import check_closures

        check_closures(run, plugins.transforms)


def _move_outside_modules(run: Run) -> None:
    if run.device.type != "cpu":
        from ._base.placement import move_modules

        move_modules([run.recipe.step, run.recipe.forward], set(parameters_of(run.optimizers)), run.device)


def _strategy(run: Run, ranks: Ranks) -> tuple[Strategy, Gradients]:
    gradients = Gradients(run.model, run.optimizers)
    if ranks.world_size == 1:
        return Strategy(), gradients
    from ._distributed import replicas, sharded

    if not ranks.sharding:
        return replicas.Replicas(run, ranks, gradients), gradients
    gradients = sharded.ShardedGradients(run, ranks)
    return sharded.Sharded(run, ranks, gradients, ranks.sharding), gradients


def _run_directory(run: Run, checkpoints: Checkpoints, ranks: Ranks, plugins: Plugins) -> RunDirectory | None:
    if run.run_dir is None:
        return None
    if ranks.sharding:
        from ._persistence.sharded_directory import ShardedDirectory

        return ShardedDirectory(run, checkpoints, ranks, plugins)
    from ._persistence.run_directory import RunDirectory

    return RunDirectory(run, checkpoints, ranks, plugins)
