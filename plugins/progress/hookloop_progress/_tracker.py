"""Following an engine from pass to pass, and booking each second to one of them or to a pause."""

from collections.abc import Callable, Mapping
from typing import Any

from hookloop import Event, Run, Step

from ._completion import Completion
from ._cost import Cost, work_before
from ._display import Display, log, scores
from ._forecast import Forecast
from ._pass import Pass


class Tracker:
    """Times the passes of one engine. `advance` and `close_window` run at every step, and do little."""

    def __init__(self, run: Run, interval: float, live: bool, clock: Callable[[], float]) -> None:
        self._run, self._interval, self._live, self._clock = run, interval, live, clock
        self._passes: dict[str, Pass] = {}  # by mode: evaluation happens in the middle of an epoch
        self._costs: dict[str, Cost] = {}
        self._display: Display | None = None
        self._forecast: Forecast | None = None
        self._idle_since: float | None = None
        self._evaluating = 0.0
        self._warned = False
        self._saved = False
        self._last_epoch_batches: int | None = None

    def note_save(self) -> None:
        """The pause before the next window has gone on a checkpoint, and is no wait for data."""
        self._saved = True

    def advance(self, step: Step) -> Pass:
        current = self._passes.get(step.mode)
        if current is None or step.index == 0:
            current = self._begin(step.mode, step.index, step.batch)
        if current.window is None:
            now = self._clock()
            waited = 0.0 if self._idle_since is None else now - self._idle_since
            if self._saved and self._forecast:
                self._forecast.paused += waited
                waited = 0.0
            current.window, self._saved = (current.done, now, waited), False
        current.done, current.batch = step.index + 1, step.batch
        current.completion.advance(current.done, step.batch)
        return current

    def close_window(self, event: Event) -> None:
        run, training, now = self._run, event.mode == "train", self._clock()
        current = self._passes.get(event.mode)
        if current is None or current.window is None:
            current = self._wait_for_others(event.mode, now)
        current.close_window(now, run.global_train_step if training else current.done, event.count)
        if current.limit is not None:
            current.limit = self._limit(current.done)
        if self._display and now >= self._display.due:
            self._display.step(current, event, self._forecast if training else None, now)
        current.batch, self._idle_since = None, now

    def close_pass(self, event: Event) -> None:
        if event.kind == "eval":
            self._finish("eval", "finished", {})
            if self._run.rank == 0:
                scores(self._run, event.metrics)
            if self._display:
                self._display.evaluated(event.metrics)
            if self._forecast:
                self._forecast.evaluation = self._evaluating
            self._evaluating = 0.0
        elif event.kind == "epoch":
            metrics = {key: value for key, value in event.metrics.items() if key.startswith("train/")}
            self._finish("train", "finished", metrics, int(event.metrics.get("skipped", 0)))
        else:
            self._end(event.mode)
            return
        self._idle_since = self._clock()

    def _wait_for_others(self, mode: str, now: float) -> Pass:
        """Book a window in which this rank had no batch."""
        run, size = self._run, self._run.recipe.accumulate
        if (current := self._passes.get(mode)) is None:
            current = self._begin(mode, 0, None)
            theirs = sum(size if each is None else min(each, size) for each in run.data_lengths)
            current.steps_before = max(current.steps_before - theirs, 0)  # the run has counted them already
        current.window = current.done, now if self._idle_since is None else self._idle_since, 0.0
        current.done += size
        self._saved = False
        return current

    def _begin(self, mode: str, index: int, batch: Any) -> Pass:
        run, training = self._run, mode == "train"
        self._finish(mode, "finished", {})  # the evaluation set before this one
        if training:
            title = f"epoch {run.epoch}" + (f"/{run.epochs}" if run.epochs else "")
            self._forecast = self._forecast or Forecast(run)
        else:
            title = mode if run.data_name is None else f"{mode} {run.data_name}"
        lengths = [each for each in run.data_lengths if each is not None]
        if len(lengths) < len(run.data_lengths):
            lengths = []
        cost = self._costs.setdefault(mode if training else title, Cost())
        try:
            work = work_before(run.data, max(lengths, default=None))
        except Exception as error:  # an estimate is not worth a run
            self._warn(f"shapes() failed with {type(error).__name__}: {error}")
            work = None
        cost.begin(work)
        if work is not None and not lengths and run.world_size == 1:
            lengths = [len(work) - 1]
        before = (run.epoch_continuous or 0.0) - (run.epoch - 1) if training and index else 0.0
        completion = Completion(lengths, max(before, 0.0), self._warn)
        current = Pass(title, completion, cost, index, run.global_train_step if training else 0)
        current.limit = self._limit(index) if training else None
        current.expected = self._batches_of_last_epoch(index) if training else None
        self._passes[mode] = current
        completion.advance(index + 1, batch)
        if run.rank == 0:
            now = self._clock()
            self._display = self._display or Display(run, self._interval, self._live, now)
            self._display.begin(current, now)
        return current

    def _finish(self, mode: str, verb: str, metrics: Mapping[str, float], skipped: int = 0) -> None:
        if (current := self._passes.pop(mode, None)) is None:
            return
        run, forecast = self._run, self._forecast
        if mode == "eval":
            self._evaluating += current.seconds
        current.finish(warm=bool(forecast and forecast.trained))
        if mode == "train" and forecast:
            forecast.trained += current.seconds
            if verb == "finished" and current.limit != current.done:
                self._last_epoch_batches = current.done
            if verb == "finished" and current.limit != current.done and run.world_size == 1:
                current.completion.check_end()
        if self._display:
            self._display.finish(current, verb, metrics, skipped)

    def _end(self, mode: str) -> None:
        if mode == "train":
            self._finish("eval", "stopped after", {})
        current = self._passes.get(mode)
        ran_out = mode == "forward" and current is not None and current.completion.complete in (None, 1)
        self._finish(mode, "finished" if ran_out else "stopped after", {})
        self._idle_since, self._evaluating = None, 0.0
        if self._display and not self._passes:
            self._display.close()
            self._display = None

    def _batches_of_last_epoch(self, done: int) -> float | None:
        """After a resume, this is the average of the earlier epochs, which the counters give."""
        run = self._run
        if self._last_epoch_batches or run.epoch == 1:
            return self._last_epoch_batches
        return max(run.global_train_step / run.world_size - done, 0) / (run.epoch - 1) or None

    def _limit(self, done: int) -> int | None:
        recipe = self._run.recipe
        if recipe.max_updates is None:
            return None
        return done + (recipe.max_updates - self._run.updates) * recipe.accumulate

    def _warn(self, problem: str) -> None:
        if not self._warned and self._run.rank == 0:
            log.warning("%s; progress and epoch_continuous may be wrong", problem)
        self._warned = True
