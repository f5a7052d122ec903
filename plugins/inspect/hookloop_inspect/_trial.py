"""A few updates of the user's recipe in the real engine, with a plugin that takes notes."""

import copy
import dataclasses
import functools
import logging
import math
import sys
from collections.abc import Iterator, Mapping
from itertools import islice
from logging.handlers import BufferingHandler
from numbers import Integral
from pathlib import Path
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau

from hookloop import Engine, EngineError, Event, Recipe, Run, Stage, Step, hookimpl
from hookloop.cli import Job

from ._marks import mark, marks, random_streams, unsaved
from ._record import Record, Turn, Window

_SPARE_WINDOWS = 24  # for a loss scale to settle


def build(job: Job) -> Recipe:
    """The job's recipe, without what would draw a bar, write outside the run directory or end a trial."""
    recipe = job.recipe()
    if recipe.train_data is None:
        raise EngineError("the recipe has no train_data, so there is nothing to verify")
    for plugin in recipe.plugins:
        if plugin.name == "progress":
            plugin.live = False
    plugins = [
        each for each in recipe.plugins if not getattr(each, "tracker", False) and each.name != "earlystop"
    ]
    return _without_need_of_score(dataclasses.replace(recipe, plugins=plugins))


def _without_need_of_score(recipe: Recipe) -> Recipe:
    """The recipe with nothing that depends on `score`, which may fail on the one batch that a trial has."""
    if (score := recipe.score) is None:
        return recipe

    @functools.wraps(score)
    def score_if_possible(*arguments: Any) -> Mapping[str, Any]:
        try:
            return score(*arguments)
        except Exception:
            return {}

    def scheduler(optimizer: torch.optim.Optimizer) -> Any:
        assert recipe.lr_scheduler
        made = recipe.lr_scheduler(optimizer)
        return LambdaLR(optimizer, lambda _: 1) if isinstance(made, ReduceLROnPlateau) else made

    return dataclasses.replace(
        recipe, score=score_if_possible, monitor=None, lr_scheduler=recipe.lr_scheduler and scheduler
    )


def parameter_names(run: Run) -> dict[torch.nn.Parameter, str]:
    """The names of the model's parameters, and made-up ones for any others that an optimizer has."""
    names = {parameter: name for name, parameter in run.model.named_parameters()}
    for number, parameter in enumerate(_owned(run)):
        names.setdefault(parameter, f"the optimizers' parameter {number}")
    return names


def _owned(run: Run) -> list[torch.nn.Parameter]:
    return [
        each for optimizer in run.optimizers for group in optimizer.param_groups for each in group["params"]
    ]


