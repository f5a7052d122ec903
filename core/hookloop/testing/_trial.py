"""The tiny training problem, runs of it with the plugin under test, and comparing their outcomes."""

import contextlib
import copy
import itertools
import sys
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._api.hooks import hookimpl
from .._api.recipe import Mean, Recipe
from .._api.run import Event
from .._base import rng
from .._base.containers import map_tensors
from .._base.errors import EngineError
from .._base.shards import whole
from .._engine import Engine
from .._plugins import registry

EPOCHS, BATCHES, ROWS = 3, 4, 6
WEIGHTS, EVALUATION, FORWARD = "the weights", "the evaluation loss", "the outputs of forward"
MOMENTS, STATE, LOGGED = "the optimizer's state", "the plugin's state_dict()", "the logged "

Batch = dict[str, Any]
Outcome = dict[str, Any]
"""Everything that a run gave, under the words that a message uses for it."""


class Fault(Exception):
    """What a check has found."""


class Refusal(Exception):
    """The plugin has refused a recipe at start, which is its right."""


@contextlib.contextmanager
def may_refuse() -> Iterator[None]:
    """A context in which an `EngineError` is a refusal. Any other exception is a crash."""
    try:
        yield
    except EngineError as error:
        raise Refusal(f"refused at start: {error}") from None


def batches(count: int = BATCHES, seed: int = 0) -> list[Batch]:
    inputs = 3 * torch.randn(count * ROWS, 5, generator=torch.Generator().manual_seed(seed))
    return [
        {
            "inputs": inputs[rows],
            "labels": inputs[rows, :3].argmax(1),
            "seq_idx": rows,
            "num_seqs": len(inputs),
        }
        for rows in torch.arange(len(inputs)).split(ROWS)
    ]


def classify(model: nn.Module, batch: Batch) -> Mean:
    total = nn.functional.cross_entropy(model(batch["inputs"]), batch["labels"], reduction="sum")
    return Mean(total, len(batch["labels"]))


def _forward(model: nn.Module, batch: Batch) -> Any:
    return model(batch["inputs"])


def optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=0.03)


def maker(plugin: object) -> Callable[[], Any]:
    """A function that gives a fresh plugin, from any of the forms that `check_plugin` takes."""
    if isinstance(plugin, str):
        return partial(installed, plugin)
    if isinstance(plugin, type) or (callable(plugin) and not hasattr(plugin, "name")):
        return plugin
    return partial(_copy, plugin)


def installed(name: str, /, **options: Any) -> Any:
    return registry.require_name(registry.load(name)(**options), name)


def _copy(plugin: Any) -> Any:
    try:
        return copy.deepcopy(plugin)
    except Exception as error:
        raise Fault(f"the instance cannot be copied ({error}); give a function that makes one") from None


def _copied(state: Any) -> Any:
    return copy.deepcopy(map_tensors(whole, state))


@dataclass
class Recorder:
    """Keeps each training window's metrics, and asks for a stop after the listed batches."""

    name = "(recorder)"
    stops: Collection[int] = ()
    windows: list[dict[str, float]] = field(default_factory=list)

    @hookimpl
    def report(self, run: Any, event: Event) -> None:
        if (event.kind, event.mode) == ("step", "train"):
            self.windows.append(dict(event.metrics))
            if run.global_train_step in self.stops:
                run.request_stop()


@dataclass
class Trial:
    """One engine, with a fresh instance of the plugin."""

    engine: Engine
    plugin: Any
    recorder: Recorder

    def weights(self) -> dict[str, Tensor]:
        return {name: whole(value).clone() for name, value in self.engine.run.model.state_dict().items()}

    def evaluate(self) -> float:
        return self.engine.evaluate(batches(2, seed=1))["loss"]

    def forward(self) -> list[Any]:
        return [row["output"] for row in self.engine.forward(batches(2, seed=1))]

    def train(self) -> Outcome:
        history = self.engine.train()
        windows, run = self.recorder.windows, self.engine.run
        states = {weight: state for each in run.optimizers for weight, state in each.state.items()}
        outcome = {
            WEIGHTS: self.weights(),
            MOMENTS: _copied([states.get(weight) for weight in run.model.parameters()]),
            "the training loss": [window.get("loss") for window in windows],
            "the learning rate": [window.get("lr") for window in windows],
            "the epochs' dev/loss": [epoch.get("dev/loss") for epoch in history],
            "the global random generators": self.engine.state_dict()["ranks"][run.rank]["random"],
            STATE: _copied(getattr(self.plugin, "state_dict", dict)()),
        }
        for key in sorted({key for window in windows for key in window} - {"loss", "lr"}):
            outcome[f"{LOGGED}{key!r}"] = [window.get(key) for window in windows]
        return outcome

    def use(self) -> Outcome:
        return {EVALUATION: self.evaluate(), FORWARD: self.forward()}

    def outcome(self) -> Outcome:
        return self.train() | self.use()


