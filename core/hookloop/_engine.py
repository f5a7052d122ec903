"""The engine, through which a program trains, evaluates and runs a recipe's model."""

from __future__ import annotations

import copy
import os
import weakref
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import torch

from ._api.checkpoints import Checkpoints
from ._api.recipe import Recipe
from ._api.run import Event
from ._base.device import as_current, each_as_current
from ._base.errors import EngineError
from ._base.loaders import require_iterable
from ._inference.origin import Loaded
from ._persistence import choice
from ._plugins.manager import Trace
from ._stepwise import ThreadModes, stepwise
from ._training import Training, reporting_end
from ._wiring import Options, assemble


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
        options = Options(
            plugins=plugins,
            without={without} if isinstance(without, str) else set(without),
            device=device,
            run_dir=None if run_dir is None else Path(run_dir).expanduser().absolute(),
            checkpoints=checkpoints,
            seed=int(seed),
            trace=trace,
            settings=settings or {},
        )
        self._parts, self._without = assemble(recipe, options), options.without
        self._training = Training(self._parts)
        self._steps: weakref.ref[Generator[Event]] | None = None
        """Weak, so that a `break` out of `for event in engine.steps()` closes the iterator."""
        self.run = self._parts.run

    @property
    def done(self) -> bool:
        """Whether `train()` has nothing left to do."""
        return self._training.done

    @contextmanager
    def open(self, *, reopen: bool = False) -> Iterator[None]:
        """Refuse what could not train, then lock the run directory and resume from it.

        `train()` does this itself. Enter it first to look at the resumed run, or to write into its directory.
        """
        with as_current(self.run.device), self._training.open(reopen=reopen):
            yield

    def train(self, *, reopen: bool = False) -> list[dict[str, Any]]:
        """Train until the recipe is done or a stop is requested. Returns a dict for each finished epoch.

        `reopen` goes on with a run that `run.finish` has ended.
        """
        self._close_steps()
        windows = self._training.windows(reopen=reopen, pausing=False)
        with ThreadModes(self.run.device).in_force(), closing(windows):
            for _ in windows:
                pass
        return copy.deepcopy(self._parts.loop.epoch.history)

    def steps(self, *, reopen: bool = False) -> Generator[Event]:
        """An iterator that trains as `train()` does, and yields each window's event of the kind "step".

        Between two events the caller may evaluate, save or use the model, which does not change what is
        trained. Closing the iterator is a stop with a checkpoint.
        """
        self._close_steps()
        windows = self._training.windows(reopen=reopen, pausing=True)
        steps = stepwise(windows, ThreadModes(self.run.device), self.run.request_stop)
        self._steps = weakref.ref(steps)
        return steps

    def _close_steps(self) -> None:
        if self._steps and (steps := self._steps()):
            steps.close()

    def save(self) -> Path:
        """Write a checkpoint into the run directory now, and return its path. All ranks call this."""
        with ThreadModes(self.run.device).in_force():
            return self._training.save()

    def evaluate(self, data: Iterable[Any]) -> dict[str, float]:
        """Each metric's sum of totals over its sum of counts, and the scores, on all ranks together."""
        self._before_inference("the data to evaluate", data)
        run, hooks = self.run, self._parts.hooks
        with as_current(run.device), reporting_end(run, hooks, "eval"):
            means = self._parts.evaluator.evaluate(data)
            hooks.report(run=run, event=Event("eval", "eval", dict(means)))
        return means

    def forward(self, data: Iterable[Any], *, collect: bool = False) -> Iterator[dict[str, Any]]:
        """One dict of numpy arrays for each sequence of this rank's data.

        With `collect` all ranks call this and divide the data, and rank 0 gets all rows in its order.
        """
        if self.run.recipe.forward is None:
            raise EngineError("the recipe has no `forward` function")
        self._before_inference("the data to forward", data)

        def results() -> Generator[dict[str, Any]]:
            with reporting_end(self.run, self._parts.hooks, "forward"):
                yield from self._parts.evaluator.forward(data, collect)

        return each_as_current(self.run.device, results())

    def _before_inference(self, label: str, data: Any) -> None:
        parts = self._parts
        require_iterable(label, data)
        parts.loop.source.lend(data)
        if parts.origin.now == "recipe" and parts.directory and parts.directory.has_checkpoint():
            assert self.run.run_dir
            self._load(self.run.run_dir, "last")
        elif parts.origin.now == "recipe":
            parts.origin.set("other")  # a checkpoint that appears later does not change what is evaluated

    def load(self, run_dir: str | os.PathLike[str], checkpoint: str | os.PathLike[str] = "last") -> None:
        """Take what `evaluate` and `forward` need from a run's checkpoint. The run may be training."""
        self._close_steps()
        self._load(Path(run_dir).expanduser(), os.fspath(checkpoint))

    def _load(self, folder: Path, which: str) -> None:
        parts = self._parts
        state = parts.ranks.on_first(lambda: choice.weights(folder, which, self._without))
        parts.state.load_for_inference(parts.state.plugins.without_trackers(state))
        parts.origin.set(Loaded(folder.absolute(), which, is_scored=state["scored"] is not None))

    def state_dict(self) -> dict[str, Any]:
        """A copy of everything needed to go on, on the CPU. The ranks of a sharded run call it together."""
        if loaded := self._parts.origin.loaded:
            return choice.whole(loaded.run_dir, loaded.checkpoint)
        return self._training.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from `state`. The global random streams are restored when training goes on."""
        self._close_steps()
        self._training.load(copy.deepcopy(state))
