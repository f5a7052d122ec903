"""What surrounds the loop whenever training starts: the resume, modes, random streams and pauses."""

from __future__ import annotations

import logging
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from torch import nn

from ._api.failures import note_position
from ._api.preflight import require_trainable, require_wide_weights, warn_of_eval_mode
from ._api.run import Event, Mode, Run
from ._base import rng
from ._base.errors import EngineError
from ._base.modes import enter_train_mode, modes_of, restoring_modes, set_modes
from ._base.state_dicts import on_cpu
from ._optim.gradients import parameters_of
from ._optim.modes import has_modes
from ._persistence.choice import whole
from ._plugins.manager import Hooks
from ._wiring import Parts

log = logging.getLogger("hookloop")


class Training:
    """Starts, pauses and saves the training of one engine."""

    def __init__(self, parts: Parts) -> None:
        self._parts, self._run = parts, parts.run
        self._is_running = False
        self._opened, self._lock = 0, ExitStack()
        """How many `open` contexts there are, and the run directory's lock, which the last one gives up."""
        self._trains_in_eval_mode = False
        """Whether a plugin or the step function has put the whole model in eval mode, and so it stays."""
        self._paused_modes: dict[nn.Module, bool] | None = None
        """Each module's mode in training, while the caller of `Engine.steps` has the model."""

    def __del__(self) -> None:
        self._parts.loop.source.close()

    @property
    def done(self) -> bool:
        self._parts.edits.take_up(self._run)
        return self._parts.loop.epoch.run_is_done or self._run.finished is not None

    @contextmanager
    def open(self, *, reopen: bool = False, quiet: bool = False) -> Iterator[None]:
        """Refuse what could not train, lock the run directory and resume from it. It can be nested."""
        self._opened += 1
        try:
            if self._opened == 1:
                resumed = self._resume()
                if not quiet:
                    self._announce(resumed, reopen)
            yield
        finally:
            self._opened -= 1
            if not self._opened:  # an iterator from `Engine.steps` may outlast the context that it began in
                self._lock.close()

    def _resume(self) -> bool:
        """Check the recipe, take the lock and load the newest checkpoint. Returns whether there is one."""
        parts, run, found = self._parts, self._run, False
        parts.edits.take_up(run)
        require_trainable(run)
        if not {"pre_train", "pre_step"} & parts.hooks.implemented.keys():
            parts.loop.schedule.require_progress()
        if parts.directory:
            parts.state.require_savable()
            trusted = parts.origin.now == "training"
            self._refuse_going_back()
            found = self._lock.enter_context(parts.directory.open(self.load, trust_memory=trusted))
        if parts.has_skipped_init and parts.origin.now == "recipe":
            raise EngineError(
                f"the checkpoints in {run.run_dir} have gone since this engine was made, "
                "and it has not called the recipe's init; make a new engine"
            )
        if not parts.origin.loaded:
            parts.origin.set("training")
        return found

    def _refuse_going_back(self) -> None:
        """Refuse to resume after `Engine.load` of an older checkpoint of this run, which that would undo."""
        loaded, directory, run_dir = self._parts.origin.loaded, self._parts.directory, self._run.run_dir
        is_own = loaded and run_dir and loaded.run_dir.resolve() == run_dir.resolve()
        if loaded and directory and is_own and loaded.checkpoint.partition(":")[0] != "last":
            directory.require_newest()

    def _announce(self, resumed: bool, reopen: bool) -> None:
        if reopen:
            self._parts.loop.requests.finished = None
        if (reason := self._run.finished) is not None:
            log.warning("the run has finished: %s. To go on, give --reopen or train(reopen=True)", reason)
        elif resumed and self._parts.directory:
            self._parts.directory.announce(self.done)

    def load(self, state: dict[str, Any]) -> None:
        """Go on from a whole checkpoint."""
        parts = self._parts
        parts.state.load_state_dict(state)
        self._trains_in_eval_mode = not self._run.model.training
        if parts.origin.now != "training":
            parts.origin.set("other")

    def _complete_load(self) -> None:
        """After `Engine.load`, which takes only what inference needs, load the rest of its checkpoint."""
        if loaded := self._parts.origin.loaded:
            state = self._parts.ranks.on_first(lambda: whole(loaded.run_dir, loaded.checkpoint))
            self.load(self._parts.state.plugins.without_trackers(state))
            self._parts.origin.set("training")

    def windows(self, *, reopen: bool, pausing: bool) -> Generator[Event]:
        """Train, and yield each window's event. With `pausing`, the caller may use the model in between."""
        parts, run = self._parts, self._run
        with self.open(reopen=reopen), reporting_end(run, parts.hooks, "train", lambda: self.done):
            self._complete_load()
            if reopen:
                parts.loop.requests.finished = None
            try:
                if not self.done:
                    with self._running(), closing(parts.loop.steps()) as events:
                        for event in events:
                            with self._paused() if pausing else _NO_PAUSE:
                                yield event
                    if run.finished and run.rank == 0:
                        log.info("finished at step %d: %s", run.global_train_step, run.finished)
            finally:
                parts.loop.requests.stop = False
            if self.done and run.recipe.on_nonfinite != "ignore":
                parts.weight_check.passes()

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Give the model and the random streams to the loop."""
        parts, run = self._parts, self._run
        parts.scored.leave()
        if not run.model.training and not self._trains_in_eval_mode:
            enter_train_mode(run.model, parameters_of(run.optimizers))
        for optimizer in filter(has_modes, run.optimizers):
            optimizer.train()  # type: ignore[attr-defined]
        with parts.directory.training() if parts.directory else nullcontext():
            parts.rng.resume()
            self._is_running = True
            try:
                self._start()
                yield
                parts.loop.source.suspend(failed=False)
            except BaseException as error:
                self._fail(error)
                raise
            finally:
                self._is_running = False
                parts.rng.suspend(done=parts.loop.epoch.run_is_done or run.finished is not None)
        self._trains_in_eval_mode = not run.model.training
        if run.world_size > 1:
            parts.state.ranks.gather()  # so that any one rank can give the whole state

    def _start(self) -> None:
        parts, run = self._parts, self._run
        with rng.undisturbed(run.device):  # a run that is resumed calls it more often than a whole one
            parts.hooks.pre_train(run=run)
        if not parts.trains_in_16_bits:
            require_wide_weights(run)
        warn_of_eval_mode(run)
        if parts.directory or run.recipe.on_nonfinite != "ignore":
            parts.weight_check.start()
        parts.loop.nonfinite.start()
        parts.loop.strategy.start()

    def _fail(self, error: BaseException) -> None:
        parts = self._parts
        note_position(error, self._run)
        parts.ranks.note_failure()
        parts.loop.source.suspend(failed=True)
        # An interrupt keeps the work since the last checkpoint, but ranks may get it at different points.
        if not isinstance(error, KeyboardInterrupt | GeneratorExit) or self._run.world_size > 1:
            parts.origin.set("other")

    @contextmanager
    def _paused(self) -> Iterator[None]:
        """Give the model and the random streams to the caller, and take them back as they were."""
        parts = self._parts
        modes = self._paused_modes = modes_of(self._run.model)
        parts.loop.source.pause()
        parts.rng.suspend()
        try:
            yield
        finally:
            self._paused_modes = None
        parts.scored.leave()  # the caller may have left a pass of `forward` unfinished
        set_modes(modes)
        parts.rng.resume()
        parts.edits.take_up(self._run)

    @contextmanager
    def _as_trained(self) -> Iterator[None]:
        """A context in which the model has training's weights and modes, whatever the caller has done."""
        with self._parts.scored.suspended(), restoring_modes(self._run.model):
            set_modes(self._paused_modes or {})
            yield

    def state_dict(self) -> dict[str, Any]:
        with self._as_trained():
            return on_cpu(self._parts.state.whole_state_dict(), independent=True)

    def save(self) -> Path:
        """Write a checkpoint now, and wait until it is on disk."""
        parts, directory = self._parts, self._parts.directory
        if directory is None:
            raise EngineError(
                "save() needs an Engine with a run_dir; state_dict() gives the state without one"
            )
        if self._paused_modes is not None:
            parts.loop.agree()
            with self._as_trained():
                return directory.save_now()
        if self._is_running:
            raise EngineError(
                "save() cannot be called from a hook or another thread; call run.request_save()"
            )
        # Opening the directory loads its checkpoint over a state that training has not left.
        held = self.state_dict() if parts.origin.now == "other" and directory.has_checkpoint() else None
        with self.open(quiet=True):
            if held:
                self.load(held)
                directory.keep_metrics()
            self._complete_load()
            parts.weight_check.start()
            with self._as_trained():
                if not self._run.model.training and not self._trains_in_eval_mode:
                    enter_train_mode(self._run.model, parameters_of(self._run.optimizers))
                return directory.save_now()


_NO_PAUSE = nullcontext()


@contextmanager
def reporting_end(
    run: Run, hooks: Hooks, mode: Mode, is_done: Callable[[], bool] = lambda: True
) -> Iterator[None]:
    """Report the event "end" whatever happens, without letting a second error hide the first."""
    try:
        yield
    except BaseException as error:
        closed = isinstance(error, GeneratorExit)
        with suppress(Exception):
            hooks.report(run=run, event=Event("end", mode, {}, outcome="stopped" if closed else "failed"))
        raise
    hooks.report(run=run, event=Event("end", mode, {}, outcome="done" if is_done() else "stopped"))