def _parameters_behind(loss: torch.Tensor) -> Iterator[torch.nn.Parameter]:
    waiting, seen = [loss.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            if isinstance(leaf := getattr(node, "variable", None), torch.nn.Parameter):
                yield leaf


def train(job: Job, folder: Path, updates: int, windows: int | None = None) -> Record:
    """Train until so many updates have been made, or for so many windows."""
    recipe = _shortened(build(job), updates)
    notes = _Notes(
        list(recipe.plugins), math.inf if windows else updates, windows or updates + _SPARE_WINDOWS
    )
    logger, warnings = logging.getLogger("hookloop"), BufferingHandler(sys.maxsize)
    warnings.setLevel(logging.WARNING)
    logger.addHandler(warnings)
    try:
        Engine(
            recipe, plugins=[notes], without=job.without, device=job.device, run_dir=folder, seed=job.seed
        ).train()
    except EngineError as error:  # the folder is about to go, so it is no use to say what was saved there
        error.args = ("\n".join(line for line in str(error).splitlines() if str(folder) not in line),)
        raise
    finally:
        logger.removeHandler(warnings)
    notes.record.warnings = [
        each.getMessage() for each in warnings.buffer if each.name != "hookloop.progress"
    ]
    return notes.record


def _shortened(recipe: Recipe, updates: int) -> Recipe:
    """The recipe for a trial, which evaluates one batch after each window and soon ends an epoch."""
    heads = first_eval_batches(recipe)
    changes: dict[str, Any] = {"eval_data": heads, "eval_every": 1 if heads else None}
    data: Any = recipe.train_data
    several = recipe.epochs > 1 if recipe.epochs else recipe.max_updates is not None
    # Data that keeps its position cannot be cut short behind the engine's back.
    if several and not hasattr(data, "state_dict"):
        accumulate = recipe.accumulate(1) if callable(recipe.accumulate) else recipe.accumulate
        if isinstance(accumulate, Integral):  # what is not is the engine's to refuse
            changes["train_data"] = _with_short_epochs(data, max(updates // 2, 1) * int(accumulate))
    return dataclasses.replace(recipe, **changes)


def first_eval_batches(recipe: Recipe) -> dict[str, Any] | None:
    """The recipe's `eval_data`, with one batch in each set."""
    if recipe.eval_data is None:
        return None
    sets = recipe.eval_data if isinstance(recipe.eval_data, Mapping) else {"dev": recipe.eval_data}
    # An iterator may have too few batches for many evaluations, and would be found exhausted.
    return {name: list(islice(d, 1)) if isinstance(d, Iterator) else _Head(d, 1) for name, d in sets.items()}


def _with_short_epochs(data: Any, batches: int) -> Any:
    try:
        if len(data) <= batches:
            return data
    except Exception:  # a stream has no length, and perhaps no next epoch
        return data
    if not getattr(data, "persistent_workers", False):
        return _ShortEpochs(data, batches)
    # The engine has to see this loader as it is, so its sampler is cut short instead.
    if data.batch_sampler is not None:
        data = copy.copy(data)
        vars(data)["batch_sampler"] = _ShortEpochs(data.batch_sampler, batches)
    return data


class _Head:
    """The first batches of each pass."""

    def __init__(self, loader: Any, batches: int) -> None:
        self.loader, self._batches = loader, batches

    def __iter__(self) -> Iterator[Any]:
        return islice(self.loader, self._batches)


class _ShortEpochs(_Head):
    """Data whose epochs end early. It keeps the true length, so that a schedule sees the true progress."""

    def __len__(self) -> int:
        return len(self.loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)


class _Notes:
    """The plugin that records a trial, and stops it."""

    name = "verify"

    def __init__(self, plugins: list[Any], updates: float, windows: int) -> None:
        self.record = Record()
        self._plugins, self._updates, self._windows = plugins, updates, windows
        self._window: Window | None = None
        self._turn: Turn | None = None

    @hookimpl
    def grad_transforms(self, run: Run) -> list[tuple[Stage, Any]]:
        self._names = parameter_names(run)
        owned, record = set(_owned(run)), self.record
        for parameter, name in self._names.items():
            trained = record.trained if parameter in owned else record.unowned
            (trained if parameter.requires_grad else record.frozen).append(name)
        record.by_optimizer = [
            [self._names[each] for group in optimizer.param_groups for each in group["params"]]
            for optimizer in run.optimizers
        ]
        record.start = marks(run.model.state_dict())
        record.device, record.threads = run.device.type, torch.get_num_threads()
        return [(Stage.INSPECT, self._note_gradients)]

    @hookimpl(wrapper=True)
    def pre_step(self, run: Run, step: Step) -> Any:
        if step.mode != "train":
            return (yield)
        if self._window is None:
            self._window = Window(run.epoch, unsaved(run, self._plugins) | random_streams(run.device))
            self.record.windows.append(self._window)
        parts, name = self._window.parts, f"batch {step.index + 1}"
        parts.setdefault("batch", {}).update(marks(step.batch, name))
        result = yield
        parts.setdefault("input", {}).update(marks(step.batch, name))
        return result

    @hookimpl
    def run_ctx(self, run: Run) -> None:
        """When the step goes on after a turn, the weights are as that turn has left them."""
        if self._turn and "gradient" in self._turn.parts:
            self._turn.parts["weights"] = marks(run.model.state_dict())
            self._turn = None

    @hookimpl(wrapper=True)
    def backward(self, step: Step, loss: torch.Tensor) -> Any:
        if step.turn is not None and self._window:
            if self._turn is None or self._turn.name != step.turn:
                self._turn = Turn(step.turn, {"loss": {}})
                self._window.turns.append(self._turn)
            self._turn.parts["loss"].setdefault(f"batch {step.index + 1}", mark(loss))
        for parameter in _parameters_behind(loss):
            if parameter not in self._names:
                self._names[parameter] = f"one of shape {tuple(parameter.shape)}"
                self.record.strays.append(self._names[parameter])
        return (yield)

    def _note_gradients(self, step: Step, parameters: list[torch.nn.Parameter]) -> None:
        assert self._window
        gradient = {self._names.get(each, "?"): mark(each.grad) for each in parameters}
        if step.turn is None:
            self._window.parts["gradient"] = gradient
        elif self._turn:
            self._turn.parts["gradient"] = gradient

    @hookimpl(trylast=True)
    def report(self, run: Run, event: Event) -> None:
        windows = self.record.windows
        if event.kind == "eval":
            scores = marks({key: value for key, value in event.metrics.items() if key.endswith("/loss")})
            if windows:
                windows[-1].parts["evaluation"] = scores
            else:
                self.record.late_evaluation = scores
        elif (event.kind, event.mode) == ("step", "train") and self._window:
            self._window.skipped = event.skipped
            for turn in self._window.turns:
                turn.skipped = f" in turn {turn.name!r}" in (event.skipped or "")
            for key in "lr", "loss":
                names = {f"{turn.name}/{key}": f"{turn.name}/{key}" for turn in self._window.turns} or {
                    "": key
                }
                self._window.parts[key] = {
                    name: mark(event.metrics.get(each)) for name, each in names.items()
                }
            self._window.parts["weights"] = marks(run.model.state_dict())
            self._window = self._turn = None
            enough = run.updates >= self._updates and not self.record.never_applied()
            if enough or len(windows) >= self._windows:
                self.record.stopped = True
                run.request_stop()
