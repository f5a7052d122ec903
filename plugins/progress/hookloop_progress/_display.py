"""What rank 0 says: lines for a log, or a bar for a terminal or a notebook."""

import logging
from collections.abc import Iterable, Mapping

from hookloop import Event, Run

from . import _words
from ._bar import Bar
from ._forecast import Forecast
from ._notebook import NotebookBar
from ._pass import Pass

log = logging.getLogger("hookloop.progress")

_REDRAW_SECONDS = 0.2


def _line(title: str, parts: Iterable[str]) -> None:
    log.info("%s: %s", _words.printable(title), _words.printable(", ".join(parts)))


def scores(run: Run, metrics: Mapping[str, float]) -> None:
    if log.isEnabledFor(logging.INFO):
        _line(f"evaluated at step {run.global_train_step}", _words.figures(metrics))


class Display:
    """Shows the passes of one engine: on a bar where there is a terminal or a notebook, and else in lines."""

    def __init__(self, run: Run, interval: float, live: bool, now: float) -> None:
        self._run, self._began = run, now
        self._notebook = NotebookBar.in_kernel() if live else None
        self._terminal = None
        if live and not self._notebook:
            self._terminal = Bar.on_terminal()
        self._bar = self._notebook or self._terminal
        self._monitored: list[str] = []
        self._ended: tuple[str, float | None, list[str]] | None = None
        self._interval = _REDRAW_SECONDS if self._bar else interval
        self.due = now
        """When to show a step next."""

    def begin(self, current: Pass, now: float) -> None:
        completion, ranks = current.completion, self._run.world_size
        parts = [f"num_seqs {completion.num_seqs}"] if completion.num_seqs else []
        if completion.batches:
            parts.append(
                f"{completion.batches} batch{'es' * (completion.batches > 1)}{' a rank' * (ranks > 1)}"
            )
        resumed = f"resuming after batch {current.done}" if current.done else "starting"
        _line(current.title, [resumed, *(parts or ["length unknown"])])
        if self._bar and now >= self.due:
            complete = 0.0 if completion.complete and not current.done else completion.complete
            self._bar.show(current.title, complete, self._monitored)

    def evaluated(self, metrics: Mapping[str, float]) -> None:
        if (monitor := self._run.recipe.monitor) and monitor in metrics:
            self._monitored = _words.figures({monitor: metrics[monitor]})

    def step(self, current: Pass, event: Event, forecast: Forecast | None, now: float) -> None:
        self.due = now + self._interval
        if not self._bar and not log.isEnabledFor(logging.INFO):
            return  # asking for the metrics would read the device
        metrics = event.metrics
        complete = metrics.get("complete", current.completion.complete)
        remaining = metrics.get("remaining", current.remaining())
        whole = forecast.remaining(current, remaining) if forecast else None
        left = [
            f"{label} {_words.duration(seconds)}"
            for label, seconds in (("remaining", remaining), ("run remaining", whole))
            if seconds is not None
        ]
        step = f"step {current.steps_before + current.steps}"
        figures = _words.figures(metrics) + ([f"skipped ({event.skipped})"] if event.skipped else [])
        pace = f"{current.pace():.3g} s/step"
        rate = _words.rate(current.count_per_second())
        elapsed = f"elapsed {_words.duration(now - self._began)}"
        if self._bar:  # a narrow terminal loses the end
            # With turns there are several losses, such as d/loss.
            losses = _words.figures({k: v for k, v in metrics.items() if k.rpartition("/")[2] == "loss"})
            first = [*left[:1], *losses, *self._monitored, *left[1:]]
            rest = [figure for figure in figures if figure not in losses]
            self._bar.show(current.title, complete, [*first, step, *rest, pace, *rate])
            return
        share = "length unknown" if complete is None else f"{_words.percent(complete)} complete"
        sizes = [_words.batch_size(current.batch), _words.memory(self._run.device)]
        parts = [step, *figures, *sizes, pace, *rate, elapsed, *left, share]
        _line(current.title, filter(None, parts))

    def finish(self, current: Pass, verb: str, metrics: Mapping[str, float], skipped: int) -> None:
        took = f"{current.seconds:.3g} s" if current.seconds < 60 else _words.duration(current.seconds)
        parts = [f"{verb} {_words.count(current.steps, 'step')} in {took}"]
        parts += [f"{_words.count(skipped, 'update')} skipped"] if skipped else []
        complete = current.completion.complete or (1.0 if verb == "finished" else None)
        self._ended = current.title, complete, [*parts, *_words.figures(metrics)]
        if not log.isEnabledFor(logging.INFO):
            return
        if current.seconds > 0:
            computing = round(100 * current.computing / current.seconds)
            parts += [f"{computing}% computing", f"{100 - computing}% waiting for data"]
        _line(current.title, parts + _words.figures(metrics) + _words.rate(current.count_per_second()))

    def close(self) -> None:
        if self._terminal:
            self._terminal.close()
        elif self._notebook and self._ended:  # its bar stays in the cell, so it has to say how things ended
            title, complete, details = self._ended
            self._notebook.show(title, complete, details + self._monitored)
