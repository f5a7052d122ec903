"""The checkpoint store that is a run directory: resuming from it, writing into it, and pruning it."""

from __future__ import annotations

import dataclasses
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from .._api.checkpoints import Checkpoints
from .._api.recipe import Recipe, eval_sets
from .._api.run import Run
from .._base import rng
from .._base.atomic import remove_leftovers
from .._base.errors import EngineError, suggest
from .._base.ranks import Ranks
from .._base.state_dicts import on_cpu
from .._loop.seams import CheckpointStore
from .._nonfinite.weights import WeightCheck
from .._plugins.manager import Hooks, Trace
from . import archive, checkpoints, shard_files
from .background import BackgroundWriter
from .frozen import FrozenWeights
from .index import Index
from .lock import locked, require_held
from .metrics_file import MetricsFile, set_aside
from .run_files import checkpoint_path, list_checkpoints
from .state import TrainingState, require_safe, without_history

log = logging.getLogger("hookloop")


class RunDirectory(CheckpointStore):
    """Saves into a run directory. Every rank calls these methods, and only the first touches the files."""

    def __init__(
        self,
        run: Run,
        policy: Checkpoints,
        ranks: Ranks,
        hooks: Hooks,
        metrics_file: MetricsFile,
        state: TrainingState,
        weight_check: WeightCheck,
        traced: Trace,
    ) -> None:
        assert run.run_dir is not None
        policy = _following_monitor(policy, run.recipe)
        self._run, self._path, self._policy, self._ranks = run, run.run_dir, policy, ranks
        self._hooks, self._metrics_file = hooks, metrics_file
        self._state, self._weight_check = state, weight_check
        self._traced_save = traced("saving", "(engine)", self._save)
        self._index = Index(policy)
        self._steps: list[int] = []
        """The steps that have a checkpoint file."""
        self._frozen = (
            FrozenWeights(run) if not policy.frozen and (ranks.rank == 0 or ranks.sharding) else None
        )
        self._writer: BackgroundWriter | None = None
        self._saved: object = None
        """The `_moment` and `run.finished` of the checkpoint that was last saved or loaded."""
        self._saved_at = time.monotonic()
        self._may_be_edited = False
        """Whether the caller of `Engine.save` has had the model since the last save."""
        self._warned = False
        self._has_trained = self._is_training = False

    @contextmanager
    def open(self, load: Callable[[dict[str, Any]], None], *, trust_memory: bool) -> Iterator[bool]:
        """Lock the directory, and `load` its newest checkpoint. Gives whether there is one.

        With `trust_memory`, the checkpoint that this engine has last saved or loaded is not loaded again,
        which would undo the caller's edits and the work since.
        """
        with ExitStack() as stack:
            checkpoint = self._newest(stack)
            self._steps = self._list_steps()
            if checkpoint is not None and not (trust_memory and self._is_own(checkpoint)):
                load(checkpoint)
                self._resume_index(checkpoint)
                self._saved = _moment(self._state.position.state_dict()), self._run.finished
            found = checkpoint is not None
            del checkpoint  # or a second copy of the weights would live as long as the run
            yield found

    def _list_steps(self) -> list[int]:
        return self._ranks.on_first(lambda: list(list_checkpoints(self._path)))

    def _resume_index(self, checkpoint: dict[str, Any]) -> None:
        if "directory" not in checkpoint:  # it is a `state_dict()` that someone has put there
            self._index = Index(self._policy)
        elif (spare := self._index.resume(checkpoint["directory"], self._steps)) and self._ranks.rank == 0:
            log.warning(
                "the options for keeping checkpoints have changed. What the earlier ones kept stays, "
                "and you may remove these if you do not need them: %s",
                ", ".join(str(checkpoint_path(self._path, step)) for step in spare),
            )

    def _is_own(self, checkpoint: dict[str, Any]) -> bool:
        position = checkpoint["position"]
        is_behind = self._state.position.state_dict()["windows"] < position["windows"]
        return self._saved == (_moment(position), checkpoint["finished"]) and not is_behind

    def announce(self, done: bool) -> None:
        run = self._run
        if done:
            log.warning("the run in %s is already finished; raise epochs or max_updates to go on", self._path)
        else:
            log.info("resuming %s after step %d, in epoch %d", self._path, run.global_train_step, run.epoch)

    def has_checkpoint(self) -> bool:
        return bool(self._list_steps())

    def _newest(self, stack: ExitStack) -> dict[str, Any] | None:
        def read() -> dict[str, Any] | None:
            found = self._claim(stack)
            return found and checkpoints.assembled(found[1])

        return self._ranks.on_first(read)

    def _claim(self, stack: ExitStack, *, lazily: bool = False) -> tuple[int, dict[str, Any]] | None:
        """Take the lock, clear away what a killed job has left, and read the newest usable checkpoint."""
        try:
            (self._path / "checkpoints").mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(self._path))
            remove_leftovers(self._path / "checkpoints")
            shard_files.remove_orphans(self._path / "checkpoints")
            if (found := checkpoints.newest(self._path, lazily=lazily)) is None:
                if not self._has_trained:  # or else this engine goes on from memory, and they are its own
                    self._set_metrics_aside()
                return None
            for step, path in list_checkpoints(self._path).items():
                if step > found[0]:  # out of the way, or they would count as the last ones
                    path.replace(path.with_suffix(".damaged"))
        except OSError as error:
            raise EngineError(f"cannot use the run directory {self._path}: {error}") from error
        return found

    def _set_metrics_aside(self) -> None:
        if kept := set_aside(self._path / "metrics.jsonl"):
            log.warning(
                "%s has no checkpoint, so the run starts over; its metrics so far are in %s",
                self._path,
                kept.name,
            )

    def require_newest(self) -> None:
        """Refuse to go on from a state that is older than the directory's newest checkpoint."""
        step, newest = self._run.global_train_step, max(self._list_steps(), default=0)
        if step < newest:
            raise EngineError(
                f"the engine holds step {step}, and going back would abandon the checkpoints up to step "
                f"{newest} in {self._path}. Make it a branch: use engine run --from, or load the checkpoint "
                "into an Engine with a new run_dir. To go on from the newest instead, load that one first"
            )

    @contextmanager
    def training(self) -> Iterator[None]:
        """A context for the loop. When it is left, every checkpoint is on disk."""
        self.require_newest()
        self._saved_at, self._has_trained = time.monotonic(), True
        self._ranks.on_first(lambda: self._metrics_file.open(self._index.metrics_bytes))
        self._writer = BackgroundWriter() if self._policy.background else None
        self._is_training = True
        try:
            yield
            self._wait_for_write()
        except BaseException as error:
            if isinstance(error, Exception):
                self._saved = None  # a write may have failed
            with suppress(Exception):  # the first error is the one to read
                self._finish_write()
            with suppress(Exception):  # the engine may go on from memory
                self.keep_metrics()
            self._point_to_sound_checkpoint()
            raise
        finally:
            self._writer, self._is_training = None, False

    def keep_metrics(self) -> None:
        """Keep all of metrics.jsonl when training goes on, and not only what the newest checkpoint saw."""
        self._index.metrics_bytes = self._metrics_file.flush() if self._ranks.rank == 0 else 0

    def is_due(self, windows: int) -> bool:
        if self._poll_write():
            return True  # all ranks then come to `save`, which raises it
        every, minutes = self._policy.every, self._policy.minutes
        if every and windows % every == 0:
            return True
        return minutes is not None and time.monotonic() - self._saved_at >= minutes * 60

    def _poll_write(self) -> bool:
        """Finish a write that has ended in the background. Returns True if it has failed."""
        if self._writer and self._writer.has_ended:
            if self._writer.has_failed:
                return True
            self._finish_write()
        return False

    def is_best(self, step: int, scores: dict[str, float]) -> bool:
        self._index.scores[step] = dict(scores)  # even without a file, so that `best` can tell what is gone
        return step in self._index.best([*self._steps, step])

    def save(self, scores: dict[str, float] | None = None) -> None:
        self._traced_save(scores)

    def save_now(self) -> Path:
        """Save even if training has not moved since the last save, and wait until the file is on disk."""
        self.require_newest()
        self._saved = None
        self.save()
        if self._saved is None:
            raise EngineError("the weights are not finite, so no checkpoint was saved")
        self._may_be_edited = True
        self._wait_for_write()
        return checkpoint_path(self._path, self._run.global_train_step)

    def _save(self, scores: dict[str, float] | None) -> None:
        self._wait_for_write()
        if not self._weight_check.passes():
            self._saved_at = time.monotonic()
            return
        state = self._state.checkpoint()
        moment = _moment(state["position"]), state["finished"]
        if scores is None and self._saved == moment and not self._may_be_edited:
            return
        step = state["counters"]["global_train_step"]
        self._index.add(state, scores)
        if state["position"]["epoch"] in ("cut", "done") and state["position"]["was_scored"]:
            self._warn_of_missing_metric(scores or {})
        steps = sorted({*self._list_steps(), step})  # a file that was moved away gives up its place
        surplus = self._index.prune(steps)
        written = self._write(state, step, surplus)
        self._steps = [each for each in steps if each not in surplus]
        self._saved, self._saved_at, self._may_be_edited = moment, time.monotonic(), False
        if self._ranks.rank == 0:
            self._post_save(written)

    def _write(self, state: dict[str, Any], step: int, surplus: list[int]) -> Path | None:
        """Copy the state, write it and prune. Returns the file, or None if a thread is still writing it."""

        def on_first() -> Path | None:
            if self._writer is None:
                return self._write_and_prune(
                    self._snapshot(self._without_frozen(state), on_cpu), step, surplus
                )
            content = self._snapshot(self._without_frozen(state), self._writer.buffers.snapshot)
            self._writer.start(lambda: self._write_and_prune(content, step, surplus))
            return None

        return self._ranks.on_first(on_first)

    def _without_frozen(self, state: dict[str, Any]) -> dict[str, Any]:
        return self._frozen.leave_out(state) if self._frozen else state

    def _snapshot(self, state: dict[str, Any], to_host: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        """The file's content, on the CPU."""
        require_safe(state)
        require_held(self._path)
        if self._is_training:
            size = self._metrics_file.flush(durable=True)
            # An epoch that max_updates has cut is reported again if the run is taken further.
            cut = state["position"]["epoch"] == "cut"
            self._index.metrics_bytes = self._metrics_file.before_epoch if cut else size
        state, history = without_history(state)
        state = to_host(state)
        state["position"]["history"] = history
        return state | {"directory": self._index.state_dict() | {"settings": self._run.settings}}

    def _write_and_prune(self, content: dict[str, Any], step: int, surplus: list[int]) -> Path:
        archive.write(content, path := checkpoint_path(self._path, step))
        own = content.get("shards", {}).get("files", ())
        old = [checkpoint_path(self._path, each) for each in surplus]
        shards = [
            file for each in [*old, path] for file in shard_files.files_of(each) if file.name not in own
        ]
        for file in [*old, *shards]:
            try:
                file.unlink(missing_ok=True)
            except OSError as error:  # no reason to end the run
                log.warning("could not remove %s: %s", error.filename, error.strerror)
        return path

    def _wait_for_write(self) -> None:
        if writer := self._writer:
            written = self._ranks.on_first(writer.wait)
            if self._ranks.rank == 0:
                self._post_save(written)

    def _finish_write(self) -> None:
        """Wait for a write in the background, without a word to the other ranks."""
        self._post_save(self._writer.wait() if self._writer else None)

    def _post_save(self, path: Path | None) -> None:
        if path and "post_save" in self._hooks.implemented:
            with rng.undisturbed(self._run.device):  # saves come by the clock too
                self._hooks.post_save(run=self._run, path=path)

    def _point_to_sound_checkpoint(self) -> None:
        """After a failure, name the last checkpoint from before the updates began to be skipped."""
        sound = [step for step in self._steps if step not in self._index.suspect]
        if sound and sound[-1] != self._steps[-1] and self._ranks.rank == 0:
            log.warning(
                "the checkpoints after %s were saved while updates were being skipped. "
                "If the run has diverged, remove them to go on from that one",
                checkpoint_path(self._path, sound[-1]),
            )

    def _warn_of_missing_metric(self, record: dict[str, float]) -> None:
        metric = self._policy.metric
        expected = self._run.recipe.eval_data is not None or metric != Checkpoints.metric
        if self._policy.keep_best and record and expected and metric not in record and not self._warned:
            self._warned = True
            log.warning(
                "no best checkpoint is kept: checkpoints.metric is %r%s", metric, suggest(metric, record)
            )


def _following_monitor(policy: Checkpoints, recipe: Recipe) -> Checkpoints:
    """The options with the recipe's monitor as their metric, unless they name another.

    Without a monitor or a set named dev, that is the first set's loss, which a plateau scheduler follows too.
    """
    sets = eval_sets(recipe)
    if not recipe.monitor and policy.metric == Checkpoints.metric and sets and "dev" not in sets:
        return dataclasses.replace(policy, metric=f"{next(iter(sets))}/loss")
    if not recipe.monitor or policy.metric not in (Checkpoints.metric, recipe.monitor):
        return policy
    if policy.mode not in (Checkpoints.mode, recipe.monitor_mode):
        raise EngineError(
            f"checkpoints.mode is {policy.mode!r}, and the recipe's monitor_mode for "
            f"{recipe.monitor} is {recipe.monitor_mode!r}; make them agree"
        )
    return dataclasses.replace(policy, metric=recipe.monitor, mode=recipe.monitor_mode)


def _moment(position: dict[str, Any]) -> object:
    """A value that is equal for two states of a run only if nothing has happened between them."""
    return position["windows"], position["epoch"], position["evaluated_at"]