@dataclass
class Subject:
    """The plugin under test."""

    make: Callable[[], Any]
    beside: Sequence[Callable[[], Any]]
    folder: Path
    _numbers: "itertools.count[int]" = field(default_factory=itertools.count)

    def trial(
        self,
        *,
        before: Sequence[object] = (),
        after: Sequence[object] = (),
        recorder: Recorder | None = None,
        absent: bool = False,
        run_dir: str | None = None,
        seed: int = 0,
        global_seed: int = 0,
        **fields: Any,
    ) -> Trial:
        """Build an engine, as a command does: seed, make the recipe, make the plugins."""
        rng.seed_all(global_seed)
        model = nn.Sequential(
            nn.Linear(5, 16), nn.LayerNorm(16), nn.GELU(), nn.Dropout(0.2), nn.Linear(16, 3)
        )
        usual: dict[str, Any] = {
            "step": classify,
            "forward": _forward,
            "optimizer": optimizer,
            "epochs": EPOCHS,
        }
        usual |= {"train_data": batches(), "eval_data": batches(2, seed=1)}
        recipe = Recipe(model=model, **usual | fields)
        tested = [] if absent else [self.make()]
        recorder = recorder or Recorder()
        plugins = [*before, *tested, *(make() for make in self.beside), recorder, *after]
        folder = self.folder / (run_dir or str(next(self._numbers)))
        engine = Engine(recipe, plugins=plugins, device="cpu", run_dir=folder, seed=seed)
        return Trial(engine, tested[0] if tested else None, recorder)


def same(first: Any, second: Any, tolerance: float = 0.0) -> bool:
    """Whether two nested values are equal, bit for bit without a tolerance. NaN equals NaN."""
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(same(first[k], second[k], tolerance) for k in first)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(partial(same, tolerance=tolerance), first, second))
    numeric = Tensor | np.ndarray | float
    if isinstance(first, numeric) and isinstance(second, numeric):
        one, other = (
            each if isinstance(each, Tensor) else torch.tensor(np.array(each)) for each in (first, second)
        )
        if (one.shape, one.dtype) != (other.shape, other.dtype):
            return False
        return torch.allclose(one, other, rtol=tolerance, atol=tolerance, equal_nan=True)
    return type(first) is type(second) and bool(first == second)


def differences(first: Outcome, second: Outcome, tolerance: float = 0.0) -> list[str]:
    return [label for label in first | second if not same(first.get(label), second.get(label), tolerance)]


def results(outcome: Outcome) -> Outcome:
    """The outcome without the plugin's state and logs, which may hold a clock's readings."""
    return {label: value for label, value in outcome.items() if not label.startswith((STATE, LOGGED))}


def require_same(first: Outcome, second: Outcome, when: str, tolerance: float = 0.0) -> None:
    if labels := differences(first, second, tolerance):
        raise Fault(f"{when} changed {', '.join(labels[:3])}{' and more' if labels[3:] else ''}")


def explain(error: Exception) -> str:
    """The words for an exception. One that is no `Fault` gets its type and the plugin's line."""
    if isinstance(error, Fault):
        return str(error)
    text = str(error) if isinstance(error, EngineError) else f"{type(error).__name__}: {error}"
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in {"hookloop", "pluggy", "torch", "numpy", *sys.stdlib_module_names}:
            return f"{text}\nin {frame.f_code.co_qualname}, at {frame.f_code.co_filename}:{line}"
    return text
