"""The engine, which puts a recipe, plugins, ranks and a run directory together."""

from __future__ import annotations

import copy
import dataclasses
import os
import types
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from ._api.recipe import Recipe, eval_sets
from ._api.run import Event, Mode, Run
from ._base.device import choose_device
from ._base.errors import EngineError
from ._distributed import process_group
from ._distributed.strategy import start_equal
from ._loop.batch_source import length
from ._loop.epochs import Loop
from ._optim import build
from ._optim.gradients import parameters_of
from ._persistence.checkpoints import Checkpoints, newest
from ._persistence.metrics_file import Journal
from ._persistence.run_directory import Directory
from ._persistence.state import State
from ._plugins.manager import Plugins


class Engine:
    """Trains, evaluates and runs a recipe's model.

    `plugins` are entry-point names or instances, which win over the recipe's by name. `without`
    names plugins to leave out, along with their saved state. With a `run_dir`, training saves
    there and resumes from there. `seed` is for private random streams, such as gradient noise.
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
    ) -> None:
        if not isinstance(recipe, Recipe):
            raise EngineError(f"the engine needs a hookloop.Recipe, not {type(recipe).__name__}")
        if not isinstance(checkpoints, Checkpoints):
            raise EngineError(f"checkpoints must be a hookloop.Checkpoints, not {checkpoints!r}")
        recipe = dataclasses.replace(recipe)  # checks fields that were assigned later, too
        without = {without} if isinstance(without, str) else set(without)
        path = None if run_dir is None else Path(run_dir).expanduser().absolute()
        journal = Journal(path / "metrics.jsonl") if path else None
        self._plugins = Plugins(recipe.plugins, plugins, without, builtin=journal)

        device = choose_device(device)
        ranks = process_group.join(device)
        recipe.model.to(device)
        optimizers = build.build(recipe, device)
        if ranks.world_size > 1:
            start_equal(recipe.model, parameters_of(optimizers), ranks)
        self.run = Run(
            recipe=recipe,
            model=recipe.model,
            optimizers=optimizers,
            device=device,
            rank=ranks.rank,
            world_size=ranks.world_size,
            seed=int(seed),
            run_dir=path,
            epochs=recipe.epochs or (None if recipe.max_updates else 1),
        )
        self._plugins.start(self.run)
        build.check_closures(self.run, self._plugins.transforms)

        self._loop = Loop(self.run, self._plugins, ranks)
        self._state = State(self._loop, without)
        self._directory = (
            Directory(path, checkpoints, self._loop, self._state, journal) if path and journal else None
        )
        self._is_open = False
        self._has_weights = path is None

    def train(self) -> list[dict[str, Any]]:
        """Train until the recipe is done or a stop is requested. Returns a dict per finished epoch."""
        self._check_training()
        loop, model = self._loop, self.run.model
        with self._opened(), self._ending("train"), torch.enable_grad():
            try:
                if not loop.finished:
                    if not model.training:
                        model.train()
                    if self._directory:
                        self._directory.begin()
                    self._state.enter()
                    loop.guard.forget()
                    loop.train(self._directory)
                    loop.feed.suspend(failed=False)
                    self._state.leave()
            except BaseException:
                loop.feed.suspend(failed=True)
                raise
            finally:
                self.run._stopping = False
        return copy.deepcopy(loop.position.history)

    def evaluate(self, data: Iterable[Any]) -> dict[str, float]:
        """Each metric's sum of totals over its sum of counts, on all ranks together."""
        _require_iterable("the data to evaluate", data)
        self._load_weights()
        with self._ending("eval"):
            means = self._loop.inference.evaluate(data)
            assert means is not None
            if self._plugins.report:
                self._plugins.report(run=self.run, event=Event("eval", "eval", dict(means)))
        return means

    def forward(self, data: Iterable[Any]) -> Iterator[dict[str, Any]]:
        """One dict of numpy arrays for each sequence of this rank's data."""
        if (function := self.run.recipe.forward) is None:
            raise EngineError("the recipe has no `forward` function")
        _require_iterable("the data to forward", data)
        self._load_weights()

        def results() -> Iterator[dict[str, Any]]:
            with self._ending("forward"):
                yield from self._loop.inference.forward(data, function)

        return results()

    def state_dict(self) -> dict[str, Any]:
        """A copy of everything needed to go on."""
        return copy.deepcopy(self._state.save())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from `state`. The global random streams are restored when training does."""
        self._state.load(copy.deepcopy(state))
        self._has_weights = True

    @property
    def _finished(self) -> bool:
        return self._loop.finished

    @contextmanager
    def _opened(self) -> Iterator[None]:
        """Hold the run directory, resumed. Entering again changes nothing."""
        outer, self._is_open = self._is_open, True
        try:
            with self._directory.opened() if self._directory and not outer else nullcontext():
                self._has_weights = True
                yield
        finally:
            self._is_open = outer

    def _load_weights(self) -> None:
        if not self._has_weights and (path := self.run.run_dir):
            if found := self._loop.ranks.on_first(lambda: newest(path)):
                self._load_for_inference(found[1])
            self._has_weights = True

    def _load_for_inference(self, checkpoint: dict[str, Any]) -> None:
        self._state.load_for_inference(checkpoint)
        self._has_weights = True

    @contextmanager
    def _ending(self, mode: Mode) -> Iterator[None]:
        """Report the end whatever happens, without letting a second error hide the first."""
        report, event = self._plugins.report or (lambda **_: None), Event("end", mode, {})
        try:
            yield
        except BaseException:
            with suppress(Exception):
                report(run=self.run, event=event)
            raise
        report(run=self.run, event=event)

    def _check_training(self) -> None:
        """Refuse now what would otherwise fail after hours."""
        run, recipe = self.run, self.run.recipe
        if recipe.train_data is None:
            raise EngineError("the recipe has no train_data")
        if not run.optimizers:
            raise EngineError("the model has no parameters to train")
        if not self._plugins.pre_step:
            self._loop.schedule.require_progress()
        several = (run.epochs or 1) > 1 and not recipe.max_updates
        uses = {"train_data": (recipe.train_data, several)}
        for name, data in eval_sets(recipe).items():
            uses[f"eval_data {name!r}"] = (data, several or bool(recipe.eval_every))
            if recipe.eval_every and data is recipe.train_data and _has_one_position(data):
                raise EngineError(
                    f"eval_data {name!r} is train_data itself, which would lose its place at each "
                    "evaluation; make a second loader"
                )
        for label, (data, repeated) in uses.items():
            _require_iterable(label, data)
            if repeated and isinstance(data, types.GeneratorType):
                raise EngineError(
                    f"{label} is a generator, which would be exhausted in epoch 2 or at its second use; "
                    "give a list, a DataLoader or an object with __iter__"
                )
            if run.world_size == 1 and not hasattr(data, "set_epoch") and length(data) == 0:
                raise EngineError(f"{label} is empty: it has no batch")


def _has_one_position(data: Any) -> bool:
    if isinstance(data, DataLoader):
        return data.persistent_workers or hasattr(data, "state_dict")
    return isinstance(data, Iterator)


def _require_iterable(label: str, data: Any) -> None:
    if isinstance(data, str | bytes) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        raise EngineError(f"{label} must be an iterable of batches, not {type(data).__name__}")
